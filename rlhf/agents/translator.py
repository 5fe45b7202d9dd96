"""Between an agent's messages and the policy's tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rlhf.agents.request import ChatRequest, Refusal
from rlhf.batch import Messages, Prompt
from rlhf.chat.calls.parts import Parts, ResponseReader
from rlhf.chat.calls.reader import call_format, parse_calls
from rlhf.chat.encoder import Chat
from rlhf.chat.messages import REASONING_KEYS, Message, reasoning_keys, to_messages, with_images
from rlhf.chat.render import TemplateInputs
from rlhf.chat.seams import Seams
from rlhf.chat.tool_calls import Tools, function_of, name_of
from rlhf.errors import BadRow
from rlhf.images.files import ImageFile, is_data_uri, read_image

# The keys of a message that the model may be shown. A client sends others back, such as `refusal`.
_SHOWN = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS}


@dataclass(frozen=True)
class Written:
    """What the policy wrote, as an agent is told it.

    Attributes:
        ids: Those of the text that `message` holds.
        message: In transformers' form. A call has an id only if the policy wrote one.
        errors: How many calls were malformed, and so are part of the content.
    """

    ids: list[int]
    parts: Parts
    message: Message
    errors: int


class Translator:
    """For conversations with tools, or for those without: the two may differ in their template."""

    def __init__(self, chat: Chat, tools: Tools, keep_special_tokens: bool) -> None:
        """Raises RLHFError if there are tools, and no call of one could be recognized."""
        self._chat = chat = chat.for_tools(tools)
        calls = call_format(chat, tools) if tools else ()
        self._reader = ResponseReader(chat, calls, keep_special_tokens)
        self._seams = Seams(chat, max_result_tokens=0)

    def inputs(self, request: ChatRequest, columns: Mapping[str, Any]) -> TemplateInputs:
        for name in request.template_args:
            if not self._chat.renderer.reads(name):
                param = name if name == "reasoning_effort" else "chat_template_kwargs"
                raise Refusal(f"The chat template has no argument {name[:100]!r}.", param=param)
        of_row = self._chat.row_inputs({k: x for k, x in columns.items() if k != "tools"})
        return TemplateInputs(request.tools or None, {**of_row.args, **request.template_args})

    def root(self, messages: Messages, rows_prompt: Prompt, inputs: TemplateInputs) -> list[int]:
        """The ids of a whole conversation. Raises BadRow if the template can't show it."""
        return self._seams.opening(
            messages, rows_prompt, self._literal(inputs), ("system", "assistant")
        )

    def seam(self, turn: Written, added: Messages, inputs: TemplateInputs) -> list[int]:
        """The ids between a turn and the next. Raises BadRow if `added` can't stand there."""
        own_ids = {call.get("id") for call in turn.message.get("tool_calls", ())}
        added = [
            {k: x for k, x in message.items() if k != "tool_call_id" or x in own_ids}
            for message in added
        ]
        may_merge = all(message["role"] != "system" for message in added)
        return self._seams.after_turn(
            turn.ids, turn.message, added, self._literal(inputs), may_merge
        )

    def read(self, prompt_ids: np.ndarray, ids: list[int], tools: Tools) -> Written:
        """Calls are looked for only with `tools`."""
        parts = self._reader.read(prompt_ids, ids)
        content, reasoning, calls, errors = [], [], [], 0
        for stretch, plain in zip(parts.stretches, parts.plain, strict=True):
            if stretch.kind == "reasoning" and self._has_reasoning:
                reasoning.append(plain.body.strip())
            elif stretch.kind == "calls" and tools:
                found = parse_calls(replace(parts, stretches=[stretch]), tools).message
                calls += found.get("tool_calls", ())
                if "tool_calls" not in found:
                    content.append(plain.whole)
                    errors += 1
            else:
                content.append(plain.whole)
        text = "".join(content).removeprefix(parts.opened)
        message: Message = {
            "role": "assistant",
            "content": text.strip() if reasoning or calls else text,
        }
        if any(reasoning):
            message["reasoning_content"] = "\n".join(filter(None, reasoning))
        return Written(ids, parts, message | {"tool_calls": calls} if calls else message, errors)

    def before_stop(self, ids: list[int], stops: Sequence[str]) -> list[int]:
        """The ids of the text before the first of `stops`. A token that it cuts is replaced."""
        text = self._chat.decode(ids) if stops else ""
        starts = [text.index(stop) for stop in stops if stop in text]
        if not starts:
            return ids
        text, count = text[: min(starts)], len(ids) - 1
        while not text.startswith(kept := self._chat.decode(ids[:count])):
            count -= 1
        return ids[:count] + (self._seams.raw(text[len(kept) :]) if kept != text else [])

    def token_texts(self, ids: list[int]) -> list[str]:
        return [self._chat.tokenizer.decode([x], clean_up_tokenization_spaces=False) for x in ids]

    def _literal(self, inputs: TemplateInputs) -> TemplateInputs:
        """A tool's definition may come from any server."""
        disguise = self._chat.strictly_literal.disguise_all
        return TemplateInputs(disguise(inputs.tools), disguise(inputs.args))

    @cached_property
    def _has_reasoning(self) -> bool:
        """If not, tags such as <think> are the agent's own convention, which it will look for."""
        return any(map(self._chat.renderer.reads, ("think", *REASONING_KEYS)))


def read_messages(request: ChatRequest) -> Messages:
    """In transformers' form, with the tool's name in each result. Raises BadRow."""
    given = [x | {"content": _joined(x.get("content") or "")} for x in request.messages]
    messages = [
        {key: x for key, x in with_images(message, _inline_image).items() if key in _SHOWN}
        for message in to_messages(given, "messages")
    ]
    names: dict[Any, str | None] = {}
    for message in messages:
        names |= {call.get("id"): name_of(call) for call in message.get("tool_calls", ())}
        if name := message["role"] == "tool" and names.get(message.get("tool_call_id")):
            message.setdefault("name", name)
    return messages


def _inline_image(source: Any) -> ImageFile:
    """A request can't make the endpoint read a file, or fetch a URL."""
    if not is_data_uri(source):
        raise BadRow("an image must be given as a data: URI")
    return read_image(source)


def _joined(content: Any) -> Any:
    """Parts of text get a line each, as vLLM gives them."""
    parts = content if isinstance(content, list) else [None]
    texts = [x.get("text") if isinstance(x, dict) else None for x in parts]
    return "\n".join(map(str, texts)) if all(isinstance(x, str) for x in texts) else content


def is_same(sent: Message, known: Message) -> bool:
    """Clients strip the content, drop the reasoning and rename calls, and mean no change by it."""

    def calls(message: Message) -> list[tuple[Any, Any]]:
        return [
            (name_of(x), function_of(x).get("arguments")) for x in message.get("tool_calls", ())
        ]

    reasoning = {str(x[key]).strip() for x in (sent, known) for key in reasoning_keys(x)[:1]}
    return (
        sent["role"] == known["role"]
        and sent["content"].strip() == known["content"].strip()
        and (sent["role"] == "assistant" or sent.get("name") == known.get("name"))
        and len(reasoning) < 2
        and calls(sent) == calls(known)
    )
