"""Find the tokens with which a chat template ends an assistant's turn."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlhf.batch import Messages
from rlhf.chat.render import ANSWER, ANSWERING, ASKING, CALLING, OTHER, RESULT, VALUE, Renderer
from rlhf.errors import BadRow


@dataclass(frozen=True)
class Terminator:
    """The special token with which the model ends a turn.

    Attributes:
        token_id: Its id.
        name: The token as text.
        closing: All that follows the turn's last words, up to and including the token.
        appended: The end of `closing`, if the template prints it only when another turn follows.
            GLM's turns have no terminator of their own, and the model stops by writing <|user|>.
    """

    token_id: int
    name: str
    closing: str
    appended: str = ""


class Terminators:
    """How a template ends the assistant's turns, found by rendering test conversations.

    Attributes:
        answer: What ends the last turn of a conversation. None if no special token does.
        call: What ends a turn with tool calls. None if the template shows no calls.
        earlier_call: What ends that turn once its results follow, if that is another token.
        pattern: Matches those, any EOS, and what ends an earlier turn, which may be different.
    """

    def __init__(self, tokenizer: Any, renderer: Renderer, eos_ids: Sequence[int]) -> None:
        self._tokenizer, self._renderer = tokenizer, renderer
        added = {
            i: x.content for i, x in tokenizer.added_tokens_decoder.items() if x.content.strip()
        }
        self._special = (added.keys() - {tokenizer.unk_token_id}) | set(eos_ids)

        last_tail = renderer.render([ASKING, ANSWERING]).partition(ANSWER)[2]
        earlier_tail = self._between([ASKING, ANSWERING, ASKING | {"content": OTHER}], ANSWER)
        # A token that also closes the reasoning is not the last one, if any other follows it.
        inside = self._between([ASKING, ANSWERING | {"reasoning_content": OTHER}], OTHER, ANSWER)
        own = sorted(self._find(last_tail), key=lambda x: x.name in inside)[:1]
        earlier = [x for x in own if x.name in earlier_tail] or self._find(earlier_tail)[:1]
        self.answer = own[0] if own else self._next_opener(last_tail, earlier_tail)

        known = {i: added[i] for i in eos_ids if i in added}
        known |= {x.token_id: x.name for x in (*own, *earlier)}
        self.call = self._call_terminator(known, has_own_terminator=bool(own))
        to_result = self._between([ASKING, CALLING, RESULT], VALUE)
        differs = self.call and self.call.name not in to_result
        ends = [x for x in earlier if differs and x.name in to_result and x.name not in inside]
        self.earlier_call = ends[0] if ends else None
        names = {*known.values(), *(x.name for x in (self.answer, self.call) if x)}
        self.pattern = re.compile("|".join(map(re.escape, sorted(names, key=len)[::-1])) or "(?!)")

    def _call_terminator(
        self, known: dict[int, str], has_own_terminator: bool
    ) -> Terminator | None:
        # Two calls tell a token that ends the turn from one that ends each call. Some templates
        # allow only one.
        for count in (2, 1):
            messages = [ASKING, CALLING | {"tool_calls": CALLING["tool_calls"] * count}]
            with suppress(BadRow):
                before, found, tail = self._renderer.render(messages).rpartition(VALUE)
                if not found:
                    return None
                candidates = self._find(tail)
                if usual := [x for x in candidates if x.token_id in known]:
                    return usual[0]
                between_calls = before.partition(VALUE)[2]
                if has_own_terminator and candidates and candidates[-1].name not in between_calls:
                    return candidates[-1]
                return self._next_opener(tail, self._between([*messages, RESULT], VALUE))
        return None

    def _between(self, messages: Messages, first: str, second: str = OTHER) -> str:
        """The template's own text between two texts of `messages`, or "" if it refuses them."""
        _, found, rest = self._renderer.probe(messages).rpartition(first)
        return rest.partition(second)[0] if found else ""

    def _next_opener(self, last_tail: str, earlier_tail: str) -> Terminator | None:
        """The first special token that follows a turn only when another message comes after it."""
        shared = len(os.path.commonprefix([last_tail, earlier_tail]))
        for x in self._find(earlier_tail):
            if len(x.closing) > shared:
                return Terminator(x.token_id, x.name, x.closing, x.closing[shared:])
        return None

    def _find(self, tail: str) -> list[Terminator]:
        """Each special token in `tail`, the text that follows a turn's last words."""
        tokens = self._tokenizer(tail, add_special_tokens=False, return_offsets_mapping=True)
        return [
            Terminator(token, tail[start:end].strip() or tail[start:end], tail[:end].rstrip())
            for token, (start, end) in zip(
                tokens["input_ids"], tokens["offset_mapping"], strict=True
            )
            if token in self._special
        ]
