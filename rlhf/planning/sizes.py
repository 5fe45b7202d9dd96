"""A model's sizes, from a copy of it on the meta device, where tensors have no memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import nn

from rlhf.config.schema import Config
from rlhf.errors import RLHFError
from rlhf.models.classes import blocks, build_skeleton, classifier_class, refusing_on_failure
from rlhf.models.tuning.experts import DOWN
from rlhf.models.tuning.parts import Tuning, top_blocks, tune
from rlhf.models.tuning.quantize import BYTES_PER_WEIGHT, layers_to_quantize, why_not_quantizable
from rlhf.planning.activations import Activations, measure_activations, takes_our_attention
from rlhf.planning.models import ModelUse


@dataclass(frozen=True)
class ModelSize:
    """Parameters are counted in elements."""

    use: ModelUse
    module: Any  # on the meta device
    config: Config
    dtype: torch.dtype
    row_tokens: int
    pads_attention: bool

    @classmethod
    def of(
        cls,
        use: ModelUse,
        config: Config,
        dtype: torch.dtype,
        row_tokens: int,
        pads_attention: bool = False,
    ) -> "ModelSize":
        """`dtype` is that of the model's body, and `row_tokens` the length of the longest row."""
        return cls(use, _skeleton(use, config), config, dtype, row_tokens, pads_attention)

    @cached_property
    def parameters(self) -> int:
        """Of all that is loaded, with adapters and with the reference's copies of top blocks."""
        layers = self.config.model.top_layers
        copies = 0
        if layers and self.use.trained and self.use.is_own_reference:
            copies = sum(_count(block.parameters()) for block in top_blocks(self.module, layers))
        return _count(self.module.parameters()) + copies

    @cached_property
    def weight_bytes(self) -> float:
        """Of all `parameters`, when none is sharded."""
        quantized = sum(self._quantized)
        return self.dtype.itemsize * (self.parameters - quantized) + BYTES_PER_WEIGHT * quantized

    @cached_property
    def largest_quantized(self) -> int:
        """Of the largest 4-bit weight, which a pass dequantizes for a moment."""
        return max(self._quantized, default=0)

    @cached_property
    def trained(self) -> int:
        return _count(p for p in self.module.parameters() if p.requires_grad)

    @cached_property
    def largest_trained(self) -> int:
        """Of the largest tensor that gets a gradient."""
        return max((p.numel() for p in self.module.parameters() if p.requires_grad), default=0)

    @cached_property
    def largest_trained_in_block(self) -> int:
        inside = (p for block in blocks(self.module) for p in block.parameters())
        return max((p.numel() for p in inside if p.requires_grad), default=0)

    @cached_property
    def experts_by_block(self) -> list[int]:
        """In the stacked weights of each block's experts, for the blocks with a backward pass."""
        found: list[int] = []
        for block in blocks(self.module):
            if found or any(p.requires_grad for p in block.parameters()):
                found.append(_count(p for p in block.parameters() if p.dim() == 3))
        return found

    @cached_property
    def adapted_experts(self) -> int:
        """The most elements in one block's expert stacks that have LoRA adapters."""
        sizes = [0]
        for block in blocks(self.module):
            weights = dict(block.named_parameters())
            sizes.append(_count(x for name, x in weights.items() if name + DOWN in weights))
        return max(sizes)

    @cached_property
    def largest(self) -> int:
        return max(self._tensors)

    def parameters_below(self, elements: int) -> int:
        """In the tensors that have at most this many elements."""
        return sum(size * count for size, count in self._tensors.items() if size <= elements)

    @cached_property
    def trained_head(self) -> int:
        """Of the language head, or 0 if there is none or it is frozen."""
        if self.use.head != "language":
            return 0
        weight = self.module.get_output_embeddings().weight
        return weight.numel() if weight.requires_grad else 0

    @cached_property
    def is_tied(self) -> bool:
        """Whether the language head and the embedding are one tensor."""
        if self.use.head != "language":
            return False
        return (
            self.module.get_output_embeddings().weight is self.module.get_input_embeddings().weight
        )

    @cached_property
    def width(self) -> int:
        return self.module.config.get_text_config().hidden_size

    @cached_property
    def has_soft_cap(self) -> bool:
        return bool(getattr(self.module.config.get_text_config(), "final_logit_softcapping", None))

    @cached_property
    def is_packed(self) -> bool:
        """Whether it is likely to run packed, and so to use the fast sampler. A run tests this."""
        kinds = set(getattr(self.module.config.get_text_config(), "layer_types", None) or ())
        is_plain = kinds <= {"full_attention", "sliding_attention"}
        return is_plain and takes_our_attention(self.module, self.config)

    @cached_property
    def has_blocks(self) -> bool:
        """Whether gradient checkpointing can be applied to it."""
        return bool(blocks(self.module))

    @cached_property
    def activations(self) -> Activations:
        return measure_activations(
            self.module, self.use, self.config, self.dtype, self.row_tokens, self.pads_attention
        )

    @cached_property
    def _quantized(self) -> list[int]:
        """The sizes of the weights that a run keeps in 4 bits. Here they are ordinary ones."""
        if not (self.config.model.quantize and self.use.trained):
            return []
        layers = map(self.module.get_submodule, layers_to_quantize(self.module))
        return [layer.weight.numel() for layer in layers]

    @cached_property
    def _tensors(self) -> Counter[int]:
        """How many tensors there are of each size."""
        return Counter(p.numel() for p in self.module.parameters())


def _skeleton(use: ModelUse, config: Config) -> Any:
    """The model as a run loads it, with its adapters, and with what is not trained frozen."""
    source = use.source
    kind = source.language_model_class
    if use.head == "score" and source.is_causal:
        kind = classifier_class(source.config)
    elif use.head == "score":
        kind = transformers.AutoModelForSequenceClassification
    with torch.device("meta"), refusing_on_failure(source.config, "being built"):
        module = build_skeleton(kind, source.config, source.trust_remote_code)
        if use.trained:
            tune(module, source, Tuning.of(config))
            if config.model.quantize and (reason := why_not_quantizable(module, source)):
                raise RLHFError(f"model.quantize: {reason}")
        else:
            module.requires_grad_(False)
    return module.eval()


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)
