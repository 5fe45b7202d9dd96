"""Elementwise functions on a CPU that round alike at every place of a tensor."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

_STEP = 128  # elements: a multiple of what any of torch's vector loops takes at a time
_GRAINS = (2048, 32768)  # torch's kernels give a thread at least one of these numbers of elements


def elementwise(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, with every element computed by the kernel's vector loop.

    Each thread computes the last few elements of its share with scalar code, whose exp or tanh
    rounds differently. So `x` is padded until every share is a whole number of vectors.
    """
    threads, count = torch.get_num_threads(), x.numel()
    size = count + -count % (_STEP * threads)
    while size and any(size % (_STEP * min(threads, -(-size // grain))) for grain in _GRAINS):
        size += _STEP * threads
    if size == count:
        return function(x.contiguous())
    return function(pad(x.flatten(), (0, size - count)))[:count].view(x.shape)
