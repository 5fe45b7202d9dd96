"""Layers for multi-token prediction. transformers doesn't load them, but servers use them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

# The keys under which a config says how many there are.
_COUNT = re.compile(r"num_(nextn_predict|mtp)_(layers|modules)|mtp_num_(hidden_)?layers")


def read_prediction_layers(folder: Path, config: Any, vocab_size: int) -> dict[str, Tensor]:
    """Their weights, mapped from the files in `folder`, whose model has this `config`.

    Their own embeddings grow to `vocab_size` tokens, as the model's do.
    """
    text, found = config.get_text_config(), dict[str, Tensor]()
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as content:
            names = _for_prediction(content.keys(), config.to_dict())
            found |= {name: content.get_tensor(name) for name in names}
    for name, x in found.items():
        if vocab_size > text.vocab_size and x.shape == (text.vocab_size, text.hidden_size):
            mean = x.float().mean(0).to(x.dtype)
            found[name] = torch.cat([x, mean.expand(vocab_size - len(x), -1)])
    return found


def declare_only_if_present(config: dict[str, Any], names: Iterable[str]) -> None:
    """Set their number in a config.json to 0, unless some are among the weights' `names`."""
    if not _for_prediction(names, config):
        for section, key in _declarations(config):
            section[key] = 0


def _declarations(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _declarations(value)
        elif value and _COUNT.fullmatch(str(key)):
            yield config, key


def _for_prediction(names: Iterable[str], config: dict[str, Any]) -> list[str]:
    """Families either name them so, or number them on from the model's last block."""
    first = (config.get("text_config") or config).get("num_hidden_layers", 0)
    count = max((section[key] for section, key in _declarations(config)), default=0)
    numbered = (rf"^((language_)?model\.)+layers\.{first + x}\." for x in range(count))
    return list(filter(re.compile("|".join([r"(^|[._])(mtp|nextn)[._]", *numbered])).search, names))
