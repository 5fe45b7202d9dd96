"""An episode while it is being played. Ids are only ever appended, never tokenized again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rlhf.batch import Messages, Prompt
from rlhf.chat.messages import as_messages
from rlhf.chat.render import TemplateInputs
from rlhf.config.rl import RolloutConfig
from rlhf.episodes import Turn
from rlhf.sampler.interface import Completion


class Transcript:
    """The attributes mean what they do in `Episode`."""

    def __init__(self, prompt: Prompt, prompt_ids: np.ndarray, inputs: TemplateInputs) -> None:
        """`inputs` are the tools and the template arguments that the prompt was rendered with."""
        self.prompt, self.messages, self.inputs = prompt, list(as_messages(prompt)), inputs
        self.turns: list[Turn] = []
        self.response = self.answer = ""
        self.problem: str | None = None
        # The parts alternate: the prompt, a turn, its observations, the next turn, and so on.
        self._parts = [prompt_ids]
        self.completions: list[Completion] = []

    @property
    def length(self) -> int:
        return sum(map(len, self._parts))

    def ids(self) -> np.ndarray:
        return np.concatenate(self._parts)

    def add_turn(self, completion: Completion, calls: int, message: dict[str, Any]) -> None:
        self._parts.append(completion.ids)
        self.completions.append(completion)
        self.turns.append(Turn(len(completion.ids), calls=calls))
        self.messages.append(message)

    def add_observations(self, ids: list[int], messages: Messages) -> None:
        """`ids` are all that lies between the last turn and the next."""
        self._parts.append(np.array(ids, dtype=np.int64))
        self.messages += messages

    def add_reward(self, reward: float | None) -> None:
        """Add to the last turn's reward."""
        if reward is not None:
            self.turns[-1] = replace(self.turns[-1], reward=(self.turns[-1].reward or 0) + reward)

    def count_errors(self, errors: int, results: Messages) -> None:
        """Record that so many of the last turn's calls, which had these `results`, went wrong."""
        if errors:
            self.turns[-1] = replace(self.turns[-1], errors=errors)
            self.problem = self.problem or "\n".join(result["content"] for result in results)


def token_fields(branches: Sequence[Sequence[Completion]], config: RolloutConfig) -> dict[str, Any]:
    """An episode's per-token fields, by name, from the turns that each of its branches trains."""
    ids, masks = [], []
    for turns in branches:
        ids.append(np.concatenate([turns[-1].request.prompt_ids, turns[-1].ids]))
        masks.append(np.zeros(len(ids[-1]), dtype=bool))
        for turn in turns:
            masks[-1][len(turn.request.prompt_ids) :][: len(turn.ids)] = True

    def joined(name: str) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([getattr(x, name) for y in branches for x in y]))

    truncates = config.top_k is not None or config.top_p is not None
    return {
        "ids": torch.from_numpy(np.concatenate(ids)),
        "response_mask": torch.from_numpy(np.concatenate(masks)),
        "logprobs": joined("logprobs"),
        "versions": joined("versions"),
        "num_candidates": joined("num_candidates") if truncates else None,
        "branches": list(map(len, ids)) if len(ids) > 1 else None,
    }
