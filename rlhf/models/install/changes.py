"""Changes to one model, which can be taken back."""

import inspect
from contextlib import ExitStack
from types import CellType, FunctionType
from typing import Any

from torch import nn


class Changes(ExitStack):
    """Closing it takes them back, unless `pop_all` was called."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, nn.Module) and name not in vars(owner):  # it hides the class's method
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def globals_used(function: Any) -> dict[str, Any]:
    """The globals that the code of `function` names, inside any decorators."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        return {}
    return {x: inner.__globals__[x] for x in inner.__code__.co_names if x in inner.__globals__}


def with_globals(function: Any, replacements: dict[str, Any]) -> FunctionType | None:
    """A copy of `function` that has globals of its own, so that other models keep the stock ones.

    A decorator's wrapper is copied too, and made to call the copy of what it wraps.
    """
    if not isinstance(function, FunctionType):
        return None
    names, cells = function.__globals__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = with_globals(wrapped, replacements)
        if inner is None or not any(cell.cell_contents is wrapped for cell in cells):
            return None
        cells = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in cells)
    else:
        names = names | replacements
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy
