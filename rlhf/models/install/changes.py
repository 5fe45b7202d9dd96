"""Changes to a model that can be taken back."""

from contextlib import ExitStack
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
