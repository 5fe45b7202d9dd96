"""Keep the frozen linear layers of a model's blocks in 4 bits."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from rlhf.models.classes import text_body
from rlhf.models.loading.source import Source
from rlhf.models.nf4 import MERGED_FROM_NF4, QuantizedLinear
from rlhf.models.tuning.experts import is_expert_stack
from rlhf.models.tuning.lora import is_plain_linear
from rlhf.models.tuning.parts import blocks_of


def quantize(module: Any, source: Source, dtype: torch.dtype, device: torch.device) -> None:
    """Replace the `layers_to_quantize` of a model with adapters, and note that for its exports.

    Only one layer at a time is on `device` before it is rounded.
    """
    factors, weights = source.merged_factors(module), []
    for name in layers_to_quantize(module):
        weights.append(f"{name.removesuffix('.base_layer')}.weight")
        layer = QuantizedLinear(module.get_submodule(name), dtype, device, factors.get(weights[-1]))
        module.set_submodule(name, layer)
    setattr(module.config, MERGED_FROM_NF4, True)
    module.frozen_base = replace(module.frozen_base, nf4_weights=weights)
    module.exported_adapter.base.nf4_weights = weights


def layers_to_quantize(module: Any) -> list[str]:
    """The names of the frozen linear layers in the blocks of a model that has its adapters."""
    inside = {part for block in blocks_of(text_body(module)) for part in block.modules()}
    uses = Counter(x for _, x in module.named_parameters(remove_duplicate=False))
    return [
        name
        for name, part in module.named_modules()
        if part in inside
        and is_plain_linear(part)
        and not part.weight.requires_grad
        and uses[part.weight] == 1  # a weight that layers share would be stored for each
    ]


def why_not_quantizable(skeleton: Any, source: Source) -> str | None:
    """What rules `model.quantize` out for this model, if anything does. It needs no weights."""
    if source.quantization:
        return f"{source} is quantized already, by {source.quantization}."
    if getattr(source.stored.config, MERGED_FROM_NF4, False):
        return (
            f"{source.stored} is the merged export of a 4-bit run, and rounding it again would "
            "erase what that run has learnt. Start from that run's adapter, or don't quantize."
        )
    for part in skeleton.modules():
        if any(is_expert_stack(part, weight) for weight in part.parameters(recurse=False)):
            return (
                f"most weights of {source} are stacked experts, and only linear layers can be "
                "quantized. Shard them with deepspeed=zero3 instead."
            )
    return None
