"""Which storages are on the device, and how many bytes they hold.

The mark is on the storage, so views, parameters and `.data = ...` follow it with no further work.
Sizes are exact: there is no rounding to blocks, no fragmentation and no CUDA context.
"""

import torch
from torch import Tensor, UntypedStorage

from tests.support.cuda.state import counters, device

HOST = -1  # A place is HOST or the index of a GPU, as in `Tensor.get_device`.

_resize_storage = UntypedStorage.resize_


class Allocation:
    """Device memory. Its storage holds the only reference, so both are freed together."""

    __slots__ = ("index", "size")

    def __init__(self, index):
        self.index, self.size = index, 0

    def resize(self, size):
        free = device.card.memory - counters.held
        if device.capturing:
            free -= device.capturing.cached
        if size - self.size > max(free, 0):
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size} bytes. GPU {self.index} has a total"
                f" capacity of {device.card.memory} bytes of which {free} bytes is free."
            )
        counters.held += size - self.size
        counters.peak = max(counters.peak, counters.held)
        if not device.capturing:
            device.reserved = max(device.reserved, counters.held)
        self.size = size

    def __del__(self, counters=counters):  # bound here, as globals are cleared at exit
        counters.held -= self.size


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout is torch.strided else UntypedStorage()


def place_of(tensor):
    allocation = storage_of(tensor).allocation
    return allocation.index if allocation else HOST


def allocate(storage, index):
    """Put a storage on a GPU, or bring its size up to date if it is there already."""
    if storage.device.type == "cpu":  # and not "meta"
        allocation = storage.allocation or Allocation(index)
        allocation.resize(storage.nbytes())
        storage.allocation = allocation


def tensors_in(values):
    """The tensors among `values` and in their nested lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def _resize(storage, size):
    if storage.allocation:
        storage.allocation.resize(size)
    with torch._C._DisableTorchDispatch():
        return _resize_storage(storage, size)


def _saved_location(storage):
    return f"cuda:{storage.allocation.index}" if storage.allocation else None


def _restore(storage, location):
    if not location.startswith("cuda"):
        return None
    index = torch.device(location).index
    allocate(storage, device.index if index is None else index)
    return storage


def install():
    UntypedStorage.allocation = None
    UntypedStorage.pinned = False
    UntypedStorage.resize_ = _resize
    # torch.save writes where a tensor was, and torch.load puts it back there.
    torch.serialization.register_package(0, _saved_location, _restore)
