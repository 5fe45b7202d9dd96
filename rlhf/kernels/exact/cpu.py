"""The exact backend of a CPU. torch's norms and softmax serve: they go along one row at a time."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rlhf.kernels import padding
from rlhf.kernels.backend import AttentionSpec, Backend
from rlhf.kernels.cpu.backend import CpuBackend
from rlhf.kernels.exact import cpu_attention, cpu_elementwise, cpu_matmul, cpu_recurrence
from rlhf.kernels.exact.functions import ELEMENTWISE, Call, ExactBackend, is_unary
from rlhf.kernels.formulas import with_gradients_of
from rlhf.kernels.recurrent import linear_attention
from rlhf.kernels.recurrent.linear_attention import LinearAttention
from rlhf.kernels.recurrent.segments import Segments


class ExactCpuBackend(ExactBackend, CpuBackend):
    operand_dtype = CpuBackend.operand_dtype
    _attend_to_group = Backend._attend_to_group
    _advance = staticmethod(cpu_recurrence.advance)
    elementwise = staticmethod(cpu_elementwise.elementwise)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.name = "the exact kernels, on oneDNN"

    def linear_forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return cpu_matmul.linear(x.to(self.operand_dtype(dtype)), weight, bias, dtype)

    def pack(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Callable[[Tensor], Tensor]:
        """The weight is only cast in advance, since another layout would round differently."""
        operand = weight.to(self.operand_dtype(dtype))
        return partial(self.linear, weight=operand, bias=bias, dtype=dtype)

    def grouped_matmul(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        experts = zip(pairwise([0, *ends.tolist()]), weights, strict=True)
        used = [(x[start:end], weight) for (start, end), weight in experts if end > start]
        return torch.cat([self.linear_forward(*pair, None, x.dtype) for pair in used])

    @staticmethod
    def _attend_padded(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, spec: AttentionSpec
    ) -> Tensor:
        plain, exact = (partial(x.attend, bias=bias) for x in (padding, cpu_attention))
        return padding.attend_with_gradients_of(plain, exact, q, k, v, spec)

    def _scan_by_token(
        self,
        spec: LinearAttention,
        inputs: tuple[Tensor, ...],
        segments: Segments,
        state: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        size = self.sizes.recurrent_chunk
        return linear_attention.scan(spec, inputs, segments, state, size, cpu_recurrence.chunk)

    def replacement(self, func: Any, *args: Any, **options: Any) -> Call | None:
        if func.__name__ == "baddbmm":
            return _merge_experts(func, *args, **options)
        if func.__name__ not in ELEMENTWISE or not is_unary(*args, *options.values()):
            return None
        x, *rest = args
        is_square = func.__name__ in ("pow", "__pow__") and rest == [2]
        if is_square or (func.__name__ == "rsqrt" and x.dtype == torch.float32):
            return None  # a multiplication; a square root and a division
        return partial(self.elementwise, lambda part: func(part, *rest, **options), x)


def _merge_experts(
    func: Any, base: Tensor, left: Tensor, right: Tensor, **scales: Any
) -> Call | None:
    """This adds LoRA's update to experts. No token takes part, but the number of threads would."""
    if not isinstance(base, torch.nn.Parameter) or set(scales) - {"alpha"}:
        return None

    def merge(base: Tensor, left: Tensor, right: Tensor) -> Tensor:
        update = cpu_matmul.batched_matmul(left.float(), right.float())
        return update.mul_(scales.get("alpha", 1)).add_(base).to(base.dtype)

    return partial(with_gradients_of, partial(func, **scales), merge, base, left, right)
