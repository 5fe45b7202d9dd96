"""Causal attention, for fp32 and the exact mode. One kernel serves packed rows and the paged cache.

A query goes through its row's keys in tiles that are counted from the row's first token, and keeps
a running softmax. A tile with no key that it may see leaves its sums exactly as they were. So its
result doesn't depend on which other queries share its program, or on where the keys are stored.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.backend import AttentionSpec, BlockTables, RowLengths
from rlhf.kernels.cuda.launch import dense, launch
from rlhf.kernels.cuda.tiles import dot, padded, scores_of

_UNLIMITED = 2**30  # more tokens than any row has


class Rows(NamedTuple):
    """Where the queries and keys of B rows lie. The queries are a row's last tokens."""

    query_bounds: Tensor  # [B + 1] where each row's queries start, and where the last ones end
    lengths: Tensor  # [B] the keys of each row
    first_slots: Tensor  # [B, W] where each block of a row's keys starts
    block_size: int
    most_queries: int
    is_causal: bool = True  # or else a query also sees the keys that follow it

    @classmethod
    def packed(cls, rows: RowLengths) -> "Rows":
        """A packed row is one long block."""
        starts, lengths = rows.cumulative[:-1, None], rows.cumulative.diff()
        return cls(rows.cumulative_queries, lengths, starts, _UNLIMITED, rows.most_queries)

    @classmethod
    def paged(cls, tables: BlockTables) -> "Rows":
        block_size = tables.block_size
        bounds = torch.arange(
            len(tables.blocks) + 1, dtype=torch.int32, device=tables.blocks.device
        )
        return cls(bounds, tables.lengths.int(), tables.blocks.int() * block_size, block_size, 1)


def attend(
    q: Tensor, k: Tensor, v: Tensor, rows: Rows, spec: AttentionSpec
) -> tuple[Tensor, Tensor]:
    """The output [queries, heads, D] in the dtype of `v`, and the logsumexp [heads, queries].

    `k` and `v` are [slots, key heads, D]. `q` and `k` may be fp32 while `v` has 16 bits.
    """
    (queries, heads, key_size), (_, key_heads, value_size) = q.shape, v.shape
    assert q.dtype == k.dtype and k.shape[1:] == (key_heads, key_size) and heads % key_heads == 0
    out = v.new_empty((queries, heads, value_size))
    logsumexp = v.new_empty((heads, queries), dtype=torch.float32)
    options = size_options(q, v)
    tiles_per_row = triton.cdiv(rows.most_queries * options["GROUP"], options["LINES"])
    launch(
        _attention,
        (len(rows.lengths) * tiles_per_row, key_heads),
        *map(dense, (q, k, v, out, logsumexp, rows.query_bounds, rows.lengths, rows.first_slots)),
        *(rows.first_slots.shape[1], rows.block_size, tiles_per_row, queries),
        *(sinks_argument(spec), *scoring_arguments(spec)),
        CAUSAL=rows.is_causal,
        **options,
    )
    return out, logsumexp


