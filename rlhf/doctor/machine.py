"""Whether this machine's libraries work, found out by using them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from rlhf.errors import first_line
from rlhf.kernels.check import OPERATIONS, problem_with
from rlhf.kernels.choose import choose_backend
from rlhf.precision.dtypes import DTYPES


def check_machine(device: torch.device) -> dict[str, dict[str, Any]]:
    checks: dict[str, Callable[[], str]] = {
        "torch": lambda: f"{torch.__version__}, with transformers {transformers.__version__}",
        "cuda": _cuda,
        "deepspeed": _deepspeed,
        "bf16": partial(_kernels, "bf16", device),
        "fp16": partial(_kernels, "fp16", device),
    }
    return {name: _attempt(check) for name, check in checks.items()}


def _attempt(check: Callable[[], str]) -> dict[str, Any]:
    try:
        return {"ok": True, "detail": check()}
    except Exception as error:  # whatever goes wrong is the finding
        return {"ok": False, "detail": first_line(error)}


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
    return f"all kernels agree with fp64 ({backend.name})"
