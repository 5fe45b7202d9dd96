"""Give this process the virtual device."""

import importlib.util
import os
import sys
import threading

import torch

from tests.support.cuda import bitsandbytes_backend, calls, collectives, memory, runtime
from tests.support.cuda.operators import Operators
from tests.support.cuda.state import Card, counters, device

_thread = threading.local()
_run_backward = torch.autograd._engine_run_backward
_run_thread = threading.Thread._bootstrap_inner


def install(**card):
    """`card` has the fields of `Card`. A later call only changes the card."""
    if device.card is None:
        assert "deepspeed" not in sys.modules, "DeepSpeed has already chosen its accelerator"
        importlib.import_module("torch._dynamo")  # its import reads the real torch.cuda
        sys.modules["pynvml"] = None  # or DeepSpeed would ask a real card for its free memory
        for part in (memory, calls, runtime, collectives, bitsandbytes_backend):
            part.install()
        if importlib.util.find_spec("triton"):  # it is made for Linux only
            importlib.import_module("tests.support.cuda.triton_kernels").install()
        torch.compile, torch.func.vjp = _not_compiled, _vjp
        torch.autograd._engine_run_backward = _backward_on_device
        threading.Thread._bootstrap_inner = _thread_on_device
        _watch_this_thread()
    device.card = Card(**card)
    if os.environ.pop("HIDES_REAL_GPUS", None) and not os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if device.card.fake_ranks:  # no launcher started them, and there is nobody to meet
        os.environ.pop("WORLD_SIZE", None)
    os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"


def _not_compiled(function=None, **options):
    """Inductor would make code for a real GPU."""
    if function is None:
        return _not_compiled
    counters.compilations += 1
    return function


def _vjp(function, *inputs):
    """torch's own wraps tensors in a way that hides their storage, which has the device's mark."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        result = function(*inputs)
    return result, lambda upstream: torch.autograd.grad(result, inputs, upstream)


def _watch_this_thread():
    _thread.calls = calls.Calls()
    _thread.calls.__enter__()
    Operators(_thread.calls).__enter__()


def _thread_on_device(thread):
    """torch's modes belong to one thread, and transformers loads weights in several."""
    _thread.calls = calls.Calls()
    with _thread.calls, Operators(_thread.calls):
        _run_thread(thread)


def _backward_on_device(*args, **kwargs):
    """torch leaves a mode while it runs the call that the mode saw, but hooks need it again."""
    with _thread.calls:
        return _run_backward(*args, **kwargs)
