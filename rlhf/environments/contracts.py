"""The ways of writing an environment: ours, and those of TRL, GEM, SkyRL and OpenRLHF.

They are told apart by the names and signatures of their methods, so none of those is imported.
"""

import copy
import inspect
import logging
import re
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from rlhf.batch import Messages
from rlhf.environments import returned
from rlhf.environments.arguments import filled
from rlhf.environments.interface import Opening, Reply, Task
from rlhf.environments.running import Invoke
from rlhf.environments.tools import Tool
from rlhf.errors import RLHFError
from rlhf.user_code.signatures import Signature, method_of

log = logging.getLogger(__name__)

_LABEL_COLUMNS = ("label", "labels", "ground_truth", "answer")


class Contract:
    """Calls one environment. It can also be given a class, only to tell what that offers.

    This base is what all have in common. By itself it answers no turn.

    Attributes:
        name: The class's.
        tools: The methods that the model can call.
        fills_reset: Whether the parameters of `reset` are filled from the row.
    """

    fills_reset = True

    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._class: Any = environment if inspect.isclass(environment) else type(environment)
        self.name: str = self._class.__name__
        self.tools: list[Tool] = []

    @property
    def gives_rewards(self) -> bool:
        return True

    def method(self, name: str) -> Callable[..., Any] | None:
        return method_of(self._environment, name)

    def reset(self, task: Task, max_turns: int, invoke: Invoke) -> Opening:
        """`reset` returns None, text or messages, or as in GEM, an observation and a dict."""
        if not (reset := self.method("reset")):
            return Opening(task.prompt)
        name = f"{self.name}.reset"
        # GEM's wrappers hand their **kwargs on to a `reset` that has none.
        result = invoke(name, filled(name, reset, task, max_turns, not self._is_gem))
        if isinstance(result, tuple) and len(result) == 2 and not isinstance(result[0], dict):
            text = _gem_observation(name, *result)
            return Opening(returned.joined(task.prompt, text, separator="\n\n"))
        added = "" if result is None else returned.read_observation(name, result)
        return Opening(returned.joined(task.prompt, added))

    def step(self, text: str, invoke: Invoke) -> Reply:
        return Reply(done=True)

    def final_reward(self, invoke: Invoke) -> float | None:
        if not (get_reward := self._get_reward):
            return None
        name = f"{self.name}.get_reward"
        return returned.read_reward(name, invoke(name, get_reward))

    @property
    def _get_reward(self) -> Callable[[], Any] | None:
        return None

    @property
    def _is_gem(self) -> bool:
        return self.method("sample_random_action") is not None

    def _invoke(self, invoke: Invoke, method: str, argument: Any) -> tuple[str, Any]:
        """The method's name for messages, and its result."""
        name = f"{self.name}.{method}"
        return name, invoke(name, partial(getattr(self._environment, method), argument))


class MethodsAsTools(Contract):
    """TRL's: `reset`, an optional `get_reward`, and other public methods, which are tools."""

    def __init__(self, environment: Any) -> None:
        super().__init__(environment)
        self.tools = _method_tools(self._class)
        if self._get_reward and Signature(self._get_reward).required:
            raise RLHFError(f"{self.name}.get_reward must take no arguments.")

    @property
    def gives_rewards(self) -> bool:
        return self._get_reward is not None

    @property
    def _get_reward(self) -> Callable[[], Any] | None:
        return self.method("get_reward")


class TextSteps(Contract):
    """Ours and GEM's: `step` takes the turn's text, and returns three values or GEM's five."""

    def step(self, text: str, invoke: Invoke) -> Reply:
        name, result = self._invoke(invoke, "step", text)
        match result:
            case [observation, reward, done]:
                done, truncated = returned.read_flag(name, "done", done), False
            case [observation, reward, terminated, truncated, info]:
                terminated = returned.read_flag(name, "terminated", terminated)
                # GEM's one-turn environments set both at their normal end.
                truncated = returned.read_flag(name, "truncated", truncated) and not terminated
                done = terminated or truncated
                if not done:
                    observation = _gem_observation(name, observation, info)
            case str():
                expected = "(observation, reward, done), or be annotated `-> str` if it is a tool"
                raise returned.unexpected(name, expected, result)
            case _:
                raise returned.unexpected(name, "(observation, reward, done)", result)
        messages = _next_messages(name, observation, done)
        return Reply(messages, None, returned.read_reward(name, reward), done, truncated)

    @property
    def _get_reward(self) -> Callable[[], Any] | None:
        """One that takes arguments, or that is in a class of GEM's, is a helper of `step`."""
        method = self.method("get_reward")
        return method if method and not Signature(method).required and not self._is_gem else None


class SkyRL(Contract):
    """`init` takes the prompt's messages and returns those to use. `step` returns a dict."""

    fills_reset = False

    def reset(self, task: Task, max_turns: int, invoke: Invoke) -> Opening:
        name, result = self._invoke(invoke, "init", returned.as_messages(task.prompt))
        if not isinstance(result, tuple) or len(result) != 2:
            raise returned.unexpected(name, "(messages, metadata)", result)
        return Opening(returned.read_observation(name, result[0]))

    def step(self, text: str, invoke: Invoke) -> Reply:
        name, result = self._invoke(invoke, "step", text)
        seen, reward, done = returned.read_fields(name, result, "observations", "reward", "done")
        if result.get("postprocessed_action") not in (None, text):
            warn_once(f"{name}'s postprocessed_action is not used: a turn stays as it was sampled.")
        done = returned.read_flag(name, "done", done)
        reward = returned.read_reward(name, reward)
        return Reply(_next_messages(name, seen, done), reward=reward, done=done)


