"""A message's content is always text, in which a mark stands for each image.

A mark is the file's digest between two of Unicode's noncharacters, which no other text has. So
whatever joins, compares or stores messages does so with their images. Users never see a mark: their
code gets `<image>` and PIL images, and files get transformers' parts.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from rlhf.errors import BadRow, RLHFError
from rlhf.images.files import ImageFile, known_files, short
from rlhf.images.pixels import data_uri
from rlhf.values import map_leaves

_OPENING, _CLOSING = "\ufdd0", "\ufdd1"
MARK = re.compile(f"{_OPENING}[0-9a-f]{{32}}{_CLOSING}")
SLOT = _OPENING + _CLOSING  # stands for an image that has not been read yet
SHOWN = "<image>"
# How a text says where an image goes: as LLaMA-Factory and verl do, or as a chat template does.
SPELLED = re.compile(r"<image>|<start_of_image>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>")

Part = dict[str, Any]


def mark_of(file: ImageFile) -> str:
    return f"{_OPENING}{file.digest}{_CLOSING}"


def file_at(mark: str) -> ImageFile:
    if file := known_files.get(short(mark[1:])):
        return file
    raise RLHFError("A text has the mark of an image that this process has not read.")


def files_in(value: Any) -> list[ImageFile]:
    """The images of a text or of messages, in order."""
    if isinstance(value, list):
        return [file for message in value for file in files_in(message["content"])]
    return list(map(file_at, MARK.findall(value))) if has_marks(value) else []


def has_marks(value: Any) -> bool:
    return isinstance(value, str) and _OPENING in value and bool(MARK.search(value))


def with_marks(text: str, files: Sequence[ImageFile]) -> str:
    """`text` with the images where it spells them, or else before it."""
    pieces = SPELLED.split(text) if files else [text]
    if len(pieces) == 1:
        return "".join(map(mark_of, files)) + text
    require_count(len(pieces) - 1, len(files))
    return interleaved(pieces, list(map(mark_of, files)))


def require_count(places: int, images: int) -> None:
    if places != images:
        counts = f"{places} (as {SHOWN} or as parts), and the number of images is {images}"
        raise BadRow(f"the number of places for an image is {counts}")


def interleaved(pieces: Sequence[str], marks: Sequence[str]) -> str:
    return pieces[0] + "".join(x + y for x, y in zip(marks, pieces[1:], strict=True))


def parts_of(text: str, image_part: Callable[[ImageFile], Part]) -> list[Part]:
    """A content as typed parts."""
    pieces = enumerate(re.split(f"({MARK.pattern})", text))
    return [
        image_part(file_at(x)) if index % 2 else {"type": "text", "text": x}
        for index, x in pieces
        if x
    ]


def for_users_code(value: Any) -> Any:
    """A copy with `<image>` for each mark, and a PIL image for each `ImageFile`."""
    decoded = cache(ImageFile.open)

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, ImageFile):
            return decoded(leaf).copy()
        return MARK.sub(SHOWN, leaf) if has_marks(leaf) else leaf

    return map_leaves(value, convert)


def with_digests(value: Any) -> Any:
    """A copy to be hashed, which changes with an image's content and not with its place."""
    return map_leaves(value, lambda x: x.digest if isinstance(x, ImageFile) else x)


def path_part(file: ImageFile) -> Part:
    return {"type": "image", "image": file.path}


def inline_part(file: ImageFile) -> Part:
    """As OpenAI's API takes an image, for a server that can't read our files."""
    return {"type": "image_url", "image_url": {"url": data_uri(file.open())}}


def prompt_with_parts(prompt: Any, image_part: Callable[[ImageFile], Part] = path_part) -> Any:
    """A text with images becomes a message of the user."""
    return with_parts({"prompt": prompt}, image_part)["prompt"]


def with_parts(value: Any, image_part: Callable[[ImageFile], Part] = path_part) -> Any:
    """A row or messages as a file has them, with paths. They read back as data."""
    if isinstance(value, ImageFile):
        return value.path
    if type(value) in (list, tuple):
        return [with_parts(x, image_part) for x in value]
    if not isinstance(value, dict):
        return MARK.sub(SHOWN, value) if has_marks(value) else value
    if has_marks(prompt := value.get("prompt")):
        value = value | {"prompt": [{"role": "user", "content": prompt}]}
    if has_marks(content := value.get("content")):
        value = value | {"content": parts_of(content, image_part)}
    return {key: with_parts(x, image_part) for key, x in value.items()}
