"""This process's memory: how much is free, and how it is allocated."""

import ctypes
import os
import platform
import sys

import psutil
import torch


def full_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    """Under ZeRO-3 a process holds only a shard of a parameter, whose own shape is then (0,)."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def free_bytes(device: torch.device) -> int:
    """What this process could still use, counting what torch has cached as free."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def use_expandable_segments() -> None:
    """Have torch's GPU allocator grow its segments, unless the user has configured it.

    Every pass has another size. With segments of fixed sizes, the gaps between tensors can take
    almost as much memory as the tensors, and the memory plan leaves no room for that.
    """
    variables = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    is_wsl = "microsoft" in platform.release().lower()  # its driver can fail to map such segments
    if not is_wsl and not any(map(os.environ.get, variables)):
        # Setting the variable would be too late in a program that has already used the GPU.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, where it would unmap each one and fault it in again.

    On a CPU, those page faults would take a third of a training step.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
