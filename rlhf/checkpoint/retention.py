"""Delete checkpoints that aren't kept, and rename those that a resumed run supersedes."""

import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from rlhf.checkpoint.files import draft_of, files_in
from rlhf.checkpoint.manifest import (
    EXPORT_LIST,
    NAME,
    Damaged,
    checkpoints_in,
    exports_in,
    read_manifest,
    step_of,
)
from rlhf.tracking.entries import LOGS
from rlhf.tracking.ownership import CONFIG, FolderRecord, set_aside

log = logging.getLogger(__name__)


def prune(run: Path, keep: int, best: str | None) -> None:
    """Delete all checkpoints but the `keep` newest, and the best by `best` ("min:eval/loss").

    Call this only once the newest checkpoint is complete.
    """
    folders = checkpoints_in(run)
    best_folder = _best(folders, best) if best else None
    for folder in folders[keep:]:
        if folder != best_folder and not folder.is_symlink():
            _delete(folder)


def set_aside_after(run: Path, step: int, will_train: bool) -> None:
    """Rename what the folder holds from after `step`, and exports that training will outdate."""
    stale = [folder for folder in checkpoints_in(run) if step_of(folder) > step]
    if will_train:
        stale += exports_in(run)
    if stale and step == 0:  # keep the earlier run's logs too, which would otherwise be emptied
        stale += [run / name for name in filter(FolderRecord(run).owns, (*LOGS, CONFIG))]
    for path in stale:
        set_aside(path)
    for draft in run.glob("checkpoints/.*step-*.partial"):
        shutil.rmtree(draft)


def _delete(checkpoint: Path) -> None:
    """Delete the files that the run wrote into a checkpoint. Any others stay where they are."""
    try:
        written = [NAME, *read_manifest(checkpoint).files]
    except Damaged:  # nothing says whose the files are
        return
    with suppress(OSError, ValueError):
        written += json.loads((checkpoint / EXPORT_LIST).read_text())
    present = set(map(str, files_in(checkpoint)))
    if present <= set(written):
        # Rename it first, so a kill can't leave a half-deleted folder with a checkpoint's name.
        shutil.rmtree(checkpoint.rename(draft_of(checkpoint)))
        return
    for name in filter(present.__contains__, written):
        (checkpoint / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it is not empty yet
                (checkpoint / parent).rmdir()
    log.info("Deleted the checkpoint in %s, and left the other files there.", checkpoint)


def _best(folders: list[Path], best: str) -> Path | None:
    direction, _, metric = best.partition(":")
    values = {}
    for folder in folders:
        with suppress(Damaged, KeyError):  # a step may lack the metric
            value = read_manifest(folder).metrics[metric]
            values[folder] = value if direction == "max" else -value
    return max(values, key=values.__getitem__, default=None)
