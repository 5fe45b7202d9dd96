"""The `FusedLogits` of a CPU."""

import torch
from torch import Tensor

from rlhf import cpu_kernels
from rlhf.cpu_kernels import logits as kernels
from rlhf.models.candidates import find_candidates
from rlhf.models.head import Distribution, FusedLogits, LogitTransform


def _normalize(
    logits: Tensor,
    transform: LogitTransform,
    ids: Tensor,
    floors: Tensor | None,
    dtype: torch.dtype,
) -> Distribution | None:
    if not cpu_kernels.can_take(logits):
        return None
    return kernels.Distribution(logits, ids, floors, transform.scale, transform.cap, dtype)


def _draw(
    logits: Tensor, uniforms: Tensor, top_k: int | None, top_p: float | None
) -> tuple[Tensor, Tensor, Tensor] | None:
    if not cpu_kernels.can_take(logits):
        return None
    if top_k is None and top_p is None:
        floors, counts = None, torch.full_like(uniforms, logits.shape[1], dtype=torch.long)
    else:
        floors, counts, _ = find_candidates(logits, top_k, top_p)
    return *kernels.draw(logits, uniforms, floors), counts


CPU_LOGITS = FusedLogits(_normalize, _draw)
