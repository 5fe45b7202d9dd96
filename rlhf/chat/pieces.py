"""Follow each piece of a conversation through a chat template.

A piece is a message's text, its reasoning, a call's name or one of its arguments, or a tool's name.
Templates silently leave out whatever they have no place for, and searching the result for a piece
proves nothing: "4" may occur anywhere. So the conversation is rendered a second time, with a
numbered marker before and after each piece. A piece whose markers are missing was left out, and the
markers of the others show where each of them stands.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rlhf.batch import Messages
from rlhf.chat.messages import Message, reasoning_keys
from rlhf.chat.render import TemplateInputs
from rlhf.chat.tool_calls import function_of, name_of, with_function
from rlhf.images.marks import MARK

# A marker is all digits, which survive any escaping or change of case. The number that ends it is
# twice the piece's index, plus one after the piece.
_MARKER_START = "738291046550"
_MARKER = re.compile(_MARKER_START + r"([0-9]{8})")

_REASONING_NAME = r"[\w:]*(?:think|thought|reason|analysis|scratch|reflect)\w*"
_REASONING_START = re.compile(rf"(?i)<{_REASONING_NAME}>|\[THINK\]|◁think▷|<\|channel>")
_REASONING_END = re.compile(rf"(?i)</{_REASONING_NAME}>|\[/THINK\]|◁/think▷|<channel\|>")
# What a template may look for inside a message: tags, and switches such as /no_think.
_CONTROL_WORD = re.compile(
    r"""<[^<>\s'"{}]{1,40}>|\[/?[A-Z_]{2,30}\]|◁/?think▷|(?<![<\w])/\w{4,}"""
)
# Keys under which some model families keep further text of a message.
_OTHER_KEYS = ("tool_plan", "function_calls", "functions", "tool_responses")


@dataclass(frozen=True)
class Piece:
    """One piece of a conversation.

    Attributes:
        turn: The index of its message, or -1 for a tool's definition.
        name: What an error message calls it.
        text: What has to stand between its markers, or None if a template may reformat it.
        is_reasoning: Templates leave this out of earlier turns on purpose.
    """

    turn: int
    name: str
    text: str | None = None
    is_reasoning: bool = False


@dataclass(frozen=True)
class Located:
    """A rendered conversation, with its markers taken out again.

    Attributes:
        text: The rendered text.
        spans: For each piece that came through, by index: where it first starts and ends in `text`.
    """

    text: str
    spans: dict[int, tuple[int, int]]

    @classmethod
    def parse(cls, marked_text: str) -> "Located":
        """Find and remove the markers in what a template made of a `MarkedConversation`."""
        parts = _MARKER.split(marked_text)
        texts, positions, position = parts[::2], dict[int, int](), 0
        for text, number in zip(texts, parts[1::2], strict=False):
            position += len(text)
            positions.setdefault(int(number), position)
        spans = {
            number // 2: (start, positions[number + 1])
            for number, start in positions.items()
            if number % 2 == 0 and number + 1 in positions
        }
        return cls("".join(texts), spans)


def control_words(template: str) -> re.Pattern[str]:
    """A pattern for the tags and switches at which `template` may split or cut a message.

    Markers go around the text between them, so that the template treats a message as it would
    without markers. An image's mark is such a word, too.
    """
    words = sorted(set(_CONTROL_WORD.findall(template)), key=lambda word: (-len(word), word))
    return re.compile("|".join([*map(re.escape, words), MARK.pattern]))


