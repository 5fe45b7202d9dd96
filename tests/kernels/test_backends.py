"""Every operation of every backend against fp64. test_definitions.py holds fp64 to the formulas."""

from unittest import mock

import pytest
import torch

from rlhf.kernels.backend import Backend
from rlhf.kernels.check import OPERATIONS, error_of, problem_with
from rlhf.kernels.choose import choose_backend
from rlhf.kernels.cpu import processor
from rlhf.kernels.cpu.backend import CpuBackend
from rlhf.kernels.cuda.backend import KERNELS, RECURRENT_KERNELS, CudaBackend
from tests.support.cuda import counters, on_virtual_gpus

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def cpu_with(**answers):
    def make(dtype):
        with mock.patch.multiple(processor, **answers):
            return CpuBackend(CPU, dtype)

    return make


def compiled_cpu(dtype):
    backend = CpuBackend(CPU, dtype)
    backend.formulas.compiles_from = 1
    return backend


def exact_gpu(_):
    from rlhf.kernels.exact.cuda import ExactCudaBackend

    return ExactCudaBackend(GPU, {"attention"})


BACKENDS = {
    "plain": lambda _: Backend(CPU),
    "cpu": lambda dtype: choose_backend(CPU, dtype),
    "cpu-mkl": cpu_with(prefers_onednn=lambda _: False),
    "cpu-onednn": cpu_with(prefers_onednn=lambda _: processor.has_onednn()),
    "cpu-without-16-bits": cpu_with(has_native=lambda dtype: dtype.itemsize > 2),
    "cpu-compiled": compiled_cpu,
    "cpu-exact": lambda dtype: choose_backend(CPU, dtype, exact=True),
    "gpu-plain": lambda _: CudaBackend(GPU),
    "gpu": lambda _: CudaBackend(GPU, KERNELS | RECURRENT_KERNELS),
    "gpu-exact": exact_gpu,
}
TRITON_KERNELS = {
    "gpu-plain": set(),
    "gpu": {"_decode", "_merge", "_summarize", "_logit_gradient", "_sample"}
    | {"_add_and_norm", "_rotate_both", "_gated_silu", "_recur", "fla"},
    "gpu-exact": {
        "_matmul",
        "_attention",
        "_summarize",
        "_logit_gradient",
        "_sample",
        "_candidates",
        "_recur",
    },
}


def _errors(name, dtype):
    backend = BACKENDS[name](dtype)
    return {operation: error_of(operation, backend, dtype) for operation in OPERATIONS}


def _errors_on_gpu(name, dtype):
    from tests.support.cuda import fla, triton_kernels

    triton_kernels.use_real_kernels()
    fla.install()
    errors = _errors(name, dtype)
    has_fp32 = name != "gpu-plain" and dtype == FP32
    for_fp32 = {"_attention", "_attention_gradients"} if has_fp32 else set()
    assert set(counters.triton_calls) == TRITON_KERNELS[name] | for_fp32
    assert bool(counters.flash_calls) == (name == "gpu" and dtype != FP32)
    return errors


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(
            name,
            dtype,
            id=f"{name}-{dtype}",
            marks=[pytest.mark.slow] if "gpu" in name or "compiled" in name else [],
        )
        for name in BACKENDS
        # Compiling takes a minute for each dtype, and test_compiler.py compiles in fp32.
        for dtype in ([BF16] if "compiled" in name else [FP32, BF16, FP16])
    ],
)
def test_every_operation_and_its_gradients_agree_with_fp64(name, dtype, notes):
    if "gpu" in name:
        pytest.importorskip("triton")
        [errors] = on_virtual_gpus(1, _errors_on_gpu, name, dtype)
    else:
        errors = _errors(name, dtype)
    assert {operation: x for operation, x in errors.items() if not x <= 1} == {}
    assert not notes


@pytest.mark.parametrize("factor", [1.001, torch.nan])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_comparison_finds_a_small_fault(operation, factor):
    backend = Backend(CPU)
    method = operation if hasattr(backend, operation) else "recur"
    right = getattr(backend, method)

    def wrong(x, *args, **options):
        return right(x * factor, *args, **options)

    def wrong_norm(*args, **options):  # the norm would undo a factor on its input
        return right(*args, **options) * factor

    setattr(backend, method, wrong_norm if method in ("rms_norm", "recur", "step") else wrong)
    assert "times what rounding can explain" in problem_with(operation, backend, FP32)
