"""A short causal convolution of each channel. Its state is the last inputs, [K - 1, channels]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
    weights = spec.weight[:, 0].T.to(at_least_fp32(spec.weight.dtype)).contiguous()
    total = taps[0] * weights[0]
    for x, weight in zip(taps[1:], weights[1:], strict=True):
        total += x * weight
    if spec.bias is not None:
        total += spec.bias
    return elementwise(ACTIVATIONS[spec.activation], total) if spec.activation else total


def convolve_row(spec: Convolution, x: Tensor, elementwise: Elementwise) -> Tensor:
    """As if all tokens were one row."""
    padded = pad(x.to(at_least_fp32(x.dtype)), (0, 0, spec.history, 0))
    taps = [padded[start : start + len(x)] for start in range(spec.history + 1)]
    return convolve(spec, taps, elementwise).to(x.dtype)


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


def step(spec: Convolution, x: Tensor, state: Tensor, elementwise: Elementwise) -> Tensor:
    both = torch.cat([state, x[:, None]], 1)
    state.copy_(both[:, 1:])
    return convolve(spec, both.unbind(1), elementwise).to(x.dtype)
