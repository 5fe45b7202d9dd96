"""The errors that reach a user as one message, without a traceback."""

import difflib
from collections.abc import Iterable

from rlhf.redaction import redact


class RLHFError(Exception):
    """Something the user can put right: a setting, a file, a model, a reward or an overflow."""

    def __init__(self, *args: object) -> None:
        """A message may quote someone else's exception, and that may quote a secret."""
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class BadRow(RLHFError):
    """One row is malformed. The caller that knows the row's location adds it to the message."""


class OutOfMemory(RLHFError):
    """It may strike any of the ranks. The first of them is the one to report it."""

    def __init__(self, message: str, is_first: bool = True) -> None:
        super().__init__(message)
        self.is_first = is_first


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, which may go on for a page."""
    lines = str(error).strip().splitlines()
    return lines[0].strip() if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """On a GPU or a CPU. torch's CPU allocator and cuBLAS raise a plain RuntimeError for it."""
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
