"""A reward for answers in mathematical notation, which math-verify compares.

math-verify limits its time with signals, which only a main thread can use, and a reward may be
called on another. So it runs in a worker process.
"""

import importlib.util
import logging
import math
import os
import re
import threading
from collections.abc import Sequence
from decimal import Decimal
from functools import cache
from typing import Any

from rlhf.errors import RLHFError
from rlhf.user_code.workers import WorkerFailed, Workers

log = logging.getLogger(__name__)

_SECONDS = 5  # for math-verify to parse one text, or to make one comparison
_SECONDS_UNTIL_KILLED = 30  # for one response, in case a signal can't interrupt the work

_DELIMITED = re.compile(r"\\boxed|\\fbox|\\\(|(?<!\\)\\\[|(?<!\\)\$.*(?<!\\)\$", re.DOTALL)
_NOT_PROSE = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end)\s?\{[^{}]*\}|\\[a-zA-Z]+")
_PROSE = re.compile(r"[^\W\d_]{3}[:, ]| [^\W\d_]{3}|[^\W\d_]{2} [^\W\d_]{2}")


def math_match(responses: Sequence[str], answer: Sequence[Any]) -> list[float]:
    """1 if the response's final answer is mathematically equal to the answer, else 0.

    An answer is a number, LaTeX such as `2\\sqrt{3}`, or a solution that ends in `\\boxed{}` or in
    a line that starts with `####`. One that can't be read raises ValueError. A response that takes
    too long to check scores 0.
    """
    pairs = zip(responses, answer, strict=True)
    return [float(checker().is_equal(response, _as_text(x))) for response, x in pairs]


class _Checker:
    """The worker process, which any thread can ask."""

    def __init__(self) -> None:
        self._worker, self._lock = Workers(_compare, 1), threading.Lock()
        self._has_logged_timeout = False

    def is_equal(self, response: str, answer: str) -> bool:
        with self._lock:
            try:
                (equal,) = self._worker.map([(response, answer, _SECONDS)], _SECONDS_UNTIL_KILLED)
            except WorkerFailed:  # also if the response made it run out of memory
                self._worker.close()
                self._worker, equal = Workers(_compare, 1), None
        if equal is None and not self._has_logged_timeout:
            self._has_logged_timeout = True
            log.warning(
                "math_match gives 0 to responses that take too long to check. The first ends: %r",
                response[-200:],
            )
        return bool(equal)


_checkers: dict[int, _Checker] = {}  # by process id, since `reward.workers` forks this process


def checker() -> _Checker:
    """It starts with the first call. Raises RLHFError if math-verify is not installed."""
    if not importlib.util.find_spec("math_verify"):
        raise RLHFError("The reward math_match needs one more package: pip install math-verify")
    return _checkers.get(os.getpid()) or _checkers.setdefault(os.getpid(), _Checker())


def _as_text(answer: Any) -> str:
    if type(answer) is int or (type(answer) is float and math.isfinite(answer)):
        return format(Decimal(str(answer)), "f")  # LaTeX would read 1e-07 as 1 × e − 07
    if not isinstance(answer, str):
        raise ValueError(f"the answer {answer!r:.200} is neither text nor a finite number")
    return answer


def _compare(request: tuple[str, str, int]) -> bool | None:
    """In the worker: whether a response equals an answer, or None if that takes too long."""
    response, answer, seconds = request
    library = _math_verify()
    # A boxed answer counts before any other.
    places = [library.LatexExtractionConfig(boxed_match_priority=0), library.ExprExtractionConfig()]

    def parse(text: str, **options: Any) -> list[Any]:
        return library.parse(_with_delimiters(text), places, parsing_timeout=seconds, **options)

    if not (expected := parse(answer)):
        raise ValueError(f"math-verify cannot read the answer {answer!r:.200}")
    try:
        found = parse(response, raise_on_error=True)
        return library.verify(expected, found, timeout_seconds=seconds, raise_on_error=True)
    except library.errors.TimeoutException:
        return None
    except Exception:  # sympy raises many kinds of error on what a policy can write
        return False


@cache
def _math_verify() -> Any:
    import math_verify

    logging.disable()
    math_verify.parse("$1$", parsing_timeout=None)  # the first is slow, and must not time out
    return math_verify


def _with_delimiters(text: str) -> str:
    """The text in a form in which math-verify finds the whole of the final answer.

    It reads LaTeX only between delimiters, so it would take a bare `2\\sqrt{3}` for 2. And it does
    not know that `####` marks the answer in GSM8K.
    """
    text = text.strip()
    _, marker, final = text.rpartition("####")
    if marker and "\n" not in final.strip():  # with more lines after it, it is a Markdown heading
        text = final.strip()
    if _DELIMITED.search(text) or "\n" in text or _PROSE.search(_NOT_PROSE.sub("", text)):
        return text
    return f"${text.removeprefix('$').removesuffix('.')}$"
