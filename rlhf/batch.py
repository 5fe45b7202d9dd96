"""The batches that pass between data, models and trainers.

Shapes: B rows, T tokens in all rows together, N response tokens in all rows together, and R the
longest response. Ids are ragged, [T], and stay on the CPU. A number that belongs to a response
token is laid out as [B, R], beside a mask.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor

Messages = list[dict[str, Any]]
Prompt = str | Messages


class Batch(Protocol):
    """What an engine needs in order to split a step over ranks and micro-batches."""

    def __getitem__(self, rows: Sequence[int]) -> Self: ...

    def to(self, device: torch.device) -> Self: ...

    @property
    def sizes(self) -> list[int]:
        """The tokens in each row."""

    @property
    def count(self) -> int:
        """How many things the loss is a mean over: response tokens, rows or pairs."""

    @property
    def origins(self) -> Sequence[str]:
        """Where each row came from. Rows from one place start alike."""


@dataclass(frozen=True)
class Sequences:
    """Rows of tokens, without padding. The next-token shift lives here and nowhere else."""

    ids: Tensor  # [T]
    lengths: Tensor  # [B]
    response: Tensor  # [T], True for a token that is trained on; never a row's first
    origins: tuple[str, ...]  # [B]
    # [T] under top-k or top-p, how many tokens a response token was drawn from
    support: Tensor | None = None

    @classmethod
    def of(
        cls,
        ids: Sequence[Sequence[int]],
        response: Sequence[Sequence[bool]] | None = None,
        origins: Iterable[str] | None = None,
    ) -> Self:
        flat = torch.tensor([token for row in ids for token in row], dtype=torch.long)
        flags = [False] * len(flat) if response is None else [f for row in response for f in row]
        return cls(
            flat,
            torch.tensor([len(row) for row in ids], dtype=torch.long),
            torch.tensor(flags, dtype=torch.bool),
            tuple(origins or (f"row {row + 1}" for row in range(len(ids)))),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Sequence[int]) -> Self:
        index = torch.tensor(rows, dtype=torch.long)
        lengths = self.lengths[index]
        moved = (self.starts[index] - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        tokens = torch.arange(len(moved)) + moved
        origins = tuple(self.origins[row] for row in rows)
        support = None if self.support is None else self.support[tokens]
        return type(self)(self.ids[tokens], lengths, self.response[tokens], origins, support)

    def to(self, device: torch.device) -> Self:
        return self

    def tolist(self) -> list[list[int]]:
        return [row.tolist() for row in self.ids.split(self.sizes)]

    def followed_by(self, responses: Sequence[Sequence[int]]) -> Self:
        """These rows as prompts, each with its response."""
        rows = list(zip(self.tolist(), responses, strict=True))
        flags = [[False] * len(prompt) + [True] * len(response) for prompt, response in rows]
        return self.of([[*prompt, *response] for prompt, response in rows], flags, self.origins)

    def drawn_from(self, support: Sequence[int]) -> Self:
        """`support` is [N]."""
        counts = torch.zeros_like(self.ids).masked_scatter(self.response, torch.tensor(support))
        return replace(self, support=counts)

    @property
    def sizes(self) -> list[int]:
        return self.lengths.tolist()

    @property
    def count(self) -> int:
        return int(self.response.sum())

    @cached_property
    def starts(self) -> Tensor:
        """[B] where each row begins in `ids`."""
        return self.lengths.cumsum(0) - self.lengths

    @property
    def ends(self) -> Tensor:
        """[B] where each row's last token is in `ids`."""
        return self.starts + self.lengths - 1

    @cached_property
    def rows(self) -> Tensor:
        """[T] the row of each token."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def positions(self) -> Tensor:
        """[T] the position of each token in its row."""
        return torch.arange(len(self.ids)) - self.starts[self.rows]

    @property
    def targets(self) -> Tensor:
        """[N] the response tokens."""
        return self.ids[self.response]

    @property
    def predictors(self) -> Tensor:
        """[N] where in `ids` each response token is predicted from: the token before it."""
        return self.response.nonzero().squeeze(1) - 1

    @cached_property
    def response_lengths(self) -> Tensor:
        """[B]"""
        return torch.bincount(self.rows[self.response], minlength=len(self))

    @cached_property
    def mask(self) -> Tensor:
        """[B, R] True where a row has a response token."""
        return prefix_mask(self.response_lengths)

    def by_row(self, values: Tensor) -> Tensor:
        """[N] -> [B, R], with zeros after each response."""
        return values.new_zeros(self.mask.shape).masked_scatter(self.mask.to(values.device), values)


@dataclass(frozen=True)
class Labelled:
    """Rows with the numbers that a model should give them."""

    sequences: Sequences
    labels: Tensor  # [B, outputs]

    def __getitem__(self, rows: Sequence[int]) -> Self:
        return type(self)(self.sequences[rows], self.labels[list(rows)])

    def to(self, device: torch.device) -> Self:
        return replace(self, labels=self.labels.to(device))

    @property
    def sizes(self) -> list[int]:
        return self.sequences.sizes

    @property
    def count(self) -> int:
        return len(self.sequences)

    @property
    def origins(self) -> Sequence[str]:
        return self.sequences.origins


@dataclass(frozen=True)
class Pairs:
    """Preferences. The two sides of a pair always share a micro-batch."""

    sequences: Sequences  # [2B]: chosen, rejected, chosen, rejected, ...
    labels: Tensor  # [2B] a side's margin, its sign of being unsafe, or its reference log-prob

    def __getitem__(self, rows: Sequence[int]) -> Self:
        sides = [2 * row + side for row in rows for side in (0, 1)]
        return type(self)(self.sequences[sides], self.labels[sides])

    def to(self, device: torch.device) -> Self:
        return replace(self, labels=self.labels.to(device))

    @property
    def sizes(self) -> list[int]:
        return self.sequences.lengths.view(-1, 2).sum(1).tolist()

    @property
    def count(self) -> int:
        return len(self.sequences) // 2

    @property
    def origins(self) -> Sequence[str]:
        return self.sequences.origins[::2]

    @staticmethod
    def sides(values: Tensor) -> tuple[Tensor, Tensor]:
        """[2B, ...] -> the chosen and the rejected side, each [B, ...]."""
        return values[0::2], values[1::2]

    def differing(self) -> tuple[Tensor, Tensor]:
        """From the first token that differs to the end of the longer side: places, and a mask.

        The places [2B, W] are in `sequences.ids`. The shorter side stays at its last token.
        """
        rows = self.sequences
        lengths = rows.lengths.view(-1, 2)
        whole = (rows.starts[:, None] + torch.arange(max(rows.sizes))).minimum(rows.ends[:, None])
        alike = torch.eq(*self.sides(rows.ids[whole])) & (
            torch.arange(whole.shape[1]) < lengths.amin(1, keepdim=True)
        )
        common = alike.cumprod(1).sum(1)
        mask = prefix_mask(lengths.amax(1) - common)
        first = rows.starts + common.repeat_interleave(2)
        return (first[:, None] + torch.arange(mask.shape[1])).minimum(rows.ends[:, None]), mask


@dataclass(frozen=True)
class Prompts:
    """What reinforcement learning starts from."""

    sequences: Sequences
    prompts: list[Prompt]  # [B] as the data gave them
    columns: list[Mapping[str, Any]]  # [B] each row's fields, for the reward function

    def __getitem__(self, rows: Sequence[int]) -> Self:
        prompts, columns = [self.prompts[x] for x in rows], [self.columns[x] for x in rows]
        return type(self)(self.sequences[rows], prompts, columns)

    def repeated(self, times: int) -> Self:
        """Each prompt `times` in a row."""
        return self[[row for row in range(len(self.prompts)) for _ in range(times)]]


@dataclass(frozen=True)
class Rollout:
    """Prompts with the responses that were sampled for them."""

    prompts: Prompts
    sequences: Sequences  # prompt and response, with the ids exactly as sampled
    responses: list[str]  # [B] decoded, without the stop token
    finished: Tensor  # [B] False where the token limit ended the response
    logprobs: Tensor  # [B, R] as the sampler saw them


@dataclass(frozen=True)
class Experience:
    """A rollout with what the losses of RL compare against. Tensors are [B, R]."""

    sequences: Sequences
    mask: Tensor
    logprobs: Tensor  # of the policy before the update
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None  # None in a run without a reference
    advantages: Tensor
    weights: Tensor  # of each token in the policy's loss; all 1 for a mean over tokens
    values: Tensor | None = None  # these two for a critic's loss
    returns: Tensor | None = None

    def __getitem__(self, rows: Sequence[int]) -> Self:
        sequences = self.sequences[rows]
        width = sequences.mask.shape[1]
        return self._with(sequences, lambda x: x[list(rows), :width])

    def to(self, device: torch.device) -> Self:
        return self._with(self.sequences, lambda x: x.to(device))

    @property
    def sizes(self) -> list[int]:
        return self.sequences.sizes

    @property
    def count(self) -> int:
        return self.sequences.count

    @property
    def origins(self) -> Sequence[str]:
        return self.sequences.origins

    def _with(self, sequences: Sequences, change: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: change(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, sequences=sequences, **tensors)


def prefix_mask(lengths: Tensor) -> Tensor:
    """[B, longest] True for the first `lengths[row]` columns of each row."""
    return torch.arange(max(lengths.tolist(), default=0)) < lengths[:, None]


def join_rows(parts: Iterable[tuple[Sequence[int], Tensor]]) -> Tensor:
    """Put results for subsets of rows back in row order, padding with zeros to the widest."""
    by_row = {row: x for rows, tensor in parts for row, x in zip(rows, tensor, strict=True)}
    ordered = [by_row[row] for row in range(len(by_row))]
    if ordered[0].dim() == 0:
        return torch.stack(ordered)
    return torch.nn.utils.rnn.pad_sequence(ordered, batch_first=True)
