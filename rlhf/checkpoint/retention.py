"""Which checkpoints stay. Nothing here runs before the newest one is whole."""

import logging
import shutil
from pathlib import Path

from rlhf.checkpoint.files import draft_of
from rlhf.checkpoint.manifest import Damaged, checkpoints_in, read_manifest, step_of

log = logging.getLogger(__name__)


def prune(run: Path, keep: int, best: str | None) -> None:
    """Keep the `keep` newest, and the one that is best by `best`, such as "min:eval/loss"."""
    folders = checkpoints_in(run)
    for folder in set(folders[keep:]) - {_best(folders, best) if best else None}:
        # Renamed first, so that a kill leaves no half of it under a checkpoint's name.
        shutil.rmtree(folder.rename(draft_of(folder)))


def set_aside_after(run: Path, step: int) -> None:
    """When a run goes back to `step`, later checkpoints are no longer part of its history."""
    for folder in checkpoints_in(run):
        if step_of(folder) > step:
            copies = len(list(folder.parent.glob(f"{folder.name}.superseded*")))
            aside = folder.rename(folder.with_name(f"{folder.name}.superseded-{copies + 1}"))
            log.info("A later checkpoint is now %s.", aside)
    for draft in run.glob("checkpoints/.step-*.partial"):
        shutil.rmtree(draft)


def _best(folders: list[Path], best: str) -> Path | None:
    direction, _, metric = best.partition(":")
    values = {}
    for folder in folders:
        try:
            value = read_manifest(folder).metrics.get(metric)
        except Damaged:
            continue
        if value is not None:
            values[folder] = value if direction == "max" else -value
    return max(values, key=values.__getitem__, default=None)
