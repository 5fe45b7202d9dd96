"""Replace the torch functions, called by a model's own code, whose rounding depends on the batch.

A `TorchFunctionMode` does that. It slows every call down a little, so it is entered only in the
modules that need it. `audit.py` finds those.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlhf.kernels.backend import Backend, Recurrence
from rlhf.kernels.recurrent import convolution
from rlhf.kernels.recurrent.linear_attention import LinearAttention
from rlhf.kernels.recurrent.segments import Segments

_T = TypeVar("_T")
Call = Callable[[], Tensor]
# Takes torch's function and its arguments. Gives what to call in their place, or None.
Replacement = Callable[..., Call | None]

# Their vector and scalar code differ, or may.
_ELEMENTWISE_NAMES = """cos elu erf exp expm1 gelu log log1p log_sigmoid mish pow __pow__ __rpow__
rsqrt sigmoid silu sin softplus tanh"""
ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())


class _State(threading.local):
    is_in_kernel = False


_state = _State()


def in_kernel(kernel: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """Call one of the exact kernels. What it calls in turn is left as it is."""
    before, _state.is_in_kernel = _state.is_in_kernel, True
    try:
        return kernel(*args, **kwargs)
    finally:
        _state.is_in_kernel = before


class ExactBackend(Backend, ABC):
    """A row's results depend on nothing but that row. Its formulas are never compiled."""

    is_exact = True
    joins_layers = False  # a wider matmul may add up in another order

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.has_own_linear = True

    def linear(self, *args: Any, **options: Any) -> Tensor:
        return in_kernel(super().linear, *args, **options)

    def attention(self, *args: Any, **options: Any) -> Tensor:
        return in_kernel(super().attention, *args, **options)

    def tree_attention(self, *args: Any, **options: Any) -> Tensor:
        return in_kernel(super().tree_attention, *args, **options)

    def span_attention(self, *args: Any, **options: Any) -> Tensor:
        return in_kernel(super().span_attention, *args, **options)

    def decode_attention(self, *args: Any, **options: Any) -> Tensor:
        return in_kernel(super().decode_attention, *args, **options)

    def recur(self, *args: Any) -> Tensor:
        return in_kernel(super().recur, *args)

    def scan(
        self,
        spec: Recurrence,
        inputs: tuple[Tensor, ...],
        segments: Segments,
        initial: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Linear attention goes token by token, as in decoding. Only its gradients use chunks."""
        if isinstance(spec, LinearAttention):
            return in_kernel(self._scan_by_token, spec, inputs, segments, initial)
        steps = partial(convolution.convolve_row, elementwise=self.elementwise), self.elementwise
        return in_kernel(convolution.scan, spec, inputs[0], segments, initial, *steps)

    def step(self, *args: Any, **options: Any) -> Tensor:
        return in_kernel(super().step, *args, **options)

    @abstractmethod
    def _scan_by_token(
        self,
        spec: LinearAttention,
        inputs: tuple[Tensor, ...],
        segments: Segments,
        state: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The results and the final states, with the bits that `step` gives."""

    def function_mode(self) -> "ExactFunctions":
        return ExactFunctions(self)

    @abstractmethod
    def grouped_matmul(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """`x` [M, K] by `weights` [E, N, K] to [M, N]. The rows of weight e end at `ends[e]`."""

    @abstractmethod
    def replacement(self, func: Any, *args: Any, **options: Any) -> Call | None:
        """The `Replacement` for the functions that only this kind of device needs to replace."""

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype


class ExactFunctions(TorchFunctionMode):
    """Inside it, torch's functions are computed by `backend` wherever that makes a difference."""

    def __init__(self, backend: ExactBackend) -> None:
        super().__init__()
        self._backend = backend

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _state.is_in_kernel:
            return func(*args, **kwargs or {})
        return in_kernel(self.call, func, args, kwargs or {})  # past any such mode around this one

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        replacement = self.replacement(func, args, kwargs)
        return func(*args, **kwargs) if replacement is None else replacement()

    def replacement(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        """What to call in place of `func`. None if it is exact as it is, or nothing here is."""
        if call := self._backend.replacement(func, *args, **kwargs):
            return call
        if func.__name__ in _REPLACEMENTS and args[0].is_floating_point():
            return _REPLACEMENTS[func.__name__](self._backend, func, *args, **kwargs)
        return None


def is_last(dim: Any, x: Tensor) -> bool:
    return dim in (-1, x.dim() - 1, [-1], (-1,))


def is_unary(x: Any, *rest: Any) -> bool:
    return isinstance(x, Tensor) and not any(isinstance(other, Tensor) for other in rest)


def is_exact_as_it_is(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """For a call that has no replacement: whether it is among those here that need none."""
    name = func.__name__
    if name in ELEMENTWISE:
        return is_unary(*args, *kwargs.values())
    if name in ("sum", "mean", "softmax"):
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        return args[0].is_cpu and _is_along_rows(args[0], dim)
    # Rotary embeddings multiply a column by a row, in which nothing is added up.
    return name in ("matmul", "__matmul__") and args[0].shape[-1] == 1


def _is_along_rows(x: Tensor, dim: Any) -> bool:
    return is_last(dim, x) and x.stride(-1) == 1


def _linear(
    backend: ExactBackend, _: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Call:
    return partial(backend.linear, x, weight, bias, x.dtype)


def _matmul(
    backend: ExactBackend, _: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Call | None:
    if weight.dim() != 2:
        return None
    return partial(backend.linear, x, weight, bias, x.dtype, is_transposed=True)


def _addmm(
    backend: ExactBackend, func: Any, bias: Tensor, x: Tensor, weight: Tensor, **scales: Any
) -> Call | None:
    return None if scales or bias.dim() != 1 else _matmul(backend, func, x, weight, bias)


def _grouped_mm(
    backend: ExactBackend, _: Any, x: Tensor, weights: Tensor, offs: Tensor, **options: Any
) -> Call | None:
    if x.dim() != 2 or weights.dim() != 3 or any(x is not None for x in options.values()):
        return None
    return partial(_GroupedMatmul.apply, x, weights, offs, backend)


def _sum(
    _: ExactBackend, func: Any, x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any
) -> Call | None:
    """A sum over another dimension than the last, such as a token's experts, goes one by one."""
    if not isinstance(dim, int) or _is_along_rows(x, dim):
        return None

    def add_up() -> Tensor:
        total = reduce(torch.add, x.float().unbind(dim))
        total = total / x.shape[dim] if func.__name__ == "mean" else total
        return (total.unsqueeze(dim) if keepdim else total).to(options.get("dtype") or x.dtype)

    return add_up


_REPLACEMENTS: dict[str, Callable[..., Call | None]] = {
    "linear": _linear,
    "mm": _matmul,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "addmm": _addmm,
    "_grouped_mm": _grouped_mm,
    "grouped_mm_fallback": _grouped_mm,
    "sum": _sum,
    "mean": _sum,
}


class _GroupedMatmul(torch.autograd.Function):
    """`x` [M, K] by `weights` [E, K, N], as `torch._grouped_mm` with offsets."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, ends: Tensor, backend: ExactBackend
    ) -> Tensor:
        ctx.save_for_backward(x, weights, ends)
        ctx.operands = backend.operand_dtype(x.dtype)
        return backend.grouped_matmul(x, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, ends = ctx.saved_tensors
        x, weights, upstream = (y.to(ctx.operands) for y in (x, weights, upstream.contiguous()))
        multiply = torch.nn.functional.grouped_mm
        grad_x = multiply(upstream, weights.mT, offs=ends) if ctx.needs_input_grad[0] else None
        grad_weights = multiply(x.T, upstream, offs=ends) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weights, None, None
