"""See every operator, those of backward passes too: check it, run it, and place its results."""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.cuda import bitsandbytes_backend, collectives, rules
from tests.support.cuda.kernels import KERNELS
from tests.support.cuda.memory import HOST, allocate, storage_of, tensors_in
from tests.support.cuda.state import counters, device, host_waits

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MATMULS = {
    "mm": 0,
    "bmm": 0,
    "_grouped_mm": 0,
    "addmm": 1,
    "addmm_": 1,
    "baddbmm": 1,
}  # where the factors start


class Operator:
    """What is known of an operator before it is called."""

    def __init__(self, op):
        self.name = op.overloadpacket.__name__
        self.kernel = KERNELS.get(op, op)
        if op.namespace == "bitsandbytes":
            self.kernel = bitsandbytes_backend.kernel_of(op, self.written)
        self.is_collective = op.namespace == "c10d"
        self.is_composite = op.namespace == "aten" and op.has_kernel_for_dispatch_key(_COMPOSITE)
        changes_only_shape = op.is_view or torch.Tag.inplace_view in op.tags
        changes_only_shape |= self.name == "_unsafe_view"  # a view that autograd doesn't track
        self.launches = not changes_only_shape and "empty" not in self.name
        self._written = [
            (position, argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]

    def written(self, args, kwargs):
        """The tensors that a call changes in place."""
        return tensors_in(
            args[position] if position < len(args) else kwargs.get(name)
            for position, name in self._written
        )


_describe = cache(Operator)


class Operators(TorchDispatchMode):
    """`calls` is this thread's `Calls`, which knows the device that Python code asked for."""

    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch wraps each call, which doubles its cost

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        operator, kwargs = _describe(op), kwargs or {}
        with torch._C.DisableTorchFunction():
            if operator.is_composite and torch.is_inference_mode_enabled():
                with self:  # autograd, which is off, would have split it into its kernels
                    return op._op_dk(_COMPOSITE, *args, **kwargs)
            if operator.name == "lift_fresh":
                return self._from_python(args[0])
            return self._run(op, operator, args, kwargs)

    def _run(self, op, operator, args, kwargs):
        inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
        storages = [storage_of(x) for x in inputs]
        places = [x.allocation.index if x.allocation else HOST for x in storages]
        if operator.name == "dim_zero_all_to_all":  # DeepSpeed's, whose own operators go unseen
            counters.collective_bytes["all_to_all"] += inputs[0].nbytes
        if operator.is_collective:
            collectives.check(operator.name, args, inputs, places)
            if device.capturing:
                device.capturing.record(collectives.for_replay(op, args), args, kwargs, None)
            return op(*args, **kwargs)
        place = max(places) if places else self._calls.place_of_new_tensors()
        if places and place != HOST:
            rules.check(operator, args, kwargs, inputs, places)
        if self._calls.requested is not None:
            place = self._calls.requested
        if operator.name in ("copy_", "_to_copy") and min(place, *places) == HOST < max(
            place, *places
        ):
            counters.copied_bytes += inputs[-1].nbytes
        if place == HOST:
            return op(*args, **kwargs)

        counters.kernels += operator.launches
        graph = device.capturing if operator.launches else None
        if graph:
            graph.save(operator.written(args, kwargs))
        result = operator.kernel(*args, **kwargs)
        for tensor in tensors_in((result,)):
            storage = storage_of(tensor)
            if storage.allocation:
                if storage.allocation.size != storage.nbytes():
                    allocate(storage, place)
            elif operator.name != "set_" and not any(storage is x for x in storages):
                allocate(storage, place)
                if device.capturing:
                    device.capturing.own(storage)
        if operator.name in _MATMULS:
            left, right = inputs[_MATMULS[operator.name] :][:2]
            (graph or counters).matmul_flops += 2 * left.numel() * right.shape[-1]
        if operator.name == "gemm_4bit":  # the weight's shape is its third argument
            (graph or counters).matmul_flops += 2 * args[0].numel() * args[2][0]
        if graph:
            graph.record(operator.kernel, args, kwargs, result)
        return result

    def _from_python(self, tensor):
        """A tensor that torch has made of Python data, such as the list in `x[[0, 2]]`."""
        place = self._calls.place_of_new_tensors()
        if place != HOST and (tensor.dim() or self._calls.requested is not None):
            host_waits()
            allocate(storage_of(tensor), place)
        return tensor
