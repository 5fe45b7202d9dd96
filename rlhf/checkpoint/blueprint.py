"""All of an export but its weights: configs, tokenizer, chat template and model card."""

import copy
import json
import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from rlhf.data.chat import Chat
from rlhf.models.scorer import has_stock_classifier
from rlhf.models.tuning import adapter_config

log = logging.getLogger(__name__)

BLUEPRINT = "blueprint"  # its folder in a checkpoint
# These are not themselves exported.
SHAPES = "shapes.json"  # the weights that the run trains
BASE = "base.json"  # where the others are, if there are any
ADAPTER_FOLDER = "adapter"  # peft's config, under LoRA


def write_blueprint(
    folder: Path, module: Any, chat: Chat, shapes: Mapping[str, tuple[int, ...]], card: str
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config, tokenizer = copy.deepcopy(module.config), copy.deepcopy(chat.tokenizer)
    config.architectures = [type(module).__name__]
    if module.can_generate():
        generation = copy.deepcopy(module.generation_config)
        stops = chat.stop_ids
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops
        generation._from_model_config = False  # or a later load would rebuild it from config.json
        # save_pretrained refuses combinations that published checkpoints do contain.
        generation.to_json_file(folder / "generation_config.json")
    elif hasattr(module, "score"):
        _set_padding(config, tokenizer, chat.stop_ids)
    else:  # an encoder, which was trained without token types
        names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    if module.is_remote_code():
        custom_object_save(module, folder, config=config)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / SHAPES).write_text(json.dumps(shapes))
    (folder / "README.md").write_text(card, encoding="utf-8")
    if base := getattr(module, "frozen_base", None):
        (folder / BASE).write_text(json.dumps(asdict(base)))
    if adapter := adapter_config(module):
        adapter.base_model_name_or_path, adapter.inference_mode = module.frozen_base.path, True
        adapter.save_pretrained(folder / ADAPTER_FOLDER)


def note_if_not_stock(config: Any) -> None:
    """For a scorer that is about to be trained."""
    if not has_stock_classifier(config):
        log.warning(
            "transformers has no sequence classifier for %s, so this model's export will load "
            "with rlhf.RewardModel and reward.model, but not with stock transformers.",
            config.model_type,
        )


def _set_padding(config: Any, tokenizer: Any, stop_ids: list[int]) -> None:
    """A stock classifier reads the last token that is not padding.

    If padding were EOS, it would read the token before the one that was trained. So padding is a
    token that ends no text: a special one, or failing that the longest, which no real text holds.
    """
    vocabulary = tokenizer.get_vocab()
    longest = max(vocabulary, key=lambda token: (len(token), token))
    candidates = [tokenizer.pad_token, tokenizer.unk_token, *tokenizer.all_special_tokens, longest]
    tokenizer.pad_token = next(
        token for token in candidates if token is not None and vocabulary[token] not in stop_ids
    )
    tokenizer.padding_side = "right"  # on the left it would shift learned positions
    config.get_text_config().pad_token_id = tokenizer.pad_token_id
