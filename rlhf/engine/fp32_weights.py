"""Have a 16-bit model compute with the unrounded values of a few weights, such as its routers'.

ZeRO's stages 1 and 2 hold all parameters in one dtype. So such a parameter is rounded like any
other, and gets the gradient, but the model's code sees an fp32 copy of its master weight instead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

COPY = "_in_fp32"  # the suffix of the buffer that lies beside the parameter


def keep_in_fp32(host: Any, values: Mapping[str, Tensor]) -> None:
    """In every call of `host`, use these fp32 `values` for the parameters that they name."""
    places = []
    for name, value in values.items():
        path, _, own_name = name.rpartition(".")
        owner = host.get_submodule(path)
        owner.register_buffer(own_name + COPY, value, persistent=False)
        places.append((owner, own_name))
    if places:
        host.forward = update_wrapper(partial(_forward, places, host.forward), host.forward)


def update_copies(module: nn.Module, master: Callable[[str], Tensor]) -> None:
    """Call this whenever the master weights have changed. Collective."""
    for name, copy in module.named_buffers():
        weight = name.removesuffix(COPY)
        if weight != name and module.get_parameter(weight).requires_grad:
            copy.copy_(master(weight))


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


def _forward(
    places: Sequence[tuple[nn.Module, str]], forward: Any, /, *args: Any, **options: Any
) -> Any:
    with ExitStack() as stack:
        for owner, name in places:
            value = getattr(owner, name + COPY)
            if torch.is_grad_enabled():
                value = _WithGradientTo.apply(getattr(owner, name), value)
            stack.enter_context(substituted(owner, **{name: value}))
        return forward(*args, **options)


class _WithGradientTo(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, parameter: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
