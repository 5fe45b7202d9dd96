"""Replay a decode step as one CUDA graph, where that gives the eager step's results."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from rlhf.errors import first_line

log = logging.getLogger(__name__)

Step = Callable[[], None]


def capture_cuda(step: Step) -> Step:
    """Record `step` without running it."""
    graph = torch.cuda.CUDAGraph()
    # Unlike torch.cuda.graph, this neither collects garbage nor empties the allocator's cache.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog keeps polling
        try:
            step()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


class Graphs:
    """Graphs last for one rollout: the cache is then freed, and ZeRO-3 moves the weights."""

    def __init__(self, capture: Callable[[Step], Step] | None) -> None:
        self._capture, self._is_proven = capture, False

    @property
    def enabled(self) -> bool:
        return self._capture is not None

    def step_and_record(self, step: Step, state: list[Tensor]) -> Step:
        """Take one step, and return the quickest way to take more. `step` changes only `state`.

        It may also write to the cache, which a second try overwrites with the same numbers.
        """
        before = [] if self._is_proven or not self._capture else [x.clone() for x in state]
        step()  # also the warm-up that a capture needs
        if not self._capture:
            return step
        after = [x.clone() for x in state] if before else []
        try:
            replay = self._capture(step)
            if self._is_proven:
                return replay
            _restore(state, before)
            replay()
            pairs = zip(state, after, strict=True)
            self._is_proven = all(torch.allclose(a, b, atol=1e-3, equal_nan=True) for a, b in pairs)
            reason = "a replay gave other results"
        except RuntimeError as error:
            self._is_proven, reason = False, first_line(error)
        if after:
            _restore(state, after)
        if self._is_proven:
            return replay
        log.warning("Sampling runs without CUDA graphs, which is slower: %s.", reason)
        self._capture = None
        return step


def _restore(state: list[Tensor], saved: list[Tensor]) -> None:
    for tensor, value in zip(state, saved, strict=True):
        tensor.copy_(value)
