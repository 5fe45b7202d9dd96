"""Run a model's last MLP only on the tokens whose hidden states are read.

No attention follows it, so the other tokens' results would go nowhere. A reward model reads one
token of each row, which makes this nearly a whole block's work.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from rlhf.models.residual import blocks


def find_last_mlp(body: nn.Module) -> nn.Module | None:
    """None for a mixture of experts, whose routers' statistics need every token."""
    mlp = getattr(blocks(body)[-1], "mlp", None) if blocks(body) else None
    return None if hasattr(mlp, "experts") else mlp


@contextmanager
def only_for(mlp: nn.Module, tokens: Tensor) -> Iterator[None]:
    """Inside this context `mlp` gives zeros, except at a packed row's distinct `tokens` [n]."""
    length = 0

    def select(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal length
        length = args[0].shape[1]
        return args[0].index_select(1, tokens), *args[1:]

    def spread(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros((1, length, output.shape[2])).index_copy_(1, tokens, output)

    with mlp.register_forward_pre_hook(select), mlp.register_forward_hook(spread):
        yield
