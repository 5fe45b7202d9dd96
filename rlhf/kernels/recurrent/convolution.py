"""A short causal convolution of each channel. Its state is the last inputs, [K - 1, channels]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.kernels.formulas import ACTIVATIONS, Elementwise
from rlhf.kernels.recurrent.segments import Segments
from rlhf.precision.dtypes import at_least_fp32


@dataclass(frozen=True)
class Convolution:
    """It takes `x` [tokens, channels]."""

    weight: Tensor  # [channels, 1, K], the parameter itself. K is at least 2
    bias: Tensor | None = None
    activation: str | None = None  # a key of `ACTIVATIONS`

    @property
    def history(self) -> int:
        return self.weight.shape[-1] - 1


class Windows:
    """The inputs that the first tokens of each segment see, which may lie anywhere.

    Attributes:
        heads: [n] the first K - 1 tokens of each segment.
        taps: [K, n] the inputs that each of them sees, its own last.
        finals: [S, K - 1] the last inputs of each segment.
        tokens: The tokens among those inputs. `taps` and `finals` index the roots' initial states,
            end to end, followed by these tokens.
    """

    def __init__(self, segments: Segments, history: int) -> None:
        first, starts = len(segments.roots) * history, np.array(segments.starts)
        previous = np.arange(first + starts[-1]) - 1
        previous[first + starts[:-1]] = first + starts[np.array(segments.parents) + 1] - 1
        previous[first + starts[segments.roots]] = np.arange(history - 1, first, history)
        offsets = np.arange(starts[-1]) - starts[:-1].repeat(segments.lengths)
        heads = np.flatnonzero(offsets < history)
        seen = [first + np.concatenate([heads, starts[1:] - 1])]
        for _ in range(history):
            seen.insert(0, previous[seen[0]])
        used = np.union1d(np.arange(first), seen)
        taps, finals = np.split(np.searchsorted(used, seen), [len(heads)], axis=1)
        self.heads, self.tokens = segments.place(heads), segments.place(used[first:] - first)
        self.taps, self.finals = segments.place(taps.copy()), segments.place(finals[1:].T.copy())


def convolve(spec: Convolution, taps: Sequence[Tensor], elementwise: Elementwise) -> Tensor:
    """From the K inputs [tokens, channels] that each token sees. The result is at least fp32."""
    weights = _weights_by_tap(spec)
    total = taps[0] * weights[0]
    for x, weight in zip(taps[1:], weights[1:], strict=True):
        total += x * weight
    if spec.bias is not None:
        total += spec.bias
    return elementwise(ACTIVATIONS[spec.activation], total) if spec.activation else total


def convolve_row(spec: Convolution, x: Tensor, elementwise: Elementwise) -> Tensor:
    """As if all tokens were one row. It rounds as `step` does."""
    padded = pad(x.to(at_least_fp32(x.dtype)), (0, 0, spec.history, 0))
    taps = [padded[start : start + len(x)] for start in range(spec.history + 1)]
    return convolve(spec, taps, elementwise).to(x.dtype)


def convolve_row_in_place(spec: Convolution, x: Tensor) -> Tensor:
    """The same in fewer passes over memory, forward and backward together."""
    total = _ShiftedSum.apply(x, _weights_by_tap(spec))
    total = total if spec.bias is None else total + spec.bias
    return (ACTIVATIONS[spec.activation](total) if spec.activation else total).to(x.dtype)


class _ShiftedSum(torch.autograd.Function):
    """Autograd would make a tensor of zeros for each shifted view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, weights)
        total = x * weights[-1]
        for shift in range(1, len(weights)):
            total[shift:].addcmul_(x[:-shift], weights[-1 - shift])
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        x, weights = ctx.saved_tensors
        of_x, of_weights = upstream * weights[-1], [(upstream * x).sum(0)]
        for shift in range(1, len(weights)):
            of_x[:-shift].addcmul_(upstream[shift:], weights[-1 - shift])
            of_weights.insert(0, (upstream[shift:] * x[:-shift]).sum(0))
        return of_x, torch.stack(of_weights)


def _weights_by_tap(spec: Convolution) -> Tensor:
    """[K, channels], at least in fp32."""
    return spec.weight[:, 0].T.to(at_least_fp32(spec.weight.dtype)).contiguous()


def scan(
    spec: Convolution,
    x: Tensor,
    segments: Segments,
    initial: Tensor | None,
    as_one_row: Callable[[Convolution, Tensor], Tensor],
    elementwise: Elementwise,
) -> tuple[Tensor, Tensor]:
    """`as_one_row` is right for all but the first tokens of a segment, which are computed again."""
    windows = segments.derive(Windows, spec.history)
    if initial is None:
        initial = x.new_zeros(len(segments.roots), spec.history, x.shape[1])
    seen = torch.cat([initial.flatten(0, 1), x.index_select(0, windows.tokens)])
    wide = seen.to(at_least_fp32(x.dtype))
    heads = convolve(spec, [wide.index_select(0, tap) for tap in windows.taps], elementwise)
    out = as_one_row(spec, x).index_copy(0, windows.heads, heads.to(x.dtype))
    return out, seen[windows.finals]


def step(
    spec: Convolution, x: Tensor, state: Tensor, slots: Tensor, elementwise: Elementwise
) -> Tensor:
    both = torch.cat([state.index_select(0, slots), x[:, None]], 1)
    state.index_copy_(0, slots, both[:, 1:])
    return convolve(spec, both.unbind(1), elementwise).to(x.dtype)
