"""Split a batch's rows over the ranks, and each rank's rows into micro-batches.

Rows are named by their place in the batch's `PrefixTree`, and a rank's are in ascending order.
All of it is integer arithmetic on the whole batch, so every rank arrives at the same split.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from rlhf.batch import PrefixTree

NEGLIGIBLE = 16  # a prefix may be computed again if it is this many times shorter than the work
SLACK = 1.125  # rows whose prefix is over the budget may by default take this multiple of it
_CHEAP_CUT = 10  # to fill a pass, a prefix this many times shorter than the pass may be repeated
_LOOKAHEAD = 64  # a pass is closed once this many rows, or groups of rows, have not fitted


@dataclass(frozen=True)
class Limits:
    """The most that one micro-batch may have.

    Attributes:
        tokens: Those that it computes. A row that is longer still gets a pass of its own.
        tree_tokens: A higher limit, for rows that would otherwise compute a long prefix again.
            Without it, only a prefix that is over the budget by itself gets some slack.
        is_padded: Whether each row takes as many tokens as the longest. The tree must then be
            `PrefixTree.unshared`.
    """

    rows: int | None
    tokens: int
    tree_tokens: int | None = None
    is_padded: bool = False

    def for_ranks(self, ranks: int) -> "Limits":
        """These limits of one rank, for a micro-batch whose tokens are split over `ranks`."""
        tree_tokens = self.tree_tokens and ranks * self.tree_tokens
        return replace(self, tokens=ranks * self.tokens, tree_tokens=tree_tokens)

    def tokens_with(self, prefix: int) -> int:
        """The limit for adding a row whose first `prefix` tokens the pass already has."""
        if self.tree_tokens is None:
            return int(SLACK * prefix) if prefix >= self.tokens else self.tokens
        return max(self.tokens, min(NEGLIGIBLE * prefix, self.tree_tokens))


@dataclass(frozen=True)
class MicroBatch:
    rows: list[int]
    is_filler: bool = False  # run only so that all ranks make equally many passes


def split(
    tree: PrefixTree, limits: Limits, rank: int = 0, ranks: int = 1, width: int = 1
) -> list[MicroBatch]:
    """This rank's micro-batches. Every rank gets the same number, or ZeRO would hang.

    A rank with too few gets fillers: micro-batches of the shortest row, whose results are ignored.
    The costliest come first, since ranks that communicate in each pass wait for the slowest.
    `width` is the model's hidden size, which says how much attention costs beside the matmuls.
    """
    costs = _Costs(tree, width)
    shares = [_fill_passes(costs, rows, limits) for rows in _assign_to_ranks(costs, ranks)]
    own = sorted(shares[rank], key=costs.of_rows, reverse=True)
    shortest = tree.rows[tree.sizes.index(min(tree.sizes))]
    fillers = [MicroBatch([shortest], is_filler=True)] * (max(map(len, shares)) - len(own))
    return [MicroBatch([tree.rows[row] for row in rows]) for rows in own] + fillers


@dataclass(frozen=True)
class _Costs:
    """The arithmetic of rows, in units of one query attending to one key."""

    tree: PrefixTree
    width: int

    def of_prefix(self, tokens: int) -> int:
        """A layer has about 12 width² weights, and a key takes 2 width multiplications."""
        return 6 * self.width * tokens + tokens * tokens // 2

    def of_rows(self, rows: Sequence[int]) -> int:
        whole = sum(self.of_prefix(self.tree.sizes[row]) for row in rows)
        return whole - sum(self.of_prefix(self.tree.common(*pair)) for pair in pairwise(rows))


def _assign_to_ranks(costs: _Costs, ranks: int) -> list[list[int]]:
    """Parting rows repeats their prefix, so both the slowest rank and the total work count."""
    on_one_rank = [list(range(len(costs.tree.rows))), *([] for _ in range(ranks - 1))]
    if ranks == 1:
        return on_one_rank

    def badness(shares: list[list[int]]) -> int:
        loads = list(map(costs.of_rows, shares))
        return ranks * max(loads) + sum(loads)

    return min(_deal_subtrees(costs, ranks), _cut_evenly(costs, ranks), on_one_rank, key=badness)


def _subtrees(tree: PrefixTree, rows: Sequence[int]) -> tuple[int, list[Sequence[int]]]:
    """The length of the prefix of all `rows`, and runs of them that share little more than that."""
    links = [tree.common(*pair) for pair in pairwise(rows)]
    root = min(links, default=0)
    starts = [
        place
        for place, (row, shared) in enumerate(zip(rows, [0, *links], strict=False))
        if NEGLIGIBLE * (shared - root) <= tree.sizes[row] - root
    ]
    return root, [rows[start:end] for start, end in pairwise([*starts, len(rows)])]


def _deal_subtrees(costs: _Costs, ranks: int) -> list[list[int]]:
    """Each subtree goes whole to the rank with the least so far, the costliest first."""
    root, subtrees = _subtrees(costs.tree, range(len(costs.tree.rows)))
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for rows in sorted(subtrees, key=costs.of_rows, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest] += rows
        loads[lightest] += costs.of_rows(rows) - costs.of_prefix(root)
    return list(map(sorted, shares))


def _cut_evenly(costs: _Costs, ranks: int) -> list[list[int]]:
    """Each rank gets consecutive rows, so that the slowest rank has as little as possible."""
    tree = costs.tree
    prefixes = list(map(costs.of_prefix, [*tree.shared, 0]))
    added = (costs.of_prefix(size) - x for size, x in zip(tree.sizes, prefixes, strict=False))
    before = list(accumulate(added, initial=0))

    def bounds(load: int) -> list[int]:
        """Where the ranks' rows start and end, if each takes all that fits in `load`."""
        ends = [0]
        for _ in range(ranks):
            start = ends[-1]
            end = bisect_right(before, before[start] + load - prefixes[start]) - 1
            ends.append(max(end, start))
        return ends

    least = bisect_left(range(before[-1] + 1), len(tree.rows), key=lambda load: bounds(load)[-1])
    return [list(range(*pair)) for pair in pairwise(bounds(least))]


def _fill_passes(costs: _Costs, rows: list[int], limits: Limits) -> list[list[int]]:
    """First fit. Rows with a long prefix that a pass lacks enter it all together, or wait."""
    tree, waiting, passes = costs.tree, deque[int](), []
    _, subtrees = _subtrees(tree, rows)
    for start in range(0, len(subtrees), _LOOKAHEAD):  # small rows come last, to fill the gaps
        nearby = subtrees[start : start + _LOOKAHEAD]
        for subtree in sorted(nearby, key=costs.of_rows, reverse=True):
            waiting += subtree
    cheap = limits.tokens // _CHEAP_CUT
    while waiting:
        taken, skipped, misses = [waiting.popleft()], [], 0
        tokens = tree.sizes[taken[0]]
        while waiting and misses < _LOOKAHEAD and len(taken) != limits.rows:
            group = [waiting.popleft()]
            prefix = tree.common(taken[-1], group[0])
            added = tree.sizes[taken[0] if limits.is_padded else group[0]] - prefix
            while waiting and (shared := tree.common(group[-1], waiting[0])) > prefix + cheap:
                group.append(waiting.popleft())
                added += tree.sizes[group[-1]] - shared
            has_rows = limits.rows is None or len(taken) + len(group) <= limits.rows
            if has_rows and tokens + added <= limits.tokens_with(prefix):
                taken += group
                tokens += added
            else:
                skipped += group
                misses += 1
        waiting.extendleft(reversed(skipped))
        passes.append(sorted(taken))
    return passes
