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
from functools import cache
from typing import Any

from rlhf.errors import RLHFError
from rlhf.rewards.numbers import UNIT, final_number
from rlhf.rewards.statements import Statement, finished_answers, reference_statement, statement_of
from rlhf.user_code.workers import WorkerFailed, Workers

log = logging.getLogger(__name__)

_SECONDS = 5  # for math-verify to parse one text, or to make one comparison
_SECONDS_UNTIL_KILLED = 30  # for one response, in case a signal can't interrupt the work

_DELIMITED = re.compile(r"\\\(|(?<!\\)\\\[|(?<!\\)\$.*(?<!\\)\$", re.DOTALL)
# Outside LaTeX's commands, the group matches words and whatever ends a sentence.
_PROSE = re.compile(
    r"\\(?:text\w*|mathrm|mbox|begin|end)\s?\{[^{}]*\}|\\[a-zA-Z]+|\b(?:sin|cos|tan|log|and)\b"
    r"|((?<![^\s*(])(?:[^\W\d_]{3,}|\w+'\w+|(?i:is|so|to|of|in|be|it))(?![^\s:,.*)])[:,]?|\.\s|\n)"
)
_PLAIN_PROSE = re.compile(r"(?=.*?[^\W\d_]{2})[^\\()\[\]{}$]*+\$?[^\\()\[\]{}$]*+", re.DOTALL)
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|math\w\w|mbox)")
_MIXED = re.compile(r"(?<![\w.^/])(\d+) (\d+)/(\d+)(?![\w^]|\.\d)")  # as in 1 1/3
_BASE = re.compile(r"\d_\{?(\d+)")  # as in 52_8
_DENIED = re.compile(r"\bnot \W{0,3}\d[\d.,/]*\W*\Z")
_VARIABLES = re.compile("[xyz]+|[abc]+|[mn]+|[pq]+|[uv]+")  # a product, and not a word


def math_match(
    responses: Sequence[str], answer: Sequence[Any], finished: Sequence[bool] | None = None
) -> list[float]:
    """1 if the response's final answer is mathematically equal to the answer, else 0.

    An answer is a number, LaTeX such as `2\\sqrt{3}`, a word, or a worked solution. One that can't
    be read raises ValueError. Reasoning and calls are not read. A response that is not `finished`,
    or that takes too long to check, scores 0.
    """
    pairs = zip(finished_answers(responses, finished), answer, strict=True)
    return [float(_matches(statement_of(text or ""), reference_statement(x))) for text, x in pairs]


def _matches(found: Statement, expected: Statement) -> bool:
    """Plain numbers and words need no math-verify, to which a word is a product of its letters."""
    if found.text == expected.text and re.search(r"\d", found.text):
        return True  # however long comparing would take
    if re.fullmatch(r"-?\d+(?:,\d{3})*(?:\.\d+)?", expected.text):
        if not found.text:
            return False
        is_plain = (found.is_boxed or _PLAIN_PROSE.fullmatch(found.text)) and "%" not in found.text
        number = final_number(found) if is_plain else None
        if number is not None and _has_last_digit(number.denominator):
            return number == final_number(expected)
    word, letters = _letters(expected), re.split("(?i)answeris", _letters(found))[-1]
    is_word = len(word) > 1 and word.isalpha() and " " not in expected.text
    if is_word and letters.isalpha() and not _VARIABLES.fullmatch(word):
        return word.casefold() == letters.casefold()
    bases = [_BASE.findall(x.text)[-1:] for x in (found, expected)]
    if (all(bases) and bases[0] != bases[1]) or _DENIED.search(found.text):
        return False  # math-verify overlooks both
    return checker().is_equal(_for_math_verify(found), _for_math_verify(expected))


def _has_last_digit(denominator: int) -> bool:
    """Whether a fraction with this denominator can be written out as a decimal."""
    return pow(10, denominator.bit_length(), denominator) == 0


