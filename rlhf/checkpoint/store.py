"""Save a live run's checkpoints and exports, and load a checkpoint back. All is collective."""

import json
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from rlhf.checkpoint import files
from rlhf.checkpoint.blueprint import write_blueprint
from rlhf.checkpoint.export import write_export
from rlhf.checkpoint.manifest import FORMAT, Manifest, describe
from rlhf.config.load import to_yaml
from rlhf.config.schema import Config
from rlhf.data.chat import Chat
from rlhf.engine.engine import TrainedEngine
from rlhf.engine.runtime import Runtime
from rlhf.precision.dtypes import DTYPES

log = logging.getLogger(__name__)

BLUEPRINT = "blueprint"


class Stateful(Protocol):
    """A part of a run that changes from step to step. Its state is plain JSON."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Store:
    def __init__(
        self, config: Config, runtime: Runtime, chat: Chat, state: Mapping[str, Stateful]
    ) -> None:
        self._config, self._ranks, self._chat = config, runtime.ranks, chat
        self._engines = runtime.trained
        self._state: dict[str, Stateful] = {
            **state,
            **{engine.name: engine for engine in runtime.trained},
            "updates": runtime.update,
        }

    def save(self, folder: Path, step: int) -> None:
        ranks, draft = self._ranks, files.draft_of(folder)
        with ranks.together():
            if ranks.is_main:
                files.start_draft(folder)
                state = {name: part.state_dict() for name, part in self._state.items()}
                (draft / "state.json").write_text(json.dumps(state, indent=1))
                (draft / "config.yaml").write_text(to_yaml(self._config), encoding="utf-8")
                for engine in self._engines:
                    self._write_blueprint(draft / engine.name / BLUEPRINT, engine)
        for engine in self._engines:
            engine.save(draft / engine.name)

        written = sorted(path for path in draft.rglob("*") if path.is_file())
        described = []
        with ranks.together():
            for path in written[ranks.rank :: ranks.size]:
                files.sync(path)
                described.append((str(path.relative_to(draft)), describe(path)))
        listing = dict(sorted(ranks.concatenate(described)))
        with ranks.together():
            if ranks.is_main:
                models = [engine.name for engine in self._engines]
                Manifest(FORMAT, self._config.trainer, step, ranks.size, models, listing).write(draft)
                files.publish(folder)

    def load(self, folder: Path) -> None:
        for engine in self._engines:
            engine.load(folder / engine.name)
        state = json.loads((folder / "state.json").read_text())
        for name, part in self._state.items():
            part.load_state_dict(state[name])

    def export(self, folder: Path) -> None:
        """The first model goes to `hf/`, and each other one to `hf_NAME/`."""
        for index, engine in enumerate(self._engines):
            self._export(folder / (f"hf_{engine.name}" if index else "hf"), engine)

    def _export(self, folder: Path, engine: TrainedEngine[Any]) -> None:
        weights, settings = engine.weights(), self._config.export
        with self._ranks.together(), tempfile.TemporaryDirectory() as scratch:
            try:
                if self._ranks.is_main:
                    self._write_blueprint(Path(scratch), engine)
                    dtype = DTYPES[settings.dtype]
                    write_export(folder, Path(scratch), weights, dtype, settings.shard_mb)
            finally:
                # Gathering a weight takes every rank, also after the main one has failed.
                for _ in weights:
                    pass

    def _write_blueprint(self, folder: Path, engine: TrainedEngine[Any]) -> None:
        write_blueprint(folder, engine.model.module, self._chat, engine.shapes())
