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

# These hand a tensor's numbers to Python without going through an operator.
_READS = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})
_ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty"})
_MASKS = (torch.bool, torch.uint8)


@dataclass
class Recording:
    """
    Attributes:
        problem: Why a replay could be wrong for other inputs. None if it can't.
    """

    calls: list[Callable[[], Any]] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    problem: str | None = None

    def replay(self) -> None:
        assert self.problem is None
        for call in self.calls:
            call()


def record(function: Callable[[], Tensor]) -> tuple[Tensor, Recording]:
    """Call `function`, without gradients. Returns its result, which each replay overwrites."""
    recording = Recording()
    operators = _Operators(recording)
    kernels = library.listening(operators.on_kernel) if cpu_kernels.are_usable() else nullcontext()
    # In inference mode an operator would not be split into the parts that show what it reads.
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
            self._recording.problem = f"it reads a tensor with {func.__name__}"
        return func(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording, self._is_in_operator = recording, False

    def on_kernel(self, call: Callable[[], None]) -> None:
        if not self._is_in_operator:  # or repeating the operator will repeat it
            self._recording.calls.append(call)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call, recording = partial(func, *args, **kwargs or {}), self._recording
        self._is_in_operator = True
        result = call()
        self._is_in_operator = False
        if func is torch.ops.aten.promote_types.default:  # a number, but from no tensor
            return result
        results = [x for x in tree_leaves(result) if x is not None]
        if _depends_on_values(func, args, results):
            recording.problem = f"what follows {func.name()} may depend on the numbers"
        elif func._schema.is_mutable:
            recording.calls.append(call)
        elif func.overloadpacket.__name__ not in _ALLOCATIONS and not _are_views(results, args):
            recording.calls.append(partial(_overwrite, results, call))
        recording.tensors += results
        return result


def _depends_on_values(func: Any, args: Any, results: list[Any]) -> bool:
    """Whether it gives a number to Python, or a shape that varies, or changes a tensor's shape."""
    if func is torch.ops.aten.index.Tensor:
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
