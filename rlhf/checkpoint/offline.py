"""`rlhf export`: from a saved run to a Hugging Face folder, in one process on a CPU."""

import itertools
from pathlib import Path

from rlhf.checkpoint.card import model_on_card, step_on_card
from rlhf.checkpoint.export import ExportOptions, convert_export, write_export
from rlhf.checkpoint.manifest import (
    BLUEPRINT,
    NAME,
    Damaged,
    checkpoints_in,
    first_damage,
    read_manifest,
    step_of,
)
from rlhf.engine.shards import Shards
from rlhf.errors import RLHFError


def export_saved(source: Path, folder: Path, form: ExportOptions, model: str | None) -> Path:
    """Export a checkpoint, or a run's newest weights, and return the folder they were read from.

    `folder` has to be new or empty. Without a `model`, the run's main one is exported.
    """
    folder = folder.resolve()
    if (source / NAME).exists():
        _export_checkpoint(source, folder, form, model)
        return source
    newest = next(iter(checkpoints_in(source)), None)
    if newest and step_of(newest) >= step_on_card(source / "hf"):
        try:
            _export_checkpoint(newest, folder, form, model)
        except Damaged as damage:
            final = f" The run's own export is in {source / 'hf'}." * (source / "hf").is_dir()
            raise RLHFError(f"{damage} For older weights, name their checkpoint.{final}") from None
        return newest
    # No checkpoint has the last weights, so convert the export that the run wrote when it ended.
    main = model_on_card(source / "hf")
    is_main = model in ((None, main) if main else (None, "policy", "reward", "cost"))
    exported = source / ("hf" if is_main else f"hf_{model}")
    if form.as_adapter or form.base:
        raise RLHFError(
            f"--adapter and --base need a checkpoint of the last step. {source} has none."
        )
    if not exported.is_dir():
        problem = " and no export. Name a run, or one of its checkpoints/step-N"
        if main:
            problem = f", and has no export of a {model} model. Its main model is the {main} model"
        raise RLHFError(f"{source} holds no checkpoint{problem}.")
    convert_export(folder, exported, form)
    return exported


def _export_checkpoint(
    checkpoint: Path, folder: Path, form: ExportOptions, model: str | None
) -> None:
    manifest = read_manifest(checkpoint)
    name = model or manifest.models[0]
    if name not in manifest.models:
        raise RLHFError(f"{checkpoint} has no {name}; it holds: {', '.join(manifest.models)}.")
    needed = {file: x for file, x in manifest.files.items() if file.startswith(f"{name}/")}
    if damage := first_damage(checkpoint, needed):
        raise Damaged(damage)
    shards = Shards(checkpoint / name)
    weights = itertools.chain(shards.weights(), shards.buffers())
    write_export(folder, checkpoint / name / BLUEPRINT, weights, form)