def _letters(statement: Statement) -> str:
    return re.sub(r"[\s{}$*.,:]|\\[()]", "", _TEXT_COMMAND.sub("", statement.text))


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


def _compare(request: tuple[str, str, int]) -> bool | None:
    """In the worker: whether a response equals an answer, or None if that takes too long."""
    response, answer, seconds = request
    library = _math_verify()
    places = [library.LatexExtractionConfig(boxed_match_priority=0), library.ExprExtractionConfig()]

    def parse(text: str, **options: Any) -> list[Any]:
        return library.parse(text, places, parsing_timeout=seconds, **options)

    if not (expected := parse(answer)):
        raise ValueError(f"math-verify cannot read the answer {answer!r:.200}")
    try:
        found = parse(response, raise_on_error=True)
        return bool(found) and library.utils.timeout(seconds)(_verify)(expected, found)
    except library.errors.TimeoutException:
        return None
    except Exception:  # sympy raises many kinds of error on what a policy can write
        return False


def _verify(expected: list[Any], found: list[Any]) -> bool:
    """math-verify rounds to six decimal places, which makes all small numbers equal."""
    from sympy import Basic, Eq, MatrixBase, Number, UnevaluatedExpr

    values = [x[0] for x in (expected, found) if isinstance(x[0], Basic | MatrixBase)]
    sizes = [abs(x) for value in values for x in value.atoms(Number) if x.is_finite and x != 0]
    places = max(6, 4 - math.floor(math.log10(min([1, *sizes]))))
    if not _math_verify().verify(
        expected, found, places, timeout_seconds=None, raise_on_error=True
    ):
        return False
    values = [x.rhs if isinstance(x, Eq) else x for x in values]
    numbers = [x.doit() for x in values if isinstance(x, Basic) and not x.has(UnevaluatedExpr)]
    if len(numbers) < 2 or not all(x.is_number and x.is_finite for x in numbers):
        return True  # a percentage is an UnevaluatedExpr
    # Only a number whose digits never end may be given as a rounded decimal.
    ends = [bool(x.is_Float or (x.is_Rational and _has_last_digit(x.q))) for x in numbers]
    first, second = (x.evalf(30) for x in numbers)
    return bool(abs(first - second) <= abs(first) * (1e-14 if ends[0] == ends[1] else 1e-4))


@cache
def _math_verify() -> Any:
    import math_verify

    logging.disable()
    math_verify.parse("$1$", parsing_timeout=None)  # the first is slow, and must not time out
    return math_verify


def _for_math_verify(statement: Statement) -> str:
    """A form in which math-verify finds the whole of the answer.

    It reads LaTeX only between delimiters, so it would take a bare `2\\sqrt{3}` for 2.
    """
    text = _MIXED.sub(r"\1\\frac{\2}{\3}", statement.text.replace("\\%", "%"))
    if statement.is_boxed and "%" not in text:  # it reads no percentage in a box
        return f"$\\boxed{{{_with_variables(text)}}}$" if text else ""
    if _DELIMITED.search(text):
        return text
    pieces = _PROSE.sub(lambda x: "\0" if x[1] else x[0], text).split("\0")
    formulas = [x for x in pieces if len(pieces) == 1 or re.search(r"\d|\\[a-zA-Z]", x)]
    if not formulas:
        return f"${text}$" if _VARIABLES.fullmatch(text) else text
    formula = formulas[0 if statement.is_marked else -1].strip(" *_.,:").removeprefix("$")
    formula = formula.removeprefix("and ").removesuffix(" and")
    is_plain = len(pieces) > 1 and not re.search(r"[\\^√π]|\d[a-z]\b|\b[a-z] ?[-+*/<>]", formula)
    return formula if is_plain else f"${_with_variables(formula)}$"


def _with_variables(formula: str) -> str:
    """math-verify removes many last letters as units, and so takes `2t` and `2ab` for 2."""
    return re.sub(rf"(?<=\d)(?!{UNIT})[a-z]{{1,3}}\Z", r"\g<0>^{1}", formula)
