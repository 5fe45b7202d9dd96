"""Attention by a kernel that keeps only its output and its logsumexp, as flash attention does.

A sink is one more term of the logsumexp. With that logsumexp, the usual backward kernels give the
right gradients for the queries, keys and values, so they know nothing of sinks.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf.kernels.rows import AttentionSpec, RowLengths, RowTree
from rlhf.kernels.tree import gradients_by_section


class AttentionKernel(NamedTuple):
    """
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
