"""Sums along the rows of a matrix [M, K], and what is built on them: norms and softmax.

One program handles whole rows, a tile of columns at a time. The tile's shape depends only on K.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.cuda.launch import dense, launch

_TILE_ELEMENTS = 4096


def row_sum(x: Tensor) -> Tensor:
    """[M] in fp32."""
    out = x.new_empty(len(x), dtype=torch.float32)
    _launch(_sum, dense(x), out)
    return out


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _normalize(x, weight, None, eps, centered=False)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _normalize(x, weight, bias, eps, centered=True)


def softmax(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(_softmax, dense(x), out)
    return out


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool
) -> Tensor:
    out = x.new_empty(x.shape)
    parameters = (None if p is None else dense(p) for p in (weight, bias))
    _launch(_norm, dense(x), out, *parameters, float(eps), CENTERED=centered)
    return out


def _launch(kernel: Any, x: Tensor, *args: Any, **options: Any) -> None:
    rows, width = x.shape
    tile_columns = min(max(triton.next_power_of_2(width), 16), _TILE_ELEMENTS)
    tile_rows = _TILE_ELEMENTS // tile_columns
    options |= {"ROWS": tile_rows, "COLUMNS": tile_columns, "num_warps": 8}
    launch(kernel, (triton.cdiv(rows, tile_rows),), x, *args, rows, width, **options)


@triton.jit
def _own_rows(ROWS: tl.constexpr) -> tl.tensor:
    return (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def _load(
    x: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    fill: tl.constexpr,
) -> tl.tensor:
    """A tile in fp32, with `fill` after the last column, and zeros below the last row."""
    tile = tl.load(x + row * width + column, (row < rows) & (column < width), 0.0)
    return tl.where(column < width, tile.to(tl.float32), fill)


@triton.jit
def _store(
    out: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    tile: tl.tensor,
) -> None:
    tl.store(out + row * width + column, tile, (row < rows) & (column < width))


@triton.jit
def _totals(
    x: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    row, column = _own_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, width, COLUMNS):
        sums += _load(x, row, done + column, rows, width, 0.0)
    return tl.sum(sums, 1, keep_dims=True)


@triton.jit(do_not_specialize=["rows"])
def _sum(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = _own_rows(ROWS)
    tl.store(out + row, _totals(x, rows, width, ROWS, COLUMNS), row < rows)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = _own_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    mean = _totals(x, rows, width, ROWS, COLUMNS) / width if CENTERED else 0.0
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, width, COLUMNS):
        tile = _load(x, row, done + column, rows, width, 0.0) - mean
        squares += tl.where(done + column < width, tile * tile, 0.0)
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
    for done in range(0, width, COLUMNS):
        tile = (_load(x, row, done + column, rows, width, 0.0) - mean) * scale
        if weight is not None:
            tile *= tl.load(weight + done + column, done + column < width).to(tl.float32)
        if bias is not None:
            tile += tl.load(bias + done + column, done + column < width).to(tl.float32)
        _store(out, row, done + column, rows, width, tile)


@triton.jit(do_not_specialize=["rows"])
def _softmax(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = _own_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    largest = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
    for done in range(0, width, COLUMNS):
        largest = tl.maximum(largest, _load(x, row, done + column, rows, width, -float("inf")))
    top = tl.max(largest, 1, keep_dims=True)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, width, COLUMNS):
        sums += tl.exp(_load(x, row, done + column, rows, width, -float("inf")) - top)
    total = tl.sum(sums, 1, keep_dims=True)
    for done in range(0, width, COLUMNS):
        shifted = _load(x, row, done + column, rows, width, -float("inf")) - top
        _store(out, row, done + column, rows, width, tl.exp(shifted) / total)
