"""The backward pass of attention over a `RowTree`, one section at a time.

A section's copies of keys and values are made again here. So the memory is a few times that of the
distinct keys, however many rows there are.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlhf.kernels.formulas import Recomputed
from rlhf.precision.dtypes import at_least_fp32

if TYPE_CHECKING:
    from rlhf.kernels.backend import AttentionSpec, Section


def attend_and_recompute(
    parts: Sequence["Section"],
    attend: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spec: "AttentionSpec",
) -> Tensor:
    """Call `attend(q, k, v, rows, spec)` for each section. Only the inputs are kept."""

    def forward(q: Tensor, k: Tensor, v: Tensor, _: Tensor | None) -> Tensor:
        return torch.cat([attend(*x.select(q, k, v), x.rows, spec) for x in parts])

    def gradients(
        upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> list[Tensor | None]:
        by_section = upstream.split([x.queries.stop - x.queries.start for x in parts])
        sinks = None if sinks is None else sinks.detach().requires_grad_()

        def of_section(number: int, *selected: Tensor) -> list[Any]:
            leaves = [x.detach().requires_grad_() for x in selected]
            with torch.enable_grad():
                out = attend(*leaves, parts[number].rows, replace(spec, sinks=sinks))
            out.backward(by_section[number])
            return [x.grad for x in leaves]

        of_vectors = gradients_by_section(parts, of_section, q, k, v)
        return [*of_vectors, None if sinks is None else sinks.grad]

    return Recomputed.apply(forward, gradients, q, k, v, spec.sinks)


def gradients_by_section(
    parts: Sequence["Section"],
    gradients_of: Callable[..., Sequence[Tensor]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> list[Tensor]:
    """The gradients of `q`, `k` and `v`. `gradients_of(number, q, k, v)` gives one section's."""
    of_q = torch.zeros_like(q)
    sums = [torch.zeros_like(x, dtype=at_least_fp32(x.dtype)) for x in (k, v)]
    for number, part in enumerate(parts):
        of_q[part.queries], *copies = gradients_of(number, *part.select(q, k, v))
        for total in sums:
            total.index_add_(0, part.key_index, copies.pop(0).to(total.dtype))
    return [of_q, sums[0].to(k.dtype), sums[1].to(v.dtype)]
