"""Causal attention over packed rows, and over a paged KV cache. Tensors are [..., heads, D].

Queries and keys may be in fp32 beside 16-bit values. The result has the dtype of the values.

Each of the two has a portable form. On a GPU in 16 bits, torch's built-in flash attention replaces
it, once it has given the portable form's results and gradients on this machine. Decoding there
prefers `fused.gpu_decoding`, which needs Triton. A CPU has `cpu_attention`.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rlhf.batch import prefix_mask
from rlhf.errors import first_line, is_out_of_memory
from rlhf.models import cpu_attention
from rlhf.models.padding import PaddedRows
from rlhf.precision.dtypes import to_device

log = logging.getLogger(__name__)

MAX_FLASH_SEQUENCES = 65535  # in one call: CUDA's limit on a grid's second and third dimensions


@dataclass(frozen=True)
class AttentionParams:
    """How one layer scores a query against a key."""

    scale: float
    window: int | None = None  # tokens that a query sees, its own included
    softcap: float | None = None
    kernels: "AttentionKernels | None" = None  # with exact numerics, they replace the usual ones


class RowLengths:
    """The lengths of B packed rows, in the forms that kernels want. Made once for all layers."""

    def __init__(
        self, lengths: Tensor, device: torch.device, query_lengths: Tensor | None = None
    ) -> None:
        """With `query_lengths` [B], only that many last tokens of a row are queries: at least 1."""
        self.lengths, self._device = lengths, device
        self.query_lengths = lengths if query_lengths is None else query_lengths
        self.longest, self.most_queries = int(lengths.max()), int(self.query_lengths.max())

    @cached_property
    def cumulative(self) -> Tensor:
        """[B + 1] where each row starts, and where the last one ends."""
        return self._bounds(self.lengths)

    @cached_property
    def cumulative_queries(self) -> Tensor:
        """[B + 1] the same among the queries."""
        return self._bounds(self.query_lengths)

    @cached_property
    def padded(self) -> PaddedRows:
        return PaddedRows(self.query_lengths.numpy(), self.lengths.numpy(), self._device)

    @cached_property
    def pad_index(self) -> Tensor:
        """[B, longest] indexes packed tokens to pad them. Padding repeats a row's last token."""
        ends = self.lengths.cumsum(0)[:, None]
        index = (ends - self.lengths[:, None] + torch.arange(self.longest)).minimum(ends - 1)
        return to_device(index, self._device)

    @cached_property
    def unpad_index(self) -> Tensor:
        """[T] indexes the flattened [B, longest] tokens to pack them again."""
        return to_device(prefix_mask(self.lengths).flatten().nonzero().squeeze(1), self._device)

    def _bounds(self, lengths: Tensor) -> Tensor:
        return to_device(torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), self._device)


class BlockTables:
    """Where B rows lie in a paged cache, in the forms that kernels want. Made once per step."""

    def __init__(self, blocks: Tensor, lengths: Tensor, block_size: int) -> None:
        """`blocks` [B, W] lists each row's blocks, and `lengths` [B] counts its tokens."""
        self.blocks, self.lengths, self.block_size = blocks, lengths, block_size
        self._masks: dict[int | None, Tensor] = {}
        self._spans: dict[int | None, tuple[Tensor, Tensor]] = {}
        self._parts: dict[int, list[BlockTables]] = {}

    def split(self, rows: int) -> list["BlockTables"]:
        """The tables of at most `rows` rows each."""
        if rows not in self._parts:
            parts = zip(self.blocks.split(rows), self.lengths.split(rows), strict=True)
            self._parts[rows] = [BlockTables(*part, self.block_size) for part in parts]
        return self._parts[rows]

    def mask(self, window: int | None) -> Tensor:
        """[B, 1, 1, tokens] True for the tokens that a row's last token sees."""
        if window not in self._masks:
            width = self.blocks.shape[1] * self.block_size
            distance = self.lengths[:, None] - torch.arange(width, device=self.blocks.device)
            self._masks[window] = ((distance > 0) & (distance <= (window or width)))[:, None, None]
        return self._masks[window]

    def spans(self, window: int | None) -> tuple[Tensor, Tensor]:
        """The same tokens, as a first slot [B × W + 1] and a count [B × W] for each block."""
        if window not in self._spans:
            size = self.block_size
            starts = size * torch.arange(self.blocks.shape[1], device=self.blocks.device)
            end = self.lengths[:, None] - starts
            first = (end - window).clamp(0, size) if window else torch.zeros_like(end)
            counts = end.clamp(0, size) - first
            slots = torch.nn.functional.pad((self.blocks * size + first).flatten(), (0, 1))
            self._spans[window] = slots.int(), counts.flatten().int()
        return self._spans[window]


