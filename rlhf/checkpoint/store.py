"""Save a running job's checkpoints and exports, and load a checkpoint back into it."""

import json
import logging
import math
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from rlhf.chat.encoder import Chat
from rlhf.checkpoint import files
from rlhf.checkpoint.blueprint import write_blueprint
from rlhf.checkpoint.card import model_card
from rlhf.checkpoint.export import ExportOptions, write_export
from rlhf.checkpoint.manifest import (
    BLUEPRINT,
    EXPORT_LIST,
    FORMAT,
    SHAPES,
    STATE,
    Manifest,
    size_and_checksum,
)
from rlhf.checkpoint.resume import Checkpoint
from rlhf.config.load import to_yaml
from rlhf.config.schema import Config
from rlhf.engine.engine import TrainedEngine
from rlhf.engine.shards import TAG
from rlhf.errors import RLHFError
from rlhf.precision.dtypes import DTYPES
from rlhf.runtime import Runtime

log = logging.getLogger(__name__)

_EXPORTS = {"merged": ["hf"], "adapter": ["adapter"], "both": ["hf", "adapter"]}

State = dict[str, Any]  # the content of state.json


class Stateful(Protocol):
    """A part of a run that changes from step to step. Its state is a copy, in plain JSON."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class CheckpointStore:
    """`save`, `load` and `export` are collective."""

    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        chat: Chat,
        state: Mapping[str, Stateful],
        inputs: dict[str, str],
    ) -> None:
        """`state` has the parts to save besides the engines, and `inputs` is `Run.inputs`."""
        self._config, self._chat, self._inputs = config, chat, inputs
        self._runtime, self._ranks, self._engines = runtime, runtime.ranks, runtime.trained
        self._exports = _EXPORTS[config.lora.export if config.lora.rank else "merged"]
        self._state: dict[str, Stateful] = {
            **state,
            **{engine.name: engine for engine in runtime.trained},
            "updates": runtime.updater,
        }

    def state(self) -> State:
        """All that a checkpoint holds besides the tensors, as it is now."""
        state = {name: part.state_dict() for name, part in self._state.items()}
        runtime = self._runtime
        return state | {"plan": runtime.plan_to_save(), "numerics": runtime.numerics.to_json()}

    def with_current_weights(self, earlier: State) -> State:
        """The `earlier` state, with the counters of any optimizer steps that were taken since."""
        if all(earlier[x.name]["version"] == x.version for x in self._engines):
            return earlier
        return earlier | {x.name: x.state_dict() for x in self._engines}

    def save(self, folder: Path, step: int, metrics: Mapping[str, float], state: State) -> None:
        draft = files.draft_of(folder)
        try:
            self._write_draft(folder, step, metrics, state)
            manifest = Manifest(
                format=FORMAT,
                trainer=self._config.trainer,
                step=step,
                sharding=self._runtime.sharding,
                models=[engine.name for engine in self._engines],
                inputs=self._inputs,
                metrics={name: value for name, value in metrics.items() if math.isfinite(value)},
                files=self._checksums(folder),
            )
            with self._ranks.together(), files.writing(folder):
                if self._ranks.is_main:
                    manifest.write(draft)
                    files.publish(folder)
        except RLHFError as error:
            # Every rank gets here. None exits until the draft is gone, or a launcher would kill
            # the main rank while it deletes.
            with self._ranks.together():
                if self._ranks.is_main:
                    shutil.rmtree(draft, ignore_errors=True)
            raise RLHFError(str(error).replace(draft.name, folder.name)) from None

    def load(self, checkpoint: Checkpoint) -> None:
        """Restore the weights, the optimizers and every `Stateful` part."""
        same_sharding = checkpoint.manifest.sharding == self._runtime.sharding
        if not same_sharding:
            log.info("Converting the checkpoint from %s.", json.dumps(checkpoint.manifest.sharding))
        for engine in self._engines:
            saved = checkpoint.folder / engine.name
            shapes = json.loads((saved / BLUEPRINT / SHAPES).read_text())
            if shapes != {name: list(shape) for name, shape in engine.saver.shapes().items()}:
                raise RLHFError(f"Cannot resume from {saved}: the {engine.name} is another model.")
            engine.saver.load(saved, same_sharding)
        state = checkpoint.state
        for name, part in self._state.items():
            if name in state:  # a changed setting may have added a part, which then starts fresh
                part.load_state_dict(state[name])

    def export(self, folder: Path, step: int, metrics: Mapping[str, float]) -> Path:
        """Export every trained model into `folder`, and return the main model's export.

        The main model goes to `hf/` and each other one to `hf_NAME/`. LoRA adapters go to
        `adapter/` and `adapter_NAME/`.
        """
        for index, engine in enumerate(self._engines):
            card = model_card(self._config, engine.name, step, metrics)
            # The adapter comes first, so it is saved even if merging can't read the base model.
            for name in reversed(self._exports):
                self._export(folder / (f"{name}_{engine.name}" if index else name), engine, card)
        return folder / self._exports[0]

    def _write_draft(
        self, folder: Path, step: int, metrics: Mapping[str, float], state: State
    ) -> None:
        cards = [model_card(self._config, engine.name, step, metrics) for engine in self._engines]
        draft = files.draft_of(folder)
        with self._ranks.together(), files.writing(folder):
            if self._ranks.is_main:
                files.start_draft(draft)
                (draft / STATE).write_text(json.dumps(state, indent=1))
                (draft / "config.yaml").write_text(to_yaml(self._config), encoding="utf-8")
                for engine, card in zip(self._engines, cards, strict=True):
                    self._write_blueprint(draft / engine.name / BLUEPRINT, engine, card)
                    (draft / engine.name / TAG).mkdir()
        for engine in self._engines:
            engine.saver.save(draft / engine.name)
        if not self._config.checkpoint.export:
            return
        for name in self._exports:
            self._export(draft / name, self._engines[0], cards[0])
        with self._ranks.together(), files.writing(folder):
            if self._ranks.is_main:
                exported = [str(x) for x in files.files_in(draft) if x.parts[0] in self._exports]
                (draft / EXPORT_LIST).write_text(json.dumps(exported, indent=1))

    def _checksums(self, folder: Path) -> dict[str, dict[str, Any]]:
        """Flush and checksum the files that resuming needs. Each rank reads a share of them."""
        ranks, draft = self._ranks, files.draft_of(folder)
        needed = ranks.gather([x for x in files.files_in(draft) if x.parts[0] not in self._exports])
        described = []
        # A network file system may report a full disk only when the file is flushed.
        with ranks.together(), files.writing(folder):
            for path in sorted(set().union(*needed))[ranks.rank :: ranks.size]:
                files.sync(draft / path)
                described.append((str(path), size_and_checksum(draft / path)))
        return dict(sorted(ranks.concatenate(described)))

    def _export(self, folder: Path, engine: TrainedEngine[Any], card: str) -> None:
        weights, settings = engine.saver.weights(), self._config.export
        with self._ranks.together(), tempfile.TemporaryDirectory() as scratch:
            try:
                if self._ranks.is_main:
                    with files.writing(Path(scratch)):
                        self._write_blueprint(Path(scratch), engine, card)
                    as_adapter = folder.name.startswith("adapter")
                    dtype, trusts = DTYPES[settings.dtype], self._config.model.trust_remote_code
                    form = ExportOptions(dtype, settings.shard_mb, as_adapter, None, trusts)
                    write_export(folder, Path(scratch), weights, form)
            finally:
                # Gathering a weight is collective, so all ranks go through all the weights, even
                # if the main rank has failed.
                for _ in weights:
                    pass

    def _write_blueprint(self, folder: Path, engine: TrainedEngine[Any], card: str) -> None:
        write_blueprint(folder, engine.model.module, self._chat, engine.saver.shapes(), card)
