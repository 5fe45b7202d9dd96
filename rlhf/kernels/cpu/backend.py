"""A CPU's matmuls go to the library that is fastest on it. Its host can read any tensor at once."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlhf.kernels import logits, padding
from rlhf.kernels.backend import AttentionSpec, Backend
from rlhf.kernels.cpu import decoding, processor
from rlhf.kernels.cpu.widening import WidenedMatmuls
from rlhf.kernels.logits import Candidates

_FEW_ROWS = 32  # such a matmul spends most of its time reading the weight
_THIN = 128  # see `prefers_onednn`
_TILE_ELEMENTS = 2**20  # of a weight: an fp32 copy of this many stays in the processor's cache
# oneDNN compiles a kernel for each shape, which a matmul with smaller operands doesn't repay.
_SMALLEST_FOR_ONEDNN = 2**15
# For packed weights. It is of all memory, not of what is free, so that a resumed run does the same.
_SHARE_OF_MEMORY = 1 / 6
# For attention by oneDNN's matmuls. The backward pass keeps the scores, which limits the keys.
_FEWEST_SCORES, _MOST_KEYS = 2**17, 384
_STATE_ELEMENTS_A_RUN = 2**17  # copying fewer takes less time than one more run of operators
_TOP_P_TRIES = (128, 2048, 16384)  # how many of the largest logits to sort, until they are enough


class CpuBackend(Backend):
    def __init__(self, device: torch.device, dtype: torch.dtype, fast: bool = True) -> None:
        """Without `fast`, a model's layers change only where they would otherwise crawl."""
        super().__init__(device)
        self._dtype, self._packs = dtype, fast and processor.has_onednn()
        self._natives = {x for x in (torch.bfloat16, torch.float16) if processor.has_native(x)}
        self._prefers_onednn = {x: processor.prefers_onednn(x) for x in (False, True)}
        self._has_bmm = fast and processor.prefers_onednn_bmm()
        is_widened = self.operand_dtype(dtype) != dtype
        gains = fast and dtype == torch.float32 and self._prefers_onednn[True]
        self.has_own_linear = is_widened or gains
        self.name = "torch and oneDNN" if self._packs else "plain torch"
        if is_widened:
            self.name += ", with 16-bit matmuls computed in fp32"

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """In which this CPU multiplies, for a result in `dtype`."""
        return dtype if dtype.itemsize > 2 or dtype in self._natives else torch.float32

    def matmul(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        if self.operand_dtype(dtype) != torch.float32:
            return super().matmul(left, right, dtype)
        left = left.float()
        is_wide = right.shape[1] > len(right) and right.numel() > _TILE_ELEMENTS
        if right.dtype == torch.float32 or not is_wide or len(left) >= _THIN:
            return self._fp32_matmul(left, right.float()).to(dtype)
        # With few rows, a whole copy of a wide weight, such as a head's, takes most of the time.
        parts = right.split(max(_TILE_ELEMENTS // len(right) // 64, 1) * 64, 1)
        return torch.cat([self._fp32_matmul(left, x.float()) for x in parts], 1).to(dtype)

    def head_gradient_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """They end up in 16 bits, and torch's fast 16-bit matmul has no fp32 result here."""
        return self.operand_dtype(dtype)

    def can_pack(self, elements: int) -> bool:
        size = elements * self.operand_dtype(self._dtype).itemsize
        return self._packs and size <= _SHARE_OF_MEMORY * psutil.virtual_memory().total

    def pack(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Callable[[Tensor], Tensor]:
        """In oneDNN's layout. Rearranging a weight takes as long as a decode step's matmul."""
        operands = self.operand_dtype(dtype)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(operands).contiguous())
        bias = None if bias is None else bias.to(operands)
        if weight.dtype == operands:
            return lambda x: onednn_linear(x, packed, bias)
        return lambda x: onednn_linear(x.to(operands), packed, bias).to(dtype)

    def function_mode(self) -> TorchFunctionMode | None:
        is_native = self.operand_dtype(self._dtype) == self._dtype
        return None if is_native else WidenedMatmuls(self._dtype)

    def find_candidates(self, x: Tensor, top_k: int | None, top_p: float | None) -> Candidates:
        if top_k is not None or top_p is None:
            return super().find_candidates(x, top_k, top_p)
        tries = [count for count in _TOP_P_TRIES if 4 * count < x.shape[1]]
        return _nucleus(x, x.softmax(-1), top_p, tries)

    _group_rows = staticmethod(decoding.group_rows)
    _attend_to_group = staticmethod(decoding.attend)

    def _attend_padded(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, spec: AttentionSpec
    ) -> Tensor:
        """torch's fused attention multiplies with MKL, so two matmuls of oneDNN's can beat it."""
        is_large = q.shape[:3].numel() * k.shape[2] >= _FEWEST_SCORES
        if self._has_bmm and is_large and k.shape[2] <= _MOST_KEYS and not spec.softcap:
            return padding.attend_by_matmuls(q, k, v, bias, spec, _OneDnnBmm.apply)
        return super()._attend_padded(q, k, v, bias, spec)

    def _advance_slots(self, state: Tensor, slots: Tensor, *operands: Tensor) -> Tensor:
        """Each run of neighbouring slots is updated where it lies, since copies take longer."""
        if (own := slots.tolist()) == list(range(own[0], own[0] + len(own))):
            return self._advance(state[own[0] : own[-1] + 1], *operands)
        ascending, order = slots.sort(stable=True)
        starts = [0, *((ascending.diff() != 1).nonzero()[:, 0] + 1).tolist()]
        if state[0].numel() * len(slots) < _STATE_ELEMENTS_A_RUN * len(starts):
            return super()._advance_slots(state, slots, *operands)
        runs = (x[order].tensor_split(starts[1:]) for x in operands)
        outputs = [
            self._advance(state[first : first + len(run[0])], *run)
            for first, *run in zip(ascending[starts].tolist(), *runs, strict=True)
        ]
        return torch.cat(outputs)[order.argsort()]

    def _bmm(self, left: Tensor, right: Tensor) -> Tensor:
        return _OneDnnBmm.apply(left, right) if self._has_bmm else super()._bmm(left, right)

    def _fp32_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if len(left) <= _FEW_ROWS < right.shape[1] and right.T.is_contiguous():
            return self._fp32_matmul(right.T, left.T).T.contiguous()  # faster for few rows
        # oneDNN has only a very slow kernel for a right operand with gaps.
        is_dense = right.is_contiguous() or right.T.is_contiguous()
        is_large = (
            max(left.numel(), right.numel()) >= _SMALLEST_FOR_ONEDNN and min(right.shape) >= 8
        )
        # Its linear layer first copies a left operand that is stored by columns, as in a weight's
        # gradient. Its batched matmul doesn't.
        if is_dense and is_large and self._has_bmm and not left.is_contiguous():
            with processor.onednn_bmm():
                return torch.mm(left, right)
        is_thin = min(len(left), right.shape[1]) < _THIN and left.is_contiguous()
        if is_dense and is_large and self._prefers_onednn[is_thin]:
            return onednn_linear(left, right.T, None)
        return torch.mm(left, right)


class _OneDnnBmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        with processor.onednn_bmm():
            return left @ right

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        with processor.onednn_bmm():
            return upstream @ right.mT, left.mT @ upstream


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x` [..., K] times the transpose of `weight` [N, K], which may be packed, plus `bias` [N]."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _nucleus(x: Tensor, probs: Tensor, top_p: float, tries: list[int]) -> Candidates:
    """Sort only the largest logits. The rows for which they are too few try again with more."""
    top_logits, top_ids = x.topk(tries[0] if tries else x.shape[1])
    counts = logits.count_until(probs.gather(1, top_ids), top_p)
    found = Candidates.first(counts, top_logits, top_ids)
    if tries and len(short := (counts == tries[0]).nonzero()[:, 0]):
        again = _nucleus(x[short], probs[short], top_p, tries[1:])
        for whole, part in zip(found, again, strict=True):
            whole[short] = part
    return found