class AttentionKernels(Protocol):
    """Another implementation of the two functions below."""

    def packed_attention(
        self, q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, params: AttentionParams
    ) -> Tensor: ...

    def paged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, tables: BlockTables, params: AttentionParams
    ) -> Tensor: ...


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, params: AttentionParams
) -> Tensor:
    """Each query attends to its own row, up to itself.

    `k` and `v` are [T, heads, D]. `q` and the result have only the tokens that are queries.
    """
    if params.kernels:
        return params.kernels.packed_attention(q, k, v, rows, params)
    if q.is_cpu and q.dtype != torch.float64:
        return cpu_attention.packed_attention(q, k, v, rows, params)
    kernel = _packed_flash if can_use_flash(q, k, v, params) else _packed_portable
    return kernel(q, k, v, rows, params)


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, tables: BlockTables, params: AttentionParams
) -> Tensor:
    """One query a row, [B, heads, D], attends to its tokens in [blocks, block_size, heads, D]."""
    if params.kernels:
        return params.kernels.paged_attention(q, k, v, tables, params)
    if q.is_cpu:
        return cpu_attention.paged_attention(q, k, v, tables, params)
    # The query heads that share a key head become one short sequence, so keys are read once.
    grouped = q.unflatten(1, (k.shape[2], -1))
    if can_use_flash(q, k, v, params):
        kernel, most_blocks = _paged_flash, MAX_FLASH_SEQUENCES
    else:  # it copies every block that the tables list, shared or padding
        kernel, most_blocks = _paged_portable, len(k)
    rows = max(most_blocks // tables.blocks.shape[1], 1)
    if len(q) <= rows:
        return kernel(grouped, k, v, tables, params).flatten(1, 2)
    parts = zip(grouped.split(rows), tables.split(rows), strict=True)
    return torch.cat([kernel(x, k, v, part, params) for x, part in parts]).flatten(1, 2)


def _packed_portable(
    q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, params: AttentionParams
) -> Tensor:
    padded, outputs = rows.padded, []
    inputs = (padded.pad_queries(q), padded.pad_keys(k), padded.pad_keys(v))
    repeats = q.shape[1] // k.shape[1]
    for group, queries, keys, values in zip(padded.groups, *inputs, strict=True):
        if repeats > 1:
            keys, values = (x.repeat_interleave(repeats, dim=1) for x in (keys, values))
        needs_bias = params.softcap or not group.is_causal(params.window)
        bias = group.bias(params.window, q.dtype) if needs_bias else None
        outputs.append(_padded_attention(queries, keys, values, bias, params))
    return padded.unpad(outputs)


def _paged_portable(
    q: Tensor, k: Tensor, v: Tensor, tables: BlockTables, params: AttentionParams
) -> Tensor:
    mask = tables.mask(params.window)
    k, v = (
        x.index_select(0, tables.blocks.flatten()).view(len(q), -1, *x.shape[2:]) for x in (k, v)
    )
    return _padded_attention(q, k.transpose(1, 2), v.transpose(1, 2), mask, params)


def _padded_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, params: AttentionParams
) -> Tensor:
    """All are [B, heads, tokens, D]. `mask` has bools or a bias. Without it, this is causal."""
    scale, cap = params.scale, params.softcap
    if q.dtype != v.dtype:
        return _padded_attention(q, k, v.to(q.dtype), mask, params).to(v.dtype)
    if cap is None:
        return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    assert mask is not None

    def capped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q.float() @ k.float().mT * (scale / cap)).tanh() * cap
        is_seen = mask if mask.dtype == torch.bool else mask == 0
        return scores.where(is_seen, -torch.inf).softmax(-1).to(v.dtype) @ v

    # No fused kernel has a soft cap. The scores are computed again in the backward pass, because
    # keeping every layer's would take more memory than all other activations.
    return checkpoint(capped, q, k, v, use_reentrant=False) if q.requires_grad else capped(q, k, v)


