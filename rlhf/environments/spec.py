"""The tools and the environment of a run, or its agent."""

import copy
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import wait
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf.batch import Prompt
from rlhf.chat.tool_calls import Tools
from rlhf.config.rl import EnvConfig
from rlhf.data.rules import TODAY, Rules
from rlhf.data.truth import GroundTruth
from rlhf.environments.agent import Agent, AgentSession
from rlhf.environments.arguments import require_arguments
from rlhf.environments.contracts import Contract, OpenRLHF
from rlhf.environments.factory import Factory
from rlhf.environments.interface import EnvironmentFailed, Task
from rlhf.environments.running import Jobs, Slots
from rlhf.environments.session import Session
from rlhf.environments.tools import Tool, Toolbox
from rlhf.errors import RLHFError
from rlhf.user_code.loading import UserFiles, find_function
from rlhf.user_code.randomness import Generators, redirect_global_functions
from rlhf.user_code.runner import Runner

_GRACE_SECONDS = 1  # at the end of a run, for the calls that are still running
_CLOSE_SECONDS = 10  # and then for the environments' `close`
_NO_LABEL = "env.ground_truth has no effect: only an OpenRLHF environment gets a label."


class EnvironmentSpec:
    """Validates the tools and the environment, and opens a session for each episode."""

    def __init__(
        self,
        config: EnvConfig,
        tools: Iterable[Callable[..., Any]] | None = None,
        factory: Callable[..., Any] | None = None,
        files: UserFiles | None = None,
        rules: Rules = TODAY,
        agent: Callable[..., Any] | None = None,
    ) -> None:
        """`tools`, `factory` and `agent` are a program's, in place of those that `config` names."""
        redirect_global_functions()
        files = {} if files is None else files
        self._max_turns, self._label_column = config.max_turns, config.ground_truth
        self._find_truth = partial(
            GroundTruth, "the environment", "env.ground_truth", config.ground_truth, rules=rules
        )
        self._columns: Collection[str] = ()  # of the data
        self._tools = _toolbox(config.tools if tools is None else tools, files)
        given = config.factory if factory is None else factory
        self._factory = None if given is None else Factory(given, files)
        named = config.agent if agent is None else agent
        self.agent = None if named is None else Agent(named, files)
        if config.ground_truth and not self._factory:
            raise RLHFError(_NO_LABEL)
        self._runner = Runner(config.timeout)
        self._slots: Slots | None = None
        if config.threads != 0:
            self._slots = threading.Semaphore(config.threads) if config.threads else nullcontext()
        self._open: set[Session] = set()
        # The JSON schemas of the plain tools.
        self.definitions: Tools = [tool.definition for tool, _ in self._tools.values()] or None
        self.has_environment = bool(self._factory or self.agent)  # either may make the prompts
        # What a function makes is seen only by calling it. That may have to wait for `check_data`.
        self._contract = self._factory.declared_contract() if self._factory else None
        if self._contract:
            self._check_names(self._contract)
        elif self._factory and not self._factory.needs_row:
            self._contract = self._try_factory(self._factory, Task("", "", {}, seed=0))

    @property
    def all_definitions(self) -> Tools:
        """`definitions`, and those of the environment's methods as far as they are known."""
        methods = self._contract.tools if self._contract else []
        return [*(self.definitions or ()), *(tool.definition for tool in methods)] or None

    @property
    def has_tools(self) -> bool:
        return self.all_definitions is not None

    @property
    def gives_rewards(self) -> bool:
        """Whether the environment has `step` or `get_reward`. An unknown one is trusted to."""
        return self._contract.gives_rewards if self._contract else self.has_environment

    def check_data(self, columns: Collection[str] | None, example: Task) -> None:
        """Refuse a required parameter of the factory or of `reset` that nothing fills.

        A function that needs a row is called with `example`, to see what kind of environment it
        makes. So read `has_tools` and `gives_rewards` after this. If the `columns` are not known
        yet, each episode checks its own row.
        """
        if self.agent and columns is not None:
            self.agent.check_columns(columns)
        if not self._factory:
            return
        if columns is not None:
            require_arguments(self._factory.name, self._factory.signature, columns)
        self._contract = self._contract or self._try_factory(self._factory, example)
        if columns is not None:
            self._columns = columns
            self._find_truth(columns)
            if self._contract:
                self._contract.check_columns(columns)
            self.check_label(example.prompt, example.columns)
        if self._contract and self._label_column and not isinstance(self._contract, OpenRLHF):
            raise RLHFError(_NO_LABEL)

    def check_label(self, prompt: Prompt, columns: Mapping[str, Any]) -> None:
        """Refuse a row whose label is in doubt. In a session, that would only end the episode."""
        if isinstance(self._contract, OpenRLHF):
            self._contract.label_of(self._with_settings(Task(prompt, "", columns, seed=0)))

    def open(self, task: Task) -> Session:
        """None of the user's code runs before the session's `reset`."""
        jobs = self._jobs(task)
        session = Session(self._with_settings(task), self._tools, self._factory, jobs, self._check)
        self._open.add(session)
        session.closed.add_done_callback(lambda _: self._open.discard(session))
        return session

    def open_agent(self, task: Task) -> AgentSession:
        """Start the agent."""
        assert self.agent
        return self.agent.open(task, self._jobs(task))

    def close(self) -> None:
        """Close the sessions that are still open. A call that hangs is left behind."""
        if self.agent:
            self.agent.close()
        closing = [session.close() for session in list(self._open)]
        wait(closing, _GRACE_SECONDS)
        self._runner.stop()
        wait(closing, _CLOSE_SECONDS)
        self._runner.close()
        wait(closing)

    def _jobs(self, task: Task) -> Jobs:
        return Jobs(self._runner, self._slots, Generators(task.seed, task.sample))

    def _with_settings(self, task: Task) -> Task:
        def label() -> Any:
            truth = self._find_truth({*self._columns, *task.columns})
            truth.require_no_other_column("label")
            value = truth.of(task.columns, "label", f"The prompt {task.prompt!r:.80}")
            return "" if value is None else copy.deepcopy(value)

        return replace(task, max_turns=self._max_turns, label=label)

    def _try_factory(self, factory: Factory, task: Task) -> Contract | None:
        """Make one environment and close it."""
        session = self.open(task)
        try:
            made = session.make()
            error = made.exception()
            session.close().result()
            if error and factory.needs_row and session.environment is None:
                return None  # the fault may be this row's, and episodes will show whether it is
            self._check_names(made.result())
        except BaseException:
            self.close()
            raise
        return made.result()

    def _check_names(self, contract: Contract) -> None:
        for tool in contract.tools:
            if tool.name in self._tools:
                raise EnvironmentFailed(
                    f"{tool.name} is both a tool and a method of {contract.name}."
                )

    def _check(self, contract: Contract) -> None:
        """A function may make another kind of environment than was known at the start."""
        self._check_names(contract)
        if contract.tools and not self.has_tools:
            raise EnvironmentFailed(
                f"The methods of {contract.name} are tools, but the run started without any. "
                f"Give the factory a return type: -> {contract.name}."
            )


def _toolbox(functions: Any, files: UserFiles) -> Toolbox:
    if isinstance(functions, str | dict) or not isinstance(functions, Iterable):
        raise RLHFError(f"The tools must be a list of functions, not {functions!r:.80}.")
    tools: dict[str, tuple[Tool, Callable[..., Any]]] = {}
    for given in functions:
        function = find_function("env.tools", given, files) if isinstance(given, str) else given
        tool = Tool(function)
        if tool.name in tools:
            raise RLHFError(f"Two tools are named {tool.name}. The model calls a tool by its name.")
        tools[tool.name] = (tool, function)
    return tools
