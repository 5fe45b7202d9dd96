"""Read the signature of a user's function, and call it with arguments by name."""

import dis
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any


class Signature:
    """The parameters of a function that a caller can still fill.

    Attributes:
        parameters: Those that have a name, except the ones that a `partial` has already fixed.
        fixed: The names of the latter.
    """

    def __init__(self, function: Callable[..., Any], evaluate_hints: bool = False) -> None:
        signature = inspect.signature(function, eval_str=evaluate_hints)
        self.fixed = set(function.keywords) if isinstance(function, partial) else set()
        self.parameters = {
            name: parameter
            for name, parameter in signature.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and name not in self.fixed
        }
        self.takes_kwargs = any(x.kind == x.VAR_KEYWORD for x in signature.parameters.values())
        self.return_hint = signature.return_annotation

    @property
    def required(self) -> list[str]:
        return [name for name, x in self.parameters.items() if x.default is x.empty]

    def bind(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """`function` with these arguments. Those that it takes only by position are passed so."""
        named = dict(arguments)
        only_by_position = [x for x in self.parameters.values() if x.kind == x.POSITIONAL_ONLY]
        return partial(function, *[named.pop(x.name, x.default) for x in only_by_position], **named)


def reads_parameter(function: Any, name: str) -> bool:
    """False only if the function's own code mentions neither the parameter nor `locals`."""
    function = without_partial(function)
    code = getattr(function, "__code__", None)
    if code is None or name not in code.co_varnames:  # as in a wrapper that passes **kwargs on
        return True
    return mentions(function, name) or mentions(function, "locals")


def mentions(function: Any, word: str) -> bool:
    """Whether the word is in a name or a constant that the function's own code uses."""
    return any(word in x.argrepr for x in dis.get_instructions(function))


def without_partial(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def name_of(function: Any) -> str:
    """A function's name, also through a `partial`, or else the name of an object's class."""
    inner = without_partial(function)
    return getattr(inner, "__name__", type(inner).__name__)


def method_of(owner: Any, name: str) -> Callable[..., Any] | None:
    """A method of an object or of a class, with a signature that lacks `self` in both cases."""
    method = getattr(owner, name, None)
    if not callable(method):
        return None
    is_unbound = inspect.isclass(owner) and not inspect.ismethod(method)
    if is_unbound and not isinstance(inspect.getattr_static(owner, name), staticmethod):
        return partial(method, owner)
    return method
