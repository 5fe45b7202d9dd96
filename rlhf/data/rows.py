"""A row as it was read from a source, with its location for error messages."""

from dataclasses import dataclass, field
from typing import Any

from rlhf.errors import BadRow, RLHFError
from rlhf.values import MAX_DEPTH, describe_value

MAX_ROW_CHARACTERS = 4_000_000
TOO_LARGE = f"the row has more than {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"


@dataclass(frozen=True)
class Row:
    """One row of a source.

    Attributes:
        origin: Where the row is, such as "train.jsonl, line 3".
        fields: Its values by column name. Empty if it could not be read.
        problem: Why it could not be read, or None.
        size: Roughly how many characters its values hold.
    """

    origin: str
    fields: dict[str, Any]
    problem: str | None = None
    size: int = field(default=0, compare=False)


def make_row(origin: str, value: Any) -> Row:
    """Make a row from a parsed value, checking its size and depth. A bare string is a prompt."""
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict):
        problem = f"a row must be an object with named fields, not {describe_value(value)}"
        return Row(origin, {}, problem)
    level: list[Any] = list(value.values())
    size = 0
    for _ in range(MAX_DEPTH):
        size += sum(len(item) if isinstance(item, str | bytes) else 1 for item in level)
        if size > MAX_ROW_CHARACTERS:
            return too_large(origin)
        nests = [item for item in level if isinstance(item, dict | list | tuple)]
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
        if not level:
            return Row(origin, {str(name): item for name, item in value.items()}, size=size)
    return too_deep(origin)


def with_origin(row: Row, fault: BadRow) -> str:
    """The fault's message, preceded by the row's location."""
    return f"{row.origin}: {str(fault).rstrip('.')}."


def bad_row_error(row: Row, fault: BadRow) -> RLHFError:
    """The error that ends a run on a malformed row. It says how to skip such rows."""
    return RLHFError(f"{with_origin(row, fault)} (data.skip_bad_rows=true leaves such rows out.)")


def too_large(origin: str) -> Row:
    """A stand-in for a row that is over the size limit."""
    return Row(origin, {}, TOO_LARGE)


def too_deep(origin: str) -> Row:
    """A stand-in for a row that is over the nesting limit."""
    return Row(origin, {}, TOO_DEEP)
