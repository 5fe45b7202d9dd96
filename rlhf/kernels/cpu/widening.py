"""16-bit matmuls in a model's own code, on a CPU that has no instructions for them.

torch's fallback adds up in fp32 too, but is 7 to 59 times slower than casting the operands. The
result is rounded back, so fp16 still overflows as it would on a GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlhf.kernels.formulas import with_gradients_of

_OF_EXPERTS = {"_grouped_mm", "grouped_mm_fallback"}  # torch's, and transformers' own
_MATMULS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "baddbmm", "einsum"}
_MATMULS |= {"scaled_dot_product_attention", *_OF_EXPERTS}


class WidenedMatmuls(TorchFunctionMode):
    """Inside it, matmuls whose operands are all in `dtype` are computed in fp32."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func.__name__ not in _MATMULS or "out" in options:
            return func(*args, **options)
        if {x.dtype for x in args[:2] if isinstance(x, Tensor)} != {self._dtype}:
            return func(*args, **options)

        def widened(*operands: Any) -> Tensor:
            wide = {name: self._widen(x) for name, x in options.items()}
            return func(*map(self._widen, operands), **wide).to(self._dtype)

        if func.__name__ in _OF_EXPERTS:  # or autograd would keep an fp32 copy of all experts
            return with_gradients_of(widened, widened, *args)
        return widened(*args)

    def _widen(self, x: Any) -> Any:
        return x.float() if isinstance(x, Tensor) and x.dtype == self._dtype else x
