"""What is made once for a pass, and serves all its layers."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

_T = TypeVar("_T")


class SharedByLayers:
    """The layers of a pass share what a kernel derives from it."""

    @cached_property
    def _derived(self) -> dict[tuple[Any, ...], Any]:
        return {}

    def derive(self, make: Callable[..., _T], *args: Any) -> _T:
        """`make(self, *args)`, computed only the first time."""
        if (key := (make, *args)) not in self._derived:
            self._derived[key] = make(self, *args)
        return self._derived[key]
