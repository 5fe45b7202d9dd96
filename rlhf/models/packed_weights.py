"""While a CPU samples, keep the policy's weights in the layout that oneDNN multiplies fastest.

A decode step multiplies a few rows by every weight, and rearranging a weight takes as long as that
product. Layers that get the same input are joined into one product, and the head, whose result has
to be fp32, is cast once and not for every token. Our compiled product needs none of this.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.models.exact import cpu_products
from rlhf.models.linear import Product, is_large_linear, is_linear, product_of
from rlhf.models.policy import Policy
from rlhf.precision import products

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_MOST_ROWS = 512  # of a product. With more, packing saves next to nothing
_SHARE_OF_MEMORY = 1 / 6  # of all memory, not of what is free, so that a resumed run does the same


@contextmanager
def packed_weights(policy: Policy, ranks: int) -> Iterator[None]:
    """Inside this context the weights must be whole, must not change, and get no gradients."""
    body, head = policy.body, policy.module.get_output_embeddings()
    size = sum(x.numel() for x in policy.module.parameters()) * _operands(body.dtype).itemsize
    has_room = size * ranks <= _SHARE_OF_MEMORY * psutil.virtual_memory().total
    is_for_onednn = body.device.type == "cpu" and body.has_fast_paths and products.has_onednn()
    with ExitStack() as undo:
        if is_for_onednn and has_room and not products.prefers_compiled(head.weight):
            for layers in _groups(body.module):
                _pack(layers, body.is_exact, undo)
            if head.weight.numel() >= products.SMALLEST_ONEDNN_WEIGHT:
                product = _Joined([head.weight], None, torch.float32, body.is_exact)
                head.packed = partial(product, 0)
                undo.callback(setattr, head, "packed", None)
        yield


def _groups(body: nn.Module) -> Iterator[list[Any]]:
    """Every large linear layer once, together with those that get the same input."""
    joined = set()
    for parent in body.modules():
        for names in _SAME_INPUT:
            children = (getattr(parent, name, None) for name in names)
            layers: list[Any] = [getattr(x, "base_layer", x) for x in children]  # under LoRA
            if _can_join(layers):
                joined.update(layers)
                yield layers
    yield from ([x] for x in body.modules() if is_large_linear(x) and x not in joined)


def _can_join(layers: list[Any]) -> bool:
    if not all(isinstance(x, nn.Linear) and is_linear(x) for x in layers):
        return False
    is_alike = len({(x.in_features, x.bias is None) for x in layers}) == 1
    return is_alike and is_large_linear(layers[0])


def _pack(layers: list[Any], is_exact: bool, undo: ExitStack) -> None:
    for layer in layers:
        if not isinstance(layer.forward, Product):
            undo.callback(setattr, layer, "forward", layer.forward)
    weights = [x.weight.T if isinstance(x, Conv1D) else x.weight for x in layers]
    biases = None if layers[0].bias is None else [x.bias for x in layers]
    dtype = torch.float32 if product_of(layers[0]).fp32_result else weights[0].dtype
    joined = _Joined(weights, biases, dtype, is_exact)
    for index, product in enumerate(map(product_of, layers)):
        product.packed = partial(joined, index)
        undo.callback(setattr, product, "packed", None)


class _Joined:
    """The layers' products as one. The first layer to get an input computes all their results."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor] | None,
        dtype: torch.dtype,
        is_exact: bool,
    ) -> None:
        """`weights` are [N, K] each, and `dtype` is that of the results."""
        self._sizes, self._dtype = [len(x) for x in weights], dtype
        self._rounded, self._operands = weights[0].dtype, _operands(dtype)
        whole = (torch.cat(list(weights)) if len(weights) > 1 else weights[0]).detach()
        whole = whole.to(self._operands).contiguous()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(whole)
        self._bias = torch.cat(list(biases)).detach().to(self._operands) if biases else None
        layouts = tuple((x.shape, x.stride()) for x in weights)
        self._is_exact_for = partial(_is_exact, layouts, bool(biases), self._rounded, dtype)
        self._must_be_exact = is_exact
        self._input: Tensor | None = None
        self._results: dict[int, Tensor] = {}

    def __call__(self, index: int, x: Tensor) -> Tensor | None:
        """The result of layer number `index`. None if the layer has to compute it by itself."""
        if x is not self._input or index not in self._results:
            rows = x.shape[:-1].numel()
            if rows > _MOST_ROWS or torch.is_grad_enabled():
                return None
            if not self._must_be_exact:
                whole = self.multiply(x)
            else:
                padded = cpu_products.padded_count(rows)
                if not self._is_exact_for(padded, torch.get_num_threads()):
                    return None
                if padded == rows:
                    whole = self.multiply(x)
                else:
                    whole = self.multiply(cpu_products.pad_rows(x.reshape(rows, -1)))
                    whole = whole[:rows].view(*x.shape[:-1], -1)
            if len(self._sizes) == 1:
                return whole
            # Copies, since some models can't take views. torch's stub says that it returns nothing.
            parts: Any = torch.split_with_sizes_copy(whole, self._sizes, -1)  # type: ignore
            self._input, self._results = x, dict(enumerate(parts))
        return self._results.pop(index)

    def multiply(self, x: Tensor) -> Tensor:
        if x.dtype == self._rounded == self._operands:
            return products.onednn_linear(x, self._weight, self._bias)
        x = x.to(self._rounded).to(self._operands)
        return products.onednn_linear(x, self._weight, self._bias).to(self._dtype)


def _operands(result: torch.dtype) -> torch.dtype:
    return result if products.cpu_has_native(result) else torch.float32


@cache
def _is_exact(
    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...],
    has_bias: bool,
    weight_dtype: torch.dtype,
    dtype: torch.dtype,
    rows: int,
    threads: int,
) -> bool:
    """Whether packed weights give the exact kernel's bits. `threads` is only part of the key."""
    weights, biases, expected = [], [], []
    for shape, strides in layouts:
        x, weight, bias = cpu_products.revealing_operands(shape, weight_dtype)
        weights.append(torch.empty_strided(shape, strides, dtype=weight_dtype).copy_(weight))
        biases.append(bias)
        own_bias = bias if has_bias else None
        expected.append(cpu_products.matmul(x[:rows], weights[-1], own_bias, dtype))
    joined = _Joined(weights, biases if has_bias else None, dtype, is_exact=False)
    return torch.equal(joined.multiply(x[:rows]), torch.cat(expected, 1))
