"""The dtype policy: a model's body may run in 16 bits, and nothing else does."""

import torch
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def body_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 on a GPU that has it, fp16 on an older one, and fp32 on a CPU."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def result_dtype(*operands: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in operands) else torch.float32


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, without making the host wait for a GPU to finish its queued work."""
    if x.is_cpu and device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def as_mask(mask: Tensor, x: Tensor) -> Tensor:
    """`mask` as booleans of the shape and device of `x`."""
    return to_device(mask.bool(), x.device).expand_as(x)


def masked_fp32(mask: Tensor, *operands: Tensor) -> list[Tensor]:
    """The operands in fp32 or wider, with zeros outside the mask.

    Call it before any arithmetic: masking a result is too late, because the backward pass then
    multiplies a zero gradient by a NaN derivative.
    """
    dtype = result_dtype(*operands)
    return [torch.where(as_mask(mask, x), x.to(dtype), 0) for x in operands]
