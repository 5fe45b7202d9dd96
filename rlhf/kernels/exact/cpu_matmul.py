"""Matmuls on a CPU whose rows don't depend on each other, or on the number of threads.

A library chooses its order of summation by a call's shapes and threads, never by the values. So
each matmul here has one plain definition, and a faster call takes its place only for the shapes
and threads at which it has given the definition's bits on test data. That test runs at first use.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, reduce

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from rlhf.kernels.cpu.backend import onednn_linear
from rlhf.kernels.exact import NotExactError
from rlhf.kernels.padding import KEY_ALIGNMENT

# A linear layer's matmul is defined by oneDNN's for this many rows, on one thread. MKL, which
# torch uses for fp32, changes its order with the rows and the threads.
_TILE_ROWS = 64
# Rows are padded to a few sizes, since each size has to be tested, and oneDNN compiles for each.
_FEWEST_ROWS, _MOST_ROWS = 16, 512
_WEIGHT_TILE_ELEMENTS = 2**20  # an fp32 copy of this many stays in the processor's cache
_TEST_ROWS = 7  # distinct rows of test data. They are repeated, to reach every place of a tile

_Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_Batched = Callable[[Tensor, Tensor], Tensor]
_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x` [M, K] times the transpose of `weight` [N, K], plus `bias` [N], as [M, N] in `dtype`.

    The weight and the bias are cast to the dtype of `x`.
    """
    operands = x.dtype
    out, threads = x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype), torch.get_num_threads()
    tiles = [_pad_rows(rows) for rows in _split(x, _MOST_ROWS)]
    width = max(_WEIGHT_TILE_ELEMENTS // x.shape[1] // 64, 4) * 64
    parts = _split(weight, width)
    biases = [None] * len(parts) if bias is None else _split(bias.to(operands), width)
    for part, own_bias, columns in zip(parts, biases, _split(out, width, dim=1), strict=True):
        part = _without_gaps(part.to(operands))
        for tile, target in zip(tiles, _split(columns, _MOST_ROWS), strict=True):
            rows, wanted = tile.shape[0], target.shape[0]
            kernel = _linear_kernel(rows, _layout(part), operands, bias is not None, threads)
            result = kernel(tile, part, own_bias)
            target.copy_(result if rows == wanted else result[:wanted])
    return out


def batched_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left` [B, M, K] times `right` [B, K, N] in fp32, in a fixed order.

    It adds up runs of `KEY_ALIGNMENT` terms one by one, and then the runs one by one. Terms that
    are 0 change nothing, so neither does padding K at its end, or by whole runs.
    """
    threads = torch.get_num_threads()
    runs = zip(_split(left, KEY_ALIGNMENT, dim=2), _split(right, KEY_ALIGNMENT, dim=1), strict=True)
    sums = (_batched_kernel(_layout(a), _layout(b), threads)(a, b) for a, b in runs)
    return reduce(Tensor.add_, sums)


def _without_gaps(weight: Tensor) -> Tensor:
    """Part of a weight that is stored by columns, as in GPT-2, would get a very slow kernel."""
    return weight if weight.is_contiguous() else weight.T.contiguous().T


def _split(x: Tensor, size: int, dim: int = 0) -> Sequence[Tensor]:
    """`x.split`, without its cost when there is one part, as there mostly is in decoding."""
    return [x] if x.shape[dim] <= size else x.split(size, dim)


def _pad_rows(rows: Tensor) -> Tensor:
    count = rows.shape[0]
    missing = -count % (_TILE_ROWS if count > _TILE_ROWS else _FEWEST_ROWS)
    return pad(rows, (0, 0, 0, missing)) if missing else rows.contiguous()


def _layout(x: Tensor) -> _Layout:
    return x.shape, x.stride()


@cache
def _linear_kernel(
    rows: int, layout: _Layout, dtype: torch.dtype, has_bias: bool, threads: int
) -> _Linear:
    """The fastest call that gives the definition's bits. `threads` is only part of the key."""
    x, weight, bias, expected = _linear_test(layout, dtype, has_bias)
    kernels: list[_Linear] = [onednn_linear, _onednn_by_tiles, _onednn_on_one_thread]
    # A bias that is added afterwards would round a 16-bit result twice.
    if rows <= _TILE_ROWS and layout[1][1] == 1 and (dtype == torch.float32 or not has_bias):
        kernels.insert(0, _onednn_transposed)
    weight = torch.empty_strided(*layout, dtype=dtype).copy_(_repeat(weight, layout[0][0]))
    for kernel in kernels:
        if torch.equal(kernel(_repeat(x, rows), weight, bias), _repeat(expected, rows)):
            return kernel
    raise NotExactError(
        f"this CPU's matmul with a weight of shape {tuple(layout[0])} depends on a row's place"
    )


@cache
def _linear_test(
    layout: _Layout, dtype: torch.dtype, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """A few rows, a few rows of a weight that repeats them, a bias, and the definition's result."""
    outputs, inputs = layout[0]
    x, weight = (part.to(dtype) for part in _cancelling_rows(inputs, 61))
    bias = _repeat(x[0] / 2**16, outputs) if has_bias else None
    whole = torch.empty_strided(*layout, dtype=dtype).copy_(_repeat(weight, outputs))
    return x, weight, bias, _onednn_on_one_thread(x, whole, bias)


def _onednn_transposed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN rearranges its second operand, so with few rows it pays to swap the two."""
    result = onednn_linear(weight, x, None).T
    return result if bias is None else result.add_(bias)


def _onednn_by_tiles(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    tiles = pad(x, (0, 0, 0, -len(x) % _TILE_ROWS)).split(_TILE_ROWS)
    return torch.cat([onednn_linear(tile, weight, bias) for tile in tiles])[: len(x)]


def _onednn_on_one_thread(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with _one_thread():
        return _onednn_by_tiles(x, weight, bias)


@contextmanager
def _one_thread() -> Iterator[None]:
    """`torch.set_num_threads` would also change MKL's settings, for the rest of the process."""
    threads, set_threads = torch.get_num_threads(), _torch_library().omp_set_num_threads
    set_threads(1)
    try:
        yield
    finally:
        set_threads(threads)


@cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


@lru_cache(maxsize=2**14)
def _batched_kernel(left: _Layout, right: _Layout, threads: int) -> _Batched:
    """The fastest call that gives the definition's bits. `threads` is only part of the key."""
    (_, rows, terms), (_, _, columns) = left[0], right[0]
    a, b = _cancelling_rows(terms, 61)
    expected = _term_by_term(a[None], b.T[None])[0]
    expected = _repeat(_repeat(expected.T, columns).T, rows).expand(left[0][0], -1, -1)
    a = torch.empty_strided(*left).copy_(_repeat(a, rows))
    b = torch.empty_strided(*right).copy_(_repeat(b, columns).T)
    kernels: list[_Batched] = [torch.bmm, _bmm_padded, _bmm_transposed]
    return next((x for x in kernels if torch.equal(x(a, b), expected)), _term_by_term)


def _term_by_term(left: Tensor, right: Tensor) -> Tensor:
    """The definition. `embedding_bag` adds a bag's weighted rows in the order that they come."""
    batch, rows, terms = left.shape
    index = torch.arange(batch * terms).view(batch, 1, terms).expand(-1, rows, -1)
    table, weights = right.contiguous().flatten(0, 1), left.contiguous().flatten(0, 1)
    sums = embedding_bag(index.flatten(0, 1), table, mode="sum", per_sample_weights=weights)
    return sums.view(batch, rows, -1)


def _bmm_padded(left: Tensor, right: Tensor) -> Tensor:
    rows = left.shape[1]
    return torch.bmm(pad(left, (0, 0, 0, -rows % 4)), right)[:, :rows].contiguous()


def _bmm_transposed(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(right.mT, left.mT).mT.contiguous()


@cache
def _cancelling_rows(terms: int, others: int) -> tuple[Tensor, Tensor]:
    """[_TEST_ROWS, terms] and [others, terms], whose products are 0 but for rounding.

    Each term has its negative somewhere else in the sum. The result is then nothing but the
    rounding error, so another order of summation shows even after rounding to 16 bits.
    """
    generator = torch.Generator().manual_seed(0)
    shape = (_TEST_ROWS + others, (terms + 1) // 2)
    sizes = torch.randint(-3, 7, shape, generator=generator).exp2()
    left, right = (torch.randn(shape, generator=generator) * sizes).split([_TEST_ROWS, others])
    left[:, terms // 2 :] = 0  # an odd term would have no partner
    order = torch.randperm(terms, generator=generator)
    return torch.cat([left, left], 1)[:, order], torch.cat([right, -right], 1)[:, order]


def _repeat(rows: Tensor, count: int) -> Tensor:
    return rows[torch.arange(count) % len(rows)]
