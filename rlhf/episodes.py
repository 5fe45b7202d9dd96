"""What the policy did with a prompt (an episode), and a batch of those (a rollout)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.batch import Messages, Prompt, Sequences, last_indices, slices_of, sum_by_row
from rlhf.images.files import ImageFile


class EndReason(StrEnum):
    STOP = "stop"  # the policy ended a turn that had no call, or the environment said "done"
    LENGTH = "length"  # rollout.max_new_tokens
    TURN_LENGTH = "turn_length"  # env.max_turn_tokens
    MAX_TURNS = "max_turns"  # env.max_turns
    TIMEOUT = "timeout"  # env.timeout
    TRUNCATED = "truncated"  # a limit of the environment's own
    ERROR = "error"  # the environment failed


@dataclass(frozen=True)
class Turn:
    """One stretch of tokens that the policy wrote without a break.

    Attributes:
        reward: What the environment gave for this turn, if anything. It lands on the last token.
        calls: How many tool calls it has.
        errors: How many of those were malformed, named no tool, or raised.
    """

    length: int
    reward: float | None = None
    calls: int = 0
    errors: int = 0


@dataclass(frozen=True)
class FailedEpisode:
    """An episode that its environment could not start or continue. Nothing of it is trained on."""

    origin: str
    end_reason: EndReason
    problem: str


@dataclass(frozen=True, eq=False)
class Episode:
    """A prompt and all that followed it.

    Here T counts this one episode's tokens, and N those of them that the policy wrote.

    Attributes:
        prompt: As the data gave it, with whatever the environment added at the start.
        columns: The fields of the data's row, for reward functions.
        origin: Where that row is, for error messages.
        ids: [T] exactly as they were sampled. They are never decoded and tokenized again.
        response_mask: [T] True where the policy wrote the token. Only those are trained on.
        logprobs: [N] the log-prob that the sampler gave each of the policy's tokens.
        versions: [N] how many optimizer steps the policy had taken when it wrote each.
        num_candidates: [N] how many tokens top-k or top-p left to draw each from, if one is set.
        response: The text of the policy's last turn, without the stop token.
        messages: The whole conversation.
        turns: The policy's turns. Their lengths add up to N.
        group: Episodes with the same number answer the same prompt, and GRPO compares them.
        is_interactive: Whether it had tools or an environment.
        tools: The definitions of the tools that it had.
        problem: The text of its timeout, or else of its first call that went wrong.
        environment: The user's object. It is None on other ranks than `rank`, which played it.
        sample: Its index in its group.
        answer: The response without its reasoning and its calls. If None, its text tells.
        row: The index of its row in the training data, the held-out data or a program's list. Rows
            that were dropped count, and several sources count on from one to the next. None in a
            rollout that an earlier release has stored.
        source: The name of its row's source. Empty for a prompt that came from none.
        branches: If an agent's calls made several conversations, the tokens of each. `ids` then
            holds them end to end, and a turn that they share is a response in only one. `messages`
            and `response` are those of the last.
        calls: An agent's, as they are logged.
        root_messages: How many of `messages` came before the policy's first turn, if an agent's.
        images: Those that its ids and messages refer to, so that other ranks come to know them.
    """

    prompt: Prompt
    columns: Mapping[str, Any]
    origin: str
    ids: Tensor
    response_mask: Tensor
    logprobs: Tensor
    versions: Tensor
    num_candidates: Tensor | None
    response: str
    messages: Messages
    turns: tuple[Turn, ...]
    end_reason: EndReason
    group: int
    is_interactive: bool = False
    tools: list[Any] | None = None
    problem: str | None = None
    environment: Any = None
    rank: int = 0
    sample: int = 0
    answer: str | None = None
    row: int | None = None
    source: str = ""
    branches: list[int] | None = None
    calls: list[dict[str, Any]] | None = None
    root_messages: int | None = None
    images: Sequence[ImageFile] = ()

    @property
    def branch_lengths(self) -> list[int]:
        return self.branches or [self.ids.shape[0]]

    @property
    def response_ids(self) -> Tensor:
        """[N] the policy's own tokens."""
        return torch.from_numpy(self.ids.numpy()[self.response_mask.numpy()])  # faster than torch's

    @property
    def completion(self) -> Messages:
        """The messages after the prompt, up to and including the policy's last turn."""
        start = self.root_messages or (1 if isinstance(self.prompt, str) else len(self.prompt))
        turns = [index for index, x in enumerate(self.messages) if x["role"] == "assistant"]
        return self.messages[start : turns[-1] + 1]

    @property
    def turn_rewards(self) -> np.ndarray | None:
        """[N] each turn's reward at its last token, and 0 elsewhere. None if no turn has one."""
        if all(turn.reward is None for turn in self.turns):
            return None
        rewards = np.zeros(len(self.logprobs), dtype=np.float32)
        last_tokens = np.cumsum([turn.length for turn in self.turns]) - 1
        rewards[last_tokens] = [turn.reward or 0 for turn in self.turns]
        return rewards

    @property
    def finished(self) -> bool:
        """Whether it ended by itself, and not at a limit."""
        return self.end_reason is EndReason.STOP


# The per-token fields of an episode, with their dtypes.
TOKEN_FIELDS = {
    "ids": torch.long,
    "response_mask": torch.bool,
    "logprobs": torch.float32,
    "versions": torch.int32,
    "num_candidates": torch.int32,
}


