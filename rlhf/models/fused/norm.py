"""RMS norm, by torch's own fused kernel on a GPU, and by ours on a CPU."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf import cpu_kernels
from rlhf.cpu_kernels import layers
from rlhf.models.fused.probing import agree, stand_in_for
from rlhf.models.fused.usable import passes
from rlhf.models.kernel_checks import in_fp64, random_tensors, require_close

_NAME = "RMS norm"


def fuse_norm(module: nn.Module) -> None:
    if type(module).__name__.endswith("RMSNorm"):
        stand_in = stand_in_for(module, weight=torch.linspace(0.5, 2, 16))
        stock, ours = partial(type(module).forward, stand_in), partial(_normalize, stand_in)
        if agree(stock, ours, torch.linspace(-4, 5, 32).view(2, 16)):
            module.forward = partial(_forward, module)


def _forward(norm: Any, x: Tensor) -> Tensor:
    if cpu_kernels.can_take(x) and norm.weight.shape == x.shape[-1:]:
        return layers.rms_norm(x, norm.weight, norm.variance_epsilon)
    is_usable = not x.is_cpu and passes(_NAME, _check, x.device, x.dtype, x.shape[-1])
    return _normalize(norm, x) if is_usable else type(norm).forward(norm, x)


def _normalize(norm: Any, x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon)


@torch.enable_grad()
def _check(device: torch.device, dtype: torch.dtype, width: int) -> None:
    x, upstream, weight = random_tensors(device, dtype, (3, width), (3, width), (width,))
    # Gradient checkpointing must not take the check's tensors for the model's.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        out = nn.functional.rms_norm(x.requires_grad_(), (width,), weight.requires_grad_(), 0.1)
    grad_x, grad_weight = torch.autograd.grad(out, (x, weight), upstream)

    scale = 1 / np.sqrt(np.square(in_fp64(x)).mean(1, keepdims=True) + 0.1)
    unit, weighted = in_fp64(x) * scale, in_fp64(upstream) * in_fp64(weight)
    along = (weighted * unit).mean(1, keepdims=True)
    require_close(_NAME, out, unit * in_fp64(weight))
    require_close(_NAME, grad_x, scale * (weighted - unit * along))
    require_close(_NAME, grad_weight, (in_fp64(upstream) * unit).sum(0))
