"""Open a text file in whatever way it was saved: gzipped or not, in any usual encoding."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from rlhf.data.rows import MAX_ROW_CHARACTERS
from rlhf.errors import RLHFError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ADVICE = "Save it as UTF-8, or name its encoding: {path:FILE,encoding:cp1251}"


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if is_gzipped else path.open("rb")


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line end reads as a newline, inside quoted cells too."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, newline=None)


def lines(file: TextIO) -> Iterator[str | None]:
    """None stands for a line that is too long, which is never held in memory whole."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line.removeprefix("\ufeff")  # files that were joined have one at each seam
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(MAX_ROW_CHARACTERS)


def detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return encoding
        if head.count(0) > len(head) // 4:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while block := file.read(2**20):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            file.seek(0)
            _require_western(path, file)
            return "cp1252"
    return "utf-8-sig"


def _require_western(path: Path, file: IO[bytes]) -> None:
    """Any bytes read as Windows-1252, so refuse those that look like something else."""
    first_utf8 = first_other = None
    for number, line in enumerate(file, 1):
        if line.isascii():
            continue
        try:
            line.decode("utf-8")
            first_utf8 = first_utf8 or number
        except UnicodeDecodeError:
            first_other = first_other or number
            # Western text has its accented letters one or two at a time.
            if re.search(rb"[\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", line):
                raise RLHFError(
                    f"{path}, line {number}: the text is neither UTF-8 nor Windows-1252. {_ADVICE}"
                ) from None
        if first_utf8 and first_other:
            raise RLHFError(
                f"{path} mixes encodings: line {first_utf8} is UTF-8, and line {first_other} is "
                f"not. {_ADVICE}"
            )
