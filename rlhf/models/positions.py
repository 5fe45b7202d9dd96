"""How far a model's positions reach, and the lengths at which it treats them differently."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def context_length(config: Any) -> int | None:
    """The most tokens that a row may have, or None if the model has no limit."""
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    if re.search("roberta|camembert|mpnet|longformer", config.model_type):
        return positions - config.pad_token_id - 1  # they number positions from pad_token_id + 1
    # Turning on either scaling usually leaves max_position_embeddings at the unscaled length.
    scaled = [x for x in _ropes(text) if x.get("rope_type") == "yarn"]
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "linear":
        scaled = [text.rope_parameters]
    lengths = (
        x.get("original_max_position_embeddings", positions) * (x.get("factor") or 1)
        for x in scaled
    )
    return int(max([positions, *lengths]))


def longest_short_row(config: Any) -> float:
    """LongRoPE gives every token of a longer row other frequencies. Infinite in other models."""
    ropes = [x for x in _ropes(config.get_text_config()) if x.get("rope_type") == "longrope"]
    return min((x["original_max_position_embeddings"] for x in ropes), default=math.inf)


def widest_shifted_row(config: Any) -> float:
    """Up to this width, a row's results are the same wherever in it the row starts.

    Llama 4 scales its queries by their index in the input, and ignores `position_ids` there.
    """
    text = config.get_text_config()
    return text.floor_scale - 1 if getattr(text, "attn_temperature_tuning", False) else math.inf


def angles_by_row(
    rotary: Callable[..., tuple[Tensor, ...]],
    longest_short: int,
    is_long: Tensor,
    x: Tensor,
    position_ids: Tensor,
    *args: Any,
    **options: Any,
) -> tuple[Tensor, ...]:
    """LongRoPE's cosines and sines, for a pass that has both short and long rows.

    `rotary`, the model's own embedding, chooses for a whole pass by its largest position.
    `is_long` has the shape of the input's ids, and marks the tokens of the long rows.
    """
    short = rotary(x, position_ids.clamp(max=longest_short - 1), *args, **options)
    long = rotary(x, position_ids, *args, **options)
    return tuple(torch.where(is_long[..., None], *pair) for pair in zip(long, short, strict=True))


def _ropes(text_config: Any) -> list[dict[str, Any]]:
    """The rotary embedding's settings, or those of each kind of layer."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return [x for x in rope.values() if isinstance(x, dict)] or [rope]
