"""RMS norm in one kernel: ours where it can be used, and else torch's on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf import cpu_kernels
from rlhf.cpu_kernels import layers
from rlhf.models.fused.probing import agree, stand_in_for
from rlhf.models.fused.usable import has_triton
from rlhf.models.residual import blocks


def fuse_norm(module: nn.Module) -> None:
    if type(module).__name__.endswith("RMSNorm"):
        stand_in = stand_in_for(module, weight=torch.linspace(0.5, 2, 16))
        stock, ours = partial(type(module).forward, stand_in), partial(_normalize, stand_in)
        if agree(stock, ours, torch.linspace(-4, 5, 32).view(2, 16)):
            module.forward = _FusedNorm(module)


def round_inside_norms(body: nn.Module, hidden_states: Callable[[], Tensor]) -> None:
    """With an fp32 residual stream on a GPU, have the blocks' norms give 16 bits.

    Attention and the MLP round their inputs anyway, so this saves a kernel and changes no bit. If
    `hidden_states()` does change, something else reads those results, and they stay in fp32.
    """
    forwards = [child.forward for block in blocks(body) for child in block.children()]
    norms = [x for x in forwards if isinstance(x, _FusedNorm)]
    if not norms:
        return
    before = hidden_states()
    for norm in norms:
        norm.rounds = True
    if not torch.equal(hidden_states(), before):
        for norm in norms:
            norm.rounds = False


class _FusedNorm:
    """Stands in for a norm's `forward`."""

    def __init__(self, norm: Any) -> None:
        self._norm = norm
        self.rounds = False  # whether our GPU kernel gives the weight's dtype, and not the input's

    def __call__(self, x: Tensor) -> Tensor:
        norm = self._norm
        weight, epsilon = norm.weight, norm.variance_epsilon
        if weight.shape != x.shape[-1:]:
            return type(norm).forward(norm, x)
        if cpu_kernels.can_take(x):
            return layers.rms_norm(x, weight, epsilon)
        if x.is_cpu:
            return type(norm).forward(norm, x)
        if has_triton(x.device):
            from rlhf.models.fused import gpu_norm

            dtype = weight.dtype if self.rounds else x.dtype
            if (result := gpu_norm.rms_norm(x, weight, epsilon, dtype)) is not None:
                return result
        return _normalize(norm, x)


def _normalize(norm: Any, x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon)
