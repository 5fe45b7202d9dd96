"""Replacements for the torch functions that are exact on a CPU, but not on a GPU.

There, torch chooses how to add up a row by the number of rows, and by where the row lies in memory.
Each replacement takes torch's function and its arguments. It returns what to call in their place,
or None.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.kernels.exact import cuda_sums
from rlhf.kernels.exact.functions import Call, Replacement, is_last
from rlhf.kernels.formulas import with_gradients_of


def _sum(
    func: Any,
    x: Tensor,
    dim: Any = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Call | None:
    if options or not x.is_floating_point() or not is_last(dim, x):
        return None

    def add_up() -> Tensor:
        total = _RowSum.apply(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], 1)
        total = total / x.shape[-1] if func.__name__ == "mean" else total
        return (total if keepdim else total.squeeze(-1)).to(dtype or x.dtype)

    return add_up


def _softmax(
    _: Any, x: Tensor, dim: Any = None, dtype: torch.dtype | None = None, **__: Any
) -> Call | None:
    if not is_last(dim, x):
        return None

    def exact(x: Tensor) -> Tensor:
        return cuda_sums.softmax(x.reshape(-1, x.shape[-1])).view(x.shape)

    stock = partial(torch.softmax, dim=-1)
    return lambda: with_gradients_of(stock, exact, x.to(dtype or x.dtype))


def _layer_norm(
    func: Any,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Call:
    return _norm(cuda_sums.layer_norm, func, x, normalized_shape, eps, weight, bias)


def _rms_norm(
    func: Any,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Call:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm(cuda_sums.rms_norm, func, x, normalized_shape, eps, weight)


def _norm(
    kernel: Any, func: Any, x: Tensor, shape: Sequence[int], eps: float, *parameters: Tensor | None
) -> Call:
    def exact(x: Tensor, *parameters: Tensor | None) -> Tensor:
        return kernel(x.reshape(-1, math.prod(shape)), *parameters, eps).view(x.shape)

    def stock(x: Tensor, *parameters: Tensor | None) -> Tensor:
        return func(x, shape, *parameters, eps)

    return partial(with_gradients_of, stock, exact, x, *parameters)


def _outer_product(_: Any, left: Tensor, right: Tensor) -> Call | None:
    """A rotary embedding's angles. With `numerics.tf32`, cuBLAS may round them in some batches."""
    is_outer = left.shape[-1] == 1 and min(left.dim(), right.dim()) > 1
    return partial(torch.mul, left, right) if is_outer else None


REPLACEMENTS: dict[str, Replacement] = {
    "sum": _sum,
    "mean": _sum,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "matmul": _outer_product,
    "__matmul__": _outer_product,
}


class _RowSum(torch.autograd.Function):
    """From [M, K] to [M] in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return cuda_sums.row_sum(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream[:, None].expand(ctx.shape)
