"""The memory that each rank of a job can count on."""

import os
import socket
from dataclasses import dataclass

import psutil
import torch

from rlhf.engine.memory import free_bytes
from rlhf.engine.ranks import Ranks

GIB = 2**30
# The CUDA context is paid for before free memory is measured. A card's nominal size includes it.
CUDA_CONTEXT = GIB // 2
# Kept out of every plan: NCCL's buffers, cuBLAS's workspaces and CUDA graphs, which torch's
# allocator does not count, and a share for the gaps between the blocks that it does.
_LIBRARIES, _FRAGMENTATION = GIB // 2, 0.06


@dataclass(frozen=True)
class Hardware:
    """All sizes are bytes for one rank: that with the least, if they differ."""

    ranks: int
    total: int  # of the device
    free: int  # of the device
    host_free: int | None = None  # CPU memory for offloading; None if it is not known
    device: torch.device | None = None  # this rank's; None if it is not at hand

    @classmethod
    def nominal(cls, gpus: int, gib: float) -> "Hardware":
        """Idle GPUs of `gib` GiB each, on a machine that is not at hand."""
        return cls(gpus, int(gib * GIB), max(int(gib * GIB) - CUDA_CONTEXT, 0))

    @classmethod
    def measure(cls, ranks: Ranks) -> "Hardware":
        """Collective. Ranks on one card share its memory equally, as do ranks on one host."""
        device, host = ranks.device, socket.gethostname()
        # A scheduler may show each rank a different card as its device 0.
        card = (host, os.environ.get("CUDA_VISIBLE_DEVICES"), device.index)
        cards = ranks.gather(card)
        on_card, on_host = cards.count(card), sum(other[0] == host for other in cards)
        memory = psutil.virtual_memory()
        total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else memory.total
        mine = (total // on_card, free_bytes(device) // on_card, memory.available // on_host)
        total, free, host_free = map(min, zip(*ranks.gather(mine), strict=True))
        return cls(ranks.size, total, free, host_free, device)

    @property
    def usable(self) -> int:
        """What a plan may fill with tensors: the free memory, less a margin."""
        return int(self.free * (1 - _FRAGMENTATION)) - min(_LIBRARIES, self.free // 16)
