"""The memory that a vision encoder takes, for each token that an image has in the text model.

It comes from the encoder's sizes, since the shapes in its code depend on values, which the meta
device lacks.
"""

from typing import Any, NamedTuple

import torch

from rlhf.models.classes import sees_images, text_body


class EncoderSize(NamedTuple):
    parameters: int = 0
    # Bytes per image token:
    inference: float = 0  # the peak of a pass without gradients
    kept: float = 0  # until the backward pass, if it is trained
    kept_checkpointed: float = 0


def encoder_size(module: Any, dtype: torch.dtype) -> EncoderSize:
    """All zeros for a model that can't be given images."""
    if not sees_images(module):
        return EncoderSize()
    config, tower = module.config, module.config.vision_config
    layers = getattr(tower, "depth", None) or tower.num_hidden_layers
    if hasattr(config, "mm_tokens_per_image"):
        patches = (tower.image_size // tower.patch_size) ** 2 / config.mm_tokens_per_image
    else:
        patches = getattr(config, "scale_factor", getattr(tower, "spatial_merge_size", 1)) ** 2
    width, mlp = (
        patches * dtype.itemsize * x for x in (tower.hidden_size, tower.intermediate_size)
    )
    pixels = 3 * tower.patch_size**2 * getattr(tower, "temporal_patch_size", 1)
    pixels *= patches * dtype.itemsize
    in_text = sum(x.numel() for x in text_body(module).parameters())
    return EncoderSize(
        parameters=sum(x.numel() for x in module.base_model.parameters()) - in_text,
        inference=pixels + 4 * width + 2 * mlp,
        kept=pixels + layers * (8 * width + 2 * mlp),
        kept_checkpointed=pixels + layers * width,
    )
