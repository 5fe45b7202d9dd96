"""The Triton kernels of a gated MLP's `activation(gate) * up`."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.models.fused.usable import passes
from rlhf.models.kernel_checks import in_fp64, random_tensors, require_close
from rlhf.models.launch import dense, launch

_NAME = "the MLP's gate"
_TILE = 1024
# Both activations are x·sigmoid(z). For SiLU z is x, and for GELU's tanh form it is ax + bx³.
_A, _B = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)


def gated(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor | None:
    """None if the kernel fails its check."""
    if not passes(_NAME, _check, gate.device, gate.dtype, gate.shape[-1], is_gelu):
        return None
    return _Gated.apply(gate, up, is_gelu)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = is_gelu
        return _forward(gate, up, is_gelu)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return *_backward(gate, up, upstream, ctx.is_gelu), None


def _forward(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    out = gate.new_empty(gate.shape)
    _launch(_gate, gate, up, is_gelu, out)
    return out


def _backward(gate: Tensor, up: Tensor, upstream: Tensor, is_gelu: bool) -> tuple[Tensor, Tensor]:
    gradients = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _launch(_gate_backward, gate, up, is_gelu, dense(upstream), *gradients)
    return gradients


def _launch(kernel: Any, gate: Tensor, up: Tensor, is_gelu: bool, *others: Tensor) -> None:
    """`gate` and `up` may be halves of one tensor, so their rows need not touch."""
    width = gate.shape[-1]
    gate, up = (x.reshape(-1, width) for x in (gate, up))
    gate, up = (x if x.stride(1) == 1 else dense(x) for x in (gate, up))
    grid, sizes = (len(gate), triton.cdiv(width, _TILE)), (gate.stride(0), up.stride(0), width)
    launch(kernel, grid, gate, up, *others, *sizes, GELU=is_gelu, TILE=_TILE)


def _check(device: torch.device, dtype: torch.dtype, width: int, is_gelu: bool) -> None:
    gate, up, upstream = random_tensors(device, dtype, *[(3, width)] * 3)
    x = in_fp64(gate.mul_(3))
    a, b = (_A.value, _B.value) if is_gelu else (1, 0)
    sigmoid = (1 + np.tanh((a * x + b * x**3) / 2)) / 2
    slope = sigmoid + x * sigmoid * (1 - sigmoid) * (a + 3 * b * x**2)
    grad_gate, grad_up = _backward(gate, up, upstream, is_gelu)
    require_close(_NAME, _forward(gate, up, is_gelu), x * sigmoid * in_fp64(up))
    require_close(_NAME, grad_gate, in_fp64(upstream) * in_fp64(up) * slope)
    require_close(_NAME, grad_up, in_fp64(upstream) * x * sigmoid)


@triton.jit
def _sigmoid_of(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    z = x * (_A + _B * x * x) if GELU else x
    return 1 / (1 + tl.exp(-z))


@triton.jit
def _gate(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    GELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(gate + row * gate_stride + column, column < width).to(tl.float32)
    y = tl.load(up + row * up_stride + column, column < width).to(tl.float32)
    tl.store(out + row * width + column, x * _sigmoid_of(x, GELU) * y, column < width)


@triton.jit
def _gate_backward(
    gate: tl.tensor,
    up: tl.tensor,
    upstream: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    GELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(gate + row * gate_stride + column, column < width).to(tl.float32)
    y = tl.load(up + row * up_stride + column, column < width).to(tl.float32)
    place = row * width + column
    grad = tl.load(upstream + place, column < width).to(tl.float32)
    sigmoid = _sigmoid_of(x, GELU)
    inner_slope = _A + 3 * _B * x * x if GELU else 1.0
    slope = sigmoid + x * sigmoid * (1 - sigmoid) * inner_slope
    tl.store(grad_gate + place, grad * y * slope, column < width)
    tl.store(grad_up + place, grad * (x * sigmoid), column < width)
