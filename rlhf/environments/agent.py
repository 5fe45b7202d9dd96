"""A user's agent: a function that plays a whole episode, and calls the policy over HTTP."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rlhf.agents.keys import invalid_key, without_keys
from rlhf.agents.replies import Incoming
from rlhf.agents.request import MODEL, ChatRequest, Refusal
from rlhf.environments.arguments import filled, require_arguments
from rlhf.environments.interface import Task
from rlhf.environments.returned import read_reward
from rlhf.environments.running import Jobs
from rlhf.errors import RLHFError
from rlhf.images.marks import files_in, inline_part, prompt_with_parts
from rlhf.user_code.deadline import TimedOut
from rlhf.user_code.idle import IdleClock
from rlhf.user_code.loading import UserFiles, find_function
from rlhf.user_code.signatures import Signature, name_of

if TYPE_CHECKING:  # a run without an agent needn't wait for the server's imports
    from rlhf.agents.endpoint import Endpoint

_MOST_REFUSALS = 100  # or an agent that retries whatever the error would never end


@dataclass(frozen=True)
class Ending:
    """What the agent returned, or else the `problem` that ended it."""

    reward: float | None = None
    problem: str | None = None
    is_late: bool = False


class Agent:
    """Validates the function. Its endpoint starts with the first episode."""

    def __init__(self, function: Any, files: UserFiles) -> None:
        """`function` may also be its name, as in `env.agent`."""
        if isinstance(function, str):
            function = find_function("env.agent", function, files)
        if not callable(function) or inspect.isclass(function):
            raise RLHFError(f"The agent must be a function, not {function!r:.80}.")
        self.function, self.name = function, name_of(function)
        self._signature = signature = Signature(function)
        if not signature.takes_kwargs and not {"base_url", "api_key"} <= set(signature.parameters):
            raise RLHFError(
                f"The agent {self.name} needs the parameters base_url and api_key, with which it "
                "calls the policy."
            )
        self._endpoint: Endpoint | None = None
        self._sessions: set[AgentSession] = set()
        self.starting = asyncio.Lock()  # see `AgentSession._in_turn`

    def check_columns(self, columns: Collection[str]) -> None:
        require_arguments(self.name, self._signature, {*columns, "base_url", "api_key", "model"})

    def open(self, task: Task, jobs: Jobs) -> "AgentSession":
        from rlhf.agents.endpoint import Endpoint

        self._endpoint = self._endpoint or Endpoint()
        session = AgentSession(self, self._endpoint, task, jobs)
        self._sessions.add(session)
        session.ended.add_done_callback(lambda _: self._sessions.discard(session))
        return session

    def close(self) -> None:
        for session in list(self._sessions):
            session.close()
        if self._endpoint:
            self._endpoint.close()
        self._endpoint = None


class AgentSession:
    """One call of the function. Its requests, and then its end, come out of `next_event`."""

    def __init__(self, agent: Agent, endpoint: "Endpoint", task: Task, jobs: Jobs) -> None:
        self._agent, self._endpoint, self._jobs = agent, endpoint, jobs
        self._lock, self._clock = threading.Lock(), IdleClock()
        self._events: deque[Incoming | Ending] = deque()
        self._next: Future[Incoming | Ending] | None = None  # if it was asked for before it came
        self._unanswered: list[Incoming] = []
        self._abandoned: list[Incoming] = []  # by their clients. Only the server's thread uses it
        self._refusals, self.refusal_note, self._is_closed = 0, "", False
        self._key = endpoint.admit(self)
        given = {"base_url": endpoint.base_url, "api_key": self._key, "model": MODEL}
        if files_in(task.prompt):  # so that the agent can send it as it is
            given["prompt"] = prompt_with_parts(task.prompt, inline_part)
        task = replace(task, columns={**task.columns, **given})
        self.ended = jobs.submit(lambda: self._run(task))
        self.ended.add_done_callback(self._end)

    def next_event(self) -> Future[Incoming | Ending]:
        future = Future[Incoming | Ending]()
        with self._lock:
            if self._events:
                future.set_result(self._events.popleft())
            else:
                self._next = future
        return future

    def submit(self, request: ChatRequest) -> Incoming:
        """A request that its client sends again, having tired of waiting, is still one call."""
        if earlier := next((x for x in self._abandoned if x.request == request), None):
            self._abandoned.remove(earlier)
            return earlier
        incoming = Incoming(request)
        with self._lock:
            if self._is_closed:
                incoming.answer(invalid_key())
                return incoming
            self._unanswered.append(incoming)
            self._clock.hold()
            self._add(incoming)
        incoming.reply.add_done_callback(lambda _: self._forget(incoming))
        return incoming

    def abandon(self, incoming: Incoming) -> None:
        self._abandoned.append(incoming)

    def count_refusal(self, refusal: Refusal) -> None:
        self._refusals += 1
        self.refusal_note = f" The last refusal: {refusal}"
        if self._refusals == _MOST_REFUSALS:
            self.close()

    def close(self) -> None:
        """Revoke the key, and stop the agent if it is still running."""
        self._endpoint.revoke(self._key)
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
            unanswered = list(self._unanswered)
        if not was_closed:
            self._clock.expire()
            self._jobs.submit_last(lambda: None)
        for incoming in unanswered:
            incoming.answer(invalid_key())

    def _run(self, task: Task) -> float | None:
        name = self._agent.name
        function = filled(name, self._agent.function, task)

        def call() -> Any:
            result = function()
            return self._in_turn(result) if inspect.isawaitable(result) else result

        reward = self._jobs.invoke(name, call, clock=self._clock)
        return None if reward is None else read_reward(name, reward)

    async def _in_turn(self, awaitable: Awaitable[Any]) -> Any:
        """Async agents start one at a time, with the others served in between.

        Making a client blocks the loop for a moment. Hundreds in a row would outlast the time that
        the first of them allow for connecting.
        """
        self._clock.hold()
        async with self._agent.starting:
            await asyncio.sleep(0)
        self._clock.release()
        return await awaitable

    def _end(self, ended: Future[float | None]) -> None:
        self.close()
        if (error := ended.exception()) is None:
            ending = Ending(ended.result())
        elif self._refusals >= _MOST_REFUSALS:
            problem = f"{self._agent.name} was stopped after {_MOST_REFUSALS} refused requests."
            ending = Ending(problem=problem + self.refusal_note)
        else:
            ending = Ending(None, without_keys(str(error)), isinstance(error, TimedOut))
        with self._lock:
            self._add(ending)

    def _add(self, event: Incoming | Ending) -> None:
        future, self._next = self._next, None
        if future:
            future.set_result(event)
        else:
            self._events.append(event)

    def _forget(self, incoming: Incoming) -> None:
        with self._lock:
            self._unanswered.remove(incoming)
        self._clock.release()
