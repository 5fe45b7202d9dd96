"""Start the process group, and let the ranks decide things together."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlhf.errors import RLHFError
from rlhf.orphans import stop_with_launcher

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    _group: Any  # gloo, so that Python objects travel without touching a GPU

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        """This rank's part of `count` items. The parts, in rank order, make up the whole."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, item: _T) -> list[_T]:
        """Every rank's item, on every rank."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, self._group)
        return items

    def concatenate(self, items: list[_T]) -> list[_T]:
        return [item for part in self.gather(items) for item in part]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If bad input or a disk fails the block on one rank, it fails on all.

        The block must not hold a collective. Any other exception ends its rank with a traceback,
        and the others then notice that it has gone.
        """
        failure = None
        try:
            yield
        except RLHFError as error:
            failure = str(error)
        except OSError as error:
            place = f"Cannot use {error.filename}: " if error.filename else ""
            failure = f"{place}{error.strerror or error}."
        for message in self.gather(failure):
            if message is not None:
                raise RLHFError(message) from None


_joined: list[Ranks] = []


def join(timeout: float = 1800) -> Ranks:
    """Join the launcher's ranks, or form a group of one.

    The group lasts as long as the process, with the `timeout`, in seconds, that it began with.
    """
    if not _joined:
        _joined.append(_join(timedelta(seconds=timeout)))
    return _joined[0]


def _join(timeout: timedelta) -> Ranks:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
        backend = "nccl" if local_ranks <= gpus else "gloo"  # NCCL can't share a GPU
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes this as the GPU's index
    elif local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    os.environ.setdefault("LOCAL_RANK", "0")

    stop_with_launcher()
    if not dist.is_initialized():
        _start_group(backend, timeout)
        atexit.register(_leave)
    size = dist.get_world_size()
    group = dist.new_group(backend="gloo", timeout=timeout) if size > 1 else None
    return Ranks(dist.get_rank(), size, device, group)


def _start_group(backend: str, timeout: timedelta) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group(backend, timeout=timeout)
        return
    # A store in memory needs no port, and what gloo and NCCL open stays on loopback.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
