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
_LEAST_CONFIDENCE, _LEAST_LEAD = 0.15, 0.002  # of chardet's best guess, to be sure of it
_OTHER_SCRIPT = re.compile(rb"[\xa1-\xff]{4}")  # Western accents come one or two at a time
_LONG_ASCII = re.compile(rb"[\x01-\x7f]{44,}")
_BLOCK, _SEARCHED_BLOCKS = 2**20, 256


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
    """The encoding that chardet is sure of, or Windows-1252 if it finds none likelier."""
    content = _start_beyond_ascii(path)
    # chardet scores only 16 kB, and all its letters alike, so English would outvote the rest.
    # What is cut out is a multiple of four bytes, which keeps UTF-16 and UTF-32 aligned.
    evidence = _LONG_ASCII.sub(lambda run: run[0][:20] + run[0][-20 - len(run[0]) % 4 :], content)
    guesses = chardet.detect_all(
        evidence, include_encodings=_ENCODINGS, ignore_threshold=True, compat_names=False
    )
    # It names no encoding for text with control characters.
    scores = {x["encoding"] or "utf-8": x["confidence"] for x in guesses}
    best, confidence = next(iter(scores.items()))
    if best.startswith("utf"):
        return best.removesuffix("-sig")
    likely = {evidence.decode(x, "replace") for x in scores if scores[x] > confidence - _LEAST_LEAD}
    is_western = _WESTERN in scores and evidence.decode(_WESTERN, "replace") in likely
    is_western = is_western and not _OTHER_SCRIPT.search(evidence)
    readings = list(dict.fromkeys([_WESTERN if is_western else best, _WESTERN, *scores]))
    doubt = None
    if _is_partly_utf8(content, is_western):
        doubt = f"{path} mixes encodings: only some lines are UTF-8. {ENCODING_ADVICE}"
    elif not is_western and (len(likely) > 1 or confidence < _LEAST_CONFIDENCE):
        doubt = f"{path} is not UTF-8, and may be {' or '.join(readings[:3])}. {ENCODING_ADVICE}"
    encoding = rules.choose(readings, doubt)
    log.info("%s is read as %s.", path, encoding)
    return encoding


def _start_beyond_ascii(path: Path) -> bytes:
    """Two blocks of the file, from the first that is more than ASCII. UTF-16 has zero bytes."""
    with open_bytes(path) as file:
        blocks = itertools.islice(iter(lambda: file.read(_BLOCK), b""), _SEARCHED_BLOCKS)
        return next((x + file.read(_BLOCK) for x in blocks if not x.isascii() or 0 in x), b"")


def _is_partly_utf8(content: bytes, is_western: bool) -> bool:
    """A code page would turn that part into nonsense."""
    texts = [text for text in content.splitlines() if not text.isascii()]
    valid = sum(text.decode("utf-8", "ignore").encode() == text for text in texts)
    # A short line of Chinese or Korean is sometimes valid UTF-8 by chance.
    return valid > (0 if is_western else len(texts) // 5)
