"""Whether a fused kernel may run. Where one may not, a note says so, once."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from rlhf.models.kernel_checks import problem_in, why_no_triton

log = logging.getLogger(__name__)

_NEED_TRITON = ("gpu_norm", "gpu_gate", "gpu_rotary", "gpu_decoding", "distribution", "sampling")
_verdicts: dict[tuple[Any, ...], bool] = {}


@cache
def has_triton(device: torch.device) -> bool:
    reason = why_no_triton(device, *(f"{__package__}.{name}" for name in _NEED_TRITON))
    if reason and device.type == "cuda":
        log.warning("rlhf runs without most of its fused kernels, which is slower: %s.", reason)
    return reason is None


def passes(name: str, check: Callable[..., None], device: torch.device, *variant: Any) -> bool:
    """Whether the kernel for `name` passes `check(device, *variant)`, which runs only once.

    `variant` holds the dtypes, sizes and options for which the kernel is compiled anew.
    """
    key = (check, device, *variant)
    if key not in _verdicts:
        if device.type == "meta":
            return True
        if torch.cuda.is_current_stream_capturing():  # a check would make the host wait
            return False
        if problem := problem_in(name, check, device, *variant):
            log.warning("rlhf computes %s step by step, which is slower: %s.", name, problem)
        _verdicts[key] = problem is None
    return _verdicts[key]
