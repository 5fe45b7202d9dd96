"""Choose a model's backend. No other code asks what the hardware can do."""

import logging
from functools import cache

import torch

from rlhf.kernels.backend import Backend
from rlhf.kernels.check import problem_with, why_not_exact, why_recurrence_differs
from rlhf.kernels.cpu.backend import CpuBackend
from rlhf.kernels.cuda.backend import (
    FLA_KERNELS,
    KERNELS,
    CudaBackend,
    names_of,
    why_no_flash,
    why_no_triton,
)
from rlhf.kernels.cuda.chunked import why_no_fla
from rlhf.kernels.exact import NotExactError
from rlhf.kernels.exact.cpu import ExactCpuBackend

log = logging.getLogger(__name__)


def choose_backend(
    device: torch.device,
    dtype: torch.dtype,
    *,
    fast: bool = True,
    exact: bool = False,
    fp32_attention: bool = False,
    recurrent: frozenset[str] = frozenset(),
) -> Backend:
    """A new backend for a model whose weights are in `dtype`.

    `recurrent` names the operations of its recurrent layers, as `check.py` does.
    The meta device stands for a GPU in the memory plan's trace.

    Raises:
        NotExactError: With `exact`, if this device can't keep that promise.
    """
    if exact:
        reason = _why_no_exact_backend(device, dtype)
        if "step" in recurrent:
            reason = reason or _why_no_exact_recurrence(device, dtype)
        if reason:
            raise NotExactError(reason)
        return _exact_backend(device, dtype, recurrent)
    if device.type == "cpu":
        return CpuBackend(device, dtype, fast)
    if fast and device.type == "cuda":
        kernels = _working_kernels(device, dtype, fp32_attention)
        return CudaBackend(device, kernels | _recurrent_kernels(device, dtype, recurrent))
    return CudaBackend(device)


def pads_attention(device: torch.device) -> bool:
    """Whether this GPU's attention will pad rows, which takes more memory. It runs no kernel."""
    return device.type == "cuda" and why_no_flash(device) is not None


@cache
def _working_kernels(
    device: torch.device, dtype: torch.dtype, fp32_attention: bool
) -> frozenset[str]:
    attention_dtype = torch.float32 if fp32_attention else dtype
    unused = "attention" if attention_dtype == torch.float32 else "fp32_attention"
    dtypes = {x: attention_dtype if "attention" in x else dtype for x in KERNELS if x != unused}
    return _try_each(device, dtypes)


@cache
def _recurrent_kernels(
    device: torch.device, dtype: torch.dtype, wanted: frozenset[str]
) -> frozenset[str]:
    """In fp32, flash-linear-attention would round to TF32."""
    usable = sorted(wanted & {"step"} if dtype == torch.float32 else wanted)
    return _try_each(device, dict.fromkeys(usable, dtype))


def _try_each(device: torch.device, dtypes: dict[str, torch.dtype]) -> frozenset[str]:
    """Each kernel is tried by itself on this GPU, so that one failure costs only that kernel."""
    working, failed = set(), dict[str, list[str]]()
    for kernel, dtype in dtypes.items():
        alone, operation = CudaBackend(device, {kernel}), kernel.removeprefix("fp32_")
        reason = why_no_flash(device) if kernel == "attention" else why_no_triton(device)
        if kernel in FLA_KERNELS:
            reason = reason or why_no_fla()
        if reason := reason or problem_with(operation, alone, dtype):
            failed.setdefault(reason, []).append(kernel)
        else:
            working.add(kernel)
    for reason, kernels in failed.items():
        log.warning("rlhf runs without %s, which is slower: %s.", names_of(kernels), reason)
    return frozenset(working)


@cache
def _why_no_exact_backend(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cpu":
        if not torch.backends.mkldnn.is_available():
            return "this build of torch has no oneDNN, whose matmuls it needs on a CPU"
        return why_not_exact(_exact_backend(device, dtype), dtype, length=320)
    if reason := why_no_triton(device):
        return reason
    backend = _exact_backend(device, dtype)
    for operation in ("linear", "attention", "log_probs", "sample"):
        if reason := problem_with(operation, backend, dtype):
            return f"its kernel for {operation} can't be used, since {reason}"
    return why_not_exact(backend, dtype, length=72)


@cache
def _why_no_exact_recurrence(device: torch.device, dtype: torch.dtype) -> str | None:
    backend = _exact_backend(device, dtype)
    if reason := problem_with("step", backend, dtype):
        return f"its kernel for linear attention can't be used, since {reason}"
    return why_recurrence_differs(backend, dtype)


def _exact_backend(
    device: torch.device, dtype: torch.dtype, recurrent: frozenset[str] = frozenset()
) -> Backend:
    if device.type == "cpu":
        return ExactCpuBackend(device, dtype)
    from rlhf.kernels.exact.cuda import ExactCudaBackend  # it needs Triton

    flash = _working_kernels(device, dtype, False) & {"attention"}
    return ExactCudaBackend(device, flash | _recurrent_kernels(device, dtype, recurrent - {"step"}))
