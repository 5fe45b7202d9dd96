"""During a rollout, multiply by copies of the weights in the layout that the backend likes best.

Layers that get the same input are joined into one matmul.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.engine.fp32_weights import COPY
from rlhf.kernels.backend import Backend
from rlhf.models.install.changes import Changes
from rlhf.models.install.layers import has_fp32_result, is_linear

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_SMALLEST_WEIGHT = 2**15  # elements: packing a smaller one doesn't pay


@contextmanager
def packed_weights(body: nn.Module, head: Any, backend: Backend, ranks: int) -> Iterator[None]:
    """Inside this context the weights must be whole, must not change, and get no gradients."""
    elements = sum(x.numel() for x in {*body.parameters(), head.weight})
    with Changes() as changes:
        if backend.can_pack(elements * ranks):
            for layers in _groups(body, backend.joins_layers):
                joined = _Joined(layers, backend)
                for index, layer in enumerate(layers):
                    changes.set(layer, "forward", partial(joined.result_of, index))
            if head.weight.numel() >= _SMALLEST_WEIGHT:
                changes.set(head, "packed", backend.pack(head.weight.detach(), None, torch.float32))
        yield


def _groups(body: nn.Module, may_join: bool) -> Iterator[list[Any]]:
    """Every large linear layer once, together with those that get the same input."""
    joined = set()
    for parent in body.modules() if may_join else ():
        for names in _SAME_INPUT:
            children = (getattr(parent, name, None) for name in names)
            layers: list[Any] = [getattr(x, "base_layer", x) for x in children]  # under LoRA
            if _can_join(layers):
                joined.update(layers)
                yield layers
    yield from ([x] for x in body.modules() if _is_large(x) and x not in joined)


def _can_join(layers: list[Any]) -> bool:
    if not all(isinstance(x, nn.Linear) and is_linear(x) for x in layers):
        return False
    return len({(x.in_features, x.bias is None) for x in layers}) == 1 and _is_large(layers[0])


def _is_large(module: Any) -> bool:
    is_plain = is_linear(module) and not hasattr(module, f"weight{COPY}")
    return is_plain and module.weight.numel() >= _SMALLEST_WEIGHT


class _Joined:
    """The layers' matmuls as one. The first layer to get an input computes all their results."""

    def __init__(self, layers: Sequence[Any], backend: Backend) -> None:
        weights = [x.weight.T if isinstance(x, Conv1D) else x.weight for x in layers]
        weight = (torch.cat(weights) if len(layers) > 1 else weights[0]).detach()
        bias = None if layers[0].bias is None else torch.cat([x.bias for x in layers]).detach()
        dtype = torch.float32 if has_fp32_result(layers[0]) else weight.dtype
        self._linear, self._input_dtype = backend.pack(weight, bias, dtype), weight.dtype
        self._sizes = [len(x) for x in weights]
        self._input: Tensor | None = None
        self._results: dict[int, Tensor] = {}

    def result_of(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._results:
            whole = self._linear(x if x.dtype == self._input_dtype else x.to(self._input_dtype))
            if len(self._sizes) == 1:
                return whole
            # Copies, since some models can't take views. torch's stub says that it returns nothing.
            parts: Any = torch.split_with_sizes_copy(whole, self._sizes, -1)  # type: ignore
            self._input, self._results = x, dict(enumerate(parts))
        result = self._results.pop(index)
        if not self._results:
            self._input = None  # or every layer would keep its input of a prefill pass
        return result
