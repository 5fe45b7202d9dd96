"""Print notes, and text that is not ours."""

import logging
import re
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

_T = TypeVar("_T")


class _Notes(logging.Handler):
    keeps_stdout_clear = False

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        say("Warning: " * is_warning + record.getMessage(), is_warning or self.keeps_stdout_clear)


_notes = _Notes()


def show_notes(is_main: bool, keep_stdout_clear: bool = False) -> None:
    """Print what the package logs, once for all ranks."""
    logger = logging.getLogger("rlhf")
    logger.propagate, _notes.keeps_stdout_clear = False, keep_stdout_clear
    logger.setLevel(logging.INFO if is_main else logging.ERROR)
    logger.addHandler(_notes)


def say(text: str, on_stderr: bool = False) -> None:
    stream = sys.stderr if on_stderr else sys.stdout
    tqdm.write(printable(text), file=stream)
    stream.flush()


def progress(items: Iterable[_T], title: str, shown: bool) -> Iterable[_T]:
    """With a bar that goes away again, if there is a terminal."""
    return tqdm(items, printable(title), leave=False, disable=None if shown else True)


def printable(text: str) -> str:
    """Control characters in data or samples are shown, not obeyed, and any terminal can encode."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
