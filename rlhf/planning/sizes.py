"""A model's sizes, from a copy of it on the meta device, where tensors have no memory."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import nn

from rlhf.config.schema import Config
from rlhf.engine.optimizers.kinds import OPTIMIZERS
from rlhf.errors import RLHFError
from rlhf.models.classes import (
    blocks,
    build_skeleton,
    classifier_class,
    refusing_on_failure,
    text_body,
)
from rlhf.models.install.packed_weights import merged_elements
from rlhf.models.install.setup import why_not_parallel
from rlhf.models.install.tensor_parallel import TensorSplit
from rlhf.models.nf4 import BYTES_PER_WEIGHT
from rlhf.models.router import router_loss_of
from rlhf.models.tuning.experts import DOWN
from rlhf.models.tuning.parts import Tuning, top_blocks, tune
from rlhf.models.tuning.quantize import layers_to_quantize, why_not_quantizable
from rlhf.planning.activations import Activations, is_likely_packed, measure_activations
from rlhf.planning.images import encoder_size
from rlhf.planning.models import ModelUse


class ModelSize:
    """Parameters are counted in elements."""

    def __init__(
        self,
        use: ModelUse,
        config: Config,
        dtype: torch.dtype,
        row: int,
        pads_attention: bool = False,
    ) -> None:
        """`dtype` is that of the model's body, and `row` the length of the longest row."""
        self.use, self.module = use, _skeleton(use, config)
        self._config = config
        self._measure = partial(
            measure_activations, self.module, use, config, dtype, row, pads_attention
        )
        module, text = self.module, self.module.config.get_text_config()
        self.width: int = text.hidden_size
        self.vocabulary = use.source.vocab_size
        self.heads: int = getattr(text, "num_attention_heads", None) or 1
        self._splits: dict[int, TensorSplit] = {}
        self.has_soft_cap = bool(getattr(text, "final_logit_softcapping", None))

        self._tensors = Counter(p.numel() for p in module.parameters())  # how many of each size
        self.tensors, self.largest = self._tensors.total(), max(self._tensors)
        # Of all that is loaded, with adapters and with the reference's copies of top blocks.
        self.parameters = _count(module.parameters())
        if config.model.top_layers and use.trained and use.is_own_reference:
            copies = top_blocks(module, config.model.top_layers)
            self.parameters += sum(_count(block.parameters()) for block in copies)
        self.trained = sum(_trained_sizes(module))
        self.largest_trained = max(_trained_sizes(module), default=0)

        # The skeleton holds ordinary weights where a run has 4-bit ones.
        names = layers_to_quantize(module) if config.model.quantize and use.trained else []
        quantized = [module.get_submodule(name).weight.numel() for name in names]
        self.largest_quantized = max(quantized, default=0)  # a pass dequantizes it for a moment
        saved = (dtype.itemsize - BYTES_PER_WEIGHT) * sum(quantized)
        self.weight_bytes = dtype.itemsize * self.parameters - saved  # when none is sharded

        head = module.get_output_embeddings() if use.head == "language" else None
        weight = getattr(head, "weight", None)
        self.head = 0 if weight is None else weight.numel()
        self.trained_head = self.head if weight is not None and weight.requires_grad else 0
        self.is_tied = (
            sum(p is weight for _, p in module.named_parameters(remove_duplicate=False)) > 1
        )

        self.has_blocks = bool(blocks(module))  # gradient checkpointing needs them
        self.largest_trained_in_block = 0
        self.experts_by_block: list[int] = []  # stacked weights, in the blocks with a backward pass
        self.adapted_experts = 0  # the most of those in one block that have LoRA adapters
        for block in blocks(module):
            weights = dict(block.named_parameters())
            largest = max(_trained_sizes(block), default=0)
            self.largest_trained_in_block = max(self.largest_trained_in_block, largest)
            if self.largest_trained_in_block:
                self.experts_by_block.append(_count(p for p in weights.values() if p.dim() == 3))
            adapted = _count(p for name, p in weights.items() if name + DOWN in weights)
            self.adapted_experts = max(self.adapted_experts, adapted)

        # The weights that a token is multiplied by in the body: all, those in the blocks with a
        # backward pass, and the trained ones.
        body = text_body(module) if use.source.is_causal else module
        parts, experts = blocks(body) or [body], getattr(text, "num_experts_per_tok", None)
        lowest = next((i for i, part in enumerate(parts) if _trained_sizes(part)), 0)
        self.blocks = len(parts)
        self.multiplied = _multiplied(parts, experts)
        self.multiplied_in_backward = _multiplied(parts[lowest:], experts)
        self.multiplied_and_trained = _multiplied(parts, experts, trained_only=True)
        frozen = (p for part in parts[lowest:] for p in part.parameters() if not p.requires_grad)
        self.frozen_matrices = _count(p for p in frozen if p.dim() == 2)  # with a backward pass
        tables = (x.weight for x in body.modules() if isinstance(x, nn.Embedding))
        self.frozen_embedding = _count(p for p in tables if not p.requires_grad)

        self.encoder = encoder_size(module, dtype)
        self.trains_encoder = use.trained and config.model.train_vision

    def parameters_below(self, elements: int) -> int:
        """In the tensors that have at most this many elements."""
        return sum(size * count for size, count in self._tensors.items() if size <= elements)

    @cached_property
    def is_packed(self) -> bool:
        return is_likely_packed(text_body(self.module), self._config)

    @cached_property
    def why_not_parallel(self) -> str | None:
        if not self.use.source.is_causal:
            return "it is an encoder"
        if not self._config.model.fast_paths:
            return "model.fast_paths is false"
        return why_not_parallel(text_body(self.module))

    @cached_property
    def can_tile(self) -> bool:
        if not (self.use.source.is_causal and self.has_blocks and self.is_packed):
            return False
        is_main = self.use.source.setting == "model.path"
        coef = self._config.model.router_loss_coef if is_main else None
        return not (self.use.trained and router_loss_of(text_body(self.module), coef))

    @cached_property
    def optimizer_bytes(self) -> float:
        """Of the optimizer's state, for the average trained parameter."""
        each = partial(OPTIMIZERS[self._config.optimizer.kind].state_bytes, self.module)
        trained = [(x, p.numel()) for x, p in self.module.named_parameters() if p.requires_grad]
        return sum(each(name) * size for name, size in trained) / max(self.trained, 1)

    @cached_property
    def optimizer_flops(self) -> float:
        each = partial(OPTIMIZERS[self._config.optimizer.kind].step_flops, self.module)
        return sum(each(name) for name, p in self.module.named_parameters() if p.requires_grad)

    @cached_property
    def largest_block(self) -> tuple[int, int]:
        """All its parameters, and the trained ones."""
        sizes = ((_count(x.parameters()), sum(_trained_sizes(x))) for x in blocks(self.module))
        return max(sizes, default=(0, 0))

    def split(self, ranks: int) -> TensorSplit:
        if ranks not in self._splits:
            self._splits[ranks] = TensorSplit(text_body(self.module), ranks)
        return self._splits[ranks]

    @cached_property
    def merged(self) -> int:
        """The weights that a rollout copies if it merges LoRA. 0 if it can't."""
        model, is_exact = self._config.model, self._config.numerics.exact is True
        can_merge = model.fast_paths and not (model.quantize or is_exact)
        return merged_elements(self.module) if can_merge and self.use.samples else 0

    @cached_property
    def activations(self) -> Activations:
        return self._measure()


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


def _multiplied(parts: list[nn.Module], experts: int | None, trained_only: bool = False) -> int:
    """Of a stack of experts, a token uses only `experts`. Under LoRA the stack gets a gradient."""
    layers = (x for part in parts for x in part.modules() if not isinstance(x, nn.Embedding))
    return sum(
        p.numel() * experts // len(p) if isinstance(experts, int) and p.dim() == 3 else p.numel()
        for layer in layers
        for name, p in layer.named_parameters(recurse=False)
        if p.dim() > 1 and (not trained_only or p.requires_grad or hasattr(layer, name + DOWN))
    )


def _trained_sizes(module: nn.Module) -> list[int]:
    return [p.numel() for p in module.parameters() if p.requires_grad]


def _count(parameters: Iterable[torch.Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
