"""Start the process group, and let the ranks decide things together."""

import atexit
import itertools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from rlhf.engine import devices, memory, network
from rlhf.engine.relay import Relay
from rlhf.errors import RLHFError, first_line
from rlhf.parent_watch import stop_with_launcher

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_DEFAULT_TIMEOUT = 1800
_TIME_TO_FAIL = timedelta(seconds=30)  # the most by which ranks differ in reporting one error
_failures = itertools.count()


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    _group: Any  # gloo, so that Python objects travel without touching a GPU

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @cached_property
    def relay(self) -> Relay:
        return Relay(self.rank)

    def describe(self) -> str:
        """Such as "2 ranks on NVIDIA H100, over NCCL". The device is this rank's."""
        ranks = "1 rank" if self.size == 1 else f"{self.size} ranks"
        backend = "NCCL" if self._uses_nccl else "gloo"
        return f"{ranks} on {devices.device_name(self.device)}, over {backend}"

    def warn_of_unused_hardware(self) -> None:
        """Warn if the job leaves a GPU idle, or uses several without NCCL."""
        if self.device.type == "cpu":
            if reason := devices.why_gpu_is_unused():
                log.warning(
                    "This machine has an NVIDIA GPU, but the job runs on the CPU: %s. docs/gpu.md "
                    "says what a GPU needs. If you want the CPU, set CUDA_VISIBLE_DEVICES=-1.",
                    reason,
                )
        elif self.size > 1 and not self._uses_nccl:
            log.warning(
                "The ranks communicate over gloo, which copies every tensor through CPU memory. "
                "For NCCL, give each rank a GPU of its own, and start no gloo group before the run."
            )

    @property
    def _uses_nccl(self) -> bool:
        # A program's own group may name a backend for each kind of device, or none.
        return self.device.type == "cuda" and dist.get_backend() != "gloo"

    def share(self, count: int) -> range:
        """This rank's part of `count` items. The parts, in rank order, make up the whole."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, item: _T) -> list[_T]:
        """Every rank's item, on every rank. The ranks' warnings travel with the items."""
        if self.size == 1:
            return [item]
        own = (item, self.relay.take_unsent())
        parts = [own] * self.size
        dist.all_gather_object(parts, own, self._group)
        self.relay.show([messages for _, messages in parts])
        return [item for item, _ in parts]

    def concatenate(self, items: list[_T]) -> list[_T]:
        """All ranks' lists, joined in rank order."""
        return [item for part in self.gather(items) for item in part]

    def concatenate_tensors(self, own: Tensor) -> Tensor:
        """All ranks' flat CPU tensors, joined in rank order. Their lengths may differ."""
        lengths = self.gather(len(own))
        joined = own.new_empty(sum(lengths))
        for rank, part in enumerate(joined.split(lengths)):
            if rank == self.rank:
                part.copy_(own)
            if self.size > 1 and len(part):
                dist.broadcast(part, rank, self._group)
        return joined

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace a CPU tensor with its sum over all ranks."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group)
        return tensor

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises RLHFError or OSError on any rank, all ranks raise that message.

        The block must not hold a collective. Any other exception ends its own rank with a
        traceback, and the others then notice that it has gone.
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

    def check_in(self, error: BaseException | None = None) -> None:
        """After a program's own code, which raised `error` here. Collective.

        If it raised only on other ranks, this one raises RLHFError.
        """
        own = None if error is None else f"{type(error).__name__}: {first_line(error)}"
        for rank, failure in enumerate(self.gather(own)):
            if failure and not own:
                raise RLHFError(f"The program raised on rank {rank}: {failure}")

    def have_all_failed(self) -> bool:
        """After an error: whether the other ranks call this too, so that collectives still work.

        It asks the key-value store, since a rank without the error may be in any collective.
        """
        if self.size == 1:
            return True
        store = dist.PrefixStore(f"rlhf/failure/{next(_failures)}", c10d._get_default_store())
        try:
            store.set(str(self.rank), "")
            store.wait(list(map(str, range(self.size))), _TIME_TO_FAIL)
        except RuntimeError:
            return False
        return True


_joined: list[Ranks] = []


