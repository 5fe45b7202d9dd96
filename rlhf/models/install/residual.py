"""Keep a 16-bit model's residual stream and norms in fp32, without rewriting its classes.

The stream is the sum of every layer's output. In bf16 each addition rounds it to 8 bits, and the
errors pile up with depth. Here a block receives it in fp32, and only what goes into attention and
the MLP is rounded; adding their 16-bit outputs to the stream promotes them by itself.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rlhf.kernels.backend import Backend
from rlhf.models.classes import blocks
from rlhf.models.install.changes import Changes
from rlhf.models.install.layers import Linear, cast_hidden, is_linear, layer_norm_in_fp32
from rlhf.models.install.merged_lora import base_of

_LAST_LAYERS = ("o_proj", "out_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h", "w2")


def keep_residual_in_fp32(body: nn.Module, dtype: torch.dtype) -> None:
    """Add hooks that cast each block's input to fp32, and its sublayers' inputs to `dtype`."""
    inside = {module for block in blocks(body) for module in block.modules()}
    outside = [module for module in body.modules() if module not in inside]
    parts = [child for block in blocks(body) for child in _parts(block)]
    for block in blocks(body):
        cast_input(block, torch.float32)
    for module in parts + [module for module in outside if isinstance(module, nn.Linear)]:
        if not _is_norm(module) and not isinstance(module, nn.Dropout):
            cast_input(module, dtype)
    # RMS norms upcast their weights by promotion. torch's own norms refuse mixed dtypes.
    for module in body.modules():
        if isinstance(module, nn.LayerNorm):
            module.forward = partial(layer_norm_in_fp32, module)  # type: ignore[method-assign]


def add_branches_in_fp32(body: nn.Module, backend: Backend, changes: Changes) -> None:
    """Where that is free, the last matmuls of attention and the MLP don't round their results."""
    for block in blocks(body) if backend.has_fp32_results else ():
        for name, child in (x for part in _parts(block) for x in part.named_children()):
            if name in _LAST_LAYERS and is_linear(layer := base_of(child)):
                changes.set(layer, "forward", Linear(layer, backend, fp32_result=True))


def cast_input(module: nn.Module, dtype: torch.dtype) -> RemovableHandle:
    """Add a hook that casts the hidden states that `module` is called with."""
    return module.register_forward_pre_hook(partial(cast_hidden, dtype), with_kwargs=True)


def change_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Add a hook that changes the hidden states that `module` returns."""

    def hook(_: nn.Module, __: Any, output: Any) -> Any:
        return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])

    return module.register_forward_hook(hook)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The sublayers that a block calls.

    Some blocks keep them in lists. DBRX's have one child for both norms and the attention.
    """
    for child in module.children():
        is_wrapper = _is_norm(child) and any(map(_is_norm, child.children()))
        yield from _parts(child) if is_wrapper or isinstance(child, nn.ModuleList) else [child]


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__
