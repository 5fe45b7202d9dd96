"""Read JSON in its usual forms: a row a line, an array, or indented objects one after another.

No form is held in memory whole.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from rlhf.data.read.text import MAX_STORED_ROW, lines
from rlhf.data.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, make_row, numbered_rows
from rlhf.errors import RLHFError

# Given the keys under which a file's one object has lists of objects, the key of its rows, if any.
ChooseKey = Callable[[list[str]], str | None]
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is unambiguous
_BLOCK = 2**20  # characters


class _TooLarge(RLHFError):
    """A JSON value is longer than any row may be."""


def json_rows(name: str, file: TextIO, choose_key: ChooseKey) -> Iterator[Row]:
    """The rows of a JSON or JSONL file, whatever its extension says. `name` is for messages."""
    is_jsonl = _is_jsonl(file)
    document = _Document(name, file)
    if not is_jsonl and document.peek() == "{":
        return _object_rows(document, choose_key)
    choose_key([])  # which refuses a split that was asked for
    return _jsonl_rows(name, file) if is_jsonl else _document_rows(document)


def _is_jsonl(file: TextIO) -> bool:
    """Whether the first line is a row of its own. Then a broken line spoils only that row."""
    head = file.read(MAX_ROW_CHARACTERS + _BLOCK).removeprefix("\ufeff")
    first, _, rest = head.lstrip().partition("\n")
    first, rest = first.rstrip(), rest.lstrip()
    opens_document = first.startswith("[") or first == "{" or (first[:1], first[-1:]) == ("{", "[")
    if not rest or opens_document:
        return False
    return rest.startswith("{") or first.endswith(("}", '"'))


def _jsonl_rows(name: str, file: TextIO) -> Iterator[Row]:
    for origin, line in lines(name, file):
        if line is None:
            yield Row(origin, {}, TOO_LARGE)
        elif line := line.strip().removesuffix(","):
            try:
                yield make_row(origin, _DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield Row(origin, {}, _problem(error))


class _Document:
    """A position in a JSON file, of which only the value being read is in memory."""

    def __init__(self, name: str, file: TextIO) -> None:
        self.name, self._file = name, file
        self.rewind()

    def rewind(self) -> None:
        self._file.seek(0)
        self._text, self._position = "", 0
        self._line = self._column = 1  # of the position

    @property
    def origin(self) -> str:
        return f"{self.name}, line {self._line}"

    def peek(self) -> str:
        """Skip spaces and commas, and return the next character; or "" at the end of the file."""
        skipped = 0
        while skipped <= MAX_STORED_ROW:
            gap = _SEPARATORS.match(self._text, self._position)
            assert gap is not None
            skipped += gap.end() - self._position
            self._advance(gap.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]
        raise _TooLarge(f"{self.origin}: {TOO_LARGE}.")

    def take(self, character: str) -> bool:
        """Move past the next character if it is this one, and say whether it was."""
        found = self.peek() == character
        if found:
            self._advance(self._position + 1)
        return found

    def value(self) -> Any:
        """Decode the next value, reading as much of the file as it needs."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 20
                if not (is_cut and self._read_more()):
                    self._advance(error.pos)
                    error.colno = self._column
                    raise RLHFError(f"{self.origin}: {_problem(error)}.") from None
            except (ValueError, RecursionError) as error:
                raise RLHFError(f"{self.origin}: {_problem(error)}.") from None
            else:
                # A number that stands near the end of the text may go on in the next block.
                may_go_on = isinstance(value, int | float) and end > len(self._text) - 3
                if not (may_go_on and self._read_more()):
                    self._advance(end)
                    return value

    def _read_more(self) -> bool:
        """Forget the text before the position, and read on. False at the end of the file."""
        unread = len(self._text) - self._position
        if unread > MAX_STORED_ROW:
            raise _TooLarge(f"{self.origin}: {TOO_LARGE}.")
        block = self._file.read(max(_BLOCK, unread))
        if block:
            self._text, self._position = self._text[self._position :] + block, 0
        return bool(block)

    def _advance(self, position: int) -> None:
        self._column += position - self._position
        if newlines := self._text.count("\n", self._position, position):
            self._line += newlines
            self._column = position - self._text.rfind("\n", 0, position)
        self._position = position


def _document_rows(document: _Document) -> Iterator[Row]:
    if document.take("["):
        for number, (origin, value) in enumerate(_array_items(document), 1):
            yield make_row(f"{origin} (row {number})", value)
        if document.peek():
            raise RLHFError(f"{document.origin}: there is more after the end of the array.")
    while document.peek():
        yield make_row(document.origin, document.value())


def _array_items(document: _Document) -> Iterator[tuple[str, Any]]:
    """Each item with its origin, up to the closing bracket. The opening one has been taken."""
    while not document.take("]"):
        yield document.origin, document.value()


def _object_rows(document: _Document, choose_key: ChooseKey) -> Iterator[Row]:
    """The rows that the file's one object wraps, as {"data": [...]} does, or else each object."""
    origin = document.origin
    try:
        value = document.value()
    except _TooLarge as error:
        key = choose_key(list(dict.fromkeys(key for key, _ in _streamed_items(document, error))))
        if key is None:
            raise
        items = (item for found, item in _streamed_items(document, error) if found == key)
        yield from numbered_rows(document.name, items)
        return
    keys = [k for k, x in value.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
    key = choose_key([] if document.peek() else keys)
    yield from numbered_rows(document.name, value[key]) if key else [make_row(origin, value)]
    while document.peek():
        yield make_row(document.origin, document.value())


def _streamed_items(document: _Document, too_large_error: _TooLarge) -> Iterator[tuple[str, Any]]:
    """Each key and item of the lists of objects in a wrapper too large to decode at once."""
    document.rewind()
    document.take("{")
    found = False
    while not document.take("}"):
        key = document.value()
        if not document.take(":"):
            raise RLHFError(f"{document.origin}: not valid JSON (expecting ':').")
        if not document.take("["):
            document.value()
            continue
        holds_rows = document.peek() == "{"
        if not (found or document.peek() in '{"]'):
            raise too_large_error  # rather than walk through millions of numbers
        for _, item in _array_items(document):
            if holds_rows:
                yield key, item
        found = found or holds_rows


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        problem = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        found = error.doc[error.pos : error.pos + 12].partition("\n")[0]
        return f"{problem}, where it has {found!r}" if found else problem
    return TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON ({error})"
