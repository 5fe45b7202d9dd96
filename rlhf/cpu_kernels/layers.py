"""The kernels of layers.c, with their backward passes. Each computes in fp32, and rounds once."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlhf.cpu_kernels.library import DTYPES, library

_PART_ROWS = 64  # one thread adds up this many rows of a norm's gradient, however many threads run


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Over the last dimension of `x`, whose dtype the result has."""
    assert weight.shape == x.shape[-1:] and weight.is_contiguous()
    normalize = _Normalized.apply if torch.is_grad_enabled() else _normalize
    return normalize(x.contiguous(), weight, epsilon)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    """The rotary embedding of `x` [B, heads, tokens, D], by angles [B or 1, tokens, at most D]."""
    turn = _Rotated.apply if torch.is_grad_enabled() else _turn
    return turn(x, cos, sin, dtype)


def gated(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    """`activation(gate) * up`, with SiLU or with GELU's tanh form."""
    assert gate.shape == up.shape and gate.dtype == up.dtype
    return (_Gated.apply if torch.is_grad_enabled() else _gate)(gate, up, is_gelu)


def _normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    library().rms_norm(
        *(x.data_ptr(), DTYPES[x.dtype], weight.data_ptr(), DTYPES[weight.dtype]),
        *(out.data_ptr(), x.numel() // width, width, epsilon),
    )
    return out


class _Normalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _normalize(x, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), upstream = ctx.saved_tensors, upstream.contiguous()
        assert weight.shape == x.shape[-1:]  # ZeRO-3 has to have gathered it again
        rows, width, grad_x = x.shape[:-1].numel(), x.shape[-1], torch.empty_like(x)
        parts = x.new_zeros((-(-rows // _PART_ROWS), width), dtype=torch.float32)
        library().rms_norm_backward(
            *(x.data_ptr(), DTYPES[x.dtype], weight.data_ptr(), DTYPES[weight.dtype]),
            *(upstream.data_ptr(), grad_x.data_ptr(), parts.data_ptr(), _PART_ROWS),
            *(rows, width, ctx.epsilon),
        )
        return grad_x, parts.sum(0).to(weight.dtype), None


def _turn(
    x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, is_backward: bool = False
) -> Tensor:
    """The result lies in memory as [B, tokens, heads, D], which is how attention reads it."""
    (rows, heads, tokens, size), turned = x.shape, cos.shape[-1]
    if rows > 1:
        cos, sin = cos.expand(rows, -1, -1), sin.expand(rows, -1, -1)
    if rows > 1 or x.stride(3) != 1:
        x = x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)
    cos, sin = cos.contiguous(), sin.contiguous()
    assert cos.shape == sin.shape == (rows, tokens, turned) and cos.dtype == sin.dtype
    assert turned <= size and turned % 2 == 0
    out = x.new_empty_strided(x.shape, (tokens * heads * size, size, heads * size, 1), dtype=dtype)
    library().rotate(
        *(x.data_ptr(), DTYPES[x.dtype], x.stride(2), x.stride(1)),
        *(cos.data_ptr(), sin.data_ptr(), DTYPES[cos.dtype], out.data_ptr(), DTYPES[dtype]),
        *(rows * tokens, heads, size, turned, is_backward),
    )
    return out


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = x.dtype
        return _turn(x, cos, sin, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turn(upstream, cos, sin, ctx.dtype, is_backward=True), None, None, None


def _gate(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    out = gate.new_empty(gate.shape)
    _run_gate(library().gate, gate, up, is_gelu, out)
    return out


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = is_gelu
        return _gate(gate, up, is_gelu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        gradients = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _run_gate(library().gate_backward, gate, up, ctx.is_gelu, upstream.contiguous(), *gradients)
        return *gradients, None


def _run_gate(kernel: Any, gate: Tensor, up: Tensor, is_gelu: bool, *others: Tensor) -> None:
    width = gate.shape[-1]
    (gate, gate_stride), (up, up_stride) = _as_rows(gate, width), _as_rows(up, width)
    kernel(
        *(gate.data_ptr(), gate_stride, up.data_ptr(), up_stride, DTYPES[gate.dtype]),
        *map(Tensor.data_ptr, others),
        *(gate.numel() // width, width, is_gelu),
    )


def _as_rows(x: Tensor, width: int) -> tuple[Tensor, int]:
    """`x`, and the stride of its rows. Half of a wider tensor needs no copy."""
    if x.is_contiguous():
        return x, width
    x = x.reshape(-1, width)
    return (x, x.stride(0)) if x.stride(1) == 1 else (x.contiguous(), width)
