"""From logits to a token and its log-prob in one kernel, with top-k and top-p and without a sort.

The smallest logit that stays is found by bisection, each step of which reads the row once. One
program has a whole row, so a row's result doesn't depend on its batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.cuda.launch import dense, launch
from rlhf.kernels.cuda.tiles import largest, load_tile, weights_of
from rlhf.kernels.logits import Candidates, Drawn

# A decode step has few rows, and reads each many times, so its programs are wide.
_OPTIONS = {"TILE": 8192, "num_warps": 16}
_LOWEST_KEY, _HIGHEST_KEY = tl.constexpr(-(2**31) + 1), tl.constexpr(2**31 - 1)


def find_candidates(x: Tensor, top_k: int | None, top_p: float | None) -> Candidates:
    """See `rlhf.kernels.logits.find_candidates`."""
    counts, likeliest = (x.new_empty(len(x), dtype=torch.long) for _ in range(2))
    found = Candidates(x.new_empty(len(x)), counts, likeliest)
    _launch(_candidates, x, top_k, top_p, *found)
    return found


def sample(logits: Tensor, uniforms: Tensor, top_k: int | None, top_p: float | None) -> Drawn:
    """See `Backend.sample`."""
    tokens, counts = (logits.new_empty(len(logits), dtype=torch.long) for _ in range(2))
    results = Drawn(tokens, logits.new_empty(len(logits)), counts)
    _launch(_sample, logits, top_k, top_p, dense(uniforms.float()), *results)
    return results


def _launch(
    kernel: Any, logits: Tensor, top_k: int | None, top_p: float | None, *others: Tensor
) -> None:
    count, width = logits.shape
    limits = (top_k and min(top_k, width), top_p and float(top_p))
    launch(kernel, (count,), dense(logits), *others, width, *limits, **_OPTIONS)


@triton.jit(do_not_specialize=["top_k"])
def _sample(
    logits: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * width
    top = largest(row, width, TILE)
    floor, count = _truncate(row, width, top, top_k, top_p, TILE)
    total = _total(row, width, top, floor, TILE)
    # Invert the cumulative distribution.
    target, token, start, before = tl.load(uniforms + index) * total, width, 0, 0.0
    while (token == width) & (start < width):
        weights = weights_of(load_tile(row, start, width, TILE), top, floor)
        is_past = (before + tl.cumsum(weights, 0) > target) & (weights > 0)
        token = tl.min(tl.where(is_past, start + tl.arange(0, TILE), width), 0)
        before += tl.sum(weights, 0)
        start += TILE
    if token == width:  # the two sums differed by rounding
        token = _first_with(row, width, top, TILE)
    tl.store(tokens + index, token)
    tl.store(logprobs + index, tl.load(row + token) - top - tl.log(total))
    tl.store(counts + index, count)


@triton.jit(do_not_specialize=["top_k"])
def _candidates(
    logits: tl.tensor,
    floors: tl.tensor,
    counts: tl.tensor,
    likeliest: tl.tensor,
    width: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * width
    top = largest(row, width, TILE)
    floor, count = _truncate(row, width, top, top_k, top_p, TILE)
    tl.store(floors + index, floor)
    tl.store(counts + index, count)
    tl.store(likeliest + index, _first_with(row, width, top, TILE))


@triton.jit
def _truncate(
    row: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The floor and the count of `Candidates`."""
    key, floor, count = _LOWEST_KEY, -float("inf"), width
    if top_k is not None:
        key, more, weight, _ = _bisect(row, width, top, key, count, top_k, False, TILE)
        floor, count = _logit_of(key), top_k
    if top_p is not None:
        if top_k is None:
            total = _total(row, width, top, floor, TILE)
        else:  # it has only as many of the ties at the floor as fill top_k
            total = weight + (top_k - more) * tl.exp(floor - top)
        key, more, weight, most = _bisect(row, width, top, key, count, top_p * total, True, TILE)
        floor = _logit_of(key)
        ties = tl.ceil((top_p * total - weight) / tl.exp(floor - top)).to(tl.int32)
        count = tl.minimum(more + tl.maximum(tl.minimum(ties, most - more), 1), count)
    return floor, count


@triton.jit
def _bisect(
    row: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    low: tl.tensor,
    from_low: tl.tensor,
    limit: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Find the smallest logit above which the tokens' number, or weight, is less than `limit`.

    It is known to have at least the key `low`, which `from_low` tokens reach. Each step moves one
    end to a logit of the row, and at least halves the range of keys. So there are at most 32.

    Returns:
        Its key, the number and the weight of the tokens above it, and how many tokens reach it.
    """
    high, more, weight = _key_of(top), 0, 0.0
    while low < high:
        middle = (low & high) + ((low ^ high) >> 1)  # their mean, without an overflow
        counts, weights = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.float32)
        below = tl.full((TILE,), _LOWEST_KEY, tl.int32)
        above = tl.full((TILE,), _HIGHEST_KEY, tl.int32)
        for start in range(0, width, TILE):
            tile = load_tile(row, start, width, TILE)
            keys = _key_of(tile)
            is_above = keys > middle
            counts += is_above.to(tl.int32)
            weights += tl.where(is_above, tl.exp(tile - top), 0.0)
            below = tl.where(is_above, below, tl.maximum(below, keys))
            above = tl.where(is_above, tl.minimum(above, keys), above)
        count, total = tl.sum(counts, 0), tl.sum(weights, 0)
        if (total if BY_WEIGHT else count) < limit:
            high, more, weight = tl.max(below, 0), count, total
        else:
            low, from_low = tl.min(above, 0), count
    return high, more, weight, from_low


@triton.jit
def _key_of(logits: tl.tensor) -> tl.tensor:
    """Integers that are ordered as the logits are. Both zeros have the key 0."""
    bits = logits.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & _HIGHEST_KEY), bits)


@triton.jit
def _logit_of(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)


@triton.jit
def _total(
    row: tl.tensor, width: tl.tensor, top: tl.tensor, floor: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    totals = tl.zeros((TILE,), tl.float32)
    for start in range(0, width, TILE):
        totals += weights_of(load_tile(row, start, width, TILE), top, floor)
    return tl.sum(totals, 0)


@triton.jit
def _first_with(
    row: tl.tensor, width: tl.tensor, logit: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The first token that has `logit`, or the last token if none has."""
    first = tl.full((TILE,), width - 1, tl.int32)
    for start in range(0, width, TILE):
        has_it = load_tile(row, start, width, TILE) == logit
        first = tl.where(has_it, tl.minimum(first, start + tl.arange(0, TILE)), first)
    return tl.min(first, 0)
