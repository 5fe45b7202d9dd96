"""Open a text file in whatever way it was saved: gzipped or not, in any usual encoding."""

import gzip
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

import chardet

from rlhf.data.rows import MAX_ROW_CHARACTERS
from rlhf.errors import RLHFError

log = logging.getLogger(__name__)

# A row may take this many characters in its file, with its escapes, quotes and markup.
MAX_STORED_ROW = 8 * MAX_ROW_CHARACTERS
ENCODING_ADVICE = "Save it as UTF-8, or name its encoding, as in {path:FILE,encoding:cp1250}."

# What editors and spreadsheets save text in. Rarer candidates make chardet wrong more often.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949", "cp874", "koi8-r", "mac-roman"),
    *(f"cp{page}" for page in range(1250, 1259)),
)
# A few accented letters fit several code pages about equally, and Windows-1252 is the likeliest.
_PRIOR = {"cp1252": 0.02}
_SAMPLE_BYTES = 2**16
_SEARCHED_BYTES = 2**28
# A long run of ASCII, whose middle is dropped. That is a multiple of four bytes, which keeps UTF-16
# and UTF-32 aligned.
_ASCII_STRETCH = re.compile(rb"([\x01-\x7f]{32})(?:[\x01-\x7f]{4})+([\x01-\x7f]{32})")


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file, and unpack it if it is gzipped."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if is_gzipped else path.open("rb")


def lines(name: str, file: TextIO) -> Iterator[tuple[str, str | None]]:
    """Each line with its origin. None stands for a huge one, which is never in memory whole."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        # Files that were joined have a BOM at each seam.
        text = line.removeprefix("\ufeff") if len(line) <= MAX_ROW_CHARACTERS else None
        yield f"{name}, line {number}", text
        while text is None and line and not line.endswith("\n"):
            line = file.readline(MAX_ROW_CHARACTERS)


def detect_encoding(path: Path) -> str:
    """The encoding that chardet finds. Any but UTF-8 is named in a warning."""
    sample = _sample(path)
    guesses = chardet.detect_all(
        sample,
        max_bytes=_SAMPLE_BYTES,
        include_encodings=_ENCODINGS,
        ignore_threshold=True,
        compat_names=False,
    )
    best = max(guesses, key=lambda x: x["confidence"] + _PRIOR.get(str(x["encoding"]), 0))
    encoding = best["encoding"] or "utf-8"  # control characters make it look binary
    is_code_page = not encoding.startswith("utf")
    if encoding.startswith("utf-8") or (is_code_page and sample.isascii()):
        return "utf-8"
    if is_code_page:
        _refuse_mixture(path, sample, encoding)
    log.warning(
        "%s is not UTF-8, and is read as %s. If its text looks wrong, the source's encoding "
        "overrides that: {path:FILE,encoding:NAME}",
        *(path, encoding),
    )
    return encoding


def _sample(path: Path) -> bytes:
    """The file's first characters beyond ASCII, each with a little of the text around it.

    ASCII reads alike in most encodings, so a sample that is nearly all ASCII would mislead.
    """
    with open_bytes(path) as file:
        sample = _ASCII_STRETCH.sub(rb"\1\2", file.read(_SAMPLE_BYTES))
        while len(sample) <= _SAMPLE_BYTES and file.tell() < _SEARCHED_BYTES:
            block = file.read(_SAMPLE_BYTES)
            if not block:
                break
            if not block.isascii():
                sample += _ASCII_STRETCH.sub(rb"\1\2", block)
    return sample


def _refuse_mixture(path: Path, sample: bytes, encoding: str) -> None:
    """Refuse a file that is partly UTF-8, since a code page would turn that part into nonsense."""
    texts = [line for line in sample.splitlines() if not line.isascii()]
    valid = sum(line.decode("utf-8", "ignore").encode() == line for line in texts)
    # A short line of Chinese or Korean is sometimes valid UTF-8 by chance.
    by_chance = 0 if encoding == "cp1252" else len(texts) // 5
    if valid > by_chance:
        raise RLHFError(f"{path} mixes encodings: only some lines are UTF-8. {ENCODING_ADVICE}")
