"""Layers for multi-token prediction. transformers doesn't load them, but servers use them."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor


def read_prediction_layers(folder: Path, config: Any, vocab_size: int) -> dict[str, Tensor]:
    """Their weights, mapped from the files in `folder`, whose model has this `config`.

    Their own embeddings grow to `vocab_size` tokens, as the model's do.
    """
    text, found = config.get_text_config(), dict[str, Tensor]()
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as content:
            names = [name for name in content.keys() if _is_for_prediction(name, text)]  # noqa: SIM118
            found |= {name: content.get_tensor(name) for name in names}
    for name, x in found.items():
        if vocab_size > text.vocab_size and x.shape == (text.vocab_size, text.hidden_size):
            mean = x.float().mean(0).to(x.dtype)
            found[name] = torch.cat([x, mean.expand(vocab_size - len(x), -1)])
    return found


def _is_for_prediction(name: str, text_config: Any) -> bool:
    """Families either name them so, or number them on from the model's last block."""
    if re.search(r"(^|[._])(mtp|nextn)[._]", name):
        return True
    block = re.match(r"(?:(?:language_)?model\.)+layers\.(\d+)\.", name)
    declared = getattr(text_config, "num_nextn_predict_layers", None)
    return bool(block and declared and int(block[1]) >= text_config.num_hidden_layers)
