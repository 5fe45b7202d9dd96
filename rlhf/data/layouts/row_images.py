"""Find a row's images, in its columns and in its messages, and put each where it belongs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlhf.batch import Messages
from rlhf.chat.messages import IMAGE_SOURCES, as_list, as_messages, is_image_part, with_images
from rlhf.data.layouts.columns import Kind, Layout, setting_of
from rlhf.data.layouts.records import Record, RecordReader
from rlhf.data.rows import Row
from rlhf.data.rules import Rule
from rlhf.errors import BadRow, RLHFError
from rlhf.images.files import (
    ImageFile,
    cached_images,
    looks_like_image,
    path_of,
    read_image,
    source_in,
    stamp_of,
)
from rlhf.images.marks import SLOT, SPELLED, require_count
from rlhf.values import as_items, canonical

_USUAL = ("images", "image")
Stamps = dict[str, list[int]]  # by the path of each file that was looked for


@dataclass(frozen=True)
class ImageReader:
    """Reads the images of one source's rows.

    A column called `image` may hold something else, such as the name of a container. So it counts
    only if it is named in `data.columns.images`, or if one of its values looks like an image.

    Attributes:
        candidates: The columns that may hold images.
        certain: Those that do, going by the settings and the first rows.
        folder: Where a relative path starts, unless the row has a folder of its own.
    """

    reader: RecordReader
    candidates: tuple[str, ...]
    certain: frozenset[str]
    folder: Path

    @classmethod
    def of(
        cls, reader: RecordReader, head: list[Row], ignored: Collection[str], folder: Path
    ) -> "ImageReader":
        if named := [x for part, x in reader.columns.items() if setting_of(part) == "images"]:
            return cls(reader, tuple(named), frozenset(named), folder)
        usual = tuple(x for x in _USUAL if x not in ignored and x not in reader.used)
        found = cls(reader, usual if reader.rules.has(Rule.IMAGES) else (), frozenset(), folder)
        certain = {name for row in head for name in found.columns_in(row)}
        return replace(found, certain=frozenset(certain))

    def read(self, row: Row, stamps: Stamps, refusal: str | None = None) -> tuple[Record, Row]:
        """The record with the images' marks, and the row with an `ImageFile` for each image.

        Raises as `RecordReader.read` does. `refusal` says why no image can be used, if none can.
        """
        record, cells = self.reader.read(row), self._cells(row)
        turns = as_messages(record.prompt)
        in_messages = [x for side in (turns, *record.responses) for x in side if _has_images(x)]
        if not self.reader.rules.has(Rule.IMAGES):
            if any(IMAGE_SOURCES in message for message in in_messages):
                raise BadRow("a message has an image, and this run was started on text alone")
            return record, row
        if not cells and not in_messages:
            return record, row
        if refusal:
            advice = (
                f" To use only the text, set data.ignore_columns={min(cells)}." if cells else ""
            )
            raise RLHFError(f"{row.origin} has an image, but {refusal}.{advice}")
        if self.reader.layout == Layout.TEXT and self.reader.kind != Kind.PROMPTS:
            raise BadRow("it has an image and raw text. Give a prompt and a response, or messages")
        if len(cells) > 1 and self.candidates == _USUAL:
            raise BadRow("it has both 'image' and 'images'. Choose with data.columns.images=NAME")

        files = _Files(row.folder or self.folder, stamps)
        listed = {name: list(map(files.read, sources)) for name, sources in cells.items()}
        unplaced = [file for own in listed.values() for file in own]
        turns, responses = _placed(turns, record.responses, unplaced, files)
        prompt = turns[0]["content"] if isinstance(record.prompt, str) else turns
        fields = {name: files.referenced(x) for name, x in row.fields.items()}
        for name, own in listed.items():
            fields[name] = own if _is_list(row.fields[name]) else own[0]
        return replace(record, prompt=prompt, responses=responses), replace(row, fields=fields)

    def columns_in(self, row: Row) -> list[str]:
        """The canonical names of the columns that have images in this row."""
        return list(map(canonical, self._cells(row)))

    def _cells(self, row: Row) -> dict[str, list[Any]]:
        """For each column that has images in this row, their sources."""
        names = {canonical(name): name for name in row.fields} if self.candidates else {}
        found = {}
        for column in filter(names.__contains__, self.candidates):
            cell = row.fields[names[column]]
            try:
                items = as_list(cell, column) if _is_list(cell) else [cell]
            except BadRow:  # a text that only starts like a list
                items = [cell]
            sources = [x for x in map(source_in, items) if x is not None]
            folder = row.folder or self.folder
            if any(column in self.certain or looks_like_image(x, folder) for x in sources):
                found[names[column]] = sources
        return found


class _Files:
    """Reads each of a row's images once."""

    def __init__(self, folder: Path, stamps: Stamps) -> None:
        self._folder, self._stamps = folder, stamps
        self._known: dict[Any, ImageFile] = {}

    def read(self, source: Any) -> ImageFile:
        if (key := _key(source)) not in self._known:
            if path := path_of(source, self._folder):  # first, since it may be missing or change
                self._stamps[str(path)] = stamp_of(path)
            file = self._known[key] = read_image(source, self._folder, cached_images())
            self._stamps.setdefault(file.path, stamp_of(Path(file.path)))
        return self._known[key]

    def referenced(self, value: Any) -> Any:
        """A cell, with a reference for each part that was read. So its pixels go no further."""
        if is_image_part(value):
            file = self._known.get(_key(source_in(value)))
            return {"type": "image", "image": file} if file else value
        if isinstance(value, Mapping):
            return {key: self.referenced(x) for key, x in value.items()}
        return list(map(self.referenced, value)) if isinstance(value, list) else value


