"""A row as it was read from a source, with its location for error messages."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlhf.images.files import looks_like_image
from rlhf.values import MAX_DEPTH, describe_value, nesting_levels

MAX_ROW_CHARACTERS = 4_000_000
TOO_LARGE = f"the row has more than {MAX_ROW_CHARACTERS:,} characters"
HAS_LARGE_ROW = f"has a row of more than {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"


@dataclass(frozen=True)
class Row:
    """One row of a source.

    Attributes:
        origin: Where the row is, such as "train.jsonl, line 3".
        fields: Its values by column name. Empty if it could not be read.
        problem: Why it could not be read, or None.
        size: Roughly how many characters its values hold.
        index: How many rows of its source come before it. Only rows that are tokenized have it.
        file: The file that it is in, if a glob has matched that.
        folder: That of its file, if it is not the table's.
    """

    origin: str
    fields: dict[str, Any]
    problem: str | None = None
    size: int = field(default=0, compare=False)
    index: int = field(default=0, compare=False)
    file: str | None = field(default=None, compare=False)
    folder: Path | None = field(default=None, compare=False)


def make_row(origin: str, value: Any) -> Row:
    """Make a row from a parsed value, checking its size and depth. A bare string is a prompt."""
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict):
        problem = f"a row must be an object with named fields, not {describe_value(value)}"
        return Row(origin, {}, problem)
    size = in_images = 0
    for depth, level in enumerate(nesting_levels(value)):
        if depth == MAX_DEPTH:
            return Row(origin, {}, TOO_DEEP)
        size += sum(len(item) if isinstance(item, str | bytes) else 1 for item in level)
        if size > MAX_ROW_CHARACTERS:  # an image's bytes have a limit of their own
            in_images += sum(len(x) for x in level if isinstance(x, bytes) and looks_like_image(x))
        if size - in_images > MAX_ROW_CHARACTERS:
            return Row(origin, {}, TOO_LARGE)
    return Row(origin, {str(name): item for name, item in value.items()}, size=size)


def numbered_rows(name: str, items: Iterable[Any]) -> Iterator[Row]:
    return (make_row(f"{name}, row {number}", item) for number, item in enumerate(items, 1))


def indexed(rows: Iterable[Row]) -> Iterator[Row]:
    return (replace(row, index=index) for index, row in enumerate(rows))


def chunked(rows: Iterable[Row], max_rows: int, max_characters: int) -> Iterator[list[Row]]:
    """The rows in chunks, each of which ends at whichever limit it reaches first."""
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += row.size
        if len(chunk) == max_rows or size >= max_characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
