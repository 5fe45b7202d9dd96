"""A decode step's attention on a CPU, whose host can read the rows' lengths at no cost."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rlhf.kernels.backend import AttentionSpec, BlockTables
from rlhf.kernels.padding import CachedRows, weights_of
from rlhf.precision.dtypes import at_least_fp32

_MOST_PADDING_BLOCKS = 64  # of a group: they cost as much as one more call does


def group_rows(
    tables: BlockTables, window: int | None, most_blocks: int
) -> tuple[list[CachedRows], Tensor | None]:
    """Groups of rows of similar length, and the index that puts their results back in order."""
    widths = -(-tables.lengths.numpy() // tables.block_size)
    waiting, members = np.argsort(-widths, kind="stable"), []
    while len(waiting):
        width = widths[waiting[0]]
        similar = ((width - widths[waiting]).cumsum() <= _MOST_PADDING_BLOCKS).sum()
        group, waiting = np.split(waiting, [max(min(similar, most_blocks // width), 1)])
        members.append((torch.from_numpy(group), int(width)))
    if len(members) == 1:
        return [CachedRows.of(tables, slice(None), members[0][1], window)], None
    order = torch.cat([rows for rows, _ in members]).argsort()
    return [CachedRows.of(tables, *group, window) for group in members], order


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: BlockTables,
    group: CachedRows,
    spec: AttentionSpec,
) -> Tensor:
    """Only the keys are copied. `embedding_bag` adds up the values where they lie, in fp32."""
    rows, key_heads, queries, size = q.shape
    vectors, bags = tables.derive(_indices, group, key_heads, queries)
    wide = at_least_fp32(q.dtype)
    k = keys.view(-1, size).index_select(0, vectors).view(rows, key_heads, -1, size)
    weights = weights_of(q.to(wide) @ k.to(wide).mT, group.bias, spec).to(values.dtype)
    table, weights = values.view(-1, values.shape[-1]), weights.view(bags.shape)
    return embedding_bag(bags, table, mode="sum", per_sample_weights=weights).view(*q.shape[:3], -1)


def _indices(
    tables: BlockTables, group: CachedRows, key_heads: int, queries: int
) -> tuple[Tensor, Tensor]:
    """Where the group's tokens lie among the cache's vectors: by key head, and by query head."""
    slots = group.blocks[:, None] * tables.block_size + torch.arange(tables.block_size)
    vectors = slots.view(len(group.bias), 1, -1) * key_heads + torch.arange(key_heads)[:, None]
    return vectors.flatten(), vectors.flatten(0, 1).repeat_interleave(queries, 0)
