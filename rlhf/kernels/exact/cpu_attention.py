"""Exact attention on a CPU, in fp32, a tile of queries at a time.

Packed rows and the paged cache share one computation. A key that a query doesn't see gets a weight
of exactly 0, and adding 0 changes no sum. The matmuls have a fixed order, so the size of a tile
leaves no trace.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.kernels.backend import AttentionSpec, BlockTables, RowLengths
from rlhf.kernels.exact.cpu_elementwise import elementwise
from rlhf.kernels.exact.cpu_matmul import RUN_LENGTH, batched_matmul
from rlhf.kernels.padding import bias_for

_TILE_POSITIONS = 64  # of a row's queries
_MATMUL_ROWS = 4  # with fewer, a batched matmul takes a path that adds up in another order
_VECTOR = 16  # tiles have whole vectors of keys, so softmax adds a key in the same lane in all
_TILE_ELEMENTS = 2**20  # for each thread: few enough to stay in the processor's cache
_MOST_PADDING = 2**18  # elements of keys, which cost as much to read as one more tile does


@dataclass(frozen=True)
class _Tile:
    """G rows, each with Q queries and K keys. Padding repeats the nearest real token.

    Attributes:
        queries: [G, Q] indexes the queries.
        keys: [G, K] indexes the keys and values. A row's first is at a multiple of `RUN_LENGTH`.
        bias: [1, 1, Q, K] 0 where a query sees a key, and -inf elsewhere.
        real: [n] the places among the G × Q that are not padding. None if all are real.
    """

    queries: Tensor
    keys: Tensor
    bias: Tensor
    real: Tensor | None

    def without_padding(self, x: Tensor) -> Tensor:
        """From [G × Q, ...] to [n, ...]."""
        return x if self.real is None else x.index_select(0, self.real)


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, spec: AttentionSpec
) -> Tensor:
    """See `Backend.attention`. It has no backward pass."""
    out, key_heads = v.new_empty((*q.shape[:2], v.shape[2])), k.shape[1]
    for tile in rows.derive(_packed_tiles, spec.window, q.shape[1], k[0].numel()):
        keys, values = (_gather(x, tile.keys, key_heads) for x in (k, v))
        mixed = _attend(_gather(q, tile.queries, key_heads), keys, values, tile.bias, spec)
        by_head = mixed.to(out.dtype).view(len(tile.queries), q.shape[1], -1, v.shape[2])
        results = tile.without_padding(by_head.transpose(1, 2).flatten(0, 1))
        out.index_copy_(0, tile.without_padding(tile.queries.flatten()), results)
    return out


def paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, tables: BlockTables, spec: AttentionSpec
) -> Tensor:
    """The same bits for each row's last token."""
    (rows, heads, size), key_heads = q.shape, keys.shape[2]
    tiles, order = tables.derive(_paged_tiles, spec.window, key_heads, size)
    # The query heads that share a key head become one short sequence, so keys are read once.
    group, results = heads // key_heads, []
    folded = pad(q.float().reshape(rows, key_heads, group, size), (0, 0, 0, -group % _MATMUL_ROWS))
    for members, index, bias in tiles:
        k, v = (
            x.flatten(0, 2).index_select(0, index).float().unflatten(0, (-1, bias.shape[-1]))
            for x in (keys, values)
        )
        queries = folded if order is None else folded.index_select(0, members)
        mixed = _attend(queries.flatten(0, 1), k, v, bias, spec)
        results.append(mixed[:, :group].reshape(len(members), heads, -1))
    out = results[0] if order is None else torch.cat(results).index_select(0, order)
    return out.to(values.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, spec: AttentionSpec) -> Tensor:
    """`q` is [G × key heads, query heads of each × Q, D], and `bias` [G or 1, 1, Q, K]."""
    scores = batched_matmul(q * spec.scale, k.mT)
    if spec.softcap:
        scores = elementwise(torch.tanh, scores.div_(spec.softcap)).mul_(spec.softcap)
    scores.view(len(bias), -1, *bias.shape[2:]).add_(bias)
    return batched_matmul(torch.softmax(scores, -1, out=scores), v)


def _gather(x: Tensor, index: Tensor, key_heads: int) -> Tensor:
    """The tokens `index` [G, n] of `x`, as fp32 [G × key heads, heads of each × n, D]."""
    chosen = x.index_select(0, index.flatten()).view(*index.shape, *x.shape[1:]).transpose(1, 2)
    by_head = chosen.new_empty(chosen.shape, dtype=torch.float32).copy_(chosen)
    return by_head.view(index.shape[0] * key_heads, -1, x.shape[2])


