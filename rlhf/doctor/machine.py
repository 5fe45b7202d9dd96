"""Whether this machine's libraries work, found out by using them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers

from rlhf.errors import first_line
from rlhf.kernels.backend import Backend
from rlhf.kernels.check import OPERATIONS, problem_with
from rlhf.kernels.choose import choose_backend
from rlhf.precision.dtypes import DTYPES


@dataclass(frozen=True)
class Check:
    ok: bool
    detail: str


def check_machine(device: torch.device) -> dict[str, Check]:
    checks: dict[str, Callable[[], str]] = {
        "torch": lambda: f"{torch.__version__}, with transformers {transformers.__version__}",
        "cuda": _cuda,
        "deepspeed": _deepspeed,
        "bf16": partial(_kernels, "bf16", device),
        "fp16": partial(_kernels, "fp16", device),
    }
    return {name: _attempt(check) for name, check in checks.items()}


def _attempt(check: Callable[[], str]) -> Check:
    try:
        return Check(True, check())
    except Exception as error:  # whatever goes wrong is the finding
        return Check(False, first_line(error))


def _cuda() -> str:
    if not torch.cuda.is_available():
        build = "this torch is a CPU build" if torch.version.cuda is None else "no GPU is visible"
        raise RuntimeError(f"{build}; training runs on the CPU")
    gpu = torch.cuda.get_device_properties(0)
    count, gib = torch.cuda.device_count(), gpu.total_memory / 2**30
    return f"{torch.version.cuda}, {count} x {gpu.name}, {gib:.0f} GiB each"


def _deepspeed() -> str:
    from rlhf.engine.trial import take_a_step

    return f"{take_a_step()}, took a ZeRO-3 step"


def _kernels(name: str, device: torch.device) -> str:
    dtype = DTYPES[name]
    backend = choose_backend(device, dtype)
    for operation in OPERATIONS:
        if problem := problem_with(operation, backend, dtype):
            raise RuntimeError(f"{operation}: {problem}")
    matrix = torch.ones((4096 if device.type == "cuda" else 256,) * 2, device=device)
    speed = _seconds(backend, matrix) / _seconds(backend, matrix.to(dtype))
    return (
        f"all kernels agree with fp64 ({backend.name}), and matmuls run at "
        f"{speed:.2g} times fp32's speed"
    )


def _seconds(backend: Backend, matrix: torch.Tensor) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        backend.matmul(matrix, matrix, matrix.dtype)[0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times)
