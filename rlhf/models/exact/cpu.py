"""The CPU's `Kernels`. Those of `rlhf.cpu_kernels` are exact as they are.

Without them, torch's softmax serves: it works along a row in a fixed order, one row at a time.
"""

from functools import cache, partial

import torch
from torch import Tensor

from rlhf.models import cpu_attention, tiled_attention
from rlhf.models.attention import AttentionParams, BlockTables, RowLengths
from rlhf.models.candidates import find_candidates
from rlhf.models.exact.cpu_elementwise import elementwise
from rlhf.models.exact.cpu_products import batched_matmul, grouped_matmul, matmul
from rlhf.models.fused.cpu_logits import CPU_LOGITS

__all__ = [
    "cumsum_",
    "elementwise",
    "find_candidates",
    "fused",
    "grouped_matmul",
    "log_softmax_",
    "matmul",
    "packed_attention",
    "paged_attention",
]

_EXACT = tiled_attention.Arithmetic(batched_matmul, partial(elementwise, torch.tanh))
fused = CPU_LOGITS


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, params: AttentionParams
) -> Tensor:
    return cpu_attention.packed_attention(q, k, v, rows, params, _EXACT)


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, tables: BlockTables, params: AttentionParams
) -> Tensor:
    return cpu_attention.paged_attention(q, k, v, tables, params, _EXACT)


def log_softmax_(x: Tensor) -> Tensor:
    return torch.log_softmax(x, -1, out=x)


def cumsum_(x: Tensor) -> Tensor:
    return x.cumsum_(-1)


@cache
def why_unusable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Products test themselves. This tests the rest of attention, on rows of many lengths."""
    if not torch.backends.mkldnn.is_available():
        return "this build of torch has no oneDNN, whose matrix products it needs on a CPU"
    length, generator = 320, torch.Generator().manual_seed(0)
    q, k, v = torch.randn((3, length, 2, 16), generator=generator)
    rows, blocks = RowLengths(torch.tensor([length]), device), torch.zeros((1, 1), dtype=torch.long)
    for params in (AttentionParams(0.25), AttentionParams(0.25, window=150, softcap=2.0)):
        whole = packed_attention(q, k, v, rows, params)
        for last in range(0, length, 29):
            tables = BlockTables(blocks, torch.tensor([last + 1]), length)
            alone = paged_attention(q[last, None], k[None], v[None], tables, params)
            if not torch.equal(alone[0], whole[last]):
                return "this CPU's attention rounds differently in decoding and in whole rows"
    return None
