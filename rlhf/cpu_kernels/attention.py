"""The attention of attention.c and decoding.c. Tensors are [..., heads, D], each in any dtype."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlhf.cpu_kernels.library import DTYPES, library

_INTEGERS = """q q_dtype k k_dtype v v_dtype rows heads key_heads size value_size lengths first_keys
first_queries blocks table_width block_size total_blocks window"""


class _Problem(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_long) for name in _INTEGERS.split()), ("scale", ctypes.c_double))


class PackedRows:
    """B rows that lie end to end. The last `query_lengths` [B] of their tokens are queries."""

    def __init__(self, lengths: Tensor, query_lengths: Tensor) -> None:
        assert (query_lengths <= lengths).all()
        self.keys, self.queries = int(lengths.sum()), int(query_lengths.sum())
        self._tensors = {
            "lengths": lengths.long().contiguous(),
            "first_keys": lengths.cumsum(0) - lengths,
            "first_queries": torch.nn.functional.pad(query_lengths.cumsum(0), (1, 0)),
        }
        self.fields = {name: x.data_ptr() for name, x in self._tensors.items()}
        self.fields["rows"] = len(lengths)


class PagedRows:
    """B rows of `lengths` [B] tokens, in the cache's `blocks` [B, W]. Each has one query."""

    def __init__(self, blocks: Tensor, lengths: Tensor, block_size: int) -> None:
        (self.queries, width), self.block_size = blocks.shape, block_size
        self._tensors = {
            "lengths": lengths.long().contiguous(),
            "blocks": blocks.long().contiguous(),
        }
        assert lengths.shape == (self.queries,)
        self.fields = {name: x.data_ptr() for name, x in self._tensors.items()}
        self.fields |= {"rows": self.queries, "table_width": width, "block_size": block_size}


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: PackedRows, scale: float, window: int | None
) -> Tensor:
    """Each query attends to its own row, up to itself. The result has the dtype of `v`."""
    assert k.shape[:-2] == (rows.keys,)
    return _Packed.apply(q.contiguous(), k.contiguous(), v.contiguous(), rows, scale, window)


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: PagedRows, scale: float, window: int | None
) -> Tensor:
    """The same bits, with `k` and `v` [blocks, block_size, heads, D]. It has no backward pass."""
    assert k.shape[1:-2] == (rows.block_size,)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return _attend(library().decode, q, k, v, rows, scale, window)


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.options = options
        return _attend(library().attention, q, k, v, *options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v), upstream = ctx.saved_tensors, upstream.contiguous()
        problem, gradients = _problem(q, k, v, *ctx.options), [*map(torch.empty_like, (q, k, v))]
        addresses = (x.data_ptr() for x in (upstream, *gradients))
        library().attention_backward(ctypes.byref(problem), *addresses)
        return *gradients, None, None, None


def _attend(kernel: Any, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    problem, out = _problem(q, k, v, *options), v.new_empty((*q.shape[:2], v.shape[-1]))
    kernel(ctypes.byref(problem), out.data_ptr())
    return out


def _problem(
    q: Tensor, k: Tensor, v: Tensor, rows: PackedRows | PagedRows, scale: float, window: int | None
) -> _Problem:
    (queries, heads, size), key_shape, value_shape = q.shape, k.shape, v.shape
    assert queries == rows.queries and key_shape[:-1] == value_shape[:-1]
    assert size == key_shape[-1] and heads % key_shape[-2] == 0
    return _Problem(
        *(q.data_ptr(), DTYPES[q.dtype], k.data_ptr(), DTYPES[k.dtype]),
        *(v.data_ptr(), DTYPES[v.dtype]),
        heads=heads,
        key_heads=key_shape[-2],
        size=size,
        value_size=value_shape[-1],
        total_blocks=key_shape[0],
        window=window or 0,
        scale=scale,
        **rows.fields,
    )
