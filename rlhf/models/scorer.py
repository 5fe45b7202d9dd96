"""Models that give a number: reward models, critics and stock classifiers."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_layers import GenericForSequenceClassification

from rlhf.batch import Sequences, prefix_mask
from rlhf.errors import RLHFError
from rlhf.models.body import Body, BodyOptions
from rlhf.models.source import Source


class ScoreHead(nn.Module):
    """A linear layer that computes in fp32, whatever its weights are stored in."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(hidden.float(), self.weight.float(), bias)


class Scorer:
    """A causal model with a linear head on every token."""

    def __init__(self, module: Any, options: BodyOptions) -> None:
        self.module, self.body = module, Body(module.base_model, options)

    @property
    def is_packed(self) -> bool:
        return self.body.is_packed

    @classmethod
    def load(
        cls, source: Source, options: BodyOptions, dtype: torch.dtype, seed: int | None = None
    ) -> "Scorer":
        """With a `seed`, a model that has no one-number head gets a new one."""
        kind = classifier_class(source.config)
        if seed is None or has_score_head(source):
            module = source.load(kind, dtype)
            module.score = ScoreHead(_linear_head(module).weight, module.score.bias)
        else:
            module = source.load(kind, dtype, new="score.", num_labels=1)
            module.score = _new_head(_linear_head(module), seed)
        return cls(module, options)

    def outputs(self, sequences: Sequences) -> Tensor:
        """[B, labels] at each row's last token."""
        return self.module.score(self.body.hidden(sequences, sequences.ends))

    def scores(self, sequences: Sequences) -> Tensor:
        """[B]"""
        return self.outputs(sequences).squeeze(1)

    def values(self, sequences: Sequences) -> Tensor:
        """[B, R] of the state in which each response token was chosen."""
        hidden = self.body.hidden(sequences, sequences.predictors)
        return sequences.by_row(self.module.score(hidden).squeeze(1))

    def calibrate(self) -> None:
        self.body.calibrate()


class Classifier:
    """Any other sequence classifier, such as BERT, through its own forward pass."""

    is_packed = False

    def __init__(self, module: Any, options: BodyOptions) -> None:
        self.module, self._device = module, options.device
        name, last = [item for item in module.named_modules() if type(item[1]) is nn.Linear][-1]
        if last.out_features == module.config.num_labels:
            module.set_submodule(name, ScoreHead(last.weight, last.bias))

    @classmethod
    def load(cls, source: Source, options: BodyOptions, dtype: torch.dtype) -> "Classifier":
        return cls(source.load(transformers.AutoModelForSequenceClassification, dtype), options)

    def outputs(self, sequences: Sequences) -> Tensor:
        """[B, labels]"""
        real = prefix_mask(sequences.lengths)
        padding = torch.full(real.shape, self.module.config.pad_token_id or 0)
        ids = padding.masked_scatter(real, sequences.ids).to(self._device)
        return self.module(input_ids=ids, attention_mask=real.long().to(self._device)).logits

    def calibrate(self) -> None:
        """There is nothing to measure."""


def has_score_head(source: Source) -> bool:
    return source.is_causal and source.is_classifier and source.config.num_labels == 1


def has_stock_classifier(config: Any) -> bool:
    remote = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    return remote or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def classifier_class(config: Any) -> Any:
    """transformers' classifier for this family, or one put together in the same way."""
    if has_stock_classifier(config):
        return transformers.AutoModelForSequenceClassification
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise RLHFError(f"The code of {config.name_or_path} has no sequence classifier.")
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    family = next(base for base in causal.__mro__ if base.__name__.endswith("PreTrainedModel"))
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    members = {"base_model_prefix": family.base_model_prefix, "__module__": family.__module__}
    return type(name, (GenericForSequenceClassification, family), members)


def _linear_head(module: Any) -> nn.Linear:
    if not isinstance(getattr(module, "score", None), nn.Linear):
        raise RLHFError(f"{type(module).__name__} is not supported: it has no linear score head.")
    return module.score


def _new_head(like: nn.Linear, seed: int) -> ScoreHead:
    """Made whole, from a generator of its own, so that it is the same at every ZeRO stage.

    It starts small: first scores near 0 give a calm first loss, and fit fp16.
    """
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn((1, like.in_features), generator=generator) / (like.in_features + 1)
    bias = None if like.bias is None else nn.Parameter(torch.zeros(1))
    return ScoreHead(nn.Parameter(weight), bias)
