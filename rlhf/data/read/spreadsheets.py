"""Read CSV, TSV and Excel. Every cell is text, so `007`, `NA` and `null` stay what they are."""

import csv
import datetime
import itertools
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from rlhf.data.read.text import MAX_STORED_ROW, open_bytes
from rlhf.data.rows import HAS_LARGE_ROW, MAX_ROW_CHARACTERS, TOO_LARGE, Row, make_row
from rlhf.errors import RLHFError, first_line
from rlhf.values import canonical

MAX_WORKBOOK_TEXT = 500_000_000  # bytes of shared strings, which openpyxl holds in memory
_HEADER_WITHIN = 30  # rows
_XML_ROW_OR_STRING = re.compile(rb"<(\w+:)?(row|si)[ />]")
Cells = tuple[str, list[str]]  # a row's origin, and its cells


def delimited_rows(name: str, file: TextIO, known: Collection[str], is_tsv: bool) -> Iterator[Row]:
    """The rows of a CSV or TSV file. Its delimiter is the one that reveals most `known` columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = [line.lstrip("\ufeff") for _ in range(_HEADER_WITHIN) if (line := file.readline(2**16))]
    # With a single column every delimiter fits equally, and the first of them is taken.
    marks = "\t,;|" if is_tsv else ",;\t|"
    trials = [
        (mark, next(csv.reader([line], delimiter=mark), [])) for line in head for mark in marks
    ]
    if not trials:
        return
    delimiter, header = max(trials, key=lambda x: (_count_known(x[1], known), len(x[1])))
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    # A space after the delimiter is part of the cell, unless the header has such spaces too.
    dialect["skipinitialspace"] = len(header) > 1 and all(x[:1] == " " for x in header[1:])
    if delimiter == "\t" and not _has_valid_quoting(name, file, dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # many TSV files have no quoting at all
    yield from _rows_under_header(_delimited_cells(name, file, dialect), known)


def excel_rows(
    name: str, path: Path, sheet: str | None, known: Collection[str], needs_sheet: bool
) -> Iterator[Row]:
    """The rows of a workbook's `sheet`, or else of the one sheet that has `known` columns.

    With `needs_sheet`, it is an error to name a sheet that the workbook lacks.
    """
    import openpyxl

    with open_bytes(path) as file:
        try:
            _require_size_limits(name, file)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except RLHFError:
            raise
        except Exception as error:  # zipfile, XML and openpyxl each have their own
            raise RLHFError(f"{name} is not an .xlsx workbook ({first_line(error)}).") from None
        sheet = sheet if needs_sheet or sheet in book.sheetnames else None
        title = _choose_sheet(name, book, sheet, known)
        yield from _rows_under_header(_sheet_cells(name, book[title]), known)


def _require_size_limits(name: str, file: IO[bytes]) -> None:
    """Look through the workbook's large parts before openpyxl unpacks a huge cell into memory."""
    archive = zipfile.ZipFile(file)
    for part in archive.infolist():
        is_strings = "sharedstrings" in part.filename.lower()
        if part.file_size <= MAX_STORED_ROW or not (is_strings or "worksheets/" in part.filename):
            continue
        if is_strings and part.file_size > MAX_WORKBOOK_TEXT:
            raise RLHFError(
                f"{name} unpacks to {part.file_size:,} bytes of text, and the limit for a workbook "
                f"is {MAX_WORKBOOK_TEXT:,}. Save it as CSV."
            )
        with archive.open(part) as xml:
            row_bytes = 0
            while block := xml.read(2**20):
                row_bytes = 0 if _XML_ROW_OR_STRING.search(block) else row_bytes + len(block)
                if row_bytes > MAX_STORED_ROW:
                    raise RLHFError(f"{name} {HAS_LARGE_ROW}.")


