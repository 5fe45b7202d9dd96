"""Record what a function computes, and repeat it without its Python: a CUDA graph for a CPU.

Every tensor that the function makes is kept, so a view of one stays valid and needs no repeating.
A replay reads the same input tensors, and overwrites the same results.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlhf import cpu_kernels
from rlhf.cpu_kernels import library

_ATEN = torch.ops.aten
# These hand a tensor's numbers to Python without going through an operator.
_READS = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})
_ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_MASKS = (torch.bool, torch.uint8)


@dataclass
class Recording:
    """What `record` found.

    Attributes:
        bytes: Of the tensors that it keeps.
        problem: Why it must not be replayed, if there is a reason. It then keeps nothing.
    """

    calls: list[Callable[[], Any]] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    bytes: int = 0
    problem: str | None = None

    def replay(self) -> None:
        assert self.problem is None
        for call in self.calls:
            call()

    def give_up(self, problem: str) -> None:
        self.calls, self.tensors, self.bytes, self.problem = [], [], 0, problem


def record(function: Callable[[], Tensor], most_bytes: int) -> tuple[Tensor, Recording]:
    """Call `function`, without gradients. Returns its result, which each replay overwrites.

    Python's own state is not recorded, so the caller has to test a replay on other inputs.
    """
    recording = Recording()
    operators = _Operators(recording, most_bytes)
    kernels = library.listening(operators.on_kernel) if cpu_kernels.are_usable() else nullcontext()
    # Outside inference mode, torch splits an operator into simpler ones, whose tags say more. For
    # example, `where(mask)` becomes `nonzero`, which is tagged as having a shape that varies.
    with torch.inference_mode(False), torch.no_grad(), _Reads(recording), operators, kernels:
        return function(), recording


class _Reads(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.__name__ in _READS:
            self._recording.give_up(f"it reads a tensor with {func.__name__}")
        return func(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, recording: Recording, most_bytes: int) -> None:
        super().__init__()
        self._recording, self._most_bytes, self._is_in_operator = recording, most_bytes, False

    def on_kernel(self, call: Callable[[], None]) -> None:
        # If one of torch's operators has called the kernel, replaying the operator calls it again.
        if not self._is_in_operator and not self._recording.problem:
            self._recording.calls.append(call)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = partial(func, *args, **kwargs or {})
        self._is_in_operator = True
        result = call()
        self._is_in_operator = False
        if not self._recording.problem and func is not _ATEN.promote_types.default:
            self._add(func, args, call, [x for x in tree_leaves(result) if x is not None])
        return result

    def _add(self, func: Any, args: Any, call: Callable[[], Any], results: list[Any]) -> None:
        recording = self._recording
        if _depends_on_values(func, args, results):
            recording.give_up(f"what follows {func.name()} may depend on the numbers")
            return
        recording.tensors += results
        if func is _ATEN.lift_fresh.default:  # from `torch.tensor`. It may be changed in place
            recording.calls.append(partial(results[0].copy_, results[0].clone()))
        elif func._schema.is_mutable:
            recording.calls.append(call)
        elif not _are_views(results, args):
            if func.overloadpacket.__name__ not in _ALLOCATIONS:
                recording.calls.append(partial(_overwrite, results, call))
            recording.bytes += sum(x.nbytes for x in results)
        if recording.bytes > self._most_bytes:
            recording.give_up("it would keep too much memory")


def _depends_on_values(func: Any, args: Any, results: list[Any]) -> bool:
    """Whether it gives a number to Python, or a shape that varies, or changes a tensor's shape."""
    if func is _ATEN.index.Tensor:
        return any(index is not None and index.dtype in _MASKS for index in args[1])
    is_number = not all(isinstance(x, Tensor) for x in results)
    return is_number or bool(
        {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view} & {*func.tags}
    )


def _are_views(results: list[Tensor], args: Any) -> bool:
    if not results or not args or not isinstance(args[0], Tensor):
        return False
    return all(x.untyped_storage() is args[0].untyped_storage() for x in results)


def _overwrite(results: list[Tensor], call: Callable[[], Any]) -> None:
    new = call()
    news = [new] if isinstance(new, Tensor) else [x for x in tree_leaves(new) if x is not None]
    for old, value in zip(results, news, strict=True):
        old.copy_(value)
