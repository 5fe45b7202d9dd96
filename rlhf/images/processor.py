"""A model's image processor: an image's tokens from its header, and its tensors when asked for."""

import copy
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from torch import Tensor

from rlhf.errors import BadRow, RLHFError, first_line
from rlhf.images.families import FAMILIES
from rlhf.images.files import ImageFile
from rlhf.images.table import MAX_TOKENS, ModelImage, remember_processor


@dataclass(frozen=True)
class NoImages:
    """Stands in for the processor of a model that can't be given images."""

    reason: str = "this model sees no images"


class ImageProcessor:
    """transformers' PIL image processor, which needs no torchvision. It is built when first used.

    Attributes:
        settings: Those of preprocessor_config.json.
        placeholder_id: The id that every token of an image has in stock transformers.
        is_changed: Whether they differ from the model's own.
        digest: A hash of all that an image's tokens and tensors depend on, but for the image.
    """

    is_changed = False

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        """`config` is that of a whole model, of one of the `FAMILIES`."""
        self.family = FAMILIES[config.model_type](config)
        self.settings = {**settings, **dict(self.family.fixed)}
        self.placeholder_id: int = config.image_token_id
        described = json.dumps(
            [config.model_type, self.placeholder_id, self.settings], sort_keys=True
        )
        self.digest = hashlib.sha256(described.encode()).hexdigest()
        remember_processor(self)

    @property
    def kind(self) -> str:
        """The name of the stock class, without its ending."""
        name = self.settings.get("image_processor_type") or self.family.processors[0]
        return re.sub("(ImageProcessor|FeatureExtractor).*", "", name)

    @cached_property
    def stock(self) -> Any:
        cls = getattr(transformers, f"{self.kind}ImageProcessorPil")
        return cls.from_dict(copy.deepcopy(self.settings))

    def image(self, file: ImageFile) -> ModelImage:
        """From now on its ids lead back to it. Raises BadRow if the processor can't take it."""
        about = f"the image {file.path}, of {file.width:,} by {file.height:,} pixels,"
        try:
            grid = self.family.grid(self.stock, file.width, file.height)
        except ValueError as error:
            raise BadRow(f"{about} is refused by the processor: {first_line(error)}") from None
        tokens = self.family.tokens(self.stock, grid)
        if not 0 < tokens <= MAX_TOKENS:
            raise BadRow(f"{about} would have {tokens:,} tokens: see data.image_args")
        return ModelImage(file, self, tokens, grid)

    def check(self) -> None:
        """Try the settings on a blank image. Raises what transformers does, or ValueError."""
        self.family.check(
            self.stock, self.stock([[Image.new("RGB", (96, 64))]], return_tensors="pt")
        )

    def save(self, folder: Path) -> None:
        """Put these settings into the processor's files, which `folder` has from the base model."""
        whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
        settings = json.loads(whole.read_bytes()) if whole.exists() else {}
        settings |= self.family.processor_settings(self.stock)
        if "image_processor" in settings:
            settings["image_processor"] = self.settings
        if settings:
            whole.write_text(json.dumps(settings, indent=2))
        if own.exists() or "image_processor" not in settings:
            own.write_text(json.dumps(self.settings, indent=2))

    def tensors(self, image: ModelImage) -> dict[str, Tensor]:
        try:
            found = self.stock([[image.file.open()]], return_tensors="pt")
        except ValueError as error:
            raise RLHFError(f"Cannot process {image.file.path}: {first_line(error)}") from None
        return {name: x for name, x in found.items() if name != "num_crops"}
