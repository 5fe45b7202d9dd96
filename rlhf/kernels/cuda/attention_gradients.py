"""The backward pass of `attention.attend` on packed rows, in fp32, which flash attention lacks.

As in FlashAttention-2 (Dao, 2023), the softmax's weights are computed again from the logsumexp. One
launch sums over keys and another over queries, so there are no atomics.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.backend import AttentionSpec, RowLengths
from rlhf.kernels.cuda.attention import (
    Rows,
    attend,
    keys_seen_by,
    lines_from,
    load_vectors,
    scoring_arguments,
    size_options,
    store_vectors,
)
from rlhf.kernels.cuda.backend import AttentionKernel
from rlhf.kernels.cuda.launch import dense, launch
from rlhf.kernels.cuda.tiles import dot, padded, scores_of


def _forward(
    q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, spec: AttentionSpec
) -> tuple[Tensor, Tensor]:
    return attend(q, k, v, rows.derive(Rows.packed), spec)


def _gradients(
    upstream: Tensor, saved: Sequence[Tensor], rows: RowLengths, spec: AttentionSpec
) -> list[Tensor]:
    q, k, v, out, logsumexp = saved
    options = size_options(q, v)
    if max(q.shape[2], v.shape[2]) > 64:  # or the tiles would overflow the registers
        options |= {"LINES": 16, "KEYS": 16, "num_warps": 8}
    inputs = [dense(x.float()) for x in (q, k, v, upstream)]
    mean_slopes = (inputs[3] * out).sum(2)  # the weighted mean of d loss / d weights
    gradients = [torch.empty_like(x) for x in inputs[:3]]
    bounds = rows.cumulative_queries, rows.cumulative
    for for_keys, tiles in [
        (False, triton.cdiv(rows.most_queries * options["GROUP"], options["LINES"])),
        (True, triton.cdiv(rows.longest, options["KEYS"])),
    ]:
        launch(
            _attention_gradients,
            (len(rows.lengths) * tiles, k.shape[1]),
            *(*inputs, logsumexp, mean_slopes, *gradients, *bounds, tiles, len(q)),
            *scoring_arguments(spec),
            FOR_KEYS=for_keys,
            **options,
        )
    return [*gradients[:2], gradients[2].to(v.dtype)]


TRITON = AttentionKernel(_forward, _gradients)  # its backward pass is for fp32 queries and keys


@triton.jit(do_not_specialize=["tiles_per_row", "queries", "window"])
def _attention_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    upstream: tl.tensor,
    logsumexp: tl.tensor,
    mean_slopes: tl.tensor,
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    tiles_per_row: tl.tensor,
    queries: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    FOR_KEYS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program has a tile of keys, and goes through the lines that see it, or the reverse."""
    row, tile = tl.program_id(0) // tiles_per_row, tl.program_id(0) % tiles_per_row
    first_query, first_slot = tl.load(query_bounds + row), tl.load(key_bounds + row)
    count = tl.load(query_bounds + row + 1) - first_query
    length = tl.load(key_bounds + row + 1) - first_slot
    earlier, key_head = length - count, tl.program_id(1)
    if FOR_KEYS:
        if tile * KEYS >= length:
            return
        key = tile * KEYS + tl.arange(0, KEYS)
        stored = (first_slot + key).to(tl.int64) * KEY_HEADS + key_head
        keys = load_vectors(k, stored, key < length, KEY_SIZE)
        values = load_vectors(v, stored, key < length, VALUE_SIZE)
        of_keys = tl.zeros((KEYS, padded(KEY_SIZE)), tl.float32)
        of_values = tl.zeros((KEYS, padded(VALUE_SIZE)), tl.float32)
        start = tl.maximum(tile * KEYS - earlier, 0) * GROUP
        end = tl.minimum((tile + 1) * KEYS - 1 + window - earlier, count) * GROUP
        for first_line in range(start, end, LINES):
            token, head, is_line = lines_from(first_line, count, key_head, GROUP, LINES)
            vector = (first_query + token).to(tl.int64) * (KEY_HEADS * GROUP) + head
            query = load_vectors(q, vector, is_line, KEY_SIZE)
            of_out = load_vectors(upstream, vector, is_line, VALUE_SIZE)
            log_total = tl.load(logsumexp + head * queries + first_query + token)
            distance = tl.where(is_line, earlier + token, -1)[:, None] - key[None, :]
            weights, slopes = _weights(query, keys, log_total, distance, window, scale, softcap)
            of_weights = dot(of_out, tl.trans(values), None)
            of_dots = slopes * (of_weights - tl.load(mean_slopes + vector)[:, None])
            of_keys = dot(tl.trans(of_dots), query, of_keys)
            of_values = dot(tl.trans(weights), of_out, of_values)
        store_vectors(grad_k, stored, key < length, of_keys, KEY_SIZE)
        store_vectors(grad_v, stored, key < length, of_values, VALUE_SIZE)
    else:
        if tile * LINES >= count * GROUP:
            return
        token, head, is_line = lines_from(tile * LINES, count, key_head, GROUP, LINES)
        vector = (first_query + token).to(tl.int64) * (KEY_HEADS * GROUP) + head
        query = load_vectors(q, vector, is_line, KEY_SIZE)
        of_out = load_vectors(upstream, vector, is_line, VALUE_SIZE)
        log_total = tl.load(logsumexp + head * queries + first_query + token)
        mean_slope = tl.load(mean_slopes + vector)[:, None]
        of_query = tl.zeros((LINES, padded(KEY_SIZE)), tl.float32)
        start, end = keys_seen_by(tile * LINES, count, earlier, window, GROUP, LINES, KEYS)
        for first_key in range(start, end, KEYS):
            key = first_key + tl.arange(0, KEYS)
            stored = (first_slot + key).to(tl.int64) * KEY_HEADS + key_head
            keys = load_vectors(k, stored, key < end, KEY_SIZE)
            values = load_vectors(v, stored, key < end, VALUE_SIZE)
            distance = tl.where(is_line, earlier + token, -1)[:, None] - key[None, :]
            _, slopes = _weights(query, keys, log_total, distance, window, scale, softcap)
            of_dots = slopes * (dot(of_out, tl.trans(values), None) - mean_slope)
            of_query = dot(of_dots, keys, of_query)
        store_vectors(grad_q, vector, is_line, of_query, KEY_SIZE)


@triton.jit
def _weights(
    query: tl.tensor,
    keys: tl.tensor,
    logsumexp: tl.tensor,
    distance: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The softmax's weights [LINES, KEYS], and those times d scores / d dot products."""
    scores = scores_of(dot(query, tl.trans(keys), None), scale, softcap)
    is_seen = (distance >= 0) & (distance < window)
    weights = tl.where(is_seen, tl.exp(scores - logsumexp[:, None]), 0.0)
    slopes = weights * scale
    if softcap is not None:
        slopes *= 1 - (scores / softcap) * (scores / softcap)
    return weights, slopes
