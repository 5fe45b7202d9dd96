"""A decode step's attention in one Triton kernel, which also stores the new keys and values.

A program has one row and one key head, with all the query heads that share it, so the cache is read
once. If that makes too few programs to fill the GPU, each row's tokens are split between several,
and a second kernel merges their results (flash-decoding).
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.backend import AttentionSpec, BlockTables
from rlhf.kernels.cuda.attention import scoring_arguments, sinks_argument
from rlhf.kernels.cuda.launch import dense, launch
from rlhf.kernels.cuda.tiles import dot, padded, scores_of

_MOST_SPLITS = 16
_PROGRAMS_ON_A_PROCESSOR = 4  # fewer leave it waiting for memory
_LEAST_SPLIT = 256  # tokens: for fewer, merging costs more than splitting saves
_TILE_BYTES = 2**14  # of keys. A few such tiles, with their values, fit in 99 KiB of shared memory


def store_and_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stored: list[Tensor],
    tables: BlockTables,
    spec: AttentionSpec,
    splits: int | None = None,
) -> Tensor:
    """See `Backend.decode_attention`. `q`, `k` and `v` may be parts of one layer's output.

    Args:
        splits: The programs for each row and key head. By default, as many as fill the GPU.
    """
    (rows, heads, key_size), (_, key_heads, value_size) = q.shape, v.shape
    q, k, v = (x if x.stride(2) == 1 else dense(x) for x in (q, k, v))
    (window, scale, softcap), width = scoring_arguments(spec), tables.blocks.shape[1]
    splits = splits or _splits(q.device, rows * key_heads, min(width * tables.block_size, window))
    out, parts = v.new_empty((rows, heads, value_size)), None
    if splits > 1:  # each has its weighted values, then its top score and its total weight
        parts = v.new_empty((rows, heads, splits, value_size + 2), dtype=torch.float32)
    vector_bytes = triton.next_power_of_2(max(key_size, value_size)) * k.element_size()
    launch(
        _decode,
        (rows, key_heads, splits),
        *(q, k, v, *stored, dense(tables.blocks), dense(tables.lengths), out, parts),
        *(*q.stride()[:2], *k.stride()[:2], *v.stride()[:2], width),
        *(sinks_argument(spec), window, scale, softcap),
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        BLOCK=tables.block_size,
        TOKENS=min(max(_TILE_BYTES // vector_bytes, 16), 128),
        num_warps=4,
        num_stages=2,
    )
    if parts is not None:
        launch(_merge, (rows * heads,), parts, out, splits, SIZE=value_size, MOST=_MOST_SPLITS)
    return out


def _splits(device: torch.device, programs: int, tokens: int) -> int:
    if programs > _processors(device):
        return 1
    wanted = _PROGRAMS_ON_A_PROCESSOR * _processors(device) // programs
    return max(min(wanted, tokens // _LEAST_SPLIT, _MOST_SPLITS), 1)


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit(do_not_specialize=["table_width", "window"])
def _decode(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    q_row_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_row_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_row_stride: tl.tensor,
    v_head_stride: tl.tensor,
    table_width: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    row, key_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    table, last = blocks + row * table_width, tl.load(lengths + row).to(tl.int32) - 1
    line = tl.arange(0, padded(GROUP))[:, None]
    head = key_head * GROUP + line
    key_part, value_part = _parts_of(KEY_SIZE), _parts_of(VALUE_SIZE)
    is_key, is_value = key_part < KEY_SIZE, value_part < VALUE_SIZE
    q += row * q_row_stride + head * q_head_stride
    query = tl.load(q + key_part, (line < GROUP) & is_key, 0.0)
    key = tl.load(k + row * k_row_stride + key_head * k_head_stride + key_part, is_key, 0.0)
    value = tl.load(v + row * v_row_stride + key_head * v_head_stride + value_part, is_value, 0.0)

    # The running softmax starts from the last token, which no program reads back from the cache.
    # The first split stores it, and only that split gives it any weight.
    new = (tl.load(table + last // BLOCK) * BLOCK + last % BLOCK) * KEY_HEADS + key_head
    tl.store(keys + new * KEY_SIZE + key_part, key, is_key & (split == 0))
    tl.store(values + new * VALUE_SIZE + value_part, value, is_value & (split == 0))
    dots = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1, keep_dims=True)
    top = scores_of(dots, scale, softcap)
    total = tl.zeros_like(top) + tl.where(split == 0, 1.0, 0.0)
    mixed = total * value.to(tl.float32)
    if sinks is not None:  # which likewise count only in the first split
        sink = tl.load(sinks + head, line < GROUP, 0.0).to(tl.float32)
        higher = tl.maximum(top, sink)
        mixed *= tl.exp(top - higher)
        top, total = higher, total * (tl.exp(top - higher) + tl.exp(sink - higher))

    first = tl.maximum(last + 1 - window, 0)
    share = tl.cdiv(last - first, tl.num_programs(2) * TOKENS) * TOKENS
    end = tl.minimum(first + (split + 1) * share, last)
    for start in range(first + split * share, end, TOKENS):
        token = start + tl.arange(0, TOKENS)
        slot = tl.load(table + token // BLOCK, token < end, 0) * BLOCK + token % BLOCK
        old, is_seen = (slot * KEY_HEADS + key_head)[:, None], (token < end)[:, None]
        old_keys = tl.load(keys + old * KEY_SIZE + key_part, is_seen & is_key, 0.0)
        old_values = tl.load(values + old * VALUE_SIZE + value_part, is_seen & is_value, 0.0)
        scores = dot(query, tl.trans(old_keys.to(query.dtype)), None)
        scores = tl.where((token < end)[None, :], scores_of(scores, scale, softcap), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1, keep_dims=True)
        mixed = dot(weights.to(old_values.dtype), old_values, mixed * decay)

    vector, is_line = row * KEY_HEADS * GROUP + head, line < GROUP
    if parts is None:
        tl.store(out + vector * VALUE_SIZE + value_part, mixed / total, is_line & is_value)
    else:
        own = parts + (vector * tl.num_programs(2) + split) * (VALUE_SIZE + 2)
        tl.store(own + value_part, mixed, is_line & is_value)
        tl.store(own + VALUE_SIZE, top, is_line)
        tl.store(own + VALUE_SIZE + 1, total, is_line)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor, out: tl.tensor, splits: tl.tensor, SIZE: tl.constexpr, MOST: tl.constexpr
) -> None:
    vector, split, part = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, MOST)[:, None],
        _parts_of(SIZE),
    )
    own = parts + (vector * splits + split) * (SIZE + 2)
    top = tl.load(own + SIZE, split < splits, -float("inf"))
    weights = tl.exp(top - tl.max(top))
    total = tl.sum(weights * tl.load(own + SIZE + 1, split < splits, 0.0))
    mixed = weights * tl.load(own + part, (split < splits) & (part < SIZE), 0.0)
    tl.store(out + vector * SIZE + part, tl.sum(mixed, 0, keep_dims=True) / total, part < SIZE)


@triton.jit
def _parts_of(SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, padded(SIZE))[None, :]
