"""Replay a decode step as one CUDA graph, where that gives the results of running it eagerly."""

import logging
import warnings
from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor

from rlhf.errors import first_line, is_out_of_memory

log = logging.getLogger(__name__)

DecodeFn = Callable[[], None]  # takes one decode step, in place


class CudaCapture:
    """Records a step as a CUDA graph, and returns the function that replays it."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        # All graphs share one memory pool, which the newest graph keeps alive. A pool that has
        # lost its last graph, as after a failed first capture, can never be used again.
        self._newest: torch.cuda.CUDAGraph | None = None
        self._made: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def __call__(self, step: DecodeFn) -> DecodeFn:
        if self._newest is None:
            _require_no_host_wait(step)
        pool = self._newest.pool() if self._newest else None
        torch.cuda.empty_cache()  # during a capture, the allocator can't release what it has cached
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # NCCL's own thread keeps polling the GPU, which must not count as an error.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._newest = graph
        self._made.add(graph)
        return graph.replay

    def destroy_graphs(self) -> None:
        for graph in self._made:
            graph.reset()
        self._newest, self._made = None, WeakSet()


def _require_no_host_wait(step: DecodeFn) -> None:
    """Run the step once, and raise if it makes the host wait, as some mixtures of experts do.

    Finding that out through a failed capture would damage the allocator.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch says that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class Graphs:
    """Makes graphs of decode steps. The first is checked, and if it fails, no more are made.

    A graph is valid for as long as the cache and the weights stay at their addresses.
    """

    def __init__(self, capture: Callable[[DecodeFn], DecodeFn] | None) -> None:
        """With `capture=None`, steps always run eagerly."""
        self._capture, self._is_checked = capture, False

    @property
    def enabled(self) -> bool:
        return self._capture is not None

    def destroy(self) -> None:
        """NCCL can't shut down while a graph holds its calls, whoever still refers to that."""
        if isinstance(self._capture, CudaCapture):
            self._capture.destroy_graphs()

    def record(self, step: DecodeFn, state: list[Tensor]) -> DecodeFn:
        """Returns the quickest way to take `step`: a graph's replay, or `step` itself.

        `state` holds the tensors that `step` changes, and is left as it was. `step` may also write
        to the KV cache, as long as the next real step writes the same there, and to scratch.
        """
        assert self._capture is not None
        before = [tensor.clone() for tensor in state]
        step()  # a capture needs this warm-up
        expected = [tensor.clone() for tensor in state]
        _copy(before, state)
        try:
            replay, problem = self._capture(step), None
            if not self._is_checked:
                _copy(before, state)
                replay()
                pairs = zip(state, expected, strict=True)
                if not all(
                    torch.allclose(a, b, rtol=0, atol=1e-3, equal_nan=True) for a, b in pairs
                ):
                    problem = "a replay gave other results"
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            problem = first_line(error)
        _copy(before, state)
        if problem is None:
            self._is_checked = True
            return replay
        log.warning("Sampling runs without CUDA graphs, which is slower: %s.", problem)
        if not self._is_checked:  # else an earlier graph may be in flight
            self.destroy()
        self._capture = None
        return step


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
