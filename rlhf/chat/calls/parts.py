"""Split a response into its reasoning, its calls and its answer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlhf.batch import Messages
from rlhf.chat.calls.formats import (
    COMMON,
    REASONING_END,
    Format,
    Stretch,
    declared_format,
    reasoning_of_template,
    stretches,
)
from rlhf.chat.encoder import Chat
from rlhf.chat.render import ANSWER, ANSWERING, ASKING
from rlhf.images.table import stock_ids

_PREFIX_TOKENS = 16  # of a prompt's end, in which a template may have opened the reasoning
_BEFORE_WORD = re.compile(r"""[\w,] |.[`"'(]""")
_AFTER_WORD = re.compile(r"""[`"'),.]| (?:tag|block|section|token)""")


@dataclass(frozen=True)
class Parts:
    """One turn that a model wrote.

    Attributes:
        opened: The tag with which the prompt opened the turn's reasoning, or "".
        text: What the model wrote after that, without the stop token.
        answer: The text without its reasoning and its calls.
        stretches: `opened` and `text` in pieces, with all special tokens.
        plain: The same pieces, with only the special tokens that `text` has.
    """

    opened: str
    text: str
    answer: str
    stretches: list[Stretch]
    plain: list[Stretch]

    def response_to(self, messages: Messages) -> str:
        """The whole text. A tag that the prompt's own words end with is not repeated."""
        asked = messages[-1]["content"] if messages else ""
        return (
            self.text if asked.rstrip().endswith(self.opened.strip()) else self.opened + self.text
        )


class ResponseReader:
    """Reads sampled tokens, for rewards, judges, logs and tools alike."""

    def __init__(self, chat: Chat, calls: Format = (), keep_special_tokens: bool = False) -> None:
        """`calls` is the format of the model's calls, if they are to be run."""
        self._chat, self._calls, self._keeps_special_tokens = chat, calls, keep_special_tokens

    def read(self, prefix_ids: Sequence[int] | np.ndarray, turn_ids: Sequence[int]) -> Parts:
        """Read a turn, which may end with a stop token. `prefix_ids` is all that came before it.

        Where the special tokens that are removed enclosed the reasoning, <think> tags enclose it.
        """
        chat, prefix_ids = self._chat, stock_ids(list(map(int, prefix_ids[-_PREFIX_TOKENS:])))
        stopped = len(turn_ids) > 0 and turn_ids[-1] in chat.stop_ids
        stop = chat.tokenizer.decode(turn_ids[-1:]) if stopped else ""
        opened = opened_reasoning(chat.tokenizer.decode(prefix_ids), self._regions)
        written = self._lost_space(prefix_ids, turn_ids) + chat.decode(turn_ids)
        found = list(stretches(self._regions, opened + written, stop))

        used = self._special.keys() & {*turn_ids, *(prefix_ids if opened else ())}
        names = sorted((self._special[token] for token in used), key=len, reverse=True)
        special = re.compile("|".join(map(re.escape, names)) or "(?!)")
        plain = [_without(special, stretch) for stretch in found]
        if not self._keeps_special_tokens:
            opened = "<think>" if special.search(opened) else opened
            written = "".join(stretch.whole for stretch in plain).removeprefix(opened)
        shown = found if self._keeps_special_tokens else plain
        return Parts(opened, written, _answer(plain), found, shown)

    def _lost_space(self, prefix_ids: Sequence[int], turn_ids: Sequence[int]) -> str:
        """SentencePiece drops the space before a text's first word, also if it continues a text."""
        if not prefix_ids or prefix_ids[-1] in self._special or self._template_writes_space:
            return ""
        last, first = list(prefix_ids[-1:]), list(turn_ids[:1])
        before, after, both = map(self._chat.decode, (last, first, last + first))
        return " " if both == f"{before} {after}" else ""

    @cached_property
    def _template_writes_space(self) -> bool:
        return f" {ANSWER}" in self._chat.renderer.probe([ASKING, ANSWERING])

    @cached_property
    def _regions(self) -> Format:
        common, declared = COMMON, declared_format(self._chat.tokenizer, strict=False)
        if self._calls:
            common, declared = ([x for x in f if x.kind != "calls"] for f in (common, declared))
        return [*self._calls, *common, *declared, *reasoning_of_template(self._chat.renderer)]

    @cached_property
    def _special(self) -> dict[int, str]:
        added = self._chat.tokenizer.added_tokens_decoder
        return {index: token.content for index, token in added.items() if token.special}


def answer_in(text: str) -> str:
    """The answer of a response of which only the text is known."""
    return _answer(stretches(COMMON, text))


def opened_reasoning(prefix: str, regions: Format = COMMON) -> str:
    """The end of `prefix`, if it opens the reasoning of the turn that follows. Otherwise ""."""
    for region in regions:
        for found in region.opening.finditer(prefix) if region.kind == "reasoning" else ():
            if found[0].strip() and not prefix[found.end() :].strip():
                return prefix[found.start() :]
    return ""


def _answer(found: Iterable[Stretch]) -> str:
    """Reasoning that never ends leaves no answer. Reasoning that only ends began with the text."""
    pieces: list[str] = []
    before = ""
    for stretch in found:
        is_mentioned = _BEFORE_WORD.match(before[-2:]) and _AFTER_WORD.match(stretch.body)
        if is_mentioned and not stretch.is_closed:
            pieces.append(stretch.whole)
        elif stretch.kind == "reasoning" and not stretch.is_closed:
            return ""
        elif stretch.kind == "content":
            *reasoning, rest = REASONING_END.split(stretch.body)
            pieces = [rest] if reasoning else [*pieces, rest]
        before = stretch.whole
    return "\n".join(filter(None, map(str.strip, pieces)))


def _without(special: re.Pattern[str], stretch: Stretch) -> Stretch:
    """The stretch without special tokens, and without the words that its tags had among them."""
    body = special.sub("", stretch.body)
    if stretch.kind == "calls" or not special.search(stretch.whole.replace(stretch.body, "", 1)):
        whole = special.sub("", stretch.whole)
    elif stretch.kind == "reasoning":
        whole = f"<think>{body}{'</think>' * stretch.is_closed}"
    else:
        whole = body
    return replace(stretch, whole=whole, body=body)