def _packed_tiles(rows: RowLengths, window: int | None, heads: int, key_size: int) -> list[_Tile]:
    """A tile holds the queries that some rows have at the same positions."""
    lengths, counts = rows.lengths.numpy()[:, None], rows.query_lengths.numpy()[:, None]
    starts = lengths - counts  # the position of each row's first query
    first_key, first_query = lengths.cumsum(0) - lengths, counts.cumsum(0) - counts
    # Every tile's bias is a view of this one, whose queries are at the positions from `longest` on.
    last_keys = rows.longest + np.arange(_TILE_POSITIONS)[None]
    tiles, bias = [], bias_for(torch.from_numpy(last_keys), rows.longest + _TILE_POSITIONS, window)
    for low in range(0, rows.longest, _TILE_POSITIONS):
        high = low + _TILE_POSITIONS
        members = np.flatnonzero((starts < high) & (lengths > low))
        members = members[np.argsort(-lengths[members, 0], kind="stable")]
        begin = int(_first_key(np.array(low), window))
        size = _rows_in_a_tile((high - begin) * max(heads * _TILE_POSITIONS, key_size))
        for group in (members[first : first + size] for first in range(0, len(members), size)):
            end = min(high, _round_up(lengths[group].max()))
            start = max(low, int(starts[group].min()) // _VECTOR * _VECTOR)
            positions, shift = np.arange(start, end), rows.longest - start
            own = positions.clip(starts[group], lengths[group] - 1)
            keys = first_key[group] + np.minimum(np.arange(begin, end), lengths[group] - 1)
            is_real = own == positions
            tile = _Tile(
                torch.from_numpy(first_query[group] + own - starts[group]),
                torch.from_numpy(keys),
                bias[:, :, : end - start, begin + shift : end + shift],
                None if is_real.all() else torch.from_numpy(np.flatnonzero(is_real)),
            )
            tiles.append(tile)
    return tiles


def _paged_tiles(
    tables: BlockTables, window: int | None, key_heads: int, size: int
) -> tuple[list[tuple[Tensor, Tensor, Tensor]], Tensor | None]:
    """Tiles of G rows that have a similar number of keys, K.

    Returns:
        For each tile its rows [G], the index [G × key heads × K] of their keys among all the
        cache's vectors, and a bias [G, 1, 1, K]. Then the index that puts the tiles'
        results back in order, or None if one tile has all rows in their order.
    """
    blocks, last = tables.blocks.numpy(), tables.lengths.numpy()[:, None] - 1
    begin, block_size = _first_key(last, window), tables.block_size
    counts, tiles, groups = (last - begin)[:, 0] + 1, [], []
    waiting = np.argsort(-counts, kind="stable")
    while len(waiting):
        width = _round_up(counts[waiting[0]])
        wasted = (width - counts[waiting]).cumsum() * key_heads * size
        taken = min(_rows_in_a_tile(width * key_heads * size), (wasted <= _MOST_PADDING).sum())
        group, waiting = np.split(waiting, [max(taken, 1)])
        groups.append(group := np.sort(group))
        positions = np.minimum(begin[group] + np.arange(width), last[group])
        slots = blocks[group[:, None], positions // block_size] * block_size
        slots = slots + positions % block_size
        index = slots[:, None] * key_heads + np.arange(key_heads)[:, None]
        bias = bias_for(torch.from_numpy((last - begin)[group]), width, window)
        tiles.append((torch.from_numpy(group), torch.from_numpy(index.ravel()), bias))
    return tiles, torch.from_numpy(np.concatenate(groups).argsort()) if len(tiles) > 1 else None


def _first_key(positions: np.ndarray, window: int | None) -> np.ndarray:
    """Where the keys of queries at these positions begin: whole runs before the window are cut."""
    if window is None:
        return np.zeros_like(positions)
    return np.maximum(positions + 1 - window, 0) // RUN_LENGTH * RUN_LENGTH


def _rows_in_a_tile(elements_of_a_row: int) -> int:
    return max(_TILE_ELEMENTS * torch.get_num_threads() // elements_of_a_row, 1)


def _round_up(count: Any) -> int:
    return -(-int(count) // _VECTOR) * _VECTOR
