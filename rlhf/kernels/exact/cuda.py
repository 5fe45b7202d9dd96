"""The exact backend of a GPU. It needs Triton.

Its kernels add up in fp32, in an order that only the model's sizes decide: no tile size is tuned,
no sum is split between programs, and there are no atomics. They never make the host wait, so a CUDA
graph can hold them. Gradients need not be exact, so the usual kernels compute those.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.kernels.backend import AttentionSpec, BlockTables, RowLengths
from rlhf.kernels.cuda import recurrence, sampling
from rlhf.kernels.cuda.attention import Rows, attend
from rlhf.kernels.cuda.attention_gradients import TRITON
from rlhf.kernels.cuda.backend import FLASH, AttentionKernel, CudaBackend
from rlhf.kernels.exact import cuda_matmul
from rlhf.kernels.exact.cuda_functions import REPLACEMENTS
from rlhf.kernels.exact.functions import Call, ExactBackend, in_kernel
from rlhf.kernels.logits import Drawn
from rlhf.kernels.padding import attend_with_gradients_of


class ExactCudaBackend(ExactBackend, CudaBackend):
    linear_forward = staticmethod(cuda_matmul.matmul)
    _scan_by_token = staticmethod(recurrence.scan)
    grouped_matmul = staticmethod(cuda_matmul.grouped_matmul)

    def __init__(self, device: torch.device, kernels: Collection[str]) -> None:
        """`kernels` compute only gradients: flash attention, and flash-linear-attention."""
        super().__init__(device, {*kernels, "log_probs", "step"})
        self.name = "the exact kernels, in Triton"

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, spec: AttentionSpec
    ) -> Tensor:
        if self._attention_kernel(q, k, v, spec):
            return super().attention(q, k, v, rows, spec)
        plain = partial(super().attention, rows=rows)
        exact = partial(_output, rows=rows.derive(Rows.packed))
        return in_kernel(attend_with_gradients_of, plain, exact, q, k, v, spec)

    def sample(self, x: Tensor, uniforms: Tensor, top_k: int | None, top_p: float | None) -> Drawn:
        """The token's log-prob comes from the kernel that the trainer uses."""
        tokens, _, counts = sampling.sample(x, uniforms, top_k, top_p)
        candidates = sampling.find_candidates(x, top_k, top_p) if top_k or top_p else None
        return Drawn(tokens, self.log_probs(x, tokens, candidates).target_logprobs, counts)

    def replacement(self, func: Any, *args: Any, **options: Any) -> Call | None:
        if func.__name__ == "baddbmm" and isinstance(args[0], torch.nn.Parameter):
            return partial(func, *args, **options)  # LoRA's update of experts, with no token in it
        replace = REPLACEMENTS.get(func.__name__)
        return replace(func, *args, **options) if replace and args[0].is_cuda else None

    def _attention_kernel(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
    ) -> AttentionKernel | None:
        """Flash attention's backward pass needs only the output and the logsumexp of ours."""
        if q.dtype == torch.float32 or not torch.is_grad_enabled():
            return TRITON
        return FLASH._replace(forward=TRITON.forward) if self._takes_flash(q, v, spec) else None

    def _attend_in_span(
        self, q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, spec: AttentionSpec
    ) -> Tensor:
        if torch.is_grad_enabled():  # only in the backward pass, which computes a span again
            return super()._attend_in_span(q, k, v, rows, spec)
        return _output(q, k, v, rows.derive(Rows.packed)._replace(is_causal=False), spec)

    def _attend_to_cache(
        self, q: Tensor, keys: Tensor, values: Tensor, tables: BlockTables, spec: AttentionSpec
    ) -> Tensor:
        return _output(q, keys.flatten(0, 1), values.flatten(0, 1), tables.derive(Rows.paged), spec)


def _output(q: Tensor, k: Tensor, v: Tensor, rows: Rows, spec: AttentionSpec) -> Tensor:
    return attend(q, k, v, rows, spec)[0]
