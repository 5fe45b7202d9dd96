"""What a reward is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlhf.batch import Prompt, Rollout
from rlhf.data.chat import Chat


@dataclass(frozen=True)
class Item:
    """One response to be scored."""

    prompt: Prompt
    response: str
    ids: list[int]  # of the response, its stop token included
    columns: Mapping[str, Any]
    origin: str
    progress: tuple[int, int] = (0, 0)  # the step, and how many the run has


@dataclass(frozen=True)
class Score:
    # A list has a reward for each token. None leaves this reward out for this response.
    value: float | list[float] | None
    extras: dict[str, float] = field(default_factory=dict)  # only logged


class Reward(Protocol):
    def __call__(self, items: Sequence[Item]) -> list[Score]:
        """Collective: every rank passes all the items, and gets all the scores."""


def ids_of(response: str, chat: Chat | None) -> list[int]:
    """For a response that was not sampled. Without a tokenizer, it counts as one token."""
    if chat is None:
        return [0]
    return chat.tokenizer(response, add_special_tokens=False)["input_ids"] + chat.stop_ids[:1]


def items_of(rollout: Rollout) -> list[Item]:
    sequences, prompts = rollout.sequences, rollout.prompts
    ids = [row.tolist() for row in sequences.targets.split(sequences.response_lengths.tolist())]
    return list(
        map(Item, prompts.prompts, rollout.responses, ids, prompts.columns, sequences.origins)
    )
