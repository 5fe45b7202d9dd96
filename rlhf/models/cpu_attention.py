"""A CPU's attention: our compiled kernel where it can be used, and else `tiled_attention`."""

from functools import lru_cache
from typing import TYPE_CHECKING

from torch import Tensor

from rlhf import cpu_kernels
from rlhf.cpu_kernels import attention as compiled
from rlhf.models import tiled_attention
from rlhf.models.tiled_attention import STOCK, Arithmetic

if TYPE_CHECKING:
    from rlhf.models.attention import AttentionParams, BlockTables, RowLengths


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: "RowLengths",
    params: "AttentionParams",
    how: Arithmetic = STOCK,
) -> Tensor:
    """See `rlhf.models.attention.packed_attention`. `how` is for `tiled_attention`."""
    if _is_for_compiled_kernel(q, params):
        return compiled.packed_attention(q, k, v, _packed_rows(rows), params.scale, params.window)
    return tiled_attention.packed_attention(q, k, v, rows, params, how)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: "BlockTables",
    params: "AttentionParams",
    how: Arithmetic = STOCK,
) -> Tensor:
    """See `rlhf.models.attention.paged_attention`."""
    if _is_for_compiled_kernel(q, params):
        return compiled.paged_attention(q, k, v, _paged_rows(tables), params.scale, params.window)
    return tiled_attention.paged_attention(q, k, v, tables, params, how)


def _is_for_compiled_kernel(q: Tensor, params: "AttentionParams") -> bool:
    return not params.softcap and cpu_kernels.can_take(q)


@lru_cache(maxsize=1)  # all layers of a pass have the same
def _packed_rows(rows: "RowLengths") -> compiled.PackedRows:
    return compiled.PackedRows(rows.lengths, rows.query_lengths)


@lru_cache(maxsize=1)
def _paged_rows(tables: "BlockTables") -> compiled.PagedRows:
    return compiled.PagedRows(tables.blocks, tables.lengths, tables.block_size)
