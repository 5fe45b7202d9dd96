"""The Triton kernels of the RMS norm. They compute in fp32, and round once."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.models.fused.usable import passes
from rlhf.models.kernel_checks import in_fp64, random_tensors, require_close
from rlhf.models.launch import dense, launch

_NAME = "RMS norm"
_TILE = 2048  # numbers in a program: a whole row, or several short ones
_WIDEST = 16384  # a longer row doesn't fit in a program's registers
_TILES_IN_A_PART = 16  # one program adds up the weight's gradient over this many


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor | None:
    """Over the last dimension, with a result in `dtype`. None if the kernel can't be used."""
    variant = (x.dtype, weight.dtype, dtype, x.shape[-1])
    if x.shape[-1] > _WIDEST or not passes(_NAME, _check, x.device, *variant):
        return None
    normalize = _Normalized.apply if torch.is_grad_enabled() else _forward
    return normalize(dense(x), weight, epsilon, dtype)


class _Normalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _forward(x, weight, epsilon, dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        assert weight.shape == x.shape[-1:]  # ZeRO-3 has to have gathered it again
        return *_backward(x, weight, upstream, ctx.epsilon), None, None


def _forward(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    out, rows, tile = x.new_empty(x.shape, dtype=dtype), x.shape[:-1].numel(), _tile(x)
    grid = (triton.cdiv(rows, tile["ROWS"]),)
    launch(_rms_norm, grid, x, dense(weight), out, rows, float(epsilon), **tile)
    return out


def _backward(x: Tensor, weight: Tensor, upstream: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    grad_x, rows, tile = x.new_empty(x.shape), x.shape[:-1].numel(), _tile(x)
    count = triton.cdiv(rows, tile["ROWS"] * _TILES_IN_A_PART)
    parts = x.new_empty((count, len(weight)), dtype=torch.float32)
    tensors = (x, dense(weight), dense(upstream), grad_x, parts)
    launch(
        _rms_norm_backward, (count,), *tensors, rows, float(epsilon), TILES=_TILES_IN_A_PART, **tile
    )
    return grad_x, parts.sum(0).to(weight.dtype)


def _tile(x: Tensor) -> dict[str, int]:
    columns = triton.next_power_of_2(x.shape[-1])
    sizes = {"WIDTH": x.shape[-1], "ROWS": max(_TILE // columns, 1), "COLUMNS": columns}
    return sizes | {"num_warps": 8 if columns <= 4096 else 16}


def _check(
    device: torch.device,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    result_dtype: torch.dtype,
    width: int,
) -> None:
    (x,) = random_tensors(device, dtype, (3, width))
    (weight,) = random_tensors(device, weight_dtype, (width,), seed=1)
    (upstream,) = random_tensors(device, result_dtype, (3, width), seed=2)
    grad_x, grad_weight = _backward(x, weight, upstream, 0.1)

    scale = 1 / np.sqrt(np.square(in_fp64(x)).mean(1, keepdims=True) + 0.1)
    unit, weighted = in_fp64(x) * scale, in_fp64(upstream) * in_fp64(weight)
    along = (weighted * unit).mean(1, keepdims=True)
    require_close(_NAME, _forward(x, weight, 0.1, result_dtype), unit * in_fp64(weight))
    require_close(_NAME, grad_x, scale * (weighted - unit * along))
    require_close(_NAME, grad_weight, (in_fp64(upstream) * unit).sum(0))


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place, is_inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(x + place, is_inside, 0.0).to(tl.float32)
    weights = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + place, values * _scale_of(values, epsilon, WIDTH) * weights, is_inside)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    x: tl.tensor,
    weight: tl.tensor,
    upstream: tl.tensor,
    grad_x: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    TILES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    part, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    weights = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        row = (part * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        place, is_inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        values = tl.load(x + place, is_inside, 0.0).to(tl.float32)
        grad = tl.load(upstream + place, is_inside, 0.0).to(tl.float32)
        scale = tl.where(row < rows, _scale_of(values, epsilon, WIDTH), 0.0)
        unit, weighted = values * scale, grad * weights
        along = tl.sum(weighted * unit, 1, keep_dims=True) / WIDTH
        tl.store(grad_x + place, scale * (weighted - unit * along), is_inside)
        grad_weight += grad * unit
    tl.store(parts + part * WIDTH + column, tl.sum(grad_weight, 0, keep_dims=True), column < WIDTH)


@triton.jit
def _scale_of(values: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
