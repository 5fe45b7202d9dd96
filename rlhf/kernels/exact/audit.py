"""Watch a forward pass, to find the modules that need exact functions, and calls that have none."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from rlhf.kernels.exact import NotExactError
from rlhf.kernels.exact.functions import ExactBackend, ExactFunctions, is_exact_as_it_is

# Names are without the underscores around them. These only move, choose or convert numbers.
_MOVES = """alias amax amin as_tensor cat chunk clamp clamp_max clamp_min clip clone concat
contiguous copy detach dropout embedding empty empty_like expand expand_as fill flatten float full
full_like gather get getitem index_copy index_fill index_select masked_fill max maximum min minimum
movedim narrow new_empty new_full new_ones new_zeros ones ones_like pad permute relu repeat
repeat_interleave reshape reshape_as roll scatter select sort split squeeze stack t tensor tile to
topk transpose type type_as unbind unflatten unsqueeze view view_as where zero zeros zeros_like
tensor_split arange histc requires_grad new_empty_strided"""
# IEEE 754 fixes the results of these, in vector and scalar code alike.
_ARITHMETIC = """abs add div floor iadd imul isub itruediv mul neg outer radd rdiv reciprocal rmul
rsub rtruediv sign sqrt square sub true_divide truediv"""
# These go along one row at a time.
_NORMS = "layer_norm rms_norm"
_EXACT = frozenset(f"{_MOVES} {_ARITHMETIC} {_NORMS}".split())


def audit(body: nn.Module, backend: ExactBackend, forward: Callable[[], Any]) -> list[nn.Module]:
    """The modules of `body` whose own code, in `forward()`, calls a function that is replaced.

    Raises:
        NotExactError: If one calls a function that is neither replaced nor known to be exact.
    """
    mode = _Audit(backend, body)
    with ExitStack() as hooks:
        for module in body.modules():
            hooks.enter_context(module.register_forward_pre_hook(mode.enter))
            hooks.enter_context(module.register_forward_hook(mode.leave, prepend=True))
        with mode:
            forward()
    if mode.unknown:
        raise NotExactError(f"{mode.unknown[0]}, whose rounding may depend on the batch")
    return list(mode.callers)


class _Audit(ExactFunctions):
    def __init__(self, backend: ExactBackend, body: nn.Module) -> None:
        super().__init__(backend)
        self._running = [body]
        self.callers: dict[nn.Module, None] = {}
        self.unknown: list[str] = []

    def enter(self, module: nn.Module, *_: Any) -> None:
        self._running.append(module)

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if replacement := self.replacement(func, args, kwargs):
            self.callers[self._running[-1]] = None
            return replacement()
        result, name = func(*args, **kwargs), func.__name__.strip("_")
        # With a factor, vector code fuses the multiplication and the addition.
        is_listed = name in _EXACT and "alpha" not in kwargs
        if _is_rounded(result) and not is_listed and not is_exact_as_it_is(func, args, kwargs):
            self.unknown.append(f"{type(self._running[-1]).__name__} calls torch's {name}")
        return result


def _is_rounded(result: Any) -> bool:
    first = result[0] if isinstance(result, tuple | list) and result else result
    return isinstance(first, Tensor) and (first.is_floating_point() or first.is_complex())
