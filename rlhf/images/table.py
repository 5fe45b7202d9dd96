"""The token ids of images, and the table that leads from an id back to its image.

Each of an image's placeholder tokens has an id of its own, beyond any vocabulary. So whatever
compares ids, such as a prefix tree or a cache, tells images apart. From the top, an id has a set
bit, the image's key, and the token's place in the image. A key is a digest of the file and of the
processing, so it is the same in every process.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rlhf.errors import RLHFError
from rlhf.images.files import KEY_BITS, ImageFile, known_files, short

if TYPE_CHECKING:
    from torch import Tensor

    from rlhf.images.processor import ImageProcessor

PLACE_BITS = 16
FIRST_IMAGE_ID = 2 ** (KEY_BITS + PLACE_BITS)
MAX_TOKENS = 2**PLACE_BITS  # of one image
_KEY_MASK = 2**KEY_BITS - 1

_processors: dict[int, "ImageProcessor"] = {}  # as `known_files`


@dataclass(frozen=True)
class ModelImage:
    """An image as one model's processor makes it.

    Attributes:
        tokens: How many placeholders it has. In Idefics3, other tokens stand between its tiles.
        grid: In Qwen, its patches over time, height and width, before they are merged. In Idefics3,
            its rows and columns of tiles, or (0, 0) if it is not split. Otherwise empty.
    """

    file: ImageFile
    processor: "ImageProcessor"
    tokens: int
    grid: tuple[int, ...]

    @property
    def key(self) -> int:
        return short(self.file.digest) ^ short(self.processor.digest)

    @property
    def ids(self) -> range:
        """Those of its placeholders, in order."""
        first = FIRST_IMAGE_ID | self.key << PLACE_BITS
        return range(first, first + self.tokens)

    def tensors(self) -> "dict[str, Tensor]":
        """What the stock processor gives for this image alone. Each call reads the file."""
        return self.processor.tensors(self)


def is_image(ids: Any) -> Any:
    """Whether an id is an image's. Like the next two, it takes a number, an array or a tensor."""
    return ids >= FIRST_IMAGE_ID


def key_of(ids: Any) -> Any:
    return ids >> PLACE_BITS & _KEY_MASK


def place_of(ids: Any) -> Any:
    """Which of its image's placeholders a token is, from 0."""
    return ids & MAX_TOKENS - 1


def remember_processor(processor: "ImageProcessor") -> None:
    _processors[short(processor.digest)] = processor


def image_of(key: int) -> ModelImage:
    for salt, processor in list(_processors.items()):
        if file := known_files.get(key ^ salt):
            return processor.image(file)
    raise RLHFError("A row has the token ids of an image that this process has not read.")


def images_in(ids: Any) -> list[ModelImage]:
    """The images that start among these ids, in order, and as often as they occur."""
    ids = np.asarray(ids, dtype=np.int64)
    return [image_of(key) for key in key_of(ids[is_image(ids) & (place_of(ids) == 0)]).tolist()]


def whole_images(ids: Sequence[int], limit: int) -> int:
    """How many of the ids to keep, up to `limit`, so that no image is cut."""
    cut = next((x for x in ids[limit:] if is_image(x)), 0)
    if not place_of(cut):
        return limit
    first = cut - place_of(cut)
    return max(index for index in range(limit) if ids[index] == first)


def stock_ids(ids: Sequence[int]) -> list[int]:
    """The ids as the stock processor has them, with its placeholder for every image's."""
    if not len(ids) or not is_image(max(ids)):
        return list(ids)
    keys = {key_of(x) for x in ids if is_image(x)}
    placeholders = {key: image_of(key).processor.placeholder_id for key in keys}
    return [placeholders[key_of(x)] if is_image(x) else x for x in ids]
