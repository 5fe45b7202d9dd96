"""Record which files in its output folder a run wrote, so that it changes no others.

A user may put any file there, also under a name that runs use, before or between two starts. So a
file belongs to the run only if the record lists it and it still has the form that the run writes.
"""

import hashlib
import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

import yaml

from rlhf.errors import RLHFError
from rlhf.tracking.entries import LOGS

log = logging.getLogger(__name__)

RECORD = ".run.json"
CONFIG = "config.yaml"

_BYTES_CHECKED = 4_000_000  # at each end of a log
_START = b'{"step": '


class FolderRecord:
    """The record of one output folder. Only the rank that holds the folder's lock may change it."""

    def __init__(self, folder: Path) -> None:
        """Read the record, or start one if there is none."""
        self.folder = folder
        # What runs wrote here, by name: the config with its SHA-256, and the logs with None.
        self.files: dict[str, str | None] = {}
        self.run_id: str | None = None  # under which this folder's run is logged to W&B
        self.path: str | None = None  # where the folder was when it got that id
        self.was_stored = False
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads((folder / RECORD).read_text(encoding="utf-8"))
            self.files, self.run_id, self.path = saved["files"], saved["run_id"], saved["path"]
            self.was_stored = True

    def owns(self, name: str) -> bool:
        """Whether the config or the log called `name` exists, and is one that a run wrote here."""
        return name in self.files and has_own_form(self.folder / name)

    def add(self, name: str, digest: str | None = None) -> None:
        """Call this before creating the file, so that a kill can't leave the file unrecorded."""
        self.files[name] = digest
        self.save()

    def save(self) -> None:
        content = {"files": self.files, "run_id": self.run_id, "path": self.path}
        _write_atomically(self.folder / RECORD, json.dumps(content, indent=1).encode())

    def write_config(self, text: str) -> None:
        """Write config.yaml. If the user has edited it, their version is set aside first."""
        path, content = self.folder / CONFIG, text.encode()
        if path.exists():
            present = path.read_bytes()
            if present != content and _digest(present) != self.files.get(CONFIG):
                set_aside(path)
        self.add(CONFIG, _digest(content))
        _write_atomically(path, content)


def set_aside(path: Path) -> None:
    """Rename a file or folder to NAME.superseded-K, with a K above all that exist."""
    pattern = re.compile(rf"{re.escape(path.name)}\.superseded-(\d+)")
    numbers = [int(found[1]) for x in path.parent.iterdir() if (found := pattern.fullmatch(x.name))]
    renamed = path.rename(path.with_name(f"{path.name}.superseded-{max(numbers, default=0) + 1}"))
    log.info("The earlier %s is now %s.", path.name, renamed)


def has_own_form(path: Path) -> bool:
    """Whether the file has the form of a run's config or log, whichever its name says."""
    if not path.is_file():
        return False
    if path.name == CONFIG:
        return _is_whole_config(path)
    lines = _first_and_last_lines(path)
    return all(_is_row_of(path.name, line) or _is_crash_damage(line) for line in lines)


def _is_row_of(name: str, line: bytes) -> bool:
    """Whether the line is a step's number, and then the fields that the log `name` has."""
    if not (line.startswith(_START) and line.endswith(b"}\n")):
        return False
    try:
        row = json.loads(line)
        step = row.pop("step")
        if row_type := LOGS[name]:
            row_type(**row)  # a TypeError unless the fields are its own
            return isinstance(step, int)
    except (ValueError, TypeError, RecursionError):
        return False
    return isinstance(step, int) and all(isinstance(x, int | float | None) for x in row.values())


def _first_and_last_lines(path: Path) -> list[bytes]:
    """A log may have gigabytes. If it was replaced or added to, that shows at one of its ends."""
    with path.open("rb") as file:
        lines = file.readlines(_BYTES_CHECKED)
        if (tail := path.stat().st_size - _BYTES_CHECKED) > file.tell():
            file.seek(tail)
            file.readline()  # the rest of a line
        return lines + file.readlines()


def _is_crash_damage(line: bytes) -> bool:
    """A crash can leave half a line at the end, and a power cut a stretch of zeros."""
    if b"\0\0\0" in line:
        written = line.partition(b"\0")[0]
    elif not line.endswith(b"\n"):
        written = line
    else:
        return False
    return written.startswith(_START) or _START.startswith(written)


def _is_whole_config(path: Path) -> bool:
    """A run writes every setting, where a person writes only those that they change."""
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        return False
    sections = {"output_dir", "model", "data", "optimizer", "numerics", "export", "wandb"}
    return isinstance(settings, dict) and sections <= set(settings)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise RLHFError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)