def _choose_sheet(name: str, book: Any, sheet: str | None, known: Collection[str]) -> str:
    def has_header(title: str) -> bool:
        head = itertools.islice(_sheet_cells(name, book[title]), _HEADER_WITHIN)
        return any(_count_known(cells, known) for _, cells in head)

    titles = [tab.title for tab in book.worksheets]
    if sheet is not None and sheet not in titles:
        raise RLHFError(f"{name} has no sheet {sheet!r}; it has {', '.join(titles)}.")
    candidates = [sheet] if sheet else list(filter(has_header, titles))
    if len(candidates) > 1:
        raise RLHFError(
            f"{name} has data in the sheets {', '.join(candidates)}. Name one: "
            f"{{path:FILE,name:{candidates[0]}}}"
        )
    return (candidates or titles)[0]


def _sheet_cells(name: str, sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs record a wrong size
    try:
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            yield f"{name}, sheet {sheet.title}, row {number}", [_cell_text(x) for x in values]
    except (SyntaxError, ValueError, zipfile.BadZipFile) as error:  # bad XML is a SyntaxError
        raise RLHFError(f"{name}: the sheet {sheet.title} is damaged ({error}).") from None


class _BadQuoting(RLHFError):
    """The csv module could not split a row into cells."""


def _delimited_cells(name: str, file: TextIO, dialect: dict[str, Any]) -> Iterator[Cells]:
    origin, room = name, MAX_STORED_ROW  # of the row being read

    def bounded_lines() -> Iterator[str]:
        nonlocal room
        while line := file.readline(room + 1):
            room -= len(line)
            if room < 0:
                raise RLHFError(f"{origin}: {TOO_LARGE}.")
            yield line if reader.line_num else line.removeprefix("\ufeff")

    file.seek(0)
    reader = csv.reader(bounded_lines(), **dialect)
    while True:
        origin, room = f"{name}, line {reader.line_num + 1}", MAX_STORED_ROW
        try:
            yield origin, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            hint = "" if "limit" in str(error) else " A quote inside a quoted cell must be doubled."
            raise _BadQuoting(f"{origin}: cannot read the row ({error}).{hint}") from None


def _has_valid_quoting(name: str, file: TextIO, dialect: dict[str, Any]) -> bool:
    """Whether quotes pair up, without a stray one swallowing the rows that follow it."""
    cells = (cell for _, row in _delimited_cells(name, file, dialect) for cell in row)
    try:
        return not any("\n" in cell and "\t" in cell for cell in cells)
    except _BadQuoting:
        return False


def _rows_under_header(table: Iterable[Cells], known: Collection[str]) -> Iterator[Row]:
    """Find the header, skip any title above it, and make a row of each line of cells below it."""
    filled = ((origin, cells) for origin, cells in table if any(x.strip() for x in cells))
    head, size = [], 0
    for origin, cells in filled:
        head.append((origin, cells))
        size += len(cells) + sum(map(len, cells))
        if len(head) == _HEADER_WITHIN or size > MAX_ROW_CHARACTERS:
            break
    if not head:
        return
    # Where no name is known, the header is the first row that has more than its first cell filled.
    ranks = [(_count_known(cells, known), any(map(str.strip, cells[1:]))) for _, cells in head]
    has_known = any(count for count, _ in ranks)
    at = max(range(len(head)), key=lambda index: ranks[index][0 if has_known else 1])
    header = [cell.strip("\ufeff").strip() for cell in head[at][1]]
    names = Counter(canonical(cell) for cell in header if cell)
    if twice := [name for name, count in names.items() if count > 1 and name in known]:
        raise RLHFError(f"{head[at][0]}: the column {twice[0]!r} appears twice.")
    for origin, cells in itertools.chain(head[at + 1 :], filled):
        if any(cell.strip() for cell in cells[len(header) :]):
            problem = (
                f"{len(cells)} cells under {len(header)} columns; a cell may be missing its quotes"
            )
            yield Row(origin, {}, problem)
        # Files that were joined repeat their header.
        elif names.total() == 1 or [cell.strip("\ufeff").strip() for cell in cells] != header:
            yield make_row(origin, {k: x for k, x in zip(header, cells, strict=False) if k})


def _count_known(cells: list[str], known: Collection[str]) -> int:
    return len({canonical(cell) for cell in cells if len(cell) < 100} & {*known})


def _cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # as many digits as Excel shows
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else re.sub(r"(_x000D_|\r)\n?", "\n", str(value))
