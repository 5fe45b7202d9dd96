"""Read and change a model's weights, whether or not ZeRO-3 has sharded them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from rlhf.models.libraries import import_peft


def gathered(*parameters: nn.Parameter) -> AbstractContextManager[None]:
    """Inside this context the `parameters` are whole, and changes to them last. Collective."""
    gather = import_peft().utils.integrations.gather_params_ctx
    return gather(list(dict.fromkeys(parameters)), modifier_rank=0)


@contextmanager
def substituted(module: nn.Module, **attributes: Any) -> Iterator[None]:
    """Inside this context, the module's own code sees these values in place of its attributes.

    A parameter stays registered meanwhile, so that ZeRO-3 and the optimizer notice nothing.
    """
    before = {name: x for name, x in vars(module).items() if name in attributes}
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]
        vars(module).update(before)
