"""Give a text model the images among its tokens, as the stock model around it would."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.errors import RLHFError
from rlhf.images.families import FAMILIES, Gemma3, Qwen
from rlhf.images.table import ModelImage, image_of, is_image, key_of, place_of
from rlhf.kernels.backend import select_tokens
from rlhf.models.classes import text_body
from rlhf.models.install.options import BodyOptions
from rlhf.models.install.probe import dtype_of
from rlhf.models.vision.encoder import Encoder
from rlhf.models.vision.positions import grid_positions
from rlhf.precision.dtypes import to_device

PADDING = -1  # in place of a token's index


class _Images(NamedTuple):
    """Those of one pass."""

    distinct: list[ModelImage]
    places: Tensor  # [n] where their tokens are in the flattened input, in order
    sources: Tensor  # [n] the index of each of those among the features of `distinct`


class Vision:
    """The parts of a model that deal with images.

    Attributes:
        placeholders: The tokens that stand for an image or a video. The policy samples none.
        has_grid_positions: Whether positions have three axes.
    """

    def __init__(self, module: Any, options: BodyOptions) -> None:
        config, self._device = module.config, options.device
        self._body, self._encoder = text_body(module), Encoder(module, options)
        self._family, self._name = FAMILIES[config.model_type], config.name_or_path
        self.has_grid_positions = self._family is Qwen
        names = ("image_token_id", "video_token_id", "boi_token_id")
        self.placeholders = tuple(getattr(config, x) for x in names if hasattr(config, x))

    def install(self, is_exact: bool) -> None:
        """Have the text model take what `inputs` returns."""
        self._encoder.is_exact, stock = is_exact, self._body.forward
        self._body.forward = update_wrapper(partial(self._forward, stock), stock)

    def inputs(self, rows: Sequence[np.ndarray], tokens: np.ndarray, layout: Any) -> dict[str, Any]:
        """See `Body.image_inputs`."""
        ids = np.where(tokens == PADDING, 0, np.concatenate(rows)[tokens])
        in_image = is_image(ids)
        keys, numbers = np.unique(key_of(ids[in_image]), return_inverse=True)
        distinct = [self._image(key) for key in keys.tolist()]
        starts = np.cumsum([0, *(image.tokens for image in distinct)])
        arrays = in_image.ravel().nonzero()[0], starts[numbers] + place_of(ids[in_image])
        inputs: dict[str, Any] = {"input_ids": self._on_device(np.where(in_image, 0, ids))}
        if distinct:  # a prefill may find them all in the cache
            inputs["rlhf_images"] = _Images(distinct, *map(self._on_device, arrays))
        if self.has_grid_positions:
            positions = np.concatenate([grid_positions(row) for row in rows], 1)
            inputs["position_ids"] = self._on_device(positions[:, tokens])
        if self._family is Gemma3 and layout:
            layout.add_spans(in_image[0])
        elif self._family is Gemma3:
            inputs["attention_mask"] = self._masks(in_image, tokens != PADDING)
        return inputs

    def _image(self, key: int) -> ModelImage:
        image = image_of(key)
        if type(family := image.processor.family) is not self._family:
            raise RLHFError(
                f"{self._name} can't read an image that was prepared for "
                f"{family.config.name_or_path}, which is of another family."
            )
        return image

    def _forward(
        self,
        stock: Callable[..., Any],
        *args: Any,
        rlhf_images: _Images | None = None,
        **inputs: Any,
    ) -> Any:
        """Ranks with and without images call the same modules in the same order."""
        if inputs.get("input_ids") is None or not (rlhf_images or self._encoder.is_trained):
            return stock(*args, **inputs)
        ids = inputs.pop("input_ids")
        distinct, places, sources = rlhf_images or ([], ids.new_empty(0), ids.new_empty(0))
        features = select_tokens(self._encoder(distinct), sources)
        text = self._body.get_input_embeddings()(ids)
        first, *deepstack = features.to(text.dtype).split(text.shape[-1], 1)
        if deepstack:
            mask = ids.new_zeros(ids.numel(), dtype=torch.bool).index_fill_(0, places, True)
            inputs |= {"visual_pos_masks": mask.view_as(ids), "deepstack_visual_embeds": deepstack}
        embeddings = text.flatten(0, 1).index_copy(0, places, first).view_as(text)
        return stock(inputs_embeds=embeddings, **inputs)

    def _masks(self, in_image: np.ndarray, is_real: np.ndarray) -> dict[str, Tensor]:
        """Gemma 3's for padded rows, by the kind of layer. Each is [B, 1, queries, keys]."""
        config = self._body.config
        runs = self._on_device(np.where(in_image, (~in_image).cumsum(1), -1))
        index = torch.arange(runs.shape[1], device=self._device)
        behind = index[:, None] - index
        sees = (behind >= 0) | ((runs[:, :, None] == runs[:, None]) & (runs[:, None] >= 0))
        sees = (sees & self._on_device(is_real)[:, None]) | (behind == 0)
        near = behind < config.sliding_window
        masks = {"full_attention": sees[:, None], "sliding_attention": (sees & near)[:, None]}
        if config._attn_implementation == "sdpa":
            return masks
        dtype = dtype_of(self._body)  # eager attention adds its mask
        return {kind: (~x).to(dtype) * torch.finfo(dtype).min for kind, x in masks.items()}

    def _on_device(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(np.ascontiguousarray(array)), self._device)
