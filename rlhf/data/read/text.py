"""Open a text file in whatever way it was saved: packed or not, in any usual encoding."""

import gzip
import itertools
import logging
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

import chardet

from rlhf.data.read.local_files import zipped_file
from rlhf.data.rows import MAX_ROW_CHARACTERS
from rlhf.data.rules import Rules

log = logging.getLogger(__name__)

# A row may take this many characters in its file, with its escapes, quotes and markup.
MAX_STORED_ROW = 8 * MAX_ROW_CHARACTERS
ENCODING_ADVICE = "Save it as UTF-8, or name its encoding, as in {path:FILE,encoding:cp1250}."

# What editors and spreadsheets save text in. Rarer candidates make chardet wrong more often.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949", "cp874", "koi8-r"),
    *("mac-roman", "cp850", "iso8859-2", *(f"cp{page}" for page in range(1250, 1259))),
)
_WESTERN = "cp1252"
_OTHER_SCRIPT = re.compile(
    rb"[\xc0-\xff]{4}|[\xa1-\xff]{6}"
)  # Western accents come one or two at a time
# The middle of a long run of ASCII would drown the letters that tell encodings apart.
_ASCII_RUN = re.compile(rb"([\x01-\x7f]{20})(?:[\x01-\x7f]{4})+([\x01-\x7f]{20})")
_CLEAR_LEAD = 0.008  # confidences that are closer than this don't tell two encodings apart
# Another encoding needs this confidence, and this many times that of Windows-1252.
_SURE, _SURE_RATIO = 0.25, 1.25
_LINE_BYTES, _SEARCHED_LINES = 2048, 2**17
_MOST_LINES = 2000  # that chardet is given


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file, and unpack it if it is gzipped or zipped."""
    if name := zipped_file(path):
        with zipfile.ZipFile(path) as archive:  # the open member keeps the file open
            return archive.open(name)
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


def detect_encoding(path: Path, rules: Rules) -> str:
    """The encoding that chardet is sure of, or Windows-1252 if it finds none clearly likelier."""
    texts = _lines_beyond_ascii(path)
    content = _ASCII_RUN.sub(rb"\1\2", b"".join(texts))
    guesses = chardet.detect_all(
        content, include_encodings=_ENCODINGS, ignore_threshold=True, compat_names=False
    )
    # It names no encoding for text with control characters.
    scores = {x["encoding"] or "utf-8": x["confidence"] for x in guesses}
    best = next(iter(scores))
    if best.startswith("utf"):
        return best.removesuffix("-sig")
    if content.isascii():
        return "utf-8"
    likely = {
        content.decode(x, "replace") for x in scores if scores[x] > scores[best] - _CLEAR_LEAD
    }
    is_western = _WESTERN in scores and content.decode(_WESTERN, "replace") in likely
    is_western = is_western and not _OTHER_SCRIPT.search(content)
    readings = list(dict.fromkeys([_WESTERN if is_western else best, _WESTERN, *scores]))
    is_sure = scores[best] > max(_SURE, _SURE_RATIO * scores.get(_WESTERN, 0))
    doubt = None
    if _is_partly_utf8(texts, is_western):
        doubt = f"{path} mixes encodings: only some lines are UTF-8. {ENCODING_ADVICE}"
    elif not is_western and (len(likely) > 1 or not is_sure):
        doubt = f"{path} is not UTF-8, and may be {' or '.join(readings[:3])}. {ENCODING_ADVICE}"
    encoding = rules.choose(readings, doubt)
    log.info("%s is read as %s.", path, encoding)
    return encoding


def _lines_beyond_ascii(path: Path) -> list[bytes]:
    """The other lines read alike in every candidate, and chardet would look no further than them.

    UTF-16 has zero bytes, and needs a line end at its very start to stay aligned.
    """
    with open_bytes(path) as file:
        pieces = itertools.islice(iter(lambda: file.readline(_LINE_BYTES), b""), _SEARCHED_LINES)
        texts = (
            x for i, x in enumerate(pieces) if not x.isascii() or 0 in x or (i, x) == (0, b"\n")
        )
        return list(itertools.islice(texts, _MOST_LINES))


def _is_partly_utf8(texts: list[bytes], is_western: bool) -> bool:
    """A code page would turn that part into nonsense."""
    texts = [text for text in texts if not text.isascii()]
    valid = sum(text.decode("utf-8", "ignore").encode() == text for text in texts)
    # A short line of Chinese or Korean is sometimes valid UTF-8 by chance.
    return valid > (0 if is_western else len(texts) // 5)
