"""A GPU has cuBLAS, torch's flash attention, and Triton kernels where no library does the job."""

import importlib
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf.errors import first_line
from rlhf.kernels.backend import (
    AttentionSpec,
    Backend,
    BlockTables,
    Recurrence,
    RowLengths,
    RowTree,
)
from rlhf.kernels.cuda import chunked
from rlhf.kernels.logits import Candidates, Distribution, Drawn
from rlhf.kernels.recurrent.convolution import Convolution
from rlhf.kernels.recurrent.linear_attention import LinearAttention
from rlhf.kernels.recurrent.segments import Segments
from rlhf.kernels.sizes import GPU_SIZES
from rlhf.kernels.tree import gradients_by_section

log = logging.getLogger(__name__)

_LAYERS = "Triton layers for sampling"
# The operations that have a kernel, with its name in messages. Attention has another one for fp32.
KERNELS = {
    "attention": "flash attention",
    "fp32_attention": "Triton attention",
    "decode_attention": "Triton decoding",
    "log_probs": "Triton log-probs",
    "sample": "Triton sampling",
    "add_and_norm": _LAYERS,
    "rotate_both": _LAYERS,
    "gated_activation": _LAYERS,
}
# Only a model with such layers tries these.
FLA_KERNELS = dict.fromkeys(
    ("convolution", "delta_rule", "linear_attention"), "flash-linear-attention"
)
RECURRENT_KERNELS = {"step": "Triton linear attention", **FLA_KERNELS}
_LARGEST_HEAD = 256


def names_of(kernels: Collection[str]) -> str:
    names = KERNELS | RECURRENT_KERNELS
    return ", ".join(dict.fromkeys(name for x, name in names.items() if x in kernels))


def why_no_flash(device: torch.device) -> str | None:
    is_old = torch.cuda.get_device_capability(device) < (8, 0)
    return "the card's compute capability is below 8.0" if is_old else None


def why_no_triton(device: torch.device) -> str | None:
    try:
        importlib.import_module("rlhf.kernels.cuda.decoding")
    except (ImportError, AttributeError) as error:  # an old Triton lacks what the kernels use
        return f"Triton 3.6 or later is not installed ({first_line(error)})"
    return why_no_flash(device)  # they need the same cards


class AttentionKernel(NamedTuple):
    """One that keeps only its output and its logsumexp, as flash attention does.

    A sink is one more term of the logsumexp. With that logsumexp, the usual backward kernels give
    the right gradients for the queries, keys and values, so they know nothing of sinks.

    Attributes:
        forward: From q, k, v, the rows and the spec, to the output and logsumexp [heads, queries].
        gradients: From the upstream gradient, those five tensors, the rows and the spec, to the
            gradients of q, k and v.
    """

    forward: Callable[..., Sequence[Tensor]]
    gradients: Callable[..., Sequence[Tensor]]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, rows: RowLengths | RowTree, spec: AttentionSpec
    ) -> Tensor:
        """On a tree it keeps no copy of a key, and computes nothing twice."""
        return _Attention.apply(q, k, v, spec.sinks, self, rows, spec)


