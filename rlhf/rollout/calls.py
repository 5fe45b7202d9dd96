"""An agent's episode as a tree of calls: which call continues which, and the rows that it makes."""

import base64
import hashlib
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from rlhf.agents.replies import Incoming
from rlhf.agents.request import ChatRequest
from rlhf.agents.translator import Written, is_same
from rlhf.batch import Messages
from rlhf.chat.messages import Message, reasoning_keys
from rlhf.chat.render import TemplateInputs
from rlhf.sampler.interface import Completion

# Of an episode's conversations that are not running, so many keep their cache: its main one, and a
# subagent's. The sampler's prefix cache may still find most of an older one.
_KEPT_CACHES = 2


@dataclass(eq=False)
class Context:
    """What a request has the policy continue.

    Attributes:
        messages: All that the agent sent.
        max_length: The most tokens that this conversation may reach.
        parent: The call whose reply `messages` continue.
        is_forked: `ids` hold only the start of the parent's tokens, which ended with a stop string.
    """

    messages: Messages
    inputs: TemplateInputs
    ids: np.ndarray
    max_length: int
    parent: "Call | None" = None
    is_forked: bool = False

    @property
    def root(self) -> "Context":
        context = self
        while context.parent:
            context = context.parent.context
        return context


@dataclass(eq=False)
class Call:
    """One sampled reply.

    Attributes:
        cache: The `Request.branch` under which the sampler keeps its tokens.
        depth: How many calls it continues.
        readings: What the agent may send back: the reply that it got, and if that differs, all
            that the policy wrote. There are none until it is answered.
        message: The reply that the agent got.
        received: See `Incoming`.
    """

    context: Context
    seed: tuple[int, ...]
    cache: int
    depth: int
    received: threading.Event
    completion: Completion = field(init=False)
    readings: list[Written] = field(default_factory=list)
    message: Message = field(init=False)
    finish_reason: str = ""

    def name(self, number: int = 0) -> str:
        """An id that is the same in every run. Mistral's templates want nine characters."""
        digest = hashlib.sha256(repr((self.seed, number)).encode()).digest()
        return base64.b32encode(digest).decode()[:9].lower()


class CallTree:
    """The calls of one episode, in the order of their arrival."""

    def __init__(self, seed: tuple[int, ...], prompt: Messages) -> None:
        """`seed` and `prompt` are the episode's and its row's."""
        self._seed, self._prompt = seed, prompt
        self.calls: list[Call] = []
        self._sent: Counter[bytes] = Counter()
        self._last_of_loop: Call | None = None  # see `_seed_of`
        self._caches: dict[int, Call] = {}  # the last call of each, the least recent first

    def find_parent(
        self, messages: Messages, inputs: TemplateInputs
    ) -> tuple[Call, Written] | None:
        """The call whose reply is the assistant's last message here, and how it was sent back."""
        turn = max((i for i, x in enumerate(messages) if x["role"] == "assistant"), default=None)
        found = [
            (call, reading)
            for call in self.calls
            if len(call.context.messages) == turn and call.context.inputs == inputs
            for reading in call.readings
            if is_same(messages[turn], reading.message)
            and all(map(is_same, messages, call.context.messages))
        ]

        def likeness(match: tuple[Call, Written]) -> tuple[Any, ...]:
            """Tells replies with the same content apart, and never by their arrival."""
            call, sent = match[0], messages[turn or 0]
            has_reasoning = bool(reasoning_keys(sent)) == bool(reasoning_keys(call.message))
            return _call_ids(call.message) == _call_ids(sent), has_reasoning, call.seed

        return max(found, key=likeness, default=None)

    def add(self, context: Context, incoming: Incoming) -> Call:
        parent, depth = context.parent, context.parent.depth + 1 if context.parent else 0
        seed, is_of_loop = self._seed_of(context, depth, incoming.request)
        call = Call(context, seed, self._cache_for(parent), depth, incoming.received)
        for earlier in islice(_on_row_of(call), 1, None):  # so that a row's ids are stored once
            ids = earlier.context.ids = context.ids[: len(earlier.context.ids)]
            request = replace(earlier.completion.request, prompt_ids=ids)
            earlier.completion = replace(earlier.completion, request=request)
        self._caches.pop(call.cache, None)
        self._caches[call.cache] = call
        self._last_of_loop = call if is_of_loop else self._last_of_loop
        self.calls.append(call)
        return call

    @property
    def last(self) -> Call:
        """The call whose reply is the response. One that the agent didn't wait for is not."""
        return next((x for x in reversed(self.calls) if x.received.is_set()), self.calls[-1])

    def branches(self) -> list[list[Call]]:
        """The calls that each row trains. The longest gets shared ones.

        The row of `last` comes last. Nothing else depends on the order of arrival.
        """
        continued = {x.context.parent for x in self.calls if not x.context.is_forked}
        ends = [x for x in self.calls if x not in continued]
        ends.sort(key=lambda x: (-x.depth, -len(x.context.ids) - len(x.completion.ids), x.seed))
        branches, taken, last = [], set[Call](), self.last
        for end in ends:
            branches.append([x for x in _on_row_of(end) if x not in taken][::-1])
            taken.update(branches[-1])
        return sorted(branches, key=lambda calls: last in calls)

    def log(self) -> list[dict[str, Any]]:
        """`Episode.calls`."""
        places: dict[Call | None, int] = {call: place for place, call in enumerate(self.calls)}
        entries = []
        for call in self.calls:
            context, parent = call.context, call.context.parent
            known = len(parent.context.messages) + 1 if parent else 0
            entry: dict[str, Any] = {
                "parent": places.get(parent),
                "messages": context.messages[known:],
            }
            entry |= {"reply": call.message, "finish_reason": call.finish_reason}
            tokens = {
                "prompt_tokens": len(context.ids),
                "completion_tokens": len(call.completion.ids),
            }
            entries.append(entry | tokens)
        return entries

    def _seed_of(
        self, context: Context, depth: int, asked: ChatRequest
    ) -> tuple[tuple[int, ...], bool]:
        """It follows from the request, since the order of arrival may depend on timing.

        The plain loop, which sends the row's prompt and then tools' results, has the seeds that it
        would have with `env.tools`. The second result says whether this is its next call.
        """
        settings = (asked.seed, asked.n or 1, asked.token_limit, asked.stop_strings)
        digest = hashlib.sha256(context.ids.tobytes() + repr(settings).encode()).digest()
        self._sent[digest] += 1
        if parent := context.parent:
            added = context.messages[len(parent.context.messages) + 1 :]
            is_of_loop = {message["role"] for message in added} == {"tool"}
        else:
            is_of_loop = len(context.messages) == len(self._prompt) and all(
                map(is_same, context.messages, self._prompt)
            )
        if is_of_loop and parent is self._last_of_loop and settings[:2] == (None, 1):
            return ((*self._seed, depth) if depth else self._seed), True
        words = np.frombuffer(digest[:8], np.uint32).tolist()
        return (*self._seed, *words, self._sent[digest]), False

    def _cache_for(self, parent: Call | None) -> int:
        if parent and self._caches[parent.cache] is parent:
            return parent.cache
        idle = [cache for cache, call in self._caches.items() if call.readings]
        return idle[0] if len(idle) >= _KEPT_CACHES else len(self._caches)


def _on_row_of(call: Call) -> Iterator[Call]:
    """The call, and those before it whose tokens its own prompt holds."""
    yield call
    while call.context.parent and not call.context.is_forked:
        yield (call := call.context.parent)


def _call_ids(message: Message) -> list[Any]:
    return [call.get("id") for call in message.get("tool_calls", ())]
