"""What each family's processor puts in an image's place, from the image's size alone.

transformers' own `Processor` classes need the pixels for that, and some of them need torchvision.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Grid = tuple[int, ...]
Names = Callable[[int], str]  # gives the name of a token


class Family:
    """LLaVA, whose image is a run of placeholders. The other families differ from it.

    Attributes:
        processors: The image processors that it may have. The first is the default.
        fixed: Options of the image processor that can't be changed.
    """

    processors: tuple[str, ...] = ("CLIP", "Llava", "Siglip")
    fixed: tuple[tuple[str, Any], ...] = ()

    def __init__(self, config: Any) -> None:
        self.config = config

    def changed(self, settings: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
        """The image processor's `settings` with the user's `args`."""
        return {**settings, **args}

    def check(self, stock: Any, tensors: Mapping[str, Any]) -> None:
        """Raise ValueError unless the encoder can take these `tensors`, which `stock` has made."""
        if set(tensors["pixel_values"].shape[-2:]) != {
            size := self.config.vision_config.image_size
        }:
            raise ValueError(f"this model takes only images of {size} by {size} pixels")

    def processor_settings(self, stock: Any) -> dict[str, Any]:
        """The entries of processor_config.json that follow from the image processor's settings."""
        return {}

    def grid(self, stock: Any, width: int, height: int) -> Grid:
        """See `ModelImage`. `stock` is transformers' image processor."""
        return ()

    def tokens(self, stock: Any, grid: Grid) -> int:
        vision = self.config.vision_config
        has_class_token = vision.model_type == "clip_vision_model"
        drops_first = self.config.vision_feature_select_strategy == "default"
        return (vision.image_size // vision.patch_size) ** 2 + has_class_token - drops_first

    def in_template(self, name: Names) -> str:
        """What the chat template prints for an image."""
        return name(self.config.image_token_id)

    def expanded(self, name: Names, grid: Grid, tokens: int) -> str:
        """What the processor makes of that text."""
        placeholder = name(self.config.image_token_id)
        return self.in_template(name).replace(placeholder, placeholder * tokens)


class Idefics3(Family):
    processors = ("Idefics3", "SmolVLM")

    def check(self, stock: Any, tensors: Mapping[str, Any]) -> None:
        step = self.config.vision_config.patch_size * self.config.scale_factor
        if stock.max_image_size["longest_edge"] % step:
            raise ValueError(f"the longest_edge of max_image_size must be a multiple of {step}")

    def processor_settings(self, stock: Any) -> dict[str, Any]:
        return {"image_seq_len": self.tokens(stock, (0, 0))}

    def grid(self, stock: Any, width: int, height: int) -> Grid:
        """Not `get_number_of_image_patches`, which is wrong unless the size is whole tiles."""
        from transformers.models.idefics3 import image_processing_pil_idefics3 as sizes

        if not stock.do_image_splitting:
            return 0, 0
        if stock.do_resize and (edge := stock.size.longest_edge):
            height, width = sizes.get_resize_output_image_size(np.empty((0, height, width)), edge)
        elif stock.do_resize:
            height, width = stock.size.height, stock.size.width
        tile, ratio = stock.max_image_size["longest_edge"], width / height
        most = math.ceil(max(width, height) / tile)
        if most == 1:
            return 0, 0
        if width >= height:
            return math.ceil(int(most * tile / ratio) / tile), most
        return most, math.ceil(int(most * tile * ratio) / tile)

    def tokens(self, stock: Any, grid: Grid) -> int:
        patches = stock.max_image_size["longest_edge"] // self.config.vision_config.patch_size
        return (math.prod(grid) + 1) * (patches // self.config.scale_factor) ** 2

    def expanded(self, name: Names, grid: Grid, tokens: int) -> str:
        (rows, columns), fence = grid, "<fake_token_around_image>"
        tile = self.in_template(name) * (tokens // (rows * columns + 1))
        lines = [
            "".join(f"{fence}<row_{row + 1}_col_{x + 1}>{tile}" for x in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(rows) + f"{fence}<global-img>{tile}{fence}"


class Qwen(Family):
    processors = ("Qwen2VL",)
    fixed = (("do_resize", True),)

    def changed(self, settings: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
        """`min_pixels` and `max_pixels` are older names within `size`, and would override it."""
        changed, size = {**settings, **args}, dict[str, int]()
        for given in (settings, args):
            size |= given.get("size") or {}
            for old, new in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
                changed.pop(old, None)
                if pixels := given.get(old) or size.pop(old, None):
                    size[new] = pixels
        return changed | {"size": size} if size else changed

    def check(self, stock: Any, tensors: Mapping[str, Any]) -> None:
        vision = self.config.vision_config
        patches = (vision.patch_size, vision.temporal_patch_size, vision.spatial_merge_size)
        if (stock.patch_size, stock.temporal_patch_size, stock.merge_size) != patches:
            raise ValueError("the sizes of patches are fixed by the model")

    def grid(self, stock: Any, width: int, height: int) -> Grid:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        patch, limits = stock.patch_size, (stock.size.shortest_edge, stock.size.longest_edge)
        height, width = smart_resize(height, width, patch * stock.merge_size, *limits)
        return 1, height // patch, width // patch

    def tokens(self, stock: Any, grid: Grid) -> int:
        return math.prod(grid) // stock.merge_size**2

    def in_template(self, name: Names) -> str:
        ids = ("vision_start_token_id", "image_token_id", "vision_end_token_id")
        return "".join(name(getattr(self.config, x)) for x in ids)


class Gemma3(Family):
    processors = ("Gemma3",)
    fixed = (("do_pan_and_scan", False),)

    def tokens(self, stock: Any, grid: Grid) -> int:
        return self.config.mm_tokens_per_image

    def in_template(self, name: Names) -> str:
        return name(self.config.boi_token_id)

    def expanded(self, name: Names, grid: Grid, tokens: int) -> str:
        placeholders = name(self.config.image_token_id) * tokens
        return f"\n\n{self.in_template(name)}{placeholders}{name(self.config.eoi_token_id)}\n\n"


FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
    "gemma3": Gemma3,
    "llava": Family,
}
