"""From the marks of images in a rendered text to the ids that the stock processor would give."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from rlhf.errors import BadRow, RLHFError
from rlhf.images.marks import MARK, file_at, has_marks
from rlhf.images.processor import ImageProcessor, NoImages
from rlhf.images.table import ModelImage


@dataclass(frozen=True)
class Expanded:
    """A text with the processor's own text in place of each mark.

    Attributes:
        edges: The start and the end of each image's text in `text`.
        mark_edges: Those of its mark, in the text that had the marks.
    """

    text: str
    images: Sequence[ModelImage] = ()
    edges: Sequence[int] = ()
    mark_edges: Sequence[int] = ()

    def with_image_ids(self, ids: list[int]) -> list[int]:
        """The `ids` of `text`, with each placeholder's own id. Raises BadRow if it has more."""
        if not self.images:
            return ids
        placeholder = self.images[0].processor.placeholder_id
        if ids.count(placeholder) != sum(image.tokens for image in self.images):
            raise BadRow("its text spells the token that stands for an image, beside its images")
        own = chain.from_iterable(image.ids for image in self.images)
        return [next(own) if token == placeholder else token for token in ids]

    def span_with_marks(self, start: int, end: int) -> tuple[int, int]:
        """Where a token of `text` was. One within an image's text gets the whole mark."""
        first, last = bisect.bisect_right(self.edges, start), bisect.bisect_left(self.edges, end)
        shifts = [self.mark_edges[x - 1] - self.edges[x - 1] if x else 0 for x in (first, last)]
        return (
            self.mark_edges[first - 1] if first % 2 else start + shifts[0],
            self.mark_edges[last] if last % 2 else end + shifts[1],
        )


class ImageTexts:
    """What stands for an image in the texts of one tokenizer."""

    def __init__(self, tokenizer: Any, processor: ImageProcessor | NoImages) -> None:
        self._name: Callable[[int], str] = tokenizer.convert_ids_to_tokens
        self._processor = processor

    @property
    def processor(self) -> ImageProcessor:
        """Raises RLHFError if the model takes no images."""
        if isinstance(self._processor, NoImages):
            raise RLHFError(f"The model is given an image, but {self._processor.reason}.")
        if not self.placeholder:
            raise RLHFError("The tokenizer lacks the token that stands for an image.")
        return self._processor

    @cached_property
    def placeholder(self) -> str | None:
        """The name of the token that the model's image features replace."""
        if isinstance(self._processor, NoImages):
            return None
        return self._name(self._processor.placeholder_id)

    @cached_property
    def in_template(self) -> str:
        return self.processor.family.in_template(self._name)

    def spelled_in(self, text: str) -> str | None:
        """The name that stock transformers would take for an image in `text`, if it has one."""
        names = (self.placeholder, self.in_template) if self.placeholder else ()
        return next((name for name in names if name in text), None)

    def expand(self, text: str) -> Expanded:
        """The text is tokenized whole, as the processor does it: Gemma's line breaks may merge."""
        if not has_marks(text):
            return Expanded(text)
        whole, images, edges, mark_edges = "", [], list[int](), list[int]()
        for mark in MARK.finditer(text):
            image = self.processor.image(file_at(mark[0]))
            whole += text[mark_edges[-1] if mark_edges else 0 : mark.start()]
            own = self.processor.family.expanded(self._name, image.grid, image.tokens)
            edges += [len(whole), len(whole) + len(own)]
            mark_edges += mark.span()
            whole += own
            images.append(image)
        return Expanded(whole + text[mark_edges[-1] if images else 0 :], images, edges, mark_edges)
