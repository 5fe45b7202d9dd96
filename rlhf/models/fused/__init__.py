"""Compute in one kernel what transformers, or the head, would compute step by step.

Two things guard each kernel. A probe on the CPU shows that the module it replaces computes the same
formula, whatever its class is called. And at its first use, a check compares it with fp64 on the
device. The `gpu_` modules, `distribution` and `sampling` need Triton, so ask `has_triton`
first. A CPU's kernels are in `rlhf.cpu_kernels`.
"""

from functools import partial

import torch
from torch import Tensor, nn

from rlhf import cpu_kernels
from rlhf.models.fused.cpu_logits import CPU_LOGITS
from rlhf.models.fused.gate import fuse_gate
from rlhf.models.fused.norm import fuse_norm
from rlhf.models.fused.probing import agree, stand_in_for
from rlhf.models.fused.rotary import fuse_rotary
from rlhf.models.fused.usable import has_triton
from rlhf.models.head import STOCK_KERNELS, FusedLogits, LogitKernels, StockKernels


def fuse(body: nn.Module, device: torch.device) -> None:
    """Only this model changes. For the memory plan, the meta device stands for a GPU."""
    swaps = [_fuse_gelu]
    has_kernels = cpu_kernels.are_usable() if device.type == "cpu" else has_triton(device)
    if has_kernels or device.type != "cpu":
        swaps.append(fuse_norm)
    if has_kernels:
        swaps += [fuse_gate, fuse_rotary]
    for module in body.modules():
        for swap in swaps:
            swap(module)


def fused_logit_kernels(device: torch.device) -> LogitKernels:
    if device.type == "cuda" and has_triton(device):
        from rlhf.models.fused import distribution, sampling

        return StockKernels(FusedLogits(distribution.normalize, sampling.draw))
    return StockKernels(CPU_LOGITS) if device.type == "cpu" else STOCK_KERNELS


def _fuse_gelu(module: nn.Module) -> None:
    if type(module).__name__.endswith("GELUActivation"):
        stock = partial(type(module).forward, stand_in_for(module))
        if agree(stock, _gelu, torch.linspace(-4, 5, 32).view(2, 16)):
            module.forward = _gelu


def _gelu(x: Tensor) -> Tensor:
    return nn.functional.gelu(x, approximate="tanh")
