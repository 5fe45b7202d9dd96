"""What passes between an episode and its environment, whichever framework that was written for."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlhf.batch import Messages, Prompt
from rlhf.chat.calls.syntax import Call
from rlhf.chat.tool_calls import Tools
from rlhf.errors import RLHFError


class EnvironmentFailed(RLHFError):
    """An environment raised, or returned something unusable. The text has its own traceback."""


@dataclass(frozen=True)
class Task:
    """What an episode starts from.

    Attributes:
        prompt: As the data gave it. It is "" for a row without one.
        prompt_text: The same as the chat template renders it, or "".
        seed: Below 2³¹, and the same for all episodes of a group, so that they get the same task.
        max_turns: `env.max_turns`, which SkyRL's environments expect among their `extras`.
        label: Gives the row's reference answer, or raises RLHFError if that has two readings.
    """

    prompt: Prompt
    prompt_text: str
    columns: Mapping[str, Any]
    seed: int
    sample: int = 0  # its index in its group
    max_turns: int | None = None
    label: Callable[[], Any] = str


@dataclass(frozen=True)
class Opening:
    """How an environment starts an episode.

    Attributes:
        prompt: The task's prompt, with whatever `reset` added to it.
        raw_text: If given, the model continues this text, and no chat template is applied to it.
        tools: The definitions of tools that only this episode's environment has.
    """

    prompt: Prompt
    raw_text: str | None = None
    tools: Tools = None


@dataclass(frozen=True)
class Action:
    """One turn of the policy.

    Attributes:
        text: What it wrote, without the stop token.
        tool_names: The tools that its prompt showed. No other is run. None stands for all.
    """

    text: str
    calls: list[Call] = field(default_factory=list)
    tool_names: Collection[str | None] | None = None


@dataclass(frozen=True)
class Reply:
    """What follows a turn.

    Attributes:
        messages: The results of the turn's calls, or the environment's observation.
        raw_text: In place of `messages`: text that follows the turn with no chat template.
        reward: For this turn. None if the environment gave none.
        truncated: The episode is `done` because of a limit of the environment's own.
        errors: How many of the turn's calls were malformed, named no tool, or raised.
    """

    messages: Messages = field(default_factory=list)
    raw_text: str | None = None
    reward: float | None = None
    done: bool = False
    truncated: bool = False
    errors: int = 0