def _placed(
    prompt: Messages, responses: list[Messages], listed: list[ImageFile], files: _Files
) -> tuple[Messages, list[Messages]]:
    """The images of a column fill the parts that have none, or else each `<image>` in the text.

    If there is neither, they go before the user's first message.
    """
    sides = [list(map(_with_own_slots, side)) for side in (prompt, *responses)]
    if listed and not _open_slots(sides):
        sides = [list(map(_with_spelled_slots, side)) for side in sides]
    if listed and not _open_slots(sides):
        if any(IMAGE_SOURCES in x for side in sides for x in side):
            raise BadRow("its messages have their own images, and no place for those of its column")
        first = next((i for i, x in enumerate(prompt) if x["role"] == "user"), len(prompt) - 1)
        sides[0][first] = _with_slots_first(sides[0][first], [None] * len(listed))
    require_count(len(slots := _open_slots(sides)), len(listed))
    # A part may say which image it is. Some data sets count from 0 in each message.
    is_indexed = set(slots) == set(range(len(listed)))
    in_order = iter([listed[x] for x in slots] if is_indexed else listed)

    def file_for(source: Any) -> ImageFile:
        return next(in_order) if _is_open(source) else files.read(source)

    prompt, *responses = ([with_images(x, file_for) for x in side] for side in sides)
    return prompt, responses


def _has_images(message: dict[str, Any]) -> bool:
    return IMAGE_SOURCES in message or bool(message.get("images"))


def _with_own_slots(message: dict[str, Any]) -> dict[str, Any]:
    """Ollama's messages list their images under a key."""
    rest = {key: x for key, x in message.items() if key != "images"}
    sources = list(map(source_in, as_items(message.get("images") or [])))
    if sources and message["role"] == "assistant":
        raise BadRow("a message of the assistant has an image, and the assistant writes only text")
    return _with_slots_first(rest, sources) if sources else rest


def _with_slots_first(message: dict[str, Any], sources: list[Any]) -> dict[str, Any]:
    content, later = SLOT * len(sources) + message["content"], message.get(IMAGE_SOURCES, [])
    return message | {"content": content, IMAGE_SOURCES: sources + later}


def _with_spelled_slots(message: dict[str, Any]) -> dict[str, Any]:
    content, count = SPELLED.subn(SLOT, message["content"])
    if not count or IMAGE_SOURCES in message or message["role"] == "assistant":
        return message
    return message | {"content": content, IMAGE_SOURCES: [None] * count}


def _open_slots(sides: list[Messages]) -> list[Any]:
    return [x for side in sides for y in side for x in y.get(IMAGE_SOURCES, ()) if _is_open(x)]


def _is_open(source: Any) -> bool:
    return source is None or isinstance(source, int)


def _is_list(cell: Any) -> bool:
    is_json = isinstance(cell, str) and cell.startswith("[")
    return is_json or isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1


def _key(source: Any) -> Any:
    return source if isinstance(source, str | bytes | Path) else id(source)
