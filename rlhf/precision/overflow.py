"""Find the module in which non-finite numbers first appear, and say what to do about it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class Watch:
    """What `watching` has seen so far."""

    def __init__(self) -> None:
        self.first: str | None = None  # where non-finite numbers first appeared
        self.peaks: dict[str, float] = {}  # a module's largest output, in order of execution

    def _after_forward(self, name: str, _: nn.Module, inputs: Any, output: Any) -> None:
        output = _activation(output)
        if output is None:
            return
        self.peaks[name] = max(self.peaks.get(name, 0.0), output.detach().abs().max().item())
        self._check(name, "forward", output)
        source = _activation(inputs)
        if source is not None and source.requires_grad and output.requires_grad:
            # A module is to blame when the gradient is finite at its output and not at its input.
            source.register_hook(partial(self._check, name, "backward"))

    def _check(self, name: str, direction: str, tensor: Tensor) -> None:
        if self.first is None and not tensor.isfinite().all():
            self.first = f"in the {direction} pass of {name}"


@contextmanager
def watching(model: nn.Module) -> Iterator[Watch]:
    """Inspect every activation and gradient of the passes run inside. Slow: for replays only."""
    watch = Watch()
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not name:
                continue
            hooks.enter_context(module.register_forward_hook(partial(watch._after_forward, name)))
            for weight in module.parameters(recurse=False):
                if weight.requires_grad:
                    check = partial(watch._check, name, "backward")
                    hooks.enter_context(weight.register_hook(check))
        yield watch


def remedy(dtype: torch.dtype) -> str:
    if dtype == torch.float16:
        return (
            "fp16 holds nothing above 65,504: use precision=bf16 or precision=fp32. "
            "`rlhf doctor MODEL` shows how near a model is to that limit."
        )
    return (
        "This dtype has fp32's range, so training has diverged or the weights are damaged: "
        "lower optimizer.lr, and check the model with `rlhf doctor MODEL`."
    )


def _activation(value: Any) -> Tensor | None:
    """The first tensor among a module's inputs or outputs, if it holds floats."""
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        value = value[0] if value else None
    is_activation = isinstance(value, Tensor) and value.is_floating_point() and value.numel()
    return value if is_activation else None
