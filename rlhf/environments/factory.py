"""The class or function that makes one environment for each episode."""

import inspect
from collections.abc import Mapping
from typing import Any

from rlhf.environments.contracts import Contract, recognize
from rlhf.errors import RLHFError
from rlhf.user_code.loading import UserFiles, find_function
from rlhf.user_code.signatures import Signature, method_of, name_of, without_partial


class Factory:
    def __init__(self, function: Any, files: UserFiles) -> None:
        """`function` may also be its name, as in `env.factory`."""
        if isinstance(function, str):
            function = find_function("env.factory", function, files)
        inner, self.name = without_partial(function), name_of(function)
        is_object = not inspect.isclass(inner) and not inspect.isroutine(inner)
        if is_object and (method_of(inner, "step") or method_of(inner, "reset")):
            raise RLHFError(
                f"The environment is an object of the class {self.name}, but each episode needs "
                "its own. Pass the class, or a function that makes an object."
            )
        if isinstance(function, Mapping):
            raise RLHFError(
                "The environment is a dict. To choose one for each row, pass a function that takes "
                "the column: lambda environment: classes[environment]()."
            )
        if not callable(function):
            raise RLHFError(f"The environment must be a class or a function, not {function!r:.80}.")
        if self.name == "<lambda>":
            self.name = "The environment's factory"
        self.function = function
        try:
            self.signature = Signature(function)
        except ValueError:
            raise RLHFError(f"{self.name} is built into Python, and is no environment.") from None

    @property
    def needs_row(self) -> bool:
        """Whether it may fail without a row of the data."""
        return self.signature.takes_kwargs or bool(set(self.signature.required) - {"seed"})

    def declared_contract(self) -> Contract | None:
        """That of the class, or of the function's return type. None if only an object can tell."""
        inner = without_partial(self.function)
        cls = inner if inspect.isclass(inner) else self.signature.return_hint
        if isinstance(cls, str):
            cls = getattr(inner, "__globals__", {}).get(cls)
        if not inspect.isclass(cls) or inspect.isabstract(cls) or hasattr(cls, "__getattr__"):
            return None
        is_evident = cls is inner or method_of(cls, "step") or method_of(cls, "reset")
        return recognize(cls) if is_evident else None
