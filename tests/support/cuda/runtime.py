"""Stand-ins for the functions and classes of `torch.cuda`. Streams and events order nothing."""

import os
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from tests.support.cuda.calls import place_named
from tests.support.cuda.graphs import CUDAGraph, Pool
from tests.support.cuda.state import counters, device, host_waits

_CpuGenerator = torch.Generator


def _returning(value):
    return lambda *args, **kwargs: value


class Event:
    __init__ = wait = _returning(None)
    query = _returning(True)

    def record(self, stream=None):
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)

    def synchronize(self):
        host_waits()


class Stream(nullcontext):
    wait_stream = wait_event = _returning(None)
    query = _returning(True)

    def __init__(self, device=None, priority=0):
        super().__init__(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        host_waits()


class _AnyGenerator(type(_CpuGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _CpuGenerator)


class Generator(_CpuGenerator, metaclass=_AnyGenerator):
    """A CPU's generator, which reports the device that it was made for."""

    device = None

    def __new__(cls, device="cpu"):
        if torch.device(device).type != "cuda":
            return _CpuGenerator(device)
        generator = super().__new__(cls)
        generator.device = torch.device(device)
        return generator


def _visible_gpus():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return range(device.card.gpus)
    return [int(x) for x in visible.split(",") if x.isdigit() and int(x) < device.card.gpus]


def device_count():
    return len(_visible_gpus())


def set_device(name):
    device.index = place_named(name)


@contextmanager
def _using_device(name):
    before = device.index
    if name is not None and place_named(name) >= 0:
        set_device(name)
    try:
        yield
    finally:
        device.index = before


def get_device_properties(name=None):
    return SimpleNamespace(
        name="Virtual GPU",
        uuid=f"GPU-{_visible_gpus()[device.index]}",
        total_memory=device.card.memory,
        major=9,
        minor=0,
        multi_processor_count=132,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
    )


def mem_get_info(device_name=None):
    return device.card.memory - counters.held, device.card.memory


def memory_stats(device=None):
    statistics = {"num_alloc_retries": 0}
    for kind in ("allocated", "reserved", "active"):
        statistics[f"{kind}_bytes.all.current"] = counters.held
        statistics[f"{kind}_bytes.all.peak"] = counters.peak
    return statistics


def reset_peak_memory_stats(device=None):
    counters.peak = counters.held


def empty_cache():
    device.reserved = counters.held


def set_sync_debug_mode(mode):
    device.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


def install():
    stream = Stream()
    functions = (
        device_count,
        set_device,
        get_device_properties,
        mem_get_info,
        memory_stats,
        reset_peak_memory_stats,
        empty_cache,
        set_sync_debug_mode,
    )
    vars(torch.cuda).update(
        {function.__name__: function for function in functions},
        is_available=lambda: device_count() > 0,
        is_initialized=lambda: device_count() > 0,
        init=_returning(None),
        is_bf16_supported=_returning(True),
        get_device_capability=_returning((9, 0)),
        current_device=lambda: device.index,
        device=_using_device,
        Stream=Stream,
        Event=Event,
        stream=nullcontext,
        current_stream=_returning(stream),
        default_stream=_returning(stream),
        synchronize=lambda device=None: host_waits(),
        get_sync_debug_mode=lambda: device.sync_debug_mode,
        CUDAGraph=CUDAGraph,
        graph_pool_handle=Pool,
        is_current_stream_capturing=lambda: device.capturing is not None,
        memory_allocated=lambda device=None: counters.held,
        memory_reserved=lambda device=None: counters.held,
        max_memory_allocated=lambda device=None: counters.peak,
        max_memory_reserved=lambda device=None: counters.peak,
        # The device draws from the CPU's generator, which torch seeds, saves and restores itself.
        manual_seed=_returning(None),
        manual_seed_all=_returning(None),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=_returning(None),
    )
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _returning(None)
    torch.cuda.nccl.version = _returning((2, 28, 0))
    torch.Generator = Generator
