"""A blueprint is all of an export but its weights: configs, tokenizer, template and model card.

Each checkpoint has one, so that it can be exported without the run's settings or data.
"""

import copy
import json
import logging
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers.dynamic_module_utils import custom_object_save

from rlhf.chat.encoder import Chat
from rlhf.checkpoint.manifest import SHAPES
from rlhf.images.processor import ImageProcessor
from rlhf.models.classes import build_skeleton, has_stock_classifier
from rlhf.models.fp32_weights import fp32_names
from rlhf.models.loading.stored_adapter import TRAINED_ON
from rlhf.models.tuning.lora import AdapterExport
from rlhf.precision.dtypes import DTYPES

log = logging.getLogger(__name__)

# These parts of a blueprint, and `SHAPES`, are not copied into the export.
BASE = "base.json"  # where the frozen weights are, if there are any
PREDICTION_LAYERS = "prediction_layers.safetensors"  # if there is no base to read them from
ADAPTER_FOLDER = "adapter"  # under LoRA, its configs and at most one of the next two files
EARLIER_ADAPTER = "earlier.safetensors"  # the adapter that the run started from
NOT_JOINABLE = "not_joinable"  # empty: it says that that adapter can't be joined with the run's
# In the config of a model with code of its own, which an export can't run to find them out: by
# dtype, the weights that stay in fp32.
FP32_WEIGHTS = "fp32_weights"


def write_blueprint(
    folder: Path, module: Any, chat: Chat, shapes: Mapping[str, tuple[int, ...]], card: str
) -> None:
    """`shapes` are those of the weights that the run trains, and `card` is the README.md."""
    folder.mkdir(parents=True, exist_ok=True)
    config, tokenizer = copy.deepcopy(module.config), copy.deepcopy(chat.tokenizer)
    config.architectures = [type(module).__name__]
    if module.can_generate():
        stops = chat.stop_ids
        write_generation_config(folder, module, stops[0] if len(stops) == 1 else stops)
    elif hasattr(module, "score"):
        _set_padding(config, tokenizer, chat.stop_ids)
    else:  # an encoder, which was trained without token types
        names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    if (tokenizer.pad_token_id or 0) >= config.get_text_config().vocab_size:
        tokenizer.pad_token = tokenizer.eos_token  # a padded batch would crash the model
    for file in getattr(module, "processor_files", ()):
        shutil.copyfile(file, folder / file.name)
    if isinstance(chat.processor, ImageProcessor) and chat.processor.is_changed:
        chat.processor.save(folder)
    if module.is_remote_code():
        setattr(config, FP32_WEIGHTS, {x: _fp32_names(module, x) for x in ("bf16", "fp16")})
        custom_object_save(module, folder, config=config)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / SHAPES).write_text(json.dumps(shapes))
    (folder / "README.md").write_text(card, encoding="utf-8")
    if base := getattr(module, "frozen_base", None):
        (folder / BASE).write_text(json.dumps(asdict(base)))
    elif layers := getattr(module, "prediction_layers", None):
        save_file(layers, folder / PREDICTION_LAYERS)
    if adapter := getattr(module, "exported_adapter", None):
        _write_adapter(folder / ADAPTER_FOLDER, adapter)


def write_generation_config(
    folder: Path, module: Any, eos_token_id: int | list[int] | None = None
) -> None:
    """Write the model's generation config, with `eos_token_id` in place of its own if given."""
    generation = copy.deepcopy(module.generation_config)
    if eos_token_id is not None:
        generation.eos_token_id = eos_token_id
    generation._from_model_config = False  # or a later load would rebuild it from config.json
    # save_pretrained refuses combinations that published checkpoints do contain.
    generation.to_json_file(folder / "generation_config.json")


def note_if_not_stock(config: Any) -> None:
    """Warn if the scorer that is about to be trained has no class in transformers."""
    if not has_stock_classifier(config):
        log.warning(
            "transformers has no sequence classifier for %s, so this model's export will load "
            "with rlhf.RewardModel and reward.model, but not with stock transformers.",
            config.model_type,
        )


def _fp32_names(module: Any, precision: str) -> list[str]:
    dtype = DTYPES[precision]
    return fp32_names(build_skeleton(type(module), module.config, True, dtype), dtype)


def _write_adapter(folder: Path, adapter: AdapterExport) -> None:
    adapter.config.save_pretrained(folder)
    (folder / TRAINED_ON).write_text(json.dumps(asdict(adapter.base)))
    if adapter.earlier is None:
        (folder / NOT_JOINABLE).touch()
    elif adapter.earlier:
        tensors = {name: x.contiguous().clone() for name, x in adapter.earlier.items()}
        save_file(tensors, folder / EARLIER_ADAPTER)


def _set_padding(config: Any, tokenizer: Any, stop_ids: list[int]) -> None:
    """Choose the pad token, since a stock classifier scores the last token that is not padding.

    If padding were EOS, it would score the token before the one that was trained. So the pad token
    is one that has an embedding and ends no text. That is a special token, or failing that the
    longest token, which real text is unlikely to end with.
    """
    vocab_size = config.get_text_config().vocab_size
    vocabulary = {
        token: index
        for token, index in tokenizer.get_vocab().items()
        if index < vocab_size and index not in stop_ids
    }
    longest = max(vocabulary, key=lambda token: (len(token), token))
    candidates = [tokenizer.pad_token, tokenizer.unk_token, *tokenizer.all_special_tokens, longest]
    tokenizer.pad_token = next(token for token in candidates if token in vocabulary)
    tokenizer.padding_side = "right"  # on the left it would shift learned positions
    config.get_text_config().pad_token_id = tokenizer.pad_token_id
