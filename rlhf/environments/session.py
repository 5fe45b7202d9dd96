"""The tools and the environment of one episode."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf.environments.arguments import filled
from rlhf.environments.contracts import Contract, recognize, warn_once
from rlhf.environments.factory import Factory
from rlhf.environments.interface import Action, EnvironmentFailed, Opening, Reply, Task
from rlhf.environments.running import Jobs
from rlhf.environments.tools import Toolbox, answer_calls
from rlhf.user_code.deadline import TimedOut
from rlhf.user_code.signatures import method_of


class Session:
    """Each method returns at once, unless `env.threads` is 0.

    Its future always ends, at the latest with `TimedOut`. The only other error that it can end with
    is `EnvironmentFailed`.
    """

    def __init__(
        self,
        task: Task,
        tools: Toolbox,
        factory: Factory | None,
        jobs: Jobs,
        check: Callable[[Contract], None],
    ) -> None:
        """`check` raises EnvironmentFailed if the run can't use what the factory made."""
        self._task, self._tools, self._factory = task, dict(tools), factory
        self._jobs, self._check = jobs, check
        self.environment: Any = None  # the user's own object, once `reset` has made it
        self._contract: Contract | None = None
        self._needs_closing = self._is_closing = False
        self.closed = Future[None]()

    @property
    def rewards_turns(self) -> bool:
        return self._contract is not None and self._contract.rewards_turns

    def make(self) -> Future[Contract]:
        """Only make the environment, to see what kind it is."""
        return self._jobs.submit(self._make)

    def reset(self) -> Future[Opening]:
        if not self._factory:
            return _completed(Opening(self._task.prompt))
        return self._jobs.submit(self._reset)

    def step(self, action: Action) -> Future[Reply]:
        """Run the action's calls. Without any, give its text to the environment, or be done."""
        if action.calls and self._tools:
            shown = self._tools if action.tool_names is None else action.tool_names
            tools = {name: tool for name, tool in self._tools.items() if name in shown}
            return self._jobs.submit(partial(answer_calls, action.calls, tools, self._jobs.invoke))
        if self._contract:
            return self._jobs.submit(partial(self._contract.step, action.text, self._jobs.invoke))
        return _completed(Reply(done=True))

    def final_reward(self) -> Future[float | None]:
        """The environment's reward for the whole episode, if it has such a thing."""
        if not self._contract:
            return _completed(None)
        return self._jobs.submit(partial(self._contract.final_reward, self._jobs.invoke))

    def close(self) -> Future[None]:
        """Allowed at any time, also while another call is running. Its future has no error."""
        if not self._is_closing:
            self._is_closing = True
            job = self._jobs.submit_last(
                lambda: self._close(self.environment) if self._needs_closing else None
            )
            job.add_done_callback(lambda _: self.closed.set_result(None))
        return self.closed

    def _make(self) -> Contract:
        assert self._factory
        make = filled(self._factory.name, self._factory.function, self._task)
        # A late constructor may finish, since a half-made object can't be closed.
        made = self.environment = self._jobs.invoke(self._factory.name, make, self._close_late)
        if made is None or isinstance(made, type):
            raise EnvironmentFailed(f"{self._factory.name} must return an object, not {made}.")
        self._needs_closing = True
        contract = recognize(made)
        self._needs_closing = all(tool.name != "close" for tool in contract.tools)
        return contract

    def _reset(self) -> Opening:
        contract = self._make()
        self._check(contract)
        for tool in contract.tools:
            self._tools[tool.name] = (tool, getattr(self.environment, tool.name))
        opening = contract.reset(self._task, self._jobs.invoke)
        self._contract = contract
        return replace(opening, tools=[tool.definition for tool in contract.tools] or None)

    def _close(self, environment: Any) -> None:
        try:
            if close := method_of(environment, "close"):
                name = f"{type(environment).__name__}.close"
                self._jobs.invoke(name, close, when_late=lambda _: None)
        except (EnvironmentFailed, TimedOut) as error:
            warn_once(str(error))

    def _close_late(self, made: Future[Any]) -> None:
        if not made.exception():
            self._jobs.submit_last(partial(self._close, made.result()))


def _completed(value: Any) -> Future[Any]:
    future = Future[Any]()
    future.set_result(value)
    return future
