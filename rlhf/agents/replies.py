"""A reply in OpenAI's forms: one object, or a stream of chunks."""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlhf.agents.request import MODEL, ChatRequest, Refusal
from rlhf.chat.messages import Message
from rlhf.images.table import stock_ids


@dataclass(frozen=True)
class Choice:
    """One sampled answer.

    Attributes:
        message: In transformers' form, with an id for each tool call.
        tokens: The text of each of `ids`, if the request asked for log-probs.
    """

    message: Message
    finish_reason: str
    ids: list[int]
    logprobs: list[float]
    tokens: list[str]


@dataclass(frozen=True)
class Reply:
    id: str
    prompt_ids: np.ndarray
    choices: list[Choice]

    def whole(self, request: ChatRequest) -> dict[str, Any]:
        choices = [
            {"index": index, "message": _message(x.message), **_ending(x, request)}
            for index, x in enumerate(self.choices)
        ]
        fields = {"choices": choices, "usage": self._usage(), **self._prompt(request)}
        return self._header("chat.completion") | fields

    def chunks(self, request: ChatRequest) -> Iterator[dict[str, Any]]:
        """For each choice its role, its message, and its end."""
        header = self._header("chat.completion.chunk")
        for index, choice in enumerate(self.choices):
            delta = _message(choice.message)
            for number, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = number
            empty = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
            opening = empty | {"delta": {"role": delta.pop("role")}}
            written = empty | _ending(choice, request) | {"delta": delta, "finish_reason": None}
            yield header | {"choices": [opening], **({} if index else self._prompt(request))}
            yield header | {"choices": [written]}
            yield header | {"choices": [empty | {"finish_reason": choice.finish_reason}]}
        if request.stream_options and request.stream_options.include_usage:
            yield header | {"choices": [], "usage": self._usage()}

    def _header(self, kind: str) -> dict[str, Any]:
        created = int(time.time())
        return {"id": f"chatcmpl-{self.id}", "object": kind, "created": created, "model": MODEL}

    def _prompt(self, request: ChatRequest) -> dict[str, Any]:
        return (
            {"prompt_token_ids": stock_ids(self.prompt_ids.tolist())}
            if request.return_token_ids
            else {}
        )

    def _usage(self) -> dict[str, int]:
        prompt, written = len(self.prompt_ids), sum(len(x.ids) for x in self.choices)
        total = prompt + written
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": total}


@dataclass(frozen=True, eq=False)
class Incoming:
    """A request that waits for its reply.

    Attributes:
        received: Set once the reply goes to a client that is still connected.
    """

    request: ChatRequest
    reply: Future[Reply | Refusal] = field(default_factory=Future)
    received: threading.Event = field(default_factory=threading.Event)

    def answer(self, reply: Reply | Refusal) -> None:
        with suppress(InvalidStateError):  # the agent has ended
            self.reply.set_result(reply)


def _message(message: Message) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message | {"refusal": None}
    calls = [x | {"function": _with_json_arguments(x["function"])} for x in message["tool_calls"]]
    return message | {"content": message["content"] or None, "tool_calls": calls, "refusal": None}


def _with_json_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _ending(choice: Choice, request: ChatRequest) -> dict[str, Any]:
    fields: dict[str, Any] = {"finish_reason": choice.finish_reason, "logprobs": None}
    if request.logprobs:
        content = list(map(_token_logprob, choice.tokens, choice.logprobs))
        fields["logprobs"] = {"content": content, "refusal": None}
    return fields | {"token_ids": choice.ids} if request.return_token_ids else fields


def _token_logprob(token: str, logprob: float) -> dict[str, Any]:
    encoded = None if "\ufffd" in token else list(token.encode())  # it may be part of a character
    return {"token": token, "logprob": logprob, "bytes": encoded, "top_logprobs": []}
