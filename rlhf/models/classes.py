"""Choose transformers' class for a checkpoint, and find the parts of a loaded model.

`rlhf data` imports this, so transformers' modeling code, which takes a second, is imported late.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from rlhf.errors import RLHFError, first_line, is_out_of_memory
from rlhf.images.families import FAMILIES
from rlhf.libraries import hub_kernels_only_if_asked


def is_multimodal(config: Any) -> bool:
    """Whether the checkpoint is a causal language model with encoders for images or sound."""
    whole_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    text = config.get_text_config()
    if whole_class is None or text is config or config.is_encoder_decoder:
        return False
    # Some checkpoints keep the whole config, but were saved from the text-only class.
    names = config.architectures or ()
    is_text_only = any(name.endswith("ForCausalLM") and name != whole_class for name in names)
    return not is_text_only and not getattr(text, "is_encoder_decoder", False)


def sees_images(module: Any) -> bool:
    """Whether it is of a family whose images are supported, and was loaded with its encoder."""
    is_known = module.config.model_type in FAMILIES
    return is_known and hasattr(module.base_model, "get_image_features")


def language_model_class(config: Any) -> Any:
    """The class that loads all of a language model's checkpoint, with any image encoder."""
    if is_multimodal(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def has_stock_classifier(config: Any) -> bool:
    remote = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    return remote or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def classifier_class(config: Any) -> Any:
    """transformers' classifier for this family, or one put together in the same way."""
    from transformers.modeling_layers import GenericForSequenceClassification

    if has_stock_classifier(config):
        return transformers.AutoModelForSequenceClassification
    language_models = language_model_class(config)._model_mapping
    if type(config) not in language_models:
        raise RLHFError(f"The code of {config.name_or_path} has no sequence classifier.")
    bases = language_models[type(config)].__mro__
    family = next(base for base in bases if base.__name__.endswith("PreTrainedModel"))
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    members = {"base_model_prefix": family.base_model_prefix, "__module__": family.__module__}
    return type(name, (GenericForSequenceClassification, family), members)


def build_skeleton(
    cls: Any, config: Any, trust_remote_code: bool, dtype: torch.dtype | None = None
) -> Any:
    """A model of class `cls` on the meta device, where its weights take no memory."""
    config, options = copy.deepcopy(config), {"dtype": dtype} if dtype else {}
    with torch.device("meta"), hub_kernels_only_if_asked():
        if hasattr(cls, "from_config"):
            return cls.from_config(config, trust_remote_code=trust_remote_code, **options)
        return cls._from_config(config, **options) if dtype else cls(config)


def is_skeleton(module: nn.Module) -> bool:
    """Whether `module` is from `build_skeleton`, and so has no values."""
    return next(module.parameters()).is_meta


def text_body(module: Any) -> Any:
    """The part of `module` that turns token ids into hidden states, without any image encoder."""
    is_text_model = module.config.get_text_config() is module.config
    if is_text_model and module.base_model is not module:
        return module.base_model
    embedding = module.get_input_embeddings()
    models = [part for part in module.modules() if isinstance(part, transformers.PreTrainedModel)]
    return [model for model in models if embedding in model.modules()][-1]  # the innermost


def has_experts(module: nn.Module) -> bool:
    return any("Expert" in type(part).__name__ for part in module.modules())


def name_of(module: nn.Module, part: nn.Module) -> str:
    """The dotted name of `part` within `module`."""
    return next(name for name, candidate in module.named_modules() if candidate is part)


@contextmanager
def refusing_on_failure(
    config: Any, doing: str, dtype: torch.dtype | None = None
) -> Iterator[None]:
    """Turn a failure of a model's own code into one message: "It failed while `doing`".

    Give the weights' `dtype` if the model runs, since some families fail only in 16 bits.
    """
    try:
        yield
    except RLHFError:
        raise
    except Exception as error:  # each family fails in its own way
        if is_out_of_memory(error):
            raise
        advice = " It may run with numerics.fp32_residual=false, or else with precision=fp32."
        raise RLHFError(
            f"{config.name_or_path}: this {config.model_type} model is not supported. It failed "
            f"while {doing} ({type(error).__name__}: {first_line(error)})."
            + (advice if dtype in (torch.bfloat16, torch.float16) else "")
        ) from error


def blocks(body: nn.Module) -> list[Any]:
    """The model's transformer blocks, in order."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in body.modules() if isinstance(module, GradientCheckpointingLayer)]
