"""Held-out pairs as text, and what a reward model's scores of them show beyond its accuracy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.batch import Messages, Prompt
from rlhf.images.marks import prompt_with_parts, with_parts
from rlhf.results import WrongPair


@dataclass(frozen=True)
class Comparison:
    """Two responses of one row, of which `chosen` should score higher.

    Attributes:
        is_best: No response of the row is labelled better than `chosen`.
    """

    prompt: Prompt
    chosen: Messages
    rejected: Messages
    is_best: bool
    origin: str
    source: str
    subset: str | None


def best_of_n(pairs: Sequence[Comparison], margins: Iterable[float]) -> list[bool]:
    """For each row, whether its best responses outscore all its others.

    A margin is the chosen response's score less the rejected one's. A row that has a NaN among
    those that count is left out.
    """
    by_row: dict[tuple[str, str], list[float]] = {}
    for pair, margin in zip(pairs, margins, strict=True):
        if pair.is_best:
            by_row.setdefault(_row_of(pair), []).append(margin)
    return [min(own) > 0 for own in by_row.values() if not any(map(math.isnan, own))]


def has_longer_lists(pairs: Sequence[Comparison]) -> bool:
    """Whether any row has more than two responses. If none has, best-of-n is plain accuracy."""
    return len(set(map(_row_of, pairs))) < len(pairs)


def wrong_pairs(pairs: Sequence[Comparison], scores: Iterable[Sequence[float]]) -> list[WrongPair]:
    """Those whose chosen response doesn't score higher. `scores` has both sides of each pair."""
    return [
        WrongPair(
            prompt_with_parts(x.prompt),
            with_parts(_plain(x.chosen)),
            with_parts(_plain(x.rejected)),
            *(high, low, x.origin, x.source, x.subset),
        )
        for x, (high, low) in zip(pairs, scores, strict=True)
        if high <= low
    ]


def _row_of(pair: Comparison) -> tuple[str, str]:
    """The configs of a data set number their rows alike, so the origin is not enough."""
    return pair.origin, str(pair.prompt)


def _plain(turns: Messages) -> Any:
    """A response that is only a text, as that text."""
    return turns[0]["content"] if [set(x) for x in turns] == [{"role", "content"}] else turns
