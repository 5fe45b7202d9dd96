"""Terminal output: log messages, progress bars and tables. Users' text is printed as plain text."""

import io
import logging
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

from rlhf.redaction import redact

_T = TypeVar("_T")


class _TerminalHandler(logging.Handler):
    use_stderr = False  # for all messages; warnings always go there

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"Warning: {record.getMessage()}", on_stderr=True)
        else:
            say(record.getMessage(), on_stderr=self.use_stderr)


_handler = _TerminalHandler()


def show_notes(is_main: bool, keep_stdout_clear: bool = False) -> None:
    """Print the package's log messages to the terminal.

    Args:
        is_main: Whether this is rank 0. Other ranks print only errors, and send their warnings
            to rank 0.
        keep_stdout_clear: Print to stderr, for a command whose result goes to stdout.
    """
    _handler.use_stderr = keep_stdout_clear
    _handler.setLevel(logging.INFO if is_main else logging.ERROR)
    logger = logging.getLogger("rlhf")
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logger.addHandler(_handler)


def say(text: str, on_stderr: bool = False) -> None:
    """Print a line without disturbing a progress bar."""
    stream = sys.stderr if on_stderr else sys.stdout
    tqdm.write(printable(text), file=stream)
    stream.flush()


def progress(items: Iterable[_T], title: str, shown: bool) -> Iterable[_T]:
    """Iterate over `items`, with a temporary progress bar if `shown` and there is a terminal."""
    return tqdm(items, printable(title), leave=False, disable=None if shown else True)


def printable(text: str) -> str:
    """Hide secrets, and escape control characters and any that stdout's encoding lacks.

    Data and samples may contain escape sequences, which the terminal would otherwise obey.
    """
    text = redact(text)
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_table(
    rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: int = 0
) -> str:
    """Align rows of text in columns. Cells are never wrapped, cut or read as markup.

    Args:
        rows: The cells of each row. A short row is filled with empty cells.
        right: The indexes of the columns to align on the right.
        indent: The number of spaces before each line.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 3))
    for column in range(max(map(len, rows), default=0)):
        table.add_column(justify="right" if column in right else "left")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=100_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(" " * indent + line.rstrip() for line in output.getvalue().splitlines())
