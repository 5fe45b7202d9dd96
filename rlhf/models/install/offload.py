"""Keep the inputs of checkpointed blocks in CPU memory until the backward pass.

A copy runs on a second stream, beside a block's own work: outwards while that block runs, and back
while the block above it is differentiated. The main stream waits for a copy before its tensor can
be freed, so the allocator needs no record of the second stream, and the peak is known.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# torch rounds pinned memory up to a power of two, and reuses only blocks of the same size. So a
# tensor is stored in parts of this many bytes.
_PART_BYTES = 2**24


class Offloader:
    """For the blocks of one model."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._newest: Callable[[], _Stored | None] = lambda: None

    def run(self, forward: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Call a checkpointed `forward`, which saves `hidden`."""
        if not torch.is_grad_enabled():
            return forward(hidden, *args, **kwargs)
        hidden = hidden.contiguous()
        stored = _Stored(hidden, self._stream, below=self._newest)
        self._newest, place = weakref.ref(stored), (hidden.data_ptr(), hidden.shape)
        alive = self._newest  # a saved tensor keeps its hooks, so they must not hold another

        def pack(x: Tensor) -> Any:
            return alive() if (x.data_ptr(), x.shape) == place else x

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                return forward(hidden, *args, **kwargs)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)


class _Stored:
    def __init__(self, x: Tensor, stream: Any, below: Callable[[], "_Stored | None"]) -> None:
        self._stream, self._below, self._like = stream, below, (x.shape, x.dtype, x.device)
        self._fetched: Tensor | None = None
        parts = _parts(x.detach())
        self._parts = [torch.empty(y.shape, dtype=y.dtype, pin_memory=True) for y in parts]
        self._copy(parts, self._parts)

    def take(self) -> Tensor:
        """The tensor on its device. The one below it starts on its way."""
        fetched, self._fetched = self._fetch(), None
        torch.cuda.current_stream().wait_stream(self._stream)
        if below := self._below():
            below._fetch()
        return fetched

    def _fetch(self) -> Tensor:
        if self._fetched is None:
            shape, dtype, device = self._like
            self._fetched = torch.empty(shape, dtype=dtype, device=device)
            self._copy(self._parts, _parts(self._fetched))
        return self._fetched

    def __del__(self) -> None:
        if self._fetched is not None:  # a backward pass has failed, and a copy may be under way
            self._stream.synchronize()

    def _copy(self, sources: Any, targets: Any) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)


def _unpack(saved: Any) -> Tensor:
    return saved.take() if isinstance(saved, _Stored) else saved


def _parts(x: Tensor) -> tuple[Tensor, ...]:
    return x.view(-1).split(_PART_BYTES // x.element_size())
