"""Train part of a model: LoRA adapters, its last blocks, or the text model of a multimodal one.

Heads that give a score always train. The frozen part is shared with the reference model, and is
stored in no checkpoint.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from rlhf.config.schema import Config
from rlhf.config.sections import LoRAConfig
from rlhf.errors import RLHFError
from rlhf.images.families import FAMILIES
from rlhf.models.classes import blocks, is_skeleton, sees_images, text_body
from rlhf.models.loading.source import Source
from rlhf.models.loading.vocabulary import train_token_rows, untrained_tokens
from rlhf.models.tuning.experts import is_transposed
from rlhf.models.tuning.lora import add_adapters, choose_targets, describe_export

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    """What is trained of a model: its last `top_layers` blocks, LoRA adapters, or all."""

    top_layers: int | None
    lora: LoRAConfig
    seed: int
    vision: bool = False  # whether "all" includes a vision encoder

    @classmethod
    def of(cls, config: Config) -> "Tuning":
        return cls(config.model.top_layers, config.lora, config.seed, config.model.train_vision)


@dataclass(frozen=True)
class FrozenBase:
    """The `Source` that holds a run's frozen weights. `tune` stores it as `module.frozen_base`."""

    path: str
    digest: str  # its `weights_digest`
    commit: str | None = None
    tokens: Sequence[int] = ()  # whose rows of the frozen embeddings are trained
    transposed_experts: bool = False  # whether its expert stacks are [experts, inputs, outputs]
    nf4_weights: Sequence[str] = ()  # those that the run held in 4 bits


def tune(module: Any, source: Source, tuning: Tuning | None, heads: Sequence[str] = ()) -> None:
    """Freeze what is not trained, and add any adapters. The score `heads` are trained whole.

    Without `tuning`, the model is not trained, and is left as it is.
    """
    if tuning is None:
        return
    if source.quantization == "bitsandbytes" or getattr(module, "is_quantized", False):
        raise RLHFError(
            f"{source} is stored in the packed layers of {source.quantization}, which are not "
            "trained here. Name the original model, and set model.quantize=nf4 and lora.rank."
        )
    if tuning.vision and source.setting == "model.path" and not sees_images(module):
        raise RLHFError(
            f"model.train_vision: {source} is a {source.config.model_type} model, and images are "
            f"supported in {', '.join(FAMILIES)}."
        )
    tokens: list[int] = []
    has_encoders = module.config.get_text_config() is not module.config
    if tuning.top_layers or tuning.lora.rank:
        module.requires_grad_(False)
        tokens = _tokens_to_train(module, source, tuning)
    elif has_encoders and not (tuning.vision and sees_images(module)) and not source.as_causal_lm:
        module.requires_grad_(False)
        for part in filter(None, [text_body(module), module.get_output_embeddings()]):
            part.requires_grad_(True)
    if tuning.top_layers:
        for block in top_blocks(module, tuning.top_layers):
            block.requires_grad_(True)
    elif tuning.lora.rank:
        _add_lora(module, source, tuning, heads, tokens)
    if tokens:
        train_token_rows(module, tokens)
    for name in heads:
        module.get_submodule(name).requires_grad_(True)
    if not is_skeleton(module) and not all(x.requires_grad for x in module.parameters()):
        module.frozen_base = FrozenBase(
            absolute_path(source),
            source.weights_digest(),
            source.commit,
            tokens,
            any(map(is_transposed, module.modules())),
        )


def absolute_path(source: Source) -> str:
    """Its hub id, or a path to its folder that works from any directory."""
    return str(Path(source.path).resolve()) if Path(source.path).is_dir() else source.path


def keep_reference_blocks(module: Any, copies: list[Any]) -> None:
    """Keep frozen `copies` of the trained blocks, for `original_weights` to swap in."""
    kept = nn.ModuleList(copies).requires_grad_(False)
    for part in kept.modules():
        if hasattr(part, "config"):  # it holds the choice of attention
            part.config = module.config.get_text_config()
    text_body(module).reference_blocks = kept


@contextmanager
def original_weights(module: Any) -> Iterator[None]:
    """Inside this context the model computes what it did before training."""
    names = {part: name for name, part in module.named_modules()}
    body = text_body(module)
    frozen = list(getattr(body, "reference_blocks", ()))
    trained = []
    if frozen:
        trained = [block for block in blocks_of(body) if block not in frozen][-len(frozen) :]

    def use(top: list[Any], adapted: bool) -> None:
        for place, block in zip(trained, top, strict=True):
            module.set_submodule(names[place], block)
        for part in names:
            if hasattr(part, "lora_A"):  # a layer of peft's
                part.enable_adapters(adapted)
            elif hasattr(part, "is_adapted"):  # experts, or a layer with token rows
                part.is_adapted = adapted

    use(frozen, adapted=False)
    try:
        yield
    finally:
        use(trained, adapted=True)


def top_blocks(module: Any, count: int) -> list[Any]:
    """The last `count` blocks of the model's text body."""
    found = blocks_of(text_body(module))
    if count > len(found):
        raise RLHFError(f"model.top_layers={count}, and {module.name_or_path} has {len(found)}.")
    return found[-count:]


def blocks_of(body: Any) -> list[Any]:
    """A few families don't mark their blocks. There they are the first list of modules."""
    lists = (part for part in body.modules() if isinstance(part, nn.ModuleList))
    return blocks(body) or list(next(lists, ()))


def _add_lora(
    module: Any, source: Source, tuning: Tuning, heads: Sequence[str], tokens: list[int]
) -> None:
    assert tuning.lora.rank is not None
    rank, alpha = tuning.lora.rank, tuning.lora.alpha or 2 * tuning.lora.rank
    weights = module.named_parameters(remove_duplicate=False)
    targets = [name for name, _ in weights if name in source.lora_weights]
    targets = targets or choose_targets(module, blocks_of(text_body(module)), tuning.lora.targets)
    export = describe_export(module, source, targets, rank, alpha, heads, tokens)
    export.config.base_model_name_or_path = absolute_path(source.stored)
    export.config.revision = source.stored.commit
    if not is_skeleton(module):
        export.base.digest = source.stored.weights_digest()
    if export.earlier is None and tuning.lora.export != "merged":
        raise RLHFError(
            f"{source} is an adapter that cannot be joined with this run's into one: it uses DoRA, "
            "adapts the embeddings, or replaces a layer that this run adapts. Set "
            "lora.export=merged, or start from the merged model."
        )
    add_adapters(module, targets, rank, alpha, tuning.seed)
    module.exported_adapter = export


def _tokens_to_train(module: Any, source: Source, tuning: Tuning) -> list[int]:
    """The ids of the tokens that the frozen embeddings have no trained rows for."""
    if is_skeleton(module):
        return []
    known = source.stored.vocab_size
    tokens: set[int] = set()
    if source.adapter:
        known = source.adapter.config.get_text_config().vocab_size
        # The exported adapter has to carry these rows on.
        tokens.update(token for ids, _ in source.adapter.token_rows.values() for token in ids)
    tokens.update(range(known, source.vocab_size))
    if tuning.lora.untrained_tokens:
        candidates = [token for token in source.added_tokens if token < known]
        if untrained := untrained_tokens(module, set(candidates) - tokens):
            names = ", ".join(source.added_tokens[token] for token in untrained)
            log.info("%s has never learnt %s, so their embeddings are trained too.", source, names)
            tokens.update(untrained)
    return sorted(tokens)
