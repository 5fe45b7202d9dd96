"""A short causal convolution of each channel. Its state is the last inputs, [K - 1, channels]."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhf.kernels.formulas import ACTIVATIONS
from rlhf.kernels.recurrent.segments import Segments
from rlhf.precision.dtypes import at_least_fp32


@dataclass(frozen=True)
class Convolution:
    """It takes `x` [tokens, channels]."""

    weight: Tensor  # [channels, 1, K], the parameter itself
    bias: Tensor | None = None
    activation: str | None = None  # a key of `ACTIVATIONS`

    @property
    def history(self) -> int:
        return self.weight.shape[-1] - 1


class Windows:
    """Indices into the roots' initial states and the tokens, which lie end to end in that order.

    Attributes:
        taps: [K, tokens] the inputs that each token sees, its own last.
        finals: [S, K - 1] the last inputs of each segment.
    """

    def __init__(self, segments: Segments, history: int) -> None:
        first = len(segments.roots) * history
        previous = np.arange(first + segments.starts[-1]) - 1
        starts, parents = np.array(segments.starts) + first, np.array(segments.parents)
        previous[starts[:-1]] = starts[parents + 1] - 1
        previous[starts[segments.roots]] = np.arange(1, len(segments.roots) + 1) * history - 1
        taps = [np.arange(first, len(previous))]
        for _ in range(history):
            taps.insert(0, previous[taps[0]])
        self.taps = segments.place(np.stack(taps))
        self.finals = segments.place(np.stack(taps)[1:, starts[1:] - first - 1].T.copy())


def convolve(
    weight: Tensor, bias: Tensor | None, *taps: Tensor, activation: Callable[[Tensor], Tensor]
) -> Tensor:
    by_tap = weight[:, 0].T.to(at_least_fp32(weight.dtype)).contiguous()
    total = taps[0] * by_tap[0]
    for x, factor in zip(taps[1:], by_tap[1:], strict=True):
        total += x * factor
    return activation(total if bias is None else total + bias).to(taps[0].dtype)


def scan(
    spec: Convolution, x: Tensor, segments: Segments, initial: Tensor | None
) -> tuple[Tensor, Tensor]:
    windows = segments.derive(Windows, spec.history)
    if initial is None:
        initial = x.new_zeros(len(segments.roots), spec.history, x.shape[1])
    both = torch.cat([initial.flatten(0, 1), x])
    taps = [both.index_select(0, index) for index in windows.taps]
    activation = ACTIVATIONS.get(spec.activation or "", lambda x: x)
    return convolve(spec.weight, spec.bias, *taps, activation=activation), both[windows.finals]


def step(spec: Convolution, x: Tensor, state: Tensor) -> Tensor:
    both = torch.cat([state, x[:, None]], 1)
    state.copy_(both[:, 1:])
    activation = ACTIVATIONS.get(spec.activation or "", lambda x: x)
    return convolve(spec.weight, spec.bias, *both.unbind(1), activation=activation)
