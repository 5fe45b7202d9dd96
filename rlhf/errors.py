"""The errors that reach a user as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class RLHFError(Exception):
    """Something the user can put right: a setting, a file, a model, a reward or an overflow."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, which may go on for a page."""
    lines = str(error).strip().splitlines()
    return lines[0].strip() if lines else type(error).__name__
