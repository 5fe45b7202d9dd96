"""Send each log entry to every sink, from the main rank."""

import logging
import os
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path

from rlhf.config.load import to_yaml
from rlhf.config.schema import Config, RLConfig
from rlhf.errors import RLHFError, first_line
from rlhf.reporting.diagnosis import Diagnosis, is_due
from rlhf.reporting.history import History
from rlhf.reporting.page import write_page
from rlhf.reporting.runs import flat_settings, read_log
from rlhf.tracking.console import Console
from rlhf.tracking.entries import Alert, LogEntry, Sink
from rlhf.tracking.jsonl import Jsonl
from rlhf.tracking.ownership import FolderRecord
from rlhf.tracking.services import TensorBoard, Wandb

log = logging.getLogger(__name__)


class Tracker:
    """Every rank calls `write`, but only the main rank calls `open` and so has any sinks."""

    def __init__(
        self, config: Config, folder: Path, together: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`together` is `Ranks.together`, which fails all ranks if the main one can't write."""
        self._config, self._folder, self._together = config, folder, together
        self._own: list[Sink] = []
        self._services: list[Sink] = []
        self._history: History | None = None  # of an RL run
        self._warned: set[str | None] = set()

    def open(
        self, run_id: str, done: int, total: int, is_base_model: bool, repeats_last: bool = False
    ) -> None:
        """Start logging, after `done` of `total` steps. `repeats_last` logs step `done` anew."""
        config, folder = self._config, self._folder
        logged = done - repeats_last
        first_step = logged + 1 if done else 0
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
        self._own = [Jsonl(record, first_step), Console(config.trainer, logged, total)]
        if isinstance(config, RLConfig):
            earlier = read_log(folder / "metrics.jsonl")
            self._history = History(flat_settings(asdict(config)), earlier, is_base_model)
            self._warned = {x.get("name") for x in read_log(folder / "warnings.jsonl")}

    def write(self, step: int, entry: LogEntry) -> None:
        """Log one step, with any warnings that its metrics cause. Collective."""
        alerts = self._new_warnings(entry)
        for alert in alerts:
            log.warning("%s", alert.message)
        entry = replace(entry, warnings=alerts)
        with self._together():
            for sink in self._own:
                sink.write(step, entry)
        for sink in list(self._services):
            try:
                sink.write(step, entry)
            except Exception as error:  # a failing dashboard must not end the run
                self._services.remove(sink)
                _warn(type(sink).__name__, error)
                _close(sink, failed=True)

    def _new_warnings(self, entry: LogEntry) -> list[Alert]:
        """The findings that the run has not yet warned of, before a resume either."""
        history = self._history
        if history is None:
            return []
        history.add(entry.metrics)
        history.held_out = len(entry.eval_samples) or history.held_out
        try:
            findings = Diagnosis(history).findings() if is_due(history) else []
        except Exception as error:  # advice is not worth a run
            self._history, findings = None, []
            _warn("The diagnosis", error)
        alerts = [Alert(x.name, x.message) for x in findings if x.name not in self._warned]
        self._warned |= {x.name for x in alerts}
        return alerts

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Close the sinks, and write report.html from the logs, also if the run has failed."""
        for sink in (*self._own, *self._services):
            _close(sink, failed=kind is not None)
        if self._own and (self._folder / "metrics.jsonl").exists():
            try:
                write_page([self._folder], self._folder / "report.html")
            except Exception as error:
                if not (kind and isinstance(error, OSError)):  # the run reports a full disk
                    _warn("The report", error)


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
        _warn(type(sink).__name__, error)


def _warn(name: str, error: Exception) -> None:
    log.warning("%s failed (%s). metrics.jsonl is still complete.", name, first_line(error))
