"""What this processor and this build of torch can do."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@cache
def has_onednn() -> bool:
    """Whether torch has oneDNN's x86 kernels."""
    return torch.backends.mkldnn.is_available() and _is_x86()


@cache
def prefers_onednn(is_thin: bool) -> bool:
    """Whether oneDNN is faster than MKL, where torch sends fp32 matmuls.

    On processors other than Intel's, MKL uses no AVX-512, and is slow at thin matmuls: those whose
    result has few rows or columns. Timing the two would not do: they round differently, so each
    run has to choose the same.
    """
    found = torch.cpu.get_capabilities()
    is_faster = is_thin or bool(found.get("avx512_f"))
    return has_onednn() and "Intel" not in found["cpu_name"] and is_faster


@contextmanager
def onednn_bmm() -> Iterator[None]:
    """Inside this context, torch sends batched fp32 matmuls to oneDNN. Ask `prefers_onednn_bmm`."""
    matmuls = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmuls.fp32_precision = matmuls.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmuls.fp32_precision = before


@cache
def prefers_onednn_bmm() -> bool:
    """Whether `onednn_bmm` is faster, and still fp32.

    Its setting is the only way there, and allows oneDNN to round the operands to bf16. oneDNN does
    that only with AMX, which this rules out twice: by the processor's flags, and by trying it.
    """
    if not prefers_onednn(False) or torch.cpu.get_capabilities().get("amx_bf16"):
        return False
    x = torch.full((2, 256, 256), 1 + 2**-12)
    with onednn_bmm():
        return bool((x @ torch.ones_like(x) == 256 + 2**-4).all())


@cache
def has_native(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions that multiply matrices of this dtype."""
    if dtype.itemsize > 2:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if _is_x86():
        # oneDNN also claims bf16 on plain AVX-512, where it only emulates it.
        return torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")