class CudaBackend(Backend):
    sizes = GPU_SIZES
    has_graphs = True
    has_fp32_results = True

    def __init__(self, device: torch.device, kernels: Collection[str] = ()) -> None:
        """Only the operations in `kernels`, which are keys of `KERNELS`, use their kernel."""
        super().__init__(device)
        self._kernels = kernels
        self.name = names_of(kernels) or "plain torch"
        self.fuses_add_and_norm = "add_and_norm" in kernels
        self._reported: set[str] = set()

    def linear_forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if x.dtype == dtype:  # cuBLAS adds the bias before it rounds
            return torch.nn.functional.linear(x, weight, bias)
        return super().linear_forward(x, weight, bias, dtype)

    def matmul(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        if left.dtype == dtype:
            return super().matmul(left, right, dtype)
        return torch.mm(left, right, out_dtype=dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        if not self._samples_with("add_and_norm"):
            return super().rms_norm(x, weight, eps, dtype)
        from rlhf.kernels.cuda.layers import add_and_norm

        return add_and_norm(x, None, weight, eps, dtype)[1]

    def add_and_norm(
        self, x: Tensor, branch: Tensor, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        if not self._samples_with("add_and_norm"):
            return super().add_and_norm(x, branch, weight, eps, dtype)
        from rlhf.kernels.cuda.layers import add_and_norm

        return add_and_norm(x, branch, weight, eps, dtype)

    def rotate_both(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        if not self._samples_with("rotate_both"):
            return super().rotate_both(q, k, cos, sin, dtype)
        from rlhf.kernels.cuda.layers import rotate_both

        return rotate_both(q, k, cos, sin, dtype)

    def gated_activation(self, gate: Tensor, up: Tensor, kind: str) -> Tensor:
        if kind != "silu" or not self._samples_with("gated_activation"):
            return super().gated_activation(gate, up, kind)
        from rlhf.kernels.cuda.layers import gated_silu

        return gated_silu(gate, up)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, spec: AttentionSpec
    ) -> Tensor:
        if kernel := self._attention_kernel(q, k, v, spec):
            return kernel.attend(q, k, v, rows, spec)
        if (repeats := q.shape[1] // k.shape[1]) > 1:
            # With fewer key heads than query heads, torch would keep all the scores.
            k, v = (x.repeat_interleave(repeats, dim=1) for x in (k, v))
        return super().attention(q, k, v, rows, spec)

    def tree_attention(
        self, q: Tensor, k: Tensor, v: Tensor, rows: RowTree, spec: AttentionSpec
    ) -> Tensor:
        if kernel := self._attention_kernel(q, k, v, spec):
            return kernel.attend(q, k, v, rows, spec)
        return super().tree_attention(q, k, v, rows, spec)

    def decode_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: list[Tensor],
        tables: BlockTables,
        spec: AttentionSpec,
    ) -> Tensor:
        if "decode_attention" not in self._kernels or max(k.shape[2], v.shape[2]) > _LARGEST_HEAD:
            return super().decode_attention(q, k, v, cache, tables, spec)
        from rlhf.kernels.cuda.decoding import store_and_attend

        return store_and_attend(q, k, v, cache, tables, spec)

    def step(
        self, spec: Recurrence, inputs: tuple[Tensor, ...], state: Tensor, slots: Tensor
    ) -> Tensor:
        if isinstance(spec, Convolution) or "step" not in self._kernels:
            return super().step(spec, inputs, state, slots)
        from rlhf.kernels.cuda.recurrence import step

        return step(spec, inputs, state, slots)

    def log_probs(
        self, x: Tensor, targets: Tensor, candidates: Candidates | None = None
    ) -> Distribution:
        if "log_probs" not in self._kernels:
            return super().log_probs(x, targets, candidates)
        from rlhf.kernels.cuda.log_probs import FusedDistribution

        return FusedDistribution(x, targets, None if candidates is None else candidates.floors)

    def sample(self, x: Tensor, uniforms: Tensor, top_k: int | None, top_p: float | None) -> Drawn:
        if "sample" not in self._kernels:
            return super().sample(x, uniforms, top_k, top_p)
        from rlhf.kernels.cuda.sampling import sample

        return sample(x, uniforms, top_k, top_p)

    def _convolve_row(self, spec: Convolution, x: Tensor) -> Tensor:
        if "convolution" not in self._kernels:
            return super()._convolve_row(spec, x)
        return chunked.convolve_row(spec, x)

    def _scan_in_chunks(
        self,
        spec: LinearAttention,
        inputs: tuple[Tensor, ...],
        segments: Segments,
        state: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        kernel = "delta_rule" if len(inputs) == 5 else "linear_attention"
        if kernel not in self._kernels or inputs[0].dtype == torch.float32:  # it would use TF32
            return super()._scan_in_chunks(spec, inputs, segments, state)
        return chunked.scan(spec, inputs, segments, state)

    def _attention_operands(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """torch's kernels for 16 bits keep the scores in fp32."""
        return q, k, v.to(q.dtype)

    def _attention_kernel(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
    ) -> AttentionKernel | None:
        fits = max(k.shape[2], v.shape[2]) <= _LARGEST_HEAD
        if "fp32_attention" in self._kernels and q.dtype == k.dtype == torch.float32 and fits:
            from rlhf.kernels.cuda.attention_gradients import TRITON

            return TRITON
        return FLASH if self._takes_flash(q, v, spec) else None

    def _samples_with(self, kernel: str) -> bool:
        return self.is_sampling and kernel in self._kernels

    def _takes_flash(self, q: Tensor, v: Tensor, spec: AttentionSpec) -> bool:
        """If it is this model's layer that rules flash attention out, that is logged once."""
        if "attention" not in self._kernels or q.dtype == torch.float32:
            return False
        size = q.shape[-1]
        # Cards of compute capability 8.6 and 8.9 have no backward pass from 200 to 224.
        fits = size == v.shape[-1] and size % 8 == 0 and (size <= 192 or size == _LARGEST_HEAD)
        reason = "a soft cap" if spec.softcap else None if fits else "heads of this size"
        if reason and reason not in self._reported:
            self._reported.add(reason)
            log.info(
                "Attention runs padded, which is slower: flash attention can't take %s.", reason
            )
        return reason is None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, *rest: Any) -> Tensor:
        kernel, rows, spec = ctx.rest = rest
        if isinstance(rows, RowTree):
            parts = rows.derive(RowTree.sections, spec.window)
            results = [kernel.forward(*x.select(q, k, v), x.rows, spec) for x in parts]
        else:
            results = [kernel.forward(q, k, v, rows, spec)]
        outputs, logsumexps = zip(*results, strict=True)
        out = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        ctx.save_for_backward(q, k, v, sinks, out, *logsumexps)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, sinks, out, *logsumexps), (kernel, rows, spec) = ctx.saved_tensors, ctx.rest
        of_sinks = None
        if ctx.needs_input_grad[3]:
            weights = (sinks[:, None] - torch.cat(logsumexps, 1)).exp()
            of_sinks = -(weights.T * (upstream.float() * out).sum(2)).sum(0)
        if isinstance(rows, RowTree):
            parts = rows.derive(RowTree.sections, spec.window)

            def of_section(number: int, *inputs: Tensor) -> Sequence[Tensor]:
                own = parts[number].queries
                saved = (*inputs, out[own], logsumexps[number])
                return kernel.gradients(upstream[own], saved, parts[number].rows, spec)

            gradients = gradients_by_section(parts, of_section, q, k, v)
        else:
            gradients = kernel.gradients(upstream, (q, k, v, out, *logsumexps), rows, spec)
        return *gradients, of_sinks, None, None, None


def _flash(
    q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, spec: AttentionSpec
) -> tuple[Tensor, Tensor]:
    # The kernel's causal mask puts a row's last query level with its last key.
    out, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *_flash_arguments(rows), False, **_flash_options(spec)
    )
    if spec.sinks is None:
        return out, logsumexp
    with_sinks = torch.logaddexp(logsumexp, spec.sinks[:, None])
    return out.mul_((logsumexp - with_sinks).exp().T[:, :, None]), with_sinks


def _flash_gradients(
    upstream: Tensor, saved: Sequence[Tensor], rows: RowLengths, spec: AttentionSpec
) -> Sequence[Tensor]:
    random_state = upstream.new_empty(2, dtype=torch.uint64)  # only dropout would read it
    return torch.ops.aten._flash_attention_backward(
        upstream.contiguous(),
        *(*saved, *_flash_arguments(rows), random_state, random_state[0]),
        **_flash_options(spec),
    )


def _flash_arguments(rows: RowLengths) -> tuple[Tensor, Tensor, int, int, float, bool]:
    """What torch's flash operators take after their tensors: the rows, no dropout, and causal."""
    return rows.cumulative_queries, rows.cumulative, rows.most_queries, rows.longest, 0.0, True


def _flash_options(spec: AttentionSpec) -> dict[str, float]:
    window = {"window_size_left": spec.window - 1, "window_size_right": 0} if spec.window else {}
    return {"scale": spec.scale, **window}


FLASH = AttentionKernel(_flash, _flash_gradients)
