"""Find the place in which a text states its final answer, for the rewards that check answers."""

import numbers
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from unicodedata import normalize

_TAGGED = re.compile(r"(?is).*<answer>(?!`| tags?\b)(.*?)(?:</answer>|\Z)")
# The #### of a Markdown heading: words follow, perhaps after "3.", and then more lines. A heading
# that announces the answer marks it as well as a bare #### does.
_HEADING = re.compile(
    r"^ *#{4,}(?![^\d\n]*answer)(?=[ *_]*(?:\d+[.):][ *]+)?[^\W\d_]{2}.*\n\s*\S)",
    re.IGNORECASE | re.MULTILINE,
)
_LABEL = r"^[#*_ ]*+(?:the )?(?:final )?answer[*_ ]*+:[*_]*+\s*+(?:(?<=\n)-[ ]|(?:\$\$|\\\[)\s++)?"
_VALUE = r"(?:\\[a-z]++|(?![^\W\d_]{3})(?![.!] )[^=\n])++[^\W\d_]*+"  # its unit may be a word
# "Answer:" may also introduce a whole solution. So it has to be on the last line, or hold a value.
_ANSWER_LINE = re.compile(rf"(?im){_LABEL}(.++(?=\s*+\Z)|{_VALUE}(?=[.!*_ ]*+$))")
_ANSWER_SENTENCE = re.compile(
    r"(?im)(?<!if the )(?<!whether the )\banswer is[:*\s]++"
    r"(?!(?s:.*?)\b(?:answer is|wait|actually|no,|wrong|mistake))"  # then it is taken back
    rf"((?:(?![.!?] +\w).){{1,300}}+(?=\s*+\Z)|{_VALUE}(?=[.!][*_]*+\s|[*_ ]*+$))"
)
_STARTS_WITH_WORD = re.compile(r"[\s*_]*+[^\W\d_]{2}")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\]]|\\quad|\\text\{|\}|and|or)*+")
_THOUSANDS = re.compile(r"\{,\}|,\\!|(?<=\d)(?:\\,|[\u00a0\u2009\u202f])(?=\d{3})")
_SPACED = re.compile(r"(?<![\w.,/^])\d{1,3}(?: \d{3})+(?![\w/-])")  # as in 10 000
_SCIENTIFIC = re.compile(
    r"(?<![\w^/.])(?<!\d,)(\d{1,99}(?:\.\d{0,99})?|\.\d{1,99})(?:[eE]([-+]?\d{1,3})"
    r"| ?(?:\\times|\\cdot|[×·*]|(?<= )x(?= )) ?10\^"
    r"(?:[{(]([-+]?\d{1,3})[})]|([-+]?\d{1,3})))(?![\d^!]|\.\d)"
)
_SUPERSCRIPT = re.compile("(?<=10)⁻?[⁰¹²³⁴-⁹]+")

_known: dict[object, dict[str, str | None]] = {}  # one entry for each reward that is running


@dataclass(frozen=True)
class Statement:
    """The part of a text that holds its final answer.

    Attributes:
        is_marked: The answer comes first in `text`. Otherwise it comes last.
        is_boxed: All of `text` is the answer.
    """

    text: str
    is_marked: bool
    is_boxed: bool = False


def statement_of(text: str) -> Statement:
    """Narrow `text` down to <answer> tags, `####`, a line "Answer: …" and a box, where it has them.

    Numbers get a plain minus and commas, and those in scientific notation are written out.
    """
    text = _THOUSANDS.sub(",", re.sub(r"[−–‑－]|(?<![a-z_^])\{-\}", "-", text))
    text = _SPACED.sub(lambda x: x[0].replace(" ", ","), text)
    text = _SUPERSCRIPT.sub(lambda x: f"^{{{normalize('NFKC', x[0]).replace('−', '-')}}}", text)
    text, is_marked = _SCIENTIFIC.sub(_written_out, text), False
    if found := _TAGGED.match(text):
        text, is_marked = found[1], not _STARTS_WITH_WORD.match(found[1])
    _, hashes, text = _HEADING.sub("", text).rpartition("####")
    is_marked = is_marked or bool(hashes)
    for line in list(_ANSWER_LINE.finditer(text))[-1:]:
        is_value = not _STARTS_WITH_WORD.match(line[1])
        # A box counts before a line of words, and before any line that comes earlier.
        if not _BOX.search(text, line.end() if is_value else 0):
            text, is_marked = line[1], is_value
    if (boxed := _last_boxes(text)) is not None:
        return Statement(boxed, is_marked=True, is_boxed=True)
    found = None if is_marked else _ANSWER_SENTENCE.search(text)
    if found and not _STARTS_WITH_WORD.match(found[1]):
        text, is_marked = found[1], True
    return Statement(text.strip(), is_marked)


@contextmanager
def knowing(answers: Iterable[tuple[str, str | None]]) -> Iterator[None]:
    """While a reward function runs, checkers that it calls know each response's final answer.

    That is None for a response that was cut off, which its text alone doesn't show.
    """
    pairs = sorted(answers, key=lambda pair: pair[1] is not None)  # of equal texts, the last counts
    key = object()
    _known[key] = {response.strip(): answer for response, answer in pairs}
    try:
        yield
    finally:
        del _known[key]


def finished_answers(responses: Sequence[str], finished: Sequence[bool] | None) -> list[str | None]:
    """Each response without its reasoning and its calls, or None if it is not finished."""
    known = ChainMap(*_known.copy().values())
    flags = [True] * len(responses) if finished is None else finished
    return [
        (known[text] if text in known else _answer_in(text)) if flag else None
        for text, flag in zip(map(str.strip, responses), flags, strict=True)
    ]


def single(answer: Any) -> Any:
    """A row's reference answer, which some data sets give as a list of one."""
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if not isinstance(answer, list | tuple):
        return answer
    if len(answer) != 1:
        raise ValueError(
            f"the answer {answer!r:.200} is a list, which could hold alternatives or the parts of "
            "one answer. Give one text, or call this reward for each from a function of your own"
        )
    return single(answer[0])


def reference_statement(answer: Any) -> Statement:
    """Of a row's reference answer: a number, a text or a worked solution."""
    answer = single(answer)
    if isinstance(answer, numbers.Number) and not isinstance(answer, bool):
        # The last digits of a float such as 0.1 + 0.2 are noise.
        text = f"{answer:.15g}" if isinstance(answer, float) and answer % 1 else str(answer)
        answer = text if re.search(r"\d", text) else answer  # not nan or inf
    if not isinstance(answer, str):
        raise ValueError(f"the answer {answer!r:.200} is neither text nor a finite number")
    return statement_of(_answer_in(answer))


def _answer_in(text: str) -> str:
    from rlhf.chat.calls.parts import answer_in  # which imports torch

    return answer_in(text)


def _written_out(number: re.Match[str]) -> str:
    digits, exponent = filter(None, number.groups())
    return format(Decimal(f"{digits}e{exponent}"), "f")


def _last_boxes(text: str) -> str | None:
    """What the last box holds, or None. Boxes that are listed together are one answer."""
    contents: list[str] = []
    end = 0
    for box in _BOX.finditer(text):
        if box.start() < end:
            continue
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            contents.clear()
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, box.end()):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                break
        if depth:
            return ""
        contents.append(text[box.end() : brace.start()].strip())
        end = brace.end()
    if not contents:
        return None
    boxed = ", ".join(dict.fromkeys(contents))
    return _last_boxes(boxed) if 0 < boxed.count("\\boxed{") < 9 else boxed