class MarkedConversation:
    """A copy of a conversation with markers around each piece.

    Attributes:
        messages: The marked messages.
        inputs: The tools and template arguments to render them with.
        pieces: The pieces, in the order of their numbers.
        closing_tags: By turn, the control words that follow the last piece of its content.
        control_words: By turn, all those in its content.
        is_complete: Whether every piece has markers. See `thorough`.
    """

    def __init__(
        self, messages: Messages, inputs: TemplateInputs, control: re.Pattern[str], thorough: bool
    ) -> None:
        """`control` is the template's `control_words`.

        `thorough` also marks the tools, and arguments that are not text. This changes how they are
        printed, so that the markers no longer show positions in the real text.
        """
        self._control, self._thorough = control, thorough
        self.pieces: list[Piece] = []
        self.closing_tags: dict[int, str] = {}
        self.control_words = [frozenset(control.findall(x["content"])) for x in messages]
        self.is_complete = thorough or not inputs.tools
        self.inputs = inputs
        if thorough and inputs.tools:
            self.inputs = replace(inputs, tools=[self._tool(tool) for tool in inputs.tools])
        self.messages = [self._message(turn, message) for turn, message in enumerate(messages)]

    def lost(self, located: Located) -> Iterator[tuple[int, Piece]]:
        """The pieces that did not come through whole, each with its index."""
        for index, piece in enumerate(self.pieces):
            span = located.spans.get(index)
            if span is None or (
                piece.text and not _is_kept(piece.text, located.text[slice(*span)])
            ):
                yield index, piece

    def _message(self, turn: int, message: Message) -> Message:
        marked, number = dict(message), turn + 1
        reasoning = Piece(turn, f"the reasoning of message {number}", is_reasoning=True)
        keys = reasoning_keys(message)
        for key in keys:  # one text under several keys is one piece
            same = next(other for other in keys if message[other] == message[key])
            marked[key] = self._values(message[key], reasoning) if same == key else marked[same]
        marked["content"] = self._content(turn, message, reasoning)
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"], start=1)
            marked["tool_calls"] = [self._call(turn, index, call) for index, call in calls]
        for key in _OTHER_KEYS:
            if key in message:
                marked[key] = self._values(message[key], Piece(turn, f"{key} of message {number}"))
        return marked

    def _content(self, turn: int, message: Message, reasoning: Piece) -> str:
        content, role = message["content"], message["role"]
        words = Piece(turn, f"message {turn + 1} ({role})")
        # Inline reasoning runs from its opening tag, or else from the start, to the last closing.
        reasoning_start = reasoning_end = 0
        if role == "assistant" and (ends := list(_REASONING_END.finditer(content))):
            reasoning_end = ends[-1].end()
            opening = _REASONING_START.search(content, 0, reasoning_end)
            reasoning_start = opening.start() if opening else 0
        cuts = [found.span() for found in self._control.finditer(content)]
        parts, start = [], 0
        for end, next_start in [*cuts, (len(content), len(content))]:
            text = content[start:end]
            if text.strip():
                is_reasoning = reasoning_start < end <= reasoning_end
                piece = replace(reasoning if is_reasoning else words, text=text.strip())
                self.closing_tags[turn] = content[start + len(text.rstrip()) :].rstrip()
                text = self._marked(text, piece)
            parts += [text, content[end:next_start]]
            start = next_start
        return "".join(parts)

    def _call(self, turn: int, number: int, call: Any) -> Any:
        piece = Piece(turn, f"tool call {number} of message {turn + 1}")
        if name_of(call) is None:
            return with_function(call, self._values(function_of(call), piece))
        function = dict(function_of(call))
        function["name"] = self._marked(function["name"], piece)
        for key in ("arguments", "parameters"):
            if key in function:
                argument = Piece(turn, f"an argument of {piece.name}")
                function[key] = self._values(function[key], argument)
        return with_function(call, function)

    def _tool(self, tool: Any) -> Any:
        name = name_of(tool)
        if name is None:
            return self._values(tool, Piece(-1, "the tools"))
        marked_name = self._marked(name, Piece(-1, f"the tools (the definition of {name!r})"))
        return with_function(tool, function_of(tool) | {"name": marked_name})

    def _values(self, value: Any, piece: Piece) -> Any:
        """Mark each text and number in a JSON value, as a piece of its own."""
        if isinstance(value, dict):
            return {key: self._values(item, piece) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._values(item, piece) for item in value]
        if isinstance(value, str):
            return self._marked(value, piece) if value.strip() else value
        if value is not None and self._thorough:  # a number stays one, with markers as its digits
            return int(self._marked("0", piece))
        self.is_complete = self.is_complete and value is None
        return value

    def _marked(self, text: str, piece: Piece) -> str:
        """Add a piece. Its markers go inside any outer whitespace, which a template may trim."""
        number = 2 * len(self.pieces)
        self.pieces.append(piece)
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        before, after = (f"{_MARKER_START}{x:08d}" for x in (number, number + 1))
        return text[:start] + before + text[start:end] + after + text[end:]


def _is_kept(original: str, rendered: str) -> bool:
    """Whether all letters and digits came through. Case, spacing and escaping may differ."""
    if original == rendered:
        return True
    with suppress(ValueError):  # it may have been printed as a JSON string
        rendered += json.loads(f'"{rendered}"')
    remaining = iter(rendered.casefold())
    return all(character in remaining for character in original.casefold() if character.isalnum())
