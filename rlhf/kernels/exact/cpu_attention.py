"""Exact attention on a CPU, for the padded groups of whole rows and of decoding alike.

A key that a query doesn't see gets a weight of exactly 0, and adding 0 changes no sum. The matmuls
have a fixed order, so a group's shape leaves no trace.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.kernels.backend import AttentionSpec
from rlhf.kernels.exact.cpu_elementwise import elementwise
from rlhf.kernels.exact.cpu_matmul import batched_matmul
from rlhf.kernels.padding import bias_for, sinks_for

_TILE_QUERIES = 64
_TILE_SCORES = 2**21  # few enough to stay in the processor's cache
_MATMUL_ROWS = 4  # with fewer, a batched matmul takes a path that adds up in another order
_VECTOR = 16  # keys come in whole vectors, so that softmax adds a key in the same lane in any tile


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, spec: AttentionSpec) -> Tensor:
    """`padding.attend` in fp32, a tile of queries at a time. It has no backward pass."""
    (rows, heads, queries, _), keys = q.shape, k.shape[2]
    missing = -keys % _VECTOR
    k, v = (pad(x, (0, 0, 0, missing)).contiguous() for x in (k, v))
    out = v.new_empty((rows, heads, queries, v.shape[3]))
    sinks = None if spec.sinks is None else sinks_for(q, spec.sinks)
    for start in range(0, queries, _TILE_QUERIES):
        tile = slice(start, min(start + _TILE_QUERIES, queries))
        if bias is None:
            width = tile.stop + -tile.stop % _VECTOR
            own = bias_for(torch.arange(start, tile.stop)[None], width, None)
        else:  # a decode step's one bias serves all its queries
            own = pad(
                bias[:, :, tile] if bias.shape[2] > 1 else bias, (0, missing), value=-torch.inf
            )
        own, width = own.expand(rows, -1, -1, -1), own.shape[3]
        size = max(_TILE_SCORES // (heads * (tile.stop - start) * width), 1)
        for part in (slice(first, first + size) for first in range(0, rows, size)):
            inputs = q[part, :, tile], k[part, :, :width], v[part, :, :width], own[part]
            out[part, :, tile] = _attend_tile(
                *inputs, spec, None if sinks is None else sinks[part, :, tile]
            )
    return out


def _attend_tile(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    folded = (q * spec.scale).reshape(len(k), -1, q.shape[3])  # the queries of each key head
    count = folded.shape[1]
    scores = batched_matmul(pad(folded, (0, 0, 0, -count % _MATMUL_ROWS)), k.mT)
    if spec.softcap:
        scores = elementwise(torch.tanh, scores.div_(spec.softcap)).mul_(spec.softcap)
    scores[:, :count].view(len(q), len(k) // len(q), -1, *bias.shape[2:]).add_(bias[:, None])
    gaps = None if sinks is None else sinks.reshape(len(k), -1, 1) - _largest(scores, count)
    mixed = batched_matmul(torch.softmax(scores, -1, out=scores), v)[:, :count]
    if gaps is not None:  # a sink weighs exp(gap) times as much as the heaviest key
        mixed /= elementwise(torch.exp, gaps).mul_(_largest(scores, count)).add_(1)
    return mixed.reshape(*q.shape[:3], -1)


def _largest(scores: Tensor, queries: int) -> Tensor:
    return scores[:, :queries].amax(-1, keepdim=True)
