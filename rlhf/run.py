"""A training job. It has an output folder, and records its inputs so that it can resume."""

import hashlib
import logging
import math
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.checkpoint import resume
from rlhf.checkpoint.folder import claim_output_dir
from rlhf.checkpoint.given import check_classifier, save_objects, tokenizer_of
from rlhf.checkpoint.push import open_repository, push
from rlhf.checkpoint.upgrade import read_as_started, rules_of
from rlhf.config.schema import Config
from rlhf.data.order import Order
from rlhf.data.prepare import Data
from rlhf.errors import RLHFError
from rlhf.images.files import storing_in
from rlhf.inputs import load_data
from rlhf.job import Job
from rlhf.libraries import require_bitsandbytes
from rlhf.models.loading.source import Source
from rlhf.tracking.services import require_installed

log = logging.getLogger(__name__)

# The only fields of a `Source` that a checkpoint may set. Others say whose code runs.
_FROM_CHECKPOINT = ("as_causal_lm", "keeps_vocabulary", "lora_weights", "reads_as_first_release")


class Run(Job):
    def __init__(
        self,
        config: Config,
        cleanup: ExitStack,
        rows: dict[str, Any] | None = None,
        is_driven: bool = False,
    ) -> None:
        """`rows` holds the data that a program passed as "train" or "eval", if it did."""
        self.started, self._rows = time.monotonic(), rows or {}
        super().__init__(config, cleanup)
        require_installed(config.logger)
        if config.model.quantize:
            require_bitsandbytes("model.quantize")
        if config.optimizer.kind == "adamw_8bit":
            require_bitsandbytes("optimizer.kind=adamw_8bit")
        self.id = uuid.uuid4().hex[:12]
        self.inputs: dict[str, str] = {}  # digests of the models and the data, by setting
        self.folder = claim_output_dir(config, self.ranks, cleanup)
        cleanup.enter_context(storing_in(self.folder / "images"))
        # This copy of the config is stored. Running that again must not resume an old checkpoint.
        self.config.output_dir, self.config.resume = str(self.folder), None
        self.checkpoint = None
        if config.resume:
            self.checkpoint = resume.find_checkpoint(config.resume, self.folder, self.ranks)
        if self.checkpoint:
            resume.continue_settings(self.checkpoint, self.config, is_driven)
            self._saved = self.checkpoint.state
        own = self._saved.get("run") or {"today": datetime.now().isoformat(), "sources": {}}
        # What a chat template is told the time is: the same on every rank, and after a resume.
        self._today = self.ranks.gather(own["today"])[0]
        # By input, fields of its `Source` that the resumed checkpoint's weights depend on.
        self._sources: dict[str, dict[str, Any]] = own["sources"]
        # The earlier release by whose rules the data is read, if one started the run.
        self._data_rules: str | None = own.get("data_rules")
        self.rules = rules_of(self._data_rules)
        self._repository = None  # on the hub; only the main rank has it
        if config.export.push:
            with self.ranks.together():
                if self.ranks.is_main:
                    self._repository = open_repository(config.export.push, config.export.private)

    def start_from(self, model: Any, tokenizer: Any) -> None:
        """Save these objects of a program, and name the copy in the run's config. Collective.

        One of them may be None. The main rank's objects count for all ranks.
        """
        settings = self.config.model
        folder = self._save_objects("model=", model, tokenizer, not settings.tokenizer)
        if model is None:
            settings.tokenizer = folder
        else:
            settings.path = folder
            log.info(
                "The run trains a copy of model=, from %s. Your object stays as it is.", folder
            )

    def save_reward(self, argument: str, model: Any, tokenizer: Any) -> str:
        """The same for a classifier that is a reward. Returns the copy's folder."""
        with self.ranks.together():
            check_classifier(argument, model, self.config.model.trust_remote_code)
        return self._save_objects(argument, model, tokenizer, needs_tokenizer=True)

    def find_model(self, setting: str, path: str | None, commit: str | None = None) -> Source:
        """A resumed run reads a hub model at the commit that it started with."""
        name = self._input_name(setting)
        saved = self.checkpoint.manifest.inputs if self.checkpoint else {}
        source = super().find_model(setting, path, saved.get(f"commit of {name}") or commit)
        with self.ranks.together():
            self._record(name, source.digest())
        self.inputs[f"commit of {name}"] = source.commit or ""
        stored = self._sources.get(name, {})
        return replace(source, **{key: stored[key] for key in _FROM_CHECKPOINT if key in stored})

    def load_data(self, source: Source, **options: Any) -> Data:
        """`options` are further keyword arguments of `rlhf.inputs.load_data`."""
        today = datetime.fromisoformat(self._today)
        load = partial(load_data, self.config, source, self._rows, today=today, **options)
        data = self.read("data.train", load)
        vocabulary = repr(sorted(data.chat.tokenizer.get_vocab().items()))
        self._record("model.tokenizer", hashlib.sha256(vocabulary.encode()).hexdigest())
        return data

    def read(self, setting: str, load: Callable[..., Data]) -> Data:
        """`load` takes the `rules` by which the run reads its data."""
        stored = self.checkpoint.manifest.inputs.get(setting) if self.checkpoint else None
        with self.ranks.together():
            data = read_as_started(load, self._data_rules, stored)
            self._record(setting, data.digest)
        if len(set(self.ranks.gather(data.digest))) > 1:
            raise RLHFError(
                "The ranks read different training rows. Give each of them all the data."
            )
        log.info("%s", data.summary)
        self.image_tokens = max(self.image_tokens, data.image_tokens)
        return data

    def order(self, data: Data, batch_size: int | None = None) -> Order:
        seed = self.config.seed if self.config.data.shuffle else None
        return Order(len(data.train), batch_size or self.config.train.batch_size, seed)

    def total_steps(self, data: Data) -> int:
        train = self.config.train
        return train.steps or math.ceil((train.epochs or 1) * self.order(data).steps_per_epoch)

    def push_if_asked(self, export: Path) -> None:
        if self.config.export.push:
            with self.ranks.together():
                if self._repository:
                    push(export, self._repository)

    def state_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "today": self._today,
            "sources": self._sources,
            "data_rules": self._data_rules,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.id = state["id"]

    def _save_objects(
        self, argument: str, model: Any, tokenizer: Any, needs_tokenizer: bool
    ) -> str:
        folder, check = None, partial(self._record, self._input_name(argument))
        with self.ranks.together():
            if self.ranks.is_main:
                if tokenizer is None and needs_tokenizer:
                    tokenizer = tokenizer_of(argument, model, self.config.model.trust_remote_code)
                folder = save_objects(argument, self.folder, model, tokenizer, check, self.cleanup)
        folder, self.inputs = self.ranks.gather((folder, self.inputs))[0]
        return str(folder)

    def _input_name(self, setting: str) -> str:
        """One setting may give several inputs, such as the models of a mix."""
        earlier = sum(name.startswith(setting) for name in self.inputs)
        return f"{setting} (number {earlier + 1})" if earlier else setting

    def _record(self, setting: str, digest: str) -> None:
        self.inputs[setting] = digest
        if self.checkpoint:
            resume.check_input(self.checkpoint, setting, digest)
