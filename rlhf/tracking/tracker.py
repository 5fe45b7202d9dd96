"""Send each log entry to every sink, from the main rank."""

import logging
import os
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from rlhf.config.load import to_yaml
from rlhf.config.schema import Config
from rlhf.errors import RLHFError, first_line
from rlhf.reporting.page import write_page
from rlhf.reporting.runs import read_log
from rlhf.tracking.console import Console
from rlhf.tracking.entries import LogEntry, Sink
from rlhf.tracking.health import HealthMonitor
from rlhf.tracking.jsonl import Jsonl
from rlhf.tracking.ownership import FolderRecord
from rlhf.tracking.services import TensorBoard, Wandb

log = logging.getLogger(__name__)


class Page:
    """Writes report.html from the logs when the run ends, also if it has failed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, step: int, entry: LogEntry) -> None:
        """Nothing to do: the report is made from the JSONL logs."""

    def close(self, failed: bool) -> None:
        if not (self._folder / "metrics.jsonl").exists():
            return
        try:
            write_page([self._folder], self._folder / "report.html")
        except OSError:
            if not failed:  # a run that a full disk has ended already reports that
                raise


class Tracker:
    """Every rank calls `write`, but only the main rank calls `open` and so has any sinks."""

    def __init__(self, together: Callable[[], AbstractContextManager[None]]) -> None:
        """`together` is `Ranks.together`, which fails all ranks if the main one can't write."""
        self._together = together
        self._own: list[Sink] = []
        self._services: list[Sink] = []
        self._health: HealthMonitor | None = None

    def open(
        self,
        config: Config,
        folder: Path,
        run_id: str,
        done: int,
        total: int,
        health: HealthMonitor,
    ) -> None:
        """Start logging to `folder`, for a run that has already taken `done` of `total` steps."""
        first_step = done + 1 if done else 0
        record = FolderRecord(folder)
        record.run_id = _run_id(record, run_id, is_resumed=done > 0)
        record.path = str(folder.resolve())
        record.write_config(to_yaml(config))
        if "wandb" in config.logger:
            try:
                self._services.append(Wandb(config, folder, record.run_id))
            except RLHFError as error:
                if not done:  # at the start, the user can still log in and loses nothing
                    raise
                log.warning("%s The run goes on without it.", error)
        if "tensorboard" in config.logger:
            self._services.append(TensorBoard(folder, first_step))
        self._own = [Jsonl(record, first_step), Console(config.trainer, done, total), Page(folder)]
        self._health = health
        # Replay the earlier steps, so that a resumed run doesn't repeat its warnings.
        for line in read_log(folder / "metrics.jsonl"):
            health.check({name: x for name, x in line.items() if x is not None})

    def write(self, step: int, entry: LogEntry) -> None:
        """Log one step, with any warnings that its metrics cause. Collective."""
        alerts = self._health.check(entry.metrics) if self._health else []
        for alert in alerts:
            log.warning("%s", alert.message)
            entry |= LogEntry(warnings=[alert])
        with self._together():
            for sink in self._own:
                sink.write(step, entry)
        for sink in list(self._services):
            try:
                sink.write(step, entry)
            except Exception as error:  # a failing dashboard must not end the run
                self._services.remove(sink)
                _warn(sink, error)
                _close(sink, failed=True)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for sink in (*self._own, *self._services):
            _close(sink, failed=kind is not None)


def _run_id(record: FolderRecord, given: str, is_resumed: bool) -> str:
    """The W&B id of the run in `record.folder`. `given` is for a run that is not resumed.

    Each folder has its own id. Two folders that logged under one would give their steps twice.
    """
    if from_environment := os.environ.get("WANDB_RUN_ID"):
        return from_environment
    if not is_resumed:
        return given
    if record.run_id and record.path:
        original = Path(record.path)
        is_copy = original != record.folder.resolve() and (
            FolderRecord(original).run_id == record.run_id
        )
        if not is_copy:
            return record.run_id
    return uuid.uuid4().hex[:12]


def _close(sink: Sink, failed: bool) -> None:
    try:
        sink.close(failed)
    except Exception as error:
        _warn(sink, error)


def _warn(sink: Sink, error: Exception) -> None:
    name = type(sink).__name__
    log.warning("%s failed (%s). metrics.jsonl is still complete.", name, first_line(error))
