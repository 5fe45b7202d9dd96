"""Launch a Triton kernel so that every batch gets the same compiled code.

Triton compiles a kernel again for each pattern of aligned pointers and of integers that are 1 or a
multiple of 16, and each version may add up in another order. So all tensors are aligned here, and
a kernel lists the integers that change with the batch in `do_not_specialize`.
"""

from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes


def dense(x: Tensor) -> Tensor:
    """`x` if it is contiguous and aligned, or else a copy that is."""
    if x.is_contiguous() and x.data_ptr() % _ALIGNMENT == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """The first of `args` is a tensor, whose GPU runs the kernel."""
    with torch.cuda.device(args[0].device):
        # Left free, the compiler may fuse a multiplication and an addition for only some of a
        # tile's rows, which would then be rounded differently from the others.
        kernel[grid](*args, **options, enable_fp_fusion=False)
