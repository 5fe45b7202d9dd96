"""The norm, the rotary embedding and the gate, each written once as a pure function of tensors.

A formula runs eagerly, or fused by `torch.compile`, on any device. Its tensors have one row for
each token, apart from weights, which have one dimension. Its other arguments are keywords.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlhf.kernels import compiler
from rlhf.precision.dtypes import at_least_fp32

Formula = Callable[..., Tensor]
Elementwise = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]  # as `Backend.elementwise`

# An MLP gets `gated_activation` if its activation computes one of these, whatever it is called.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def rms_norm(x: Tensor, weight: Tensor, *, eps: float, dtype: torch.dtype) -> Tensor:
    wide = at_least_fp32(x.dtype)
    return functional.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps).to(dtype)


def gated_activation(gate: Tensor, up: Tensor, *, kind: str) -> Tensor:
    return ACTIVATIONS[kind](gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, dtype: torch.dtype) -> Tensor:
    """Pairs each component of the rotated part's first half with one of its second half."""
    size = cos.shape[-1]
    if size < x.shape[-1]:
        rotated = rotate(x[..., :size], cos, sin, dtype=dtype)
        return torch.cat([rotated, x[..., size:].to(dtype)], -1)
    x = x.to(at_least_fp32(x.dtype))
    first, second = x.chunk(2, -1)
    return (x * cos).add_(torch.cat([-second, first], -1).mul_(sin)).to(dtype)


class Runner:
    """Runs one model's formulas. For a backward pass it keeps only their inputs.

    Attributes:
        compiles_from: The fewest rows for which a formula runs compiled. None if none does.
    """

    def __init__(self) -> None:
        self.compiles_from: int | None = None

    def __call__(self, formula: Formula, *tensors: Tensor, **options: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return self._run(formula, *tensors, **options)
        forward = partial(self._run, formula, **options)
        return Recomputed.apply(forward, partial(self._gradients, formula, options), *tensors)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        if not torch.is_grad_enabled():
            return self._run(rotate, x, cos, sin, dtype=dtype)
        return _Rotation.apply(partial(self._run, rotate), x, cos, sin, dtype)

    def _run(self, formula: Formula, *tensors: Tensor, **options: Any) -> Tensor:
        if self._compiles(tensors[0]):
            return compiler.forward(formula, tensors, options)
        return formula(*tensors, **options)

    def _gradients(
        self, formula: Formula, options: dict[str, Any], upstream: Tensor, *tensors: Tensor
    ) -> Sequence[Tensor | None]:
        if self._compiles(upstream):
            return compiler.backward(formula, upstream, tensors, options)
        return _gradients_by_autograd(partial(formula, **options), upstream, *tensors)

    def _compiles(self, rows: Tensor) -> bool:
        return self.compiles_from is not None and rows.shape[0] >= self.compiles_from


def with_gradients_of(definition: Formula, kernel: Formula, *inputs: Tensor | None) -> Tensor:
    """`kernel(*inputs)`. The backward pass runs `definition(*inputs)`, and takes its gradients."""
    return Recomputed.apply(kernel, partial(_gradients_by_autograd, definition), *inputs)


def _gradients_by_autograd(
    function: Formula, upstream: Tensor, *inputs: Any
) -> Sequence[Tensor | None]:
    leaves = [x if x is None else x.detach().requires_grad_(x.requires_grad) for x in inputs]
    wanted = [x for x in leaves if x is not None and x.requires_grad]
    with torch.enable_grad():
        gradients = iter(torch.autograd.grad(function(*leaves), wanted, upstream))
    return [next(gradients) if x is not None and x.requires_grad else None for x in leaves]


class Recomputed(torch.autograd.Function):
    """It saves a parameter itself, and no copy, so that ZeRO-3 can free it and gather it again."""

    @staticmethod
    def forward(ctx: Any, forward: Formula, gradients: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.gradients = gradients
        # Models may change the result in place, which autograd forbids for a view.
        return forward(*inputs).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(upstream, *ctx.saved_tensors)


class _Rotation(torch.autograd.Function):
    """The gradient is the transposed rotation of the upstream one, so `x` need not be kept."""

    @staticmethod
    def forward(ctx: Any, run: Formula, x: Tensor, cos: Tensor, sin: Tensor, dtype: Any) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.run = partial(run, dtype=x.dtype)
        return run(x, cos, sin, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        transposed = -sin.roll(sin.shape[-1] // 2, -1)
        return None, ctx.run(upstream.contiguous(), cos, transposed), None, None, None
