"""What a trainer is given to set itself up with: a folder, ranks, models and data."""

import copy
import logging
import time
import uuid
from contextlib import ExitStack
from typing import Any

from rlhf.checkpoint import resume
from rlhf.checkpoint.folder import claim
from rlhf.config.schema import Config
from rlhf.data.prepare import Data
from rlhf.engine.ranks import join
from rlhf.engine.runtime import Runtime
from rlhf.errors import RLHFError
from rlhf.inputs import load_data
from rlhf.models.body import BodyOptions
from rlhf.models.source import Source, find_model, set_verbosity
from rlhf.tracking.console import show_notes
from rlhf.tracking.services import require_installed

log = logging.getLogger(__name__)


class Run:
    """Every method is collective. All that it takes is given back when `cleanup` closes."""

    def __init__(
        self, config: Config, cleanup: ExitStack, rows: dict[str, Any] | None = None
    ) -> None:
        """`rows` holds the data that a program passed as "train" or "eval", if it did."""
        self.started = time.monotonic()
        self.config, self._rows = copy.deepcopy(config), rows or {}
        self.ranks = join(config.train.timeout)
        show_notes(self.ranks.is_main)
        set_verbosity(config.deepspeed.verbose)
        require_installed(config.logger)
        self.id = uuid.uuid4().hex[:12]
        self.inputs: dict[str, str] = {}  # digests of the models and the data, by setting
        self.folder = claim(config, self.ranks, cleanup)
        # As the config is stored: running it again should not continue from an old checkpoint.
        self.config.output_dir, self.config.resume = str(self.folder), None
        self.checkpoint = None
        if config.resume:
            self.checkpoint = resume.find_checkpoint(config.resume, self.folder, self.ranks)
        if self.checkpoint:
            resume.check_settings(self.checkpoint, config)
        self.runtime = Runtime(self.config, self.ranks, cleanup)

    def find_model(self, setting: str, path: str | None) -> Source:
        assert path is not None
        with self.ranks.together():
            source = find_model(setting, path, self.config.model.trust_remote_code)
            earlier = sum(name.startswith(setting) for name in self.inputs)
            self._record(
                f"{setting} (number {earlier + 1})" if earlier else setting, source.digest()
            )
        return source

    def load_data(self, source: Source) -> Data:
        with self.ranks.together():
            data = load_data(self.config, source, self._rows)
            self._record("data.train", data.digest)
        if len(set(self.ranks.gather(data.digest))) > 1:
            raise RLHFError(
                "The ranks read different training rows. Give each of them all the data."
            )
        log.info("%s", data.summary)
        return data

    def body_options(self, trained: bool) -> BodyOptions:
        checkpointing = trained and self.config.model.gradient_checkpointing
        residual, fast = self.config.numerics.fp32_residual, self.config.model.fast_paths
        return BodyOptions(self.ranks.device, residual, checkpointing, fast)

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.id = state["id"]

    def _record(self, setting: str, digest: str) -> None:
        self.inputs[setting] = digest
        if self.checkpoint:
            resume.check_input(self.checkpoint, setting, digest)