def _packed_flash(
    q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, params: AttentionParams
) -> Tensor:
    window = {}
    if params.window:
        window = {"window_size_left": params.window - 1, "window_size_right": 0}
    # The kernel's causal mask puts a row's last query level with its last key.
    sizes = (rows.cumulative_queries, rows.cumulative, rows.most_queries, rows.longest)
    return _flash(q, k, v, *sizes, causal=True, scale=params.scale, **window)[0]


def _paged_flash(
    q: Tensor, k: Tensor, v: Tensor, tables: BlockTables, params: AttentionParams
) -> Tensor:
    """Attend to each block as a sequence of its own, and merge the results (flash-decoding).

    That keeps the GPU busy even with few rows, and needs no paging in the kernel, which torch has
    only from 2.13 on. `q` and the result are [B, key heads, query heads of each, D].
    """
    (rows, width), group = tables.blocks.shape, q.shape[2]
    first_slots, counts = tables.spans(params.window)
    queries = q.transpose(1, 2)[:, None].expand(-1, width, -1, -1, -1)
    query_starts = torch.arange(
        0, (rows * width + 1) * group, group, dtype=torch.int32, device=q.device
    )
    flat = (queries.flatten(0, 2), k.flatten(0, 1), v.flatten(0, 1))
    sizes = (query_starts, first_slots, group, k.shape[1])
    out, logsumexp = _flash(*flat, *sizes, causal=False, scale=params.scale, seqused_k=counts)
    # For a block with no visible token, the kernel gives zeros and a logsumexp of +inf.
    is_used = (counts > 0).view(rows, width, 1, 1)
    weights = logsumexp.T.reshape(queries.shape[:-1]).where(is_used, -torch.inf).softmax(1)
    return (out.view(queries.shape) * weights[..., None]).sum(1).transpose(1, 2).to(q.dtype)


def _flash(*args: Any, causal: bool, **options: Any) -> tuple[Tensor, Tensor]:
    """The output [T, heads, D], and the logsumexp of the scores [heads, T]."""
    # torch.nn.attention.varlen wraps this operator, but takes `seqused_k` only from torch 2.13 on.
    return torch.ops.aten._flash_attention_forward(*args, 0.0, causal, False, **options)[:2]


def can_use_flash(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> bool:
    if not q.is_cuda or q.dtype == torch.float32 or params.softcap or k.shape != v.shape:
        return False
    return flash_works(q.device, q.dtype, q.shape[-2], k.shape[-2], k.shape[-1])


@cache
def flash_works(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, head_size: int
) -> bool:
    """Whether flash attention gives the portable results for these shapes. If not, it says so."""
    generator = torch.Generator().manual_seed(0)

    def random(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.randn((*x, head_size), generator=generator).to(device, dtype) for x in shapes]

    lengths, blocks = torch.tensor([24, 1, 11]), torch.tensor([[5, 2, 6], [3, 0, 0], [4, 1, 0]])
    packed = [x.requires_grad_() for x in random((29, heads), (36, key_heads), (36, key_heads))]
    paged = random((3, key_heads, heads // key_heads), (7, 8, key_heads), (7, 8, key_heads))
    rows = RowLengths(lengths, device, query_lengths=torch.tensor([24, 1, 4]))
    tables = BlockTables(blocks.to(device), lengths.to(device), block_size=8)
    try:
        works = all(
            _agree(_packed_flash, _packed_portable, packed, rows, params)
            and _agree(_paged_flash, _paged_portable, paged, tables, params)
            for params in (AttentionParams(head_size**-0.5, window) for window in (None, 4))
        )
        reason = "its results differ"
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        works, reason = False, first_line(error)
    if not works:
        log.warning("Flash attention is not used (%s). Attention will be slower.", reason)
    return works


@torch.enable_grad()
def _agree(
    fast: Callable[..., Tensor], portable: Callable[..., Tensor], inputs: list[Tensor], *rest: Any
) -> bool:
    """Whether two kernels give the same output, and the same gradients if the inputs have any."""
    results = []
    for kernel in (fast, portable):
        out = kernel(*inputs, *rest)
        gradients = torch.autograd.grad(out.square().sum(), inputs) if out.requires_grad else ()
        results.append(torch.cat([x.flatten().float() for x in (out, *gradients)]))
    return bool((results[0] - results[1]).norm() <= 0.02 * results[1].norm())