class OpenRLHF(Contract):
    """Both methods take and return a dict, and all text is as the model sees it."""

    fills_reset = False

    def __init__(self, environment: Any) -> None:
        super().__init__(environment)
        self._text: str = ""  # the episode so far
        self._label: Any = ""

    def reset(self, task: Task, max_turns: int, invoke: Invoke) -> Opening:
        self._text, self._label = task.prompt_text, _label(task)
        if self.method("reset"):
            states = {"observation": self._text, "label": self._label}
            name, result = self._invoke(invoke, "reset", states)
            (text,) = returned.read_fields(name, result, "observation")
            self._text = returned.read_text(name, "the observation", text)
        prompt = task.prompt if self._text == task.prompt_text else self._text
        return Opening(prompt, raw_text=self._text)

    def step(self, text: str, invoke: Invoke) -> Reply:
        states = {"observation_text": self._text, "action_text": text, "label": self._label}
        name, result = self._invoke(invoke, "step", states | {"sampling_params": SimpleNamespace()})
        keys = ("environment_feedback", "rewards", "done")
        feedback, reward, done = returned.read_fields(name, result, *keys)
        if result.get("environment_images"):
            raise returned.unexpected(name, "only text", result["environment_images"])
        if result.get("sampling_params") not in (None, SimpleNamespace()):
            warn_once(f"{name}'s sampling_params are not used: the rollout.* settings apply.")
        done = returned.read_flag(name, "done", done)
        if done and feedback is None:
            feedback = ""
        feedback = returned.read_text(name, "environment_feedback", feedback)
        self._text += text + feedback
        return Reply(raw_text=feedback, reward=returned.read_reward(name, reward), done=done)


def recognize(environment: Any) -> Contract:
    """The contract of an object or a class. Raises RLHFError if it follows none."""
    step, reset = method_of(environment, "step"), method_of(environment, "reset")
    name = Contract(environment).name
    if step and not (reset and _is_tool(step)):
        signature = Signature(step)
        if not signature.parameters or len(signature.required) > 1:
            raise RLHFError(f"{name}.step must take one argument, the text of the model's turn.")
        if _takes_states(step, reset):
            return OpenRLHF(environment)
        is_skyrl = method_of(environment, "init") and not reset
        return SkyRL(environment) if is_skyrl else TextSteps(environment)
    if reset:
        return MethodsAsTools(environment)
    raise RLHFError(
        f"{name} is no environment. That has a method step(text), which returns (observation, "
        "reward, done), or a method reset and other methods that are tools."
    )


def _is_tool(step: Callable[..., Any]) -> bool:
    """In a class written for TRL, `step` may be the name of a tool."""
    signature = Signature(step)
    if re.fullmatch("str|int|float|bool", _hint_text(signature.return_hint)):
        return True
    hints = [signature.parameters[key].annotation for key in signature.required]
    return len(hints) > 1 and inspect.Parameter.empty not in hints


def _takes_states(step: Callable[..., Any], reset: Callable[..., Any] | None) -> bool:
    """Whether the methods take OpenRLHF's dicts, judging by a parameter's name or type hint."""
    if inspect.iscoroutinefunction(reset) and Signature(reset).required == ["states"]:
        return True
    first = next(iter(Signature(step).parameters.values()))
    is_dict = re.match(r"(typing\.)?(dict|Dict|Mapping)\b", _hint_text(first.annotation))
    return bool(is_dict) or first.name in ("state", "states", "state_dict")


def _hint_text(hint: Any) -> str:
    return hint if isinstance(hint, str) else getattr(hint, "__name__", "")


@cache
def _method_tools(cls: type) -> list[Tool]:
    names = [name for name, _ in inspect.getmembers(cls, inspect.isfunction)]
    not_tools, close = ["reset", "get_reward"], "close" in names and method_of(cls, "close")
    if close and not Signature(close).required:
        not_tools.append("close")  # one such as close(door) is for the model
    public = [name for name in names if not name.startswith("_") and name not in not_tools]
    try:
        return [Tool(method_of(cls, name), name) for name in public]
    except RLHFError as error:
        raise RLHFError(
            f"{error}\nEach public method of {cls.__name__} is a tool, since it has no step(text). "
            "Begin the name of any other method with an underscore."
        ) from None


def _gem_observation(name: str, observation: Any, info: Any) -> str:
    """GEM keeps instructions and the state of the board in `info`, apart from the observation."""
    if not isinstance(info, dict):
        raise returned.unexpected(name, "a dict as info", info)
    text = returned.read_text(name, "the observation", observation)
    suffix = returned.read_text(name, 'info["suffix"]', info.get("suffix") or "")
    if text and suffix and not text.endswith("\n"):
        text += "\n"
    return returned.read_text(name, 'info["prefix"]', info.get("prefix") or "") + text + suffix


def _next_messages(name: str, observation: Any, done: bool) -> Messages:
    if done and observation is None:
        return []
    messages = returned.as_messages(returned.read_observation(name, observation))
    return messages if messages or done else [{"role": "user", "content": ""}]


def _label(task: Task) -> Any:
    labels = (task.columns.get(column) for column in _LABEL_COLUMNS)
    return copy.deepcopy(next((label for label in labels if label is not None), ""))


@cache
def warn_once(message: str) -> None:
    log.warning(message)
