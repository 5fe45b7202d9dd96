"""Deal a batch's rows to ranks, and cut each rank's rows into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    rows: int | None
    tokens: int  # a row that is longer still gets a pass of its own
    padded_tokens: int  # rows times the longest of them


@dataclass(frozen=True)
class MicroBatch:
    rows: list[int]
    is_filler: bool = False


def split(sizes: Sequence[int], limits: Limits, rank: int, ranks: int) -> list[MicroBatch]:
    """This rank's micro-batches. Every rank gets the same number, or ZeRO would hang.

    A rank that runs short repeats the shortest row as a filler, whose results count for nothing.
    """
    shares = [_cut(rows, sizes, limits) for rows in _deal(sizes, ranks)]
    shortest = min(range(len(sizes)), key=sizes.__getitem__)
    missing = max(map(len, shares)) - len(shares[rank])
    return [*map(MicroBatch, shares[rank]), *[MicroBatch([shortest], is_filler=True)] * missing]


def _deal(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Longest first, each to the rank with the fewest tokens."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        lightest = loads.index(min(loads))
        shares[lightest].append(row)
        loads[lightest] += sizes[row]
    return shares


def _cut(rows: list[int], sizes: Sequence[int], limits: Limits) -> list[list[int]]:
    """`rows` come longest first, so a group's first row sets its padded width."""
    groups: list[list[int]] = []
    tokens = 0
    for row in rows:
        last = groups[-1] if groups else []
        tokens += sizes[row]
        padded = (len(last) + 1) * sizes[last[0]] if last else 0
        fits = tokens <= limits.tokens and padded <= limits.padded_tokens
        if last and fits and len(last) != limits.rows:
            last.append(row)
        else:
            groups.append([row])
            tokens = sizes[row]
    return groups
