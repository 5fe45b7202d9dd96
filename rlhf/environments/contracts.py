"""The ways of writing an environment: ours, and those of TRL, GEM, SkyRL and OpenRLHF.

They are told apart by the names and signatures of their methods, so none of those is imported.
"""

import inspect
import logging
import re
from collections.abc import Callable, Collection
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from rlhf.batch import Messages
from rlhf.environments import returned
from rlhf.environments.arguments import filled, require_arguments
from rlhf.environments.interface import EnvironmentFailed, Opening, Reply, Task
from rlhf.environments.running import Invoke
from rlhf.environments.tools import Tool
from rlhf.errors import RLHFError
from rlhf.images.marks import with_parts
from rlhf.user_code.signatures import Signature, mentions, method_of

log = logging.getLogger(__name__)


class Contract:
    """Calls one environment. It can also be given a class, only to tell what that offers.

    This base is what all have in common. By itself it answers no turn.
    """

    fills_reset = True  # whether the parameters of `reset` are filled from the row
    gives_rewards = rewards_turns = True

    def __init__(self, environment: Any) -> None:
        self._environment, self.name = environment, _class_of(environment).__name__
        self.tools: list[Tool] = []  # the methods that the model can call
        self._reset = method_of(environment, "reset")
        self._get_reward: Callable[[], Any] | None = None
        self._is_gem = method_of(environment, "sample_random_action") is not None

    def check_columns(self, columns: Collection[str]) -> None:
        if self._reset and self.fills_reset:
            require_arguments(f"{self.name}.reset", Signature(self._reset), columns)

    def reset(self, task: Task, invoke: Invoke) -> Opening:
        """`reset` returns None, text or messages, or as in GEM, an observation and a dict."""
        if not self._reset:
            return Opening(task.prompt)
        name = f"{self.name}.reset"
        # GEM's wrappers hand their **kwargs on to a `reset` that has none.
        result = invoke(name, filled(name, self._reset, task, not self._is_gem))
        if isinstance(result, tuple) and len(result) == 2 and not isinstance(result[0], dict):
            text = _gem_observation(name, *result)
            return Opening(returned.joined(task.prompt, text, separator="\n\n"))
        added = "" if result is None else returned.read_observation(name, result)
        return Opening(returned.joined(task.prompt, added))

    def step(self, text: str, invoke: Invoke) -> Reply:
        return Reply(done=True)

    def final_reward(self, invoke: Invoke) -> float | None:
        if not self._get_reward:
            return None
        name = f"{self.name}.get_reward"
        return returned.read_reward(name, invoke(name, self._get_reward))

    def _invoke(self, invoke: Invoke, method: str, argument: Any) -> tuple[str, Any]:
        """The method's name for messages, and its result."""
        name = f"{self.name}.{method}"
        return name, invoke(name, partial(getattr(self._environment, method), argument))


class MethodsAsTools(Contract):
    """TRL's: `reset`, an optional `get_reward`, and other public methods, which are tools."""

    rewards_turns = False

    def __init__(self, environment: Any) -> None:
        super().__init__(environment)
        self.tools = _method_tools(_class_of(environment))
        self._get_reward = method_of(environment, "get_reward")
        self.gives_rewards = self._get_reward is not None
        if self._get_reward and Signature(self._get_reward).required:
            raise EnvironmentFailed(f"{self.name}.get_reward must take no arguments.")


class TextSteps(Contract):
    """Ours and GEM's: `step` takes the turn's text, and returns three values or GEM's five."""

    def __init__(self, environment: Any) -> None:
        super().__init__(environment)
        # One that takes arguments, or that is in a class of GEM's, is a helper of `step`.
        method = method_of(environment, "get_reward")
        if method and not Signature(method).required and not self._is_gem:
            self._get_reward = method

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


class SkyRL(Contract):
    """`init` takes the prompt's messages and returns those to use. `step` returns a dict."""

    fills_reset = False

    def reset(self, task: Task, invoke: Invoke) -> Opening:
        name, result = self._invoke(invoke, "init", with_parts(returned.as_messages(task.prompt)))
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
    _text: str  # the episode so far
    _label: dict[str, Any]

    def label_of(self, task: Task) -> dict[str, Any]:
        """A label in doubt is refused. If no method names it, it is left out of the states."""
        try:
            return {"label": task.label()}
        except RLHFError:
            methods = inspect.getmembers(_class_of(self._environment), inspect.isfunction)
            if any(mentions(inspect.unwrap(method), "label") for _, method in methods):
                raise
            return {}

    def reset(self, task: Task, invoke: Invoke) -> Opening:
        self._text, self._label = task.prompt_text, self.label_of(task)
        if self._reset:
            states = {"observation": self._text, **self._label}
            name, result = self._invoke(invoke, "reset", states)
            (text,) = returned.read_fields(name, result, "observation")
            self._text = returned.read_text(name, "the observation", text)
        prompt = task.prompt if self._text == task.prompt_text else self._text
        return Opening(prompt, raw_text=self._text)

    def step(self, text: str, invoke: Invoke) -> Reply:
        states = {"observation_text": self._text, "action_text": text, **self._label}
        name, result = self._invoke(invoke, "step", states | {"sampling_params": SimpleNamespace()})
        keys = ("environment_feedback", "rewards", "done")
        feedback, reward, done = returned.read_fields(name, result, *keys)
        if result.get("sampling_params") not in (None, SimpleNamespace()):
            warn_once(f"{name}'s sampling_params are not used: the rollout.* settings apply.")
        done = returned.read_flag(name, "done", done)
        if done and feedback is None:
            feedback = ""
        feedback = returned.read_text(name, "environment_feedback", feedback)
        if images := result.get("environment_images"):
            feedback = returned.with_spelled_images(name, feedback, images)
        self._text += text + feedback
        return Reply(raw_text=feedback, reward=returned.read_reward(name, reward), done=done)


def recognize(environment: Any) -> Contract:
    """The contract of an object or a class."""
    step, reset = method_of(environment, "step"), method_of(environment, "reset")
    name = _class_of(environment).__name__
    if step and not (reset and _is_tool(step)):
        signature = Signature(step)
        if not signature.parameters or len(signature.required) > 1:
            raise EnvironmentFailed(
                f"{name}.step must take one argument, the text of the model's turn."
            )
        if _takes_states(step, reset):
            return OpenRLHF(environment)
        is_skyrl = method_of(environment, "init") and not reset
        return SkyRL(environment) if is_skyrl else TextSteps(environment)
    if reset:
        return MethodsAsTools(environment)
    raise EnvironmentFailed(
        f"{name} is no environment. That has a method step(text), which returns (observation, "
        "reward, done), or a method reset and other methods that are tools."
    )


def _class_of(environment: Any) -> type:
    return environment if inspect.isclass(environment) else type(environment)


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
        raise EnvironmentFailed(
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


@cache
def warn_once(message: str) -> None:
    log.warning(message)