class DecodeCounts(NamedTuple):
    """What a rollout took of the sampler. A row is a place for one response in a decode step."""

    steps: int = 0
    live_rows: int = 0  # over all steps and ranks, as `rows` is
    rows: int = 0

    def metrics(self) -> dict[str, float]:
        occupancy = self.live_rows / self.rows if self.rows else 1.0
        return {"rollout/decode_steps": self.steps, "rollout/occupancy": occupancy}


class Rollout:
    """B episodes, which can be indexed and joined. The policy wrote N of their tokens.

    Attributes:
        episodes: Their tensors are views of the flat ones here, so each token is stored once.
        sequences: The ids and masks as models read them, with a row for each branch. An episode
            has one, unless an agent played it.
        episode_of_row: For each of those rows, the index of its episode.
        logprobs: [N] the sampler's log-probs of the policy's tokens.
        versions: [N] the version of the policy that wrote each.
        failed: The episodes that are missing, because their environments failed.
    """

    def __init__(
        self,
        episodes: Iterable[Episode],
        failed: Sequence[FailedEpisode] = (),
        flat: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`flat` has the per-token fields by name, if the episodes already are views of them."""
        episodes = list(episodes)
        if flat is None:
            episodes, flat = _stored_flat(episodes)
        self.episodes, self.failed = episodes, list(failed)
        self.logprobs, self.versions = flat["logprobs"], flat["versions"]
        self.decode_counts = DecodeCounts()
        self.episode_of_row = [i for i, x in enumerate(episodes) for _ in x.branch_lengths]
        self.sequences = Sequences(
            flat["ids"],
            torch.tensor([n for x in episodes for n in x.branch_lengths], dtype=torch.long),
            flat["response_mask"],
            tuple(episodes[index].origin for index in self.episode_of_row),
            flat.get("num_candidates"),
        )

    def __len__(self) -> int:
        return len(self.episodes)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self.episodes)

    def __getitem__(self, rows: Sequence[int]) -> "Rollout":
        return Rollout(self.episodes[row] for row in rows)

    def __add__(self, other: "Rollout") -> "Rollout":
        """Both rollouts' episodes. The groups of `other` are renumbered, so that none merge."""
        offset = max((episode.group for episode in self), default=-1) + 1
        renumbered = (replace(x, group=x.group + offset) for x in other)
        both = Rollout([*self, *renumbered], self.failed + other.failed)
        both.decode_counts = DecodeCounts(*map(add, self.decode_counts, other.decode_counts))
        return both

    @property
    def responses(self) -> list[str]:
        return [episode.response for episode in self]

    @cached_property
    def response_lengths(self) -> Tensor:
        """[B] how many tokens the policy wrote in each episode."""
        return torch.tensor([x.logprobs.shape[0] for x in self], dtype=torch.long)

    @property
    def response_slices(self) -> list[slice]:
        """Where each episode's numbers are in a flat [N] tensor."""
        return slices_of(self.response_lengths)

    def rows_by_episode(self) -> list[list[int]]:
        """Each episode's rows of `sequences`, in an order that doesn't depend on any timing."""
        rows: list[list[int]] = [[] for _ in self]
        for row, episode in enumerate(self.episode_of_row):
            rows[episode].append(row)
        ids, slices = self.sequences.ids.numpy(), self.sequences.token_slices
        for own in rows:
            if len(own) > 1:
                own.sort(key=lambda row: ids[slices[row]].tobytes())
        return rows

    def on_each_branch(self, scores: Tensor) -> Tensor:
        """`scores` [N], where each branch also ends with those of its episode's later branches."""
        if len(self.sequences) == len(self):
            return scores
        lengths, episodes = self.sequences.response_lengths, self.episode_of_row
        totals, later = sum_by_row(scores, lengths).tolist(), [0.0] * len(lengths)
        for row in reversed(range(len(lengths) - 1)):
            if episodes[row] == episodes[row + 1]:
                later[row] = totals[row + 1] + later[row + 1]
        return scores.index_add(0, last_indices(lengths), torch.tensor(later, dtype=scores.dtype))

    @property
    def groups(self) -> Tensor:
        """[B] the number of each episode's group."""
        return torch.tensor([episode.group for episode in self])

    @property
    def finished(self) -> Tensor:
        """[B] False where a limit cut the episode off."""
        return torch.tensor([episode.finished for episode in self])

    @property
    def depends_on_timing(self) -> bool:
        """Whether the sampler's batches, and so its rounding, depended on when calls returned."""
        return any(episode.is_interactive for episode in self)


def _stored_flat(episodes: list[Episode]) -> tuple[list[Episode], dict[str, Tensor]]:
    """Join the per-token fields. Returns episodes that are views of the result, and the result."""
    flat: dict[str, Tensor] = {}
    views: list[dict[str, Any]] = [{} for _ in episodes]
    for name, dtype in TOKEN_FIELDS.items():
        parts = [getattr(episode, name) for episode in episodes]
        if any(part is None for part in parts):
            continue
        flat[name] = torch.cat([torch.empty(0, dtype=dtype), *parts])
        for own, view in zip(views, flat[name].split(list(map(len, parts))), strict=False):
            own[name] = view
    return [replace(x, **own) for x, own in zip(episodes, views, strict=True)], flat
