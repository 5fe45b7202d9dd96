"""Matmuls. One program computes a whole tile of the result, from first term to last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.cuda.launch import dense, launch

# Both fit the 99 KiB of shared memory that the smallest cards since Ampere give a program.
_16_BIT_TILES = {"ROWS": 64, "COLUMNS": 128, "DEPTH": 64, "num_warps": 4, "num_stages": 4}
_FP32_TILES = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 16, "num_warps": 4, "num_stages": 3}


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x` [M, K] times the transpose of `weight` [N, K], plus `bias` [N], rounded once."""
    return _multiply(x, weight[None], None if bias is None else dense(bias), None, dtype)


def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The rows `ends[e - 1]:ends[e]` of `x` [M, K] use expert e of `weights` [E, N, K].

    As with torch's `grouped_mm`, the result's rows after the last end are left unset.
    """
    return _multiply(x, weights, None, dense(ends), x.dtype)


def _multiply(
    x: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor | None, dtype: torch.dtype
) -> Tensor:
    rows, (groups, columns, depth) = len(x), weights.shape
    assert x.shape == (rows, depth) and x.dtype == weights.dtype
    if weights.is_contiguous():
        weights, strides = dense(weights), (depth, 1)
    else:  # stored the other way round, as in GPT-2
        weights, strides = dense(weights.mT), (1, columns)
    out = x.new_empty((rows, columns), dtype=dtype)
    tiles = _FP32_TILES if x.dtype == torch.float32 else _16_BIT_TILES
    # Each group may end in a tile that is partly empty. The host can't know without waiting.
    row_tiles = min(triton.cdiv(rows, tiles["ROWS"]) + groups - 1, rows)
    grid = (row_tiles * triton.cdiv(columns, tiles["COLUMNS"]),)
    tensors = (dense(x), weights, bias, ends, out)
    launch(_matmul, grid, *tensors, rows, columns, depth, *strides, GROUPS=groups, **tiles)
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row_tile, column_tile = _own_tile(tl.cdiv(columns, COLUMNS))
    first_row, end_row = row_tile * ROWS, rows
    if ends is not None:
        group, first_row, end_row = _group_of_tile(row_tile, ends, GROUPS, ROWS)
        if group == GROUPS:
            return
        weights += group.to(tl.int64) * depth * columns
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (column_tile * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    is_row, is_column, term = row < end_row, column < columns, tl.arange(0, DEPTH)
    x_tile = x + row * depth + term[None, :]
    weight_tile = weights + column * column_stride + term[:, None] * depth_stride
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, depth, DEPTH):
        is_term = term < depth - done
        a = tl.load(x_tile, is_row & is_term[None, :], 0.0)
        b = tl.load(weight_tile, is_column & is_term[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        x_tile += DEPTH
        weight_tile += DEPTH * depth_stride
    if bias is not None:
        total += tl.load(bias + column, is_column).to(tl.float32)
    tl.store(out + row * columns + column, total, is_row & is_column)


@triton.jit
def _own_tile(column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Programs go through the result in bands of 16 row tiles, whose factors then stay cached."""
    band_start = tl.program_id(0) // (16 * column_tiles) * 16
    height = tl.minimum(tl.num_programs(0) // column_tiles - band_start, 16)
    place = tl.program_id(0) - band_start * column_tiles
    return band_start + place % height, place // height


@triton.jit
def _group_of_tile(
    tile: tl.tensor, ends: tl.tensor, GROUPS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row tile's group (GROUPS for a spare tile), its first row, and where the group ends."""
    group = tl.arange(0, triton.next_power_of_2(GROUPS))
    is_group = group < GROUPS
    end = tl.load(ends + group, is_group, 0)
    start = tl.load(ends + group - 1, is_group & (group > 0), 0)
    tiles = tl.cdiv(end - start, ROWS)
    tiles_so_far = tl.cumsum(tiles, 0)
    own = tl.sum((is_group & (tiles_so_far <= tile)).to(tl.int32), 0)
    first_row = start + (tile - (tiles_so_far - tiles)) * ROWS
    is_own = group == own
    return own, tl.sum(tl.where(is_own, first_row, 0), 0), tl.sum(tl.where(is_own, end, 0), 0)
