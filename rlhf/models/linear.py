"""Change how a linear layer multiplies, while it keeps its class and its parameters."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.models.weights import full_shape
from rlhf.precision import products

# Takes x [M, K], a weight [N, K] of the same dtype, a bias [N] or None, and the result's dtype.
# Gives [M, N], and needs no backward pass.
Matmul = Callable[[Tensor, Tensor, Tensor | None, torch.dtype], Tensor]
# A layer's result from the weights that were packed for a rollout, or None if they can't give it.
PackedProduct = Callable[[Tensor], Tensor | None]


class Product:
    """Stands in for the `forward` of a linear layer.

    Attributes:
        fp32_result: Whether the result is left in fp32, and not rounded to the weight's dtype.
        matmul: The kernel of the forward pass. The backward pass always uses the fastest.
        packed: Takes the place of `matmul` while a CPU samples.
    """

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self.fp32_result = False
        self.matmul: Matmul = products.fastest_matmul
        self.packed: PackedProduct | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed and (result := self.packed(x)) is not None:
            return result
        weight, bias = self._layer.weight, self._layer.bias
        dtype = torch.float32 if self.fp32_result else weight.dtype
        is_transposed = isinstance(self._layer, Conv1D)
        return linear(x.to(weight.dtype), weight, bias, self.matmul, dtype, is_transposed)


def is_linear(module: nn.Module) -> bool:
    """False for a subclass with a `forward` of its own, which may compute something else."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def product_of(layer: nn.Module) -> Product:
    """The `Product` of a layer that `is_linear`. The first call puts it in place."""
    if not isinstance(layer.forward, Product):
        layer.forward = Product(layer)
    return layer.forward


def use_fastest_cpu_products(body: nn.Module) -> None:
    """For a model on a CPU. Without our kernel, torch's choice for 16 bits is the best already."""
    weight = next(body.parameters())
    is_for_onednn = weight.dtype == torch.float32 and products.prefers_onednn(is_thin=True)
    if is_for_onednn or products.prefers_compiled(weight):
        for layer in filter(is_large_linear, body.modules()):
            product_of(layer)


def is_large_linear(module: nn.Module) -> bool:
    if not is_linear(module):
        return False
    return math.prod(full_shape(module.get_parameter("weight"))) >= products.SMALLEST_ONEDNN_WEIGHT


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    matmul: Matmul,
    dtype: torch.dtype,
    is_transposed: bool = False,
) -> Tensor:
    """From [..., K] to [..., N] in `dtype`. `weight` is [N, K], or [K, N] if `is_transposed`."""
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, matmul, dtype, is_transposed)
    flat = matmul(x.reshape(-1, x.shape[-1]), weight.T if is_transposed else weight, bias, dtype)
    return flat.view(*x.shape[:-1], flat.shape[-1])


class _Linear(torch.autograd.Function):
    """It saves the parameter itself. A saved view would keep ZeRO-3 from freeing the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.is_transposed = rest[-1]
        # Models may change the result in place, which autograd forbids for a view.
        return linear(x, weight, *rest).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = upstream.reshape(-1, upstream.shape[-1]).to(weight.dtype)
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = products.matmul(grad, weight.T if ctx.is_transposed else weight)
            grad_x = grad_x.view(*upstream.shape[:-1], grad_x.shape[-1])
        if ctx.needs_input_grad[1]:
            x = x.reshape(-1, x.shape[-1])
            grad_weight = products.matmul(*(x.T, grad) if ctx.is_transposed else (grad.T, x))
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0)
        return grad_x, grad_weight, grad_bias, None, None, None
