"""NCCL groups, carried by gloo or by torch's fake process group."""

import importlib
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support.cuda.memory import HOST, tensors_in
from tests.support.cuda.state import Group, counters, device, host_waits, site

_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
}
_init_process_group, _new_group = c10d.init_process_group, c10d.new_group
_get_backend, _wait = c10d.get_backend, dist.Work.wait
_backends = {}  # by the group's name


def check(name, args, inputs, places):
    """Refuse what NCCL would refuse, and count the bytes of device tensors."""
    group = dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))
    if _is_nccl(group):
        if name == "barrier":
            host_waits()
        elif HOST in places:
            raise RuntimeError(f"No backend type associated with device type cpu (in {name})")
        elif not all(x.is_contiguous() for x in inputs) and "_base" in name:
            raise ValueError("Tensors must be contiguous")
    if name != "barrier" and max(places, default=HOST) != HOST:
        kind = next((kind for key, kind in _KINDS.items() if key in name), name.strip("_"))
        sizes = [sum(x.nbytes for x in tensors_in((side,))) for side in args]
        counters.collective_bytes[kind] += max(sizes)
        counters.kernels += 1


def for_replay(op, args):
    """A graph's kernel for a collective that works in place. Only NCCL's can be captured."""
    group = dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))
    if not _is_nccl(group):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def kernel(*args, **kwargs):
        kind = next((kind for key, kind in _KINDS.items() if key in op.__name__), "broadcast")
        counters.collective_bytes[kind] += sum(x.nbytes for x in tensors_in(args))
        dist.Work.unbox(op(*args, **kwargs)[-1]).wait()

    return kernel


def _is_nccl(group):
    return _backends.get((group or dist.group.WORLD).group_name) == "nccl"


def _note(group, backend, timeout):
    if isinstance(group, dist.ProcessGroup):  # a rank outside the group gets a placeholder
        _backends[group.group_name] = backend
        counters.groups.append(Group(backend, timeout.total_seconds(), site()))


def init_process_group(backend=None, init_method=None, timeout=None, device_id=None, **options):
    backend = backend or "nccl"
    timeout = timeout or c10d._get_default_timeout(backend)
    if device.card.fake_ranks:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
        _init_process_group(
            "fake", store=dist.HashStore(), rank=0, world_size=device.card.fake_ranks
        )
    else:
        _init_process_group("gloo", init_method, timeout, **options)
    _note(dist.group.WORLD, backend, timeout)


def new_group(ranks=None, timeout=None, backend=None, device_id=None, **options):
    backend = backend or get_backend()
    timeout = timeout or c10d._get_default_timeout(backend)
    group = _new_group(ranks, timeout, **options)
    _note(group, backend, timeout)
    return group


def get_backend(group=None):
    carrier = _get_backend(group)
    return _backends.get((group or dist.group.WORLD).group_name, carrier)


def _device_for_objects(group=None):
    return "cuda" if _is_nccl(group) else "cpu"


def _wait_unseen(work, *args, **kwargs):
    """gloo copies results from its own buffers as it waits. NCCL does no such thing."""
    with torch._C._DisableTorchDispatch():
        return _wait(work, *args, **kwargs)


def install():
    for module in (dist, c10d):
        module.init_process_group, module.new_group = init_process_group, new_group
    # c10d keeps its own two, or it would look for NCCL's classes.
    dist.get_backend, dist.is_nccl_available = get_backend, lambda: True
    c10d.default_pg_nccl_timeout = timedelta(minutes=10)  # a CPU build of torch has none
    c10d._get_object_coll_device = _device_for_objects
    dist.Work.wait = _wait_unseen
