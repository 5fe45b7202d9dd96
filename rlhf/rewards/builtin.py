"""Reward functions for the usual cases."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from rlhf.rewards.numbers import final_number
from rlhf.rewards.statements import finished_answers, reference_statement, single, statement_of


def numeric_match(
    responses: Sequence[str], answer: Sequence[Any], finished: Sequence[bool] | None = None
) -> list[float]:
    """1 if the response's final number equals the answer's, else 0.

    Reasoning and calls are not read, and a response that is not `finished` scores 0. Fractions
    count by their value. An answer that is not one number, such as `2\\sqrt{3}`, raises ValueError.
    """
    expected = [_reference_number(x) for x in answer]
    pairs = zip(finished_answers(responses, finished), expected, strict=True)
    return [float(final_number(statement_of(text or "")) == x) for text, x in pairs]


def exact_match(
    responses: Sequence[str], answer: Sequence[Any], finished: Sequence[bool] | None = None
) -> list[float]:
    """1 if a `finished` response is the answer, with or without its reasoning, else 0.

    White space at both ends is ignored.
    """
    if any(single(x) is None for x in answer):
        raise ValueError("a row has no answer")
    rows = zip(answer, responses, finished_answers(responses, finished), strict=True)
    return [
        float(final is not None and str(single(x)).strip() in {whole.strip(), final} - {""})
        for x, whole, final in rows
    ]


def pattern_match(responses: Sequence[str], pattern: str) -> list[float]:
    """1 if the regular expression is found in the response, else 0. `.` matches a newline too."""
    return [float(bool(re.search(str(pattern), response, re.DOTALL))) for response in responses]


def length_penalty(response_ids: Sequence[Sequence[int]], free: int = 0) -> list[float]:
    """-1 for each token beyond the first `free`. Scale it with the reward's `weight`."""
    return [float(min(free - len(ids), 0)) for ids in response_ids]


def _reference_number(answer: Any) -> Fraction:
    number = None if answer is None else final_number(reference_statement(answer), strict=True)
    if number is None:
        raise ValueError(
            f"the answer {answer!r} holds no number that stands alone. numeric_match compares "
            "integers, decimals and fractions"
        )
    return number