def size_options(q: Tensor, v: Tensor) -> dict[str, int]:
    """Up to a head size of 256, these tiles fit in 99 KiB of shared memory."""
    (_, heads, key_size), (_, key_heads, value_size) = q.shape, v.shape
    size = max(triton.next_power_of_2(max(key_size, value_size)), 64)
    lines, keys = (2**12 // size, 32) if q.dtype == torch.float32 else (64, 64)
    return {
        "KEY_HEADS": key_heads,
        "GROUP": heads // key_heads,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "LINES": max(lines, 16),
        "KEYS": keys if size <= 128 else keys // 2,
        "num_warps": 4,
        "num_stages": 2,
    }


def scoring_arguments(spec: AttentionSpec) -> tuple[int, float, float | None]:
    """The window, the scale and the soft cap, as the kernels take them."""
    softcap = float(spec.softcap) if spec.softcap else None
    return min(spec.window or _UNLIMITED, _UNLIMITED), float(spec.scale), softcap


def sinks_argument(spec: AttentionSpec) -> Tensor | None:
    return None if spec.sinks is None else dense(spec.sinks)


@triton.jit(do_not_specialize=["table_width", "block_size", "tiles_per_row", "queries", "window"])
def _attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    query_bounds: tl.tensor,
    lengths: tl.tensor,
    first_slots: tl.tensor,
    table_width: tl.tensor,
    block_size: tl.tensor,
    tiles_per_row: tl.tensor,
    queries: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CAUSAL: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    row, key_head = tl.program_id(0) // tiles_per_row, tl.program_id(1)
    first_line = tl.program_id(0) % tiles_per_row * LINES
    first_query = tl.load(query_bounds + row)
    count = tl.load(query_bounds + row + 1) - first_query
    if first_line >= count * GROUP:
        return
    token, head, is_line = lines_from(first_line, count, key_head, GROUP, LINES)
    vector = (first_query + token).to(tl.int64) * (KEY_HEADS * GROUP) + head
    query = load_vectors(q, vector, is_line, KEY_SIZE)

    earlier = tl.load(lengths + row) - count
    start, end = keys_seen_by(first_line, count, earlier, window, GROUP, LINES, KEYS)
    last_key = earlier + token
    if not CAUSAL:
        end = earlier + count
        last_key = tl.zeros_like(token) + end - 1
    top = tl.full((LINES,), -float("inf"), tl.float32)
    total = tl.zeros((LINES,), tl.float32)
    if sinks is not None:  # the running softmax starts from the sink
        top, total = tl.load(sinks + head).to(tl.float32), total + 1
    mixed = tl.zeros((LINES, padded(VALUE_SIZE)), tl.float32)
    for first_key in range(start, end, KEYS):
        key = first_key + tl.arange(0, KEYS)
        slot = tl.load(first_slots + row * table_width + key // block_size, key < end, 0)
        stored = (slot + key % block_size).to(tl.int64) * KEY_HEADS + key_head
        keys = load_vectors(k, stored, key < end, KEY_SIZE)
        scores = scores_of(dot(query, tl.trans(keys), None), scale, softcap)
        distance = (earlier + token)[:, None] - key[None, :]
        is_seen = (key[None, :] <= last_key[:, None]) & (distance < window)
        scores = tl.where(is_seen, scores, -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)  # no key was seen yet
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        values = load_vectors(v, stored, key < end, VALUE_SIZE)
        mixed = dot(weights.to(values.dtype), values, mixed * decay[:, None])

    store_vectors(out, vector, is_line, mixed / total[:, None], VALUE_SIZE)
    tl.store(logsumexp + head * queries + first_query + token, top + tl.log(total), is_line)


@triton.jit
def lines_from(
    first: tl.tensor,
    count: tl.tensor,
    key_head: tl.tensor,
    GROUP: tl.constexpr,
    LINES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's lines are a few of a row's `count` queries, each with the heads of one key head.

    Returns each line's token and head, and False for spare lines, which repeat the last token.
    """
    line = first + tl.arange(0, LINES)
    head = (key_head * GROUP + line % GROUP).to(tl.int64)
    return tl.minimum(line // GROUP, count - 1), head, line < count * GROUP


@triton.jit
def keys_seen_by(
    first_line: tl.tensor,
    count: tl.tensor,
    earlier: tl.tensor,
    window: tl.tensor,
    GROUP: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The range of a row's keys that a tile sees. `earlier` tokens come before its queries."""
    start = tl.maximum(earlier + first_line // GROUP + 1 - window, 0) // KEYS * KEYS
    return start, earlier + tl.minimum((first_line + LINES - 1) // GROUP + 1, count)


@triton.jit
def store_vectors(
    x: tl.tensor, index: tl.tensor, is_wanted: tl.tensor, vectors: tl.tensor, SIZE: tl.constexpr
) -> None:
    part = tl.arange(0, padded(SIZE))[None, :]
    tl.store(x + index[:, None] * SIZE + part, vectors, is_wanted[:, None] & (part < SIZE))


@triton.jit
def load_vectors(
    x: tl.tensor, index: tl.tensor, is_wanted: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """The vectors `index` of those in `x`, each of SIZE numbers, padded with zeros."""
    part = tl.arange(0, padded(SIZE))[None, :]
    return tl.load(x + index[:, None] * SIZE + part, is_wanted[:, None] & (part < SIZE), 0.0)