def join(timeout: float | None = None) -> Ranks:
    """Join the launcher's ranks, or form a group of one. The group lasts as long as the process.

    Args:
        timeout: The seconds that any collective may wait from now on, in every process group.
            None keeps the current limit, which starts at 1,800.
    """
    if not _joined:
        timeout = timeout or _DEFAULT_TIMEOUT
        _joined.append(_join(timedelta(seconds=timeout)))
    if timeout is not None:
        _set_timeout(timedelta(seconds=timeout))
    return _joined[0]


def _set_timeout(timeout: timedelta) -> None:
    """torch has no public way to list the groups, or to change the default for new ones."""
    # DeepSpeed makes its groups later, and without a timeout, so they get these defaults.
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    c10d._get_default_store().set_timeout(timeout)  # NCCL waits here at a group's first collective
    for group in c10d._world.pg_map:
        with suppress(RuntimeError):  # a group of the user's, on a backend that has no timeout
            group.set_timeout(timeout)


def _join(timeout: timedelta) -> Ranks:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    device = devices.choose_device()
    if device.type == "cuda":
        memory.use_expandable_segments()
    elif local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    os.environ.setdefault("LOCAL_RANK", "0")

    stop_with_launcher()
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if on_one_node := size in (1, local_ranks):
        network.stay_on_loopback()
    if not dist.is_initialized() and size == 1:  # a store in memory needs no port
        backend = _backend_for([devices.gpu_identity(device)])
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave)
    if dist.is_initialized() and dist.get_world_size() == 1:
        return Ranks(0, 1, device, None)
    group = _connect(device, on_one_node, timeout)
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), device, group)
    kinds = ranks.gather(device.type)
    if len(set(kinds)) > 1:
        raise RLHFError(
            f"Rank {kinds.index('cpu')} has no usable GPU, though rank {kinds.index('cuda')} has "
            "one. Check its node's driver and CUDA_VISIBLE_DEVICES with `rlhf doctor`."
        )
    return ranks


def _connect(device: torch.device, on_one_node: bool, timeout: timedelta) -> Any:
    """Start the main group, unless the user's program has, and return a gloo group beside it."""
    if dist.is_initialized():
        store, rank, size = c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    else:
        store, rank, size = _rendezvous(on_one_node, timeout)
    try:
        route = None  # unknown, for a group that no launcher started
        if "WORLD_SIZE" in os.environ and not on_one_node:
            route = network.route_to_peers(store, rank, size)
        if interface := network.choose_interface(route):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        if not dist.is_initialized():
            store.set(f"rlhf/gpu/{rank}", devices.gpu_identity(device))
            gpus = store.multi_get([f"rlhf/gpu/{other}" for other in range(size)])
            backend = _backend_for([bytes(gpu).decode() for gpu in gpus])
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=size, timeout=timeout
            )
            atexit.register(_leave)
        group = dist.new_group(backend="gloo", timeout=timeout)
        dist.barrier(group)  # rank 0 holds the store, so it must not end while others still connect
        return group
    except RuntimeError as error:
        raise RLHFError(
            f"Rank {rank} could not connect to the other ranks. {network.connection_advice()} "
            f"({first_line(error)})"
        ) from None


def _backend_for(gpus: list[str]) -> str:
    """NCCL if every rank has a GPU of its own. `gpus` holds each rank's `gpu_identity`."""
    return "nccl" if all(gpus) and len(set(gpus)) == len(gpus) else "gloo"


def _rendezvous(on_one_node: bool, timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Meet the other ranks at MASTER_ADDR. Returns the shared store, the rank and the size."""
    try:
        if on_one_node and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            port, rank, size = (int(os.environ[x]) for x in ("MASTER_PORT", "RANK", "WORLD_SIZE"))
            store = network.loopback_store(port, rank, size, timeout)
        else:
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    except (RuntimeError, ValueError, KeyError, OSError) as error:
        place = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise RLHFError(
            f"The ranks could not meet at {place}. Every node must be started, and be able to "
            f"reach MASTER_ADDR, where MASTER_PORT must be free. ({first_line(error)})"
        ) from None
    store.set_timeout(timeout)
    return dist.PrefixStore("default_pg", store), rank, size  # torchrun shares the store


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
