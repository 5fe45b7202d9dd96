"""The product of matmul.c."""

import torch
from torch import Tensor

from rlhf.cpu_kernels.library import DTYPES, library


def matmul(left: Tensor, right: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`left` [M, K] times `right` [K, N] as `dtype`. Either may be in 16 bits, or be transposed.

    The sums are in fp32, and are rounded once. A row of the result is the same bits whatever the
    other rows and the number of threads.
    """
    (rows, terms), (right_terms, columns) = left.shape, right.shape
    if terms != right_terms:
        raise RuntimeError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    if not (rows and terms and columns):
        return left.new_zeros((rows, columns), dtype=dtype)
    if 1 not in left.stride():
        left = left.clone(memory_format=torch.contiguous_format)
    if 1 not in right.stride():
        right = right.clone(memory_format=torch.contiguous_format)
    out = left.new_empty((rows, columns), dtype=dtype)
    library().matmul(
        *(left.data_ptr(), DTYPES[left.dtype], *left.stride()),
        *(right.data_ptr(), DTYPES[right.dtype], *right.stride()),
        *(out.data_ptr(), DTYPES[dtype], rows, terms, columns),
    )
    return out
