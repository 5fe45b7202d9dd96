"""The head's log-probs and entropies in one kernel, and the logits' gradient in another.

Neither makes a second fp32 copy of the logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.cuda.launch import dense, launch
from rlhf.kernels.cuda.tiles import load_tile, weights_of

_OPTIONS = {"TILE": 4096, "num_warps": 8}
_BELOW_ANY_LOGIT = tl.constexpr(-1e30)  # and finite, so that differences from it are too


class FusedDistribution:
    """A `Distribution` of `logits` [n, V], without those that lie below their row's floor."""

    def __init__(self, logits: Tensor, ids: Tensor, floors: Tensor | None) -> None:
        self._inputs = (dense(logits), dense(ids), None if floors is None else dense(floors))
        # For each row: the target's log-prob, the entropy, the top logit, and the weights' log-sum.
        self._summary = logits.new_empty((len(logits), 4))
        width = logits.shape[1]
        launch(_summarize, (len(logits),), *self._inputs, self._summary, width, **_OPTIONS)
        self.target_logprobs = self._summary[:, 0]

    def entropy(self) -> Tensor:
        return self._summary[:, 1]

    def gradient(
        self,
        grad_logprob: Tensor,
        grad_entropy: Tensor | None,
        scale: float,
        cap: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        logits = self._inputs[0]
        out = logits if dtype == torch.float32 else torch.empty_like(logits, dtype=dtype)
        grad_entropy = torch.zeros_like(grad_logprob) if grad_entropy is None else grad_entropy
        launch(
            _logit_gradient,
            (len(logits), triton.cdiv(logits.shape[1], _OPTIONS["TILE"])),
            *(*self._inputs, self._summary, dense(grad_logprob), dense(grad_entropy), out),
            *(logits.shape[1], float(scale), None if cap is None else float(cap)),
            **_OPTIONS,
        )
        return out


@triton.jit
def _summarize(
    logits: tl.tensor,
    ids: tl.tensor,
    floors: tl.tensor,
    summary: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * width
    floor = -float("inf") if floors is None else tl.load(floors + index)
    # The row is read once. Each place in the tile has sums of its own, under its top logit so far.
    tops = tl.full((TILE,), _BELOW_ANY_LOGIT, tl.float32)
    totals, moments = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for start in range(0, width, TILE):
        tile = load_tile(row, start, width, TILE)
        new_tops = tl.maximum(tops, tile)
        totals, moments = _under_a_higher_top(totals, moments, tops - new_tops)
        tops, weights = new_tops, weights_of(tile, new_tops, floor)
        totals += weights
        moments += tl.where(weights == 0, 0.0, weights * (tile - tops))
    top = tl.max(tops, 0)
    totals, moments = _under_a_higher_top(totals, moments, tops - top)
    total, target = tl.sum(totals, 0), tl.load(ids + index)
    own = tl.load(row + target, (target >= 0) & (target < width), float("nan"))
    tl.store(summary + 4 * index, own - top - tl.log(total))
    tl.store(summary + 4 * index + 1, tl.log(total) - tl.sum(moments, 0) / total)
    tl.store(summary + 4 * index + 2, top)
    tl.store(summary + 4 * index + 3, tl.log(total))


@triton.jit
def _under_a_higher_top(totals: tl.tensor, moments: tl.tensor, shift: tl.tensor) -> tl.tuple:
    """The sums of exp(x) and of x·exp(x), once every x has moved by `shift`."""
    decay = tl.exp(shift)
    return totals * decay, moments * decay + totals * (shift * decay)


@triton.jit
def _logit_gradient(
    logits: tl.tensor,
    ids: tl.tensor,
    floors: tl.tensor,
    summary: tl.tensor,
    grad_logprob: tl.tensor,
    grad_entropy: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    index, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    tile, column = load_tile(logits + index * width, start, width, TILE), start + tl.arange(0, TILE)
    floor = -float("inf") if floors is None else tl.load(floors + index)
    logprobs = tile - tl.load(summary + 4 * index + 2) - tl.load(summary + 4 * index + 3)
    probs = tl.where(tile < floor, 0.0, tl.exp(logprobs))
    # d log p(y) / dz = onehot(y) - p, and dH / dz = -p·(log p + H).
    excess = tl.where(probs == 0, 0.0, logprobs + tl.load(summary + 4 * index + 1))
    onehot = tl.where(column == tl.load(ids + index), 1.0, 0.0)
    grad = tl.load(grad_logprob + index) * (onehot - probs)
    grad -= tl.load(grad_entropy + index) * probs * excess
    if cap is not None:
        grad *= 1 - (tile / cap) * (tile / cap)
    tl.store(out + index * width + column, grad * scale, column < width)
