"""What a trainer is given to set itself up with: a folder, ranks, models and data."""

import copy
import logging
import time
import uuid
from pathlib import Path
from typing import Any

from rlhf.checkpoint.manifest import checkpoints_in
from rlhf.config.load import to_yaml
from rlhf.config.schema import Config
from rlhf.data.chat import Chat
from rlhf.data.examples import Data, prepare
from rlhf.engine.ranks import join
from rlhf.engine.runtime import Runtime
from rlhf.errors import RLHFError
from rlhf.models.body import BodyOptions
from rlhf.models.source import Source, find_model, set_verbosity
from rlhf.tracking.console import show_notes
from rlhf.tracking.services import require_installed

log = logging.getLogger(__name__)

DEFAULT_MAX_LENGTH = 2048


class Run:
    def __init__(self, config: Config) -> None:
        self.config, self.ranks = copy.deepcopy(config), join()
        show_notes(self.ranks.is_main)
        set_verbosity(config.deepspeed.verbose)
        require_installed(config.logger)
        # The main rank names things: clocks differ between ranks.
        default = f"runs/{config.trainer}-{time.strftime('%Y%m%d-%H%M%S')}"
        self.id, self.config.output_dir = self.ranks.gather(
            (uuid.uuid4().hex[:12], config.output_dir or default)
        )[0]
        self.folder = Path(self.config.output_dir).expanduser()
        self.checkpoint = None
        if config.resume == "auto":
            self.checkpoint = next(iter(checkpoints_in(self.folder)), None)
        elif config.resume:
            self.checkpoint = Path(config.resume)
        elif (self.folder / "metrics.jsonl").exists():
            raise RLHFError(f"{self.folder} already holds a run.")
        self.runtime = Runtime(self.config, self.ranks)

    def find_model(self, setting: str, path: str | None) -> Source:
        assert path is not None
        with self.ranks.together():
            return find_model(setting, path, self.config.model.trust_remote_code)

    def body_options(self, trained: bool) -> BodyOptions:
        checkpointing = trained and self.config.model.gradient_checkpointing
        residual, fast = self.config.numerics.fp32_residual, self.config.model.fast_paths
        return BodyOptions(self.ranks.device, residual, checkpointing, fast)

    def load_data(self, kind: str, source: Source, reserved: int = 0) -> Data:
        chat = Chat(source.tokenizer(self.config.model.tokenizer), source.generation_config().eos_token_id)
        return prepare(kind, self.config.data, chat, self.config.data.max_length or 512)

    def begin(self) -> None:
        with self.ranks.together():
            if self.ranks.is_main:
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / "config.yaml").write_text(to_yaml(self.config), encoding="utf-8")

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.id = state["id"]

    def close(self) -> None:
        self.runtime.close()
