"""Find the weights that transformers keeps in fp32 when it loads a model in 16 bits."""

import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine.fp32_weights import keep_in_fp32
from rlhf.models.classes import blocks, text_body


def fp32_names(skeleton: Any, dtype: torch.dtype) -> list[str]:
    """Those that the family lists, and those that its code makes in fp32.

    `skeleton` was built in `dtype`.
    """
    listed = set(skeleton._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        listed.update(skeleton._keep_in_fp32_modules or ())
    patterns = [pattern.replace("*", ".*") for pattern in listed]
    return [
        name
        for name, x in skeleton.state_dict().items()
        if x.dtype == torch.float32
        or (x.is_floating_point() and any(re.search(pattern, name) for pattern in patterns))
    ]


def within_block(name: str) -> str:
    """A weight's name in a form that all blocks share, with their copies, also under LoRA."""
    return re.sub(r"^.*?\.\d+\.|base_layer\.", "", name)


def keep_body_weights_in_fp32(
    module: Any, kept: Collection[str], whole: Callable[[nn.Parameter], Tensor]
) -> None:
    """Call this before the model is rounded.

    `kept` are names `within_block`, and `whole` copies a parameter in fp32.
    """
    left = {x for name, x in module.named_parameters() if within_block(name) in kept}
    body = text_body(module)
    # Each block by itself, since gradient checkpointing reruns one without the body.
    for host in (*blocks(body), body):
        own = {name: x for name, x in host.named_parameters() if x in left}
        keep_in_fp32(host, {name: whole(x) for name, x in own.items()})
        left.difference_update(own.values())
