"""The ids that stand between the policy's turns, in an episode of several.

An episode's ids are only ever appended to. So the conversation is not rendered again. A short
stand-in is: a question, a turn like the policy's, and the new observations. What the template puts
after that turn is the seam.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rlhf.batch import Messages, Prompt
from rlhf.chat.encoder import Chat
from rlhf.chat.literal import MARK, LiteralTokenizer
from rlhf.chat.messages import Message, as_messages, well_formed
from rlhf.chat.render import ASKING, NO_INPUTS, OTHER, TemplateInputs, example_message
from rlhf.chat.templates import PLAIN
from rlhf.chat.tool_calls import name_of
from rlhf.errors import BadRow
from rlhf.images import marks

_UNKNOWN_TOOL = "unknown"  # stands where a template prints the name of a call that had none
# Llama 3 ends a call with this, which its template prints only if built-in tools are declared.
_END_OF_MESSAGE = "<|eom_id|>"


class Seams:
    """Tokenizes what tools and environments add to an episode. Their text opens no turn."""

    def __init__(self, chat: Chat, max_result_tokens: int) -> None:
        self._chat, self._max_result_tokens = chat, max_result_tokens
        self._literal: LiteralTokenizer = chat.strictly_literal

    def opening(
        self,
        prompt: Prompt,
        original: Prompt,
        inputs: TemplateInputs,
        with_tags: Collection[str] = (),
    ) -> list[int]:
        """The ids of a prompt that an environment has made. Raises BadRow as `encode_prompt` does.

        Args:
            prompt: The data's prompt, extended or replaced.
            original: The data's prompt, or "". Only in its text is a token's name that token.
            with_tags: The roles in whose text a tag that opens no turn, such as <think>, is one.
        """
        tags = self._literal.names - self._chat.literal.names if with_tags else ()
        given = [message["content"] for message in as_messages(original)]
        frame = self._chat.prerendered_frame(original, inputs)
        messages = []
        for message in as_messages(prompt):
            content = message["content"]
            own = max((text for text in given if text in content), key=len, default="")
            before, _, after = content.partition(own) if own else ("", "", content)
            keep = tags if message["role"] in with_tags else ()
            before, after = (self._literal.disguise(x, keep) for x in (before, after))
            if frame and own == given[-1]:  # the additions go inside the user's rendered turn
                before, after = frame[0] + before, after + frame[1]
                own = own.removeprefix(frame[0]).removesuffix(frame[1])
            rest = self._literal.disguise_all({k: x for k, x in message.items() if k != "content"})
            messages.append(rest | {"content": before + own + after})
        if not any(message["content"].strip() for message in messages):
            raise BadRow("the prompt is empty: neither the row nor the environment gave one")
        return self._literal.ids(self._chat.checked_prompt_text(messages, inputs)[0])

    def after_turn(
        self,
        turn_ids: Sequence[int],
        turn: Message,
        observations: Messages,
        inputs: TemplateInputs,
        may_merge: bool = True,
    ) -> list[int]:
        """The ids from the end of a turn to the start of the policy's next one.

        Raises BadRow if the template takes the observations in no form.

        Args:
            turn_ids: What the policy wrote, with its stop token if it wrote one.
            turn: The same as a message.
            observations: A `tool` message with a `name` for each call, or the user's messages.
            may_merge: If the template takes them in no other form, they become one of the user's.
        """
        terminator, rest = self._seam(
            turn, self._literal.disguise_all(observations), inputs, may_merge
        )
        last = turn_ids[-1] if len(turn_ids) else None
        if last not in self._chat.stop_ids and self._chat.renderer.source.endswith(PLAIN):
            terminator = ""  # to a base model, an EOS would start an unrelated document
        # With the terminator in front, the rest is split as it is within a whole conversation.
        ids = self._literal.ids(terminator + rest)
        is_written = terminator and (last == ids[0] or {last, ids[0]} <= self._closers)
        return ids[1:] if is_written else ids

    def raw(self, text: str) -> list[int]:
        """The ids of text that follows a turn as it is. A token's name in it is that token."""
        return self._chat.tokenize(well_formed(text))["input_ids"]

    def shorten(self, text: str) -> str:
        """`text` within `max_result_tokens`. A longer one loses its middle, with a note there.

        Images don't count, and all of them stay: before the text, if that is cut.
        """
        if images := marks.MARK.findall(text):
            words = well_formed(marks.MARK.sub("", text))
            short = self.shorten(words)
            return well_formed(text) if short == words else "".join(images) + short
        limit = self._max_result_tokens
        # No more than this is read. Only a text of nearly all spaces has tokens that are longer.
        size = 32 * limit
        if len(text) <= size and self._count(text) <= limit:
            return well_formed(text)
        head, tail = well_formed(text[: size // 2]), well_formed(text[-size // 2 :])
        starts, ends = (self._token_starts(part) for part in (head, tail))
        room = limit
        while room > 0:
            first, last = min((room + 1) // 2, len(starts) - 1), min(room // 2, len(ends) - 1)
            start, end = head[: starts[first]], tail[ends[-1 - last] :]
            cut = len(text) - len(start) - len(end)
            short = f"{start}\n[... {cut:,} characters cut ...]\n{end}"
            count = self._count(short)
            if count <= limit and cut > 0:
                return short
            room = (first + last) * limit // max(count, limit) - 1
        return next(note for note in ("[...]", ".", "") if self._count(note) <= limit)

    def _count(self, text: str) -> int:
        return len(self._literal.ids(self._literal.disguise(text)))

    def _token_starts(self, text: str) -> list[int]:
        """Where each token of `text` starts, followed by where the text ends."""
        tokens = self._chat.tokenize(text, return_offsets_mapping=True, split_special_tokens=True)
        return [*(start for start, _ in tokens["offset_mapping"]), len(text)]

    def _seam(
        self, turn: Message, observations: Messages, inputs: TemplateInputs, may_merge: bool = True
    ) -> tuple[str, str]:
        """The token with which the template ends such a turn, or "", and the text after it."""
        for exchanges in self._forms(turn, observations, may_merge):
            with suppress(BadRow):
                parts = [self._exchange(*x, inputs, x is exchanges[-1]) for x in exchanges]
                return parts[0][0], "".join(rest for _, rest in parts)
        raise BadRow(
            "the chat template has no place for a message after the assistant's turn. Set "
            "data.template=tools"
        )

    def _forms(
        self, turn: Message, observations: Messages, may_merge: bool
    ) -> Iterator[list[tuple[Message, Messages]]]:
        """Ways to put the observations to the template, best first.

        Each is a list of stand-ins for the turn, with the observations that follow that stand-in.
        """
        answer = example_message("assistant", MARK)
        if any(message["role"] == "tool" for message in observations):
            observations = [
                x | {"name": x.get("name") or _UNKNOWN_TOOL} if x["role"] == "tool" else x
                for x in observations
            ]
            results = [message for message in observations if message["role"] == "tool"]
            for calls in _stand_in_calls(turn, results):
                yield [(_calling(calls), observations)]
            if len(results) == len(observations) > 1:  # the template may allow only one call
                yield [(_calling([x]), [y]) for x, y in zip(calls, results, strict=True)]
        yield [(answer, observations)]
        if may_merge:  # it has no such role, or wants the user and the assistant to alternate
            joined = "\n\n".join(message["content"] for message in observations)
            yield [(answer, [example_message("user", joined)])]

    def _exchange(
        self, stand_in: Message, observations: Messages, inputs: TemplateInputs, is_last: bool
    ) -> tuple[str, str]:
        """As `_seam`, for one stand-in. Raises BadRow if the template leaves something out."""
        inputs, renderer = self._chat.with_tools(inputs), self._chat.renderer

        def after_mark(following: Messages) -> str:
            messages = [ASKING, stand_in, *following]
            _, found, tail = renderer.render(messages, inputs, is_last).partition(MARK)
            if not found:
                raise BadRow("the chat template leaves out the turn")
            return tail

        probe = after_mark([message | {"content": OTHER} for message in observations])
        if probe.count(OTHER) < len(observations):
            raise BadRow("the chat template leaves out an observation")
        found = self._chat.terminators.pattern.search(probe.partition(OTHER)[0])
        if found:
            return found[0], after_mark(observations)[found.end() :]
        if "tool_calls" in stand_in:
            raise BadRow("no token ends the calls")
        return "", after_mark(observations)

    @cached_property
    def _closers(self) -> set[int]:
        """The tokens that only close a turn, so that any of them can stand in for another.

        A token that also opens the next message, as GLM's do, is not among them.
        """
        vocab = self._chat.tokenizer.get_added_vocab()
        answer, call = self._chat.terminators.answer, self._chat.terminators.call
        appended = {x.name for x in (answer, call) if x and x.appended}
        names = {_END_OF_MESSAGE}
        if answer and not answer.appended:
            names.add(answer.name)
        for role in ("user", "tool"):
            with suppress(BadRow):
                name, rest = self._seam({}, [example_message(role, OTHER)], NO_INPUTS)
                if self._literal.starts_with_control(rest.lstrip()) and name not in appended:
                    names.add(name)
        return {vocab[name] for name in names if name in vocab}


def _stand_in_calls(turn: Message, results: Messages) -> Iterator[list[dict[str, Any]]]:
    """A call for each result: with the ids that the model gave its calls, if any, and without."""
    calls = [
        {"type": "function", "function": {"name": x["name"], "arguments": {}}} for x in results
    ]
    own, with_ids = list(turn.get("tool_calls", ())), []
    for call in calls:  # a malformed call has a result, but is not in the turn
        call_id = own.pop(0).get("id") if own and name_of(own[0]) == name_of(call) else None
        with_ids.append(call | {"id": call_id} if re.fullmatch(r"[\w-]+", call_id or "") else call)
    if with_ids != calls:
        yield with_ids
    yield calls


def _calling(calls: list[dict[str, Any]]) -> Message:
    """An assistant's turn with these calls, and the mark as the argument of the last one."""
    last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"key": MARK}}}
    return example_message("assistant", tool_calls=[*calls[:-1], last])
