"""Compare and describe the names, labels and other values in users' rows."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

MAX_DEPTH = 32  # of nested lists and objects
TRUE, FALSE = frozenset({"true", "yes", "1"}), frozenset({"false", "no", "0"})


@lru_cache(maxsize=4096)
def canonical(name: str) -> str:
    """A column's name in the form that is compared: "Response A" becomes "response_a"."""
    return re.sub(r"[\s\-]+", "_", name.strip("\ufeff").strip().casefold())


def as_items(value: Any) -> list[Any]:
    """A list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def nesting_levels(value: Any) -> Iterator[list[Any]]:
    """The items in a list or an object, then the items in those, and so on, without recursion."""
    level = [value]
    while nests := [x for x in level if isinstance(x, dict | list | tuple)]:
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
        if level:
            yield level


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of nested lists and dicts, with `convert` applied to all else in them."""
    if type(value) is dict:
        return {key: map_leaves(item, convert) for key, item in value.items()}
    return [map_leaves(x, convert) for x in value] if type(value) is list else convert(value)


def describe_value(value: Any) -> str:
    """A short description of a value for an error message, such as "the number 3"."""
    kinds = {bool: "the flag", int: "the number", float: "the number", str: "the text"}
    if type(value) in kinds:
        return f"{kinds[type(value)]} {repr(value)[:60]}"
    if value is None:
        return "null"
    return "a list" if isinstance(value, list) else "an object"


def some_of(names: Iterable[str], most: int = 30) -> str:
    """Names for a message, in order. Of a long list, the first and a count."""
    names = sorted(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:100] for name in names[:most]) + rest


def spelling(value: Any) -> str:
    """A label in the form that is compared: True and " TRUE" become "true", and 1.0 becomes "1"."""
    if value is None:
        return "null"
    text = unicodedata.normalize("NFKC", str(value)[:100]).strip().replace("−", "-")
    if whole := re.fullmatch(r"\+?(-?\d+)([.,]0*)?([eE]\+?0+)?", text):
        return str(int(whole[1]))
    if re.fullmatch(r"[+-]?[\d.,]+(e-?\d+)?", text):
        return text
    # People and models write "Bad.", "**A**" or "[[A]]".
    return canonical(text.removeprefix("[[").removesuffix("]]").strip(".!*\"'") or text)


def as_name(value: Any) -> str | None:
    """A cell as the name of a group of rows, such as a source. None if the cell is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, float) and value.is_integer():  # as pandas stores a column with gaps
        value = int(value)
    return str(value).encode(errors="replace").decode().strip() or None


def as_flag(value: Any) -> bool | None:
    """True or False, however it is spelt. None if `value` is neither."""
    word = spelling(value)
    return word in TRUE if word in TRUE | FALSE else None
