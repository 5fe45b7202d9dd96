"""Qwen's positions, which have three axes: time, height and width.

Text has the same position on all three. An image spreads from its first position down and to the
right, and the text after it goes on from the largest of those.
"""

import numpy as np

from rlhf.images.families import Qwen
from rlhf.images.table import ModelImage, images_in, is_image, place_of


def grid_positions(ids: np.ndarray) -> np.ndarray:
    """[4, T] for one row: each token's index in it, and its position on each axis."""
    positions = np.tile(np.arange(len(ids)), (4, 1))
    starts = (is_image(ids) & (place_of(ids) == 0)).nonzero()[0]
    for start, image in zip(starts, images_in(ids), strict=True):
        end, offsets = start + image.tokens, np.indices((1, *_shape(image))).reshape(3, -1)
        positions[1:, start:end] = positions[1, start] + offsets
        positions[1:, end:] += _shift(image)
    return positions


def position_shift(ids: np.ndarray) -> int:
    """The position of a token that follows these, less its index. It is 0 in other families."""
    return sum(_shift(x) for x in images_in(ids) if isinstance(x.processor.family, Qwen))


def _shift(image: ModelImage) -> int:
    return max(_shape(image)) - image.tokens


def _shape(image: ModelImage) -> tuple[int, int]:
    """Its rows and columns of tokens."""
    _, height, width = image.grid
    merged = image.processor.stock.merge_size
    return height // merged, width // merged
