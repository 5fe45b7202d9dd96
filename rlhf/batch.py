"""The batches that pass between data, models and trainers.

Shapes: there are B rows with T tokens in all, of which N are response tokens, the ones that are
trained on. Ids are flat, [T], and stay on the CPU. Numbers that belong to response tokens are flat
too, [N]. Only inside a micro-batch are they padded to [B, R], where R is the longest response.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from rlhf.precision.dtypes import to_device

if TYPE_CHECKING:
    from rlhf.engine.groups import Group

Messages = list[dict[str, Any]]
Prompt = str | Messages


@dataclass(frozen=True)
class PrefixTree:
    """Rows in the order of a depth-first walk, in which all rows with one prefix are neighbours.

    Attributes:
        rows: Their numbers in the batch.
        sizes: The tokens of each.
        shared: How many of those are a prefix of the row before it, and so of any earlier row.
    """

    rows: list[int]
    sizes: list[int]
    shared: list[int]

    @classmethod
    def of(cls, ids: Mapping[int, np.ndarray]) -> Self:
        """From each row's tokens, by its number."""
        rows = sorted(ids, key=lambda row: ids[row].tobytes())
        shared = [common_prefix_length(ids[before], ids[row]) for before, row in pairwise(rows)]
        return cls(rows, [len(ids[row]) for row in rows], [0, *shared])

    @classmethod
    def unshared(cls, sizes: Mapping[int, int]) -> Self:
        """For a model that computes every row whole. The longest come first."""
        rows = sorted(sizes, key=lambda row: -sizes[row])
        return cls(rows, [sizes[row] for row in rows], [0] * len(rows))

    def common(self, first: int, second: int) -> int:
        """The length of the prefix that the rows at these two places in the walk share."""
        return min(self.shared[min(first, second) + 1 : max(first, second) + 1])


class Batch(Protocol):
    """What an engine needs in order to split a step over ranks and micro-batches."""

    def __getitem__(self, rows: Sequence[int]) -> Self: ...

    def to(self, device: torch.device) -> Any:
        """These rows as the micro-batch that a loss function is given."""

    def tree(self, is_packed: bool) -> PrefixTree:
        """The rows to run, which only a packed model can share prefixes between.

        It may leave out rows whose loss and gradient are known to be 0. They stay in `count`.
        """

    @property
    def sizes(self) -> list[int]:
        """The tokens in each row."""

    @property
    def count(self) -> int:
        """How many things the loss is a mean over: response tokens, rows or pairs."""

    @property
    def origins(self) -> Sequence[str]:
        """Where each row came from."""


@dataclass(frozen=True)
class Sequences:
    """Rows of tokens, without padding.

    Only this class knows that a token is predicted from the position before it: see `predictors`.

    Attributes:
        ids: [T]
        lengths: [B]
        response_mask: [T] True for a token that is trained on. A row's first token never is. There
            may be gaps, as between the assistant's turns of a conversation.
        origins: [B] where each row came from. Error messages cite it.
        num_candidates: [N] how many tokens top-k or top-p left to draw each response token from.
        group: Of a micro-batch under sequence parallelism: the ranks that run it together.
    """

    ids: Tensor
    lengths: Tensor
    response_mask: Tensor
    origins: tuple[str, ...]
    num_candidates: Tensor | None = None
    group: "Group | None" = None

    @classmethod
    def of(
        cls,
        ids: Sequence[Sequence[int]],
        response_mask: Sequence[Sequence[bool]] | None = None,
        origins: Iterable[str] | None = None,
    ) -> Self:
        """From a list for each row. Without `response_mask`, no token is trained on."""
        flat = _joined(ids, np.int64)
        mask = torch.zeros(len(flat), dtype=torch.bool)
        if response_mask is not None:
            mask = _joined(response_mask, np.bool_)
        lengths = torch.tensor([len(row) for row in ids], dtype=torch.long)
        return cls(flat, lengths, mask, tuple(origins or (f"row {x + 1}" for x in range(len(ids)))))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Sequence[int]) -> Self:
        counts = self.num_candidates
        return type(self)(
            _select(self.ids, self.token_slices, rows),
            torch.from_numpy(self.lengths.numpy()[list(rows)]),
            _select(self.response_mask, self.token_slices, rows),
            tuple(self.origins[row] for row in rows),
            None if counts is None else _select(counts, self.response_slices, rows),
        )

    def to(self, device: torch.device) -> Self:
        """A model moves the ids itself, once it has packed them."""
        return self

    def tree(self, is_packed: bool, rows: Sequence[int] | None = None) -> PrefixTree:
        """Of `rows`, or of all."""
        ids, slices = self.ids.numpy(), self.token_slices
        by_row = {row: ids[slices[row]] for row in (range(len(self)) if rows is None else rows)}
        if is_packed:
            return PrefixTree.of(by_row)
        return PrefixTree.unshared({row: len(x) for row, x in by_row.items()})

    def without_prompts(self) -> Self:
        """Stand-ins that cost little: each row's response tokens, after one that is made up."""
        ids, kept = self.ids.clone(), self.response_mask.clone()
        ids[self.starts] = torch.arange(len(self)) % 2  # the sides of a pair have to differ
        kept[self.starts] = True
        lengths = self.response_lengths + 1
        return type(self)(ids[kept], lengths, self.response_mask[kept], self.origins)

    def tolist(self) -> list[list[int]]:
        return [row.tolist() for row in self.ids.split(self.sizes)]

    @property
    def sizes(self) -> list[int]:
        return self.lengths.tolist()

    @property
    def count(self) -> int:
        """N, the number of response tokens in all rows."""
        return int(self.response_lengths.sum())

    @cached_property
    def starts(self) -> Tensor:
        """[B] the index in `ids` of each row's first token."""
        return self.lengths.cumsum(0) - self.lengths

    @property
    def ends(self) -> Tensor:
        """[B] the index in `ids` of each row's last token."""
        return last_indices(self.lengths)

    @property
    def positions(self) -> Tensor:
        """[T] the position of each token in its row."""
        return torch.arange(len(self.ids)) - self.starts.repeat_interleave(self.lengths)

    @property
    def targets(self) -> Tensor:
        """[N] the response tokens."""
        return self.ids[self.response_mask]

    @property
    def predictors(self) -> Tensor:
        """[N] the index in `ids` of the token before each response token, which predicts it."""
        return self.response_mask.nonzero().squeeze(1) - 1

    @cached_property
    def response_lengths(self) -> Tensor:
        """[B] the response tokens in each row."""
        mask = self.response_mask.numpy()
        return torch.tensor(
            [np.count_nonzero(mask[x]) for x in self.token_slices], dtype=torch.long
        )

    @cached_property
    def response_slices(self) -> list[slice]:
        """Where each row's numbers are in a flat [N] tensor."""
        return slices_of(self.response_lengths)

    @cached_property
    def mask(self) -> Tensor:
        """[B, R] for padded numbers: True where a row has a response token."""
        return prefix_mask(self.response_lengths)

    def pad(self, values: Tensor) -> Tensor:
        """[N] to [B, R], with zeros after each response."""
        index = to_device(self._padded_index, values.device)
        return (
            values.new_zeros(self.mask.numel()).index_copy(0, index, values).view(self.mask.shape)
        )

    @cached_property
    def _padded_index(self) -> Tensor:
        return self.mask.flatten().nonzero().squeeze(1)

    @cached_property
    def token_slices(self) -> list[slice]:
        """Where each row's tokens are in `ids`."""
        return slices_of(self.lengths)


@dataclass(frozen=True)
class Labelled:
    """Rows with the numbers that a model should give them."""

    sequences: Sequences
    labels: Tensor  # [B, outputs]

    def __getitem__(self, rows: Sequence[int]) -> Self:
        return type(self)(self.sequences[rows], self.labels[list(rows)])

    def to(self, device: torch.device) -> Self:
        return replace(self, labels=to_device(self.labels, device))

    def tree(self, is_packed: bool) -> PrefixTree:
        return self.sequences.tree(is_packed)

    @property
    def sizes(self) -> list[int]:
        return self.sequences.sizes

    @property
    def count(self) -> int:
        return len(self.sequences)

    @property
    def origins(self) -> Sequence[str]:
        return self.sequences.origins


class Pairs(Labelled):
    """Preferences, as 2B rows: chosen, rejected, chosen, ... A pair always shares a micro-batch.

    A row's label is a margin (reward), +1 if unsafe and -1 if safe (cost), or a margin and
    reference log-probs (DPO).
    """

    def __getitem__(self, rows: Sequence[int]) -> Self:
        return super().__getitem__([2 * row + side for row in rows for side in (0, 1)])

    def tree(self, is_packed: bool) -> PrefixTree:
        """A pair stands where its chosen side does, and has the tokens that the other side adds."""
        if not is_packed:
            return PrefixTree.unshared(dict(enumerate(self.sizes)))
        ids = [self.sequences.ids.numpy()[x] for x in self.sequences.token_slices]
        chosen, sizes = PrefixTree.of(dict(enumerate(ids[::2]))), self.sizes
        prompts = list(map(common_prefix_length, ids[::2], ids[1::2]))
        return replace(chosen, sizes=[sizes[row] - prompts[row] for row in chosen.rows])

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
        """The tokens from where a pair's sides first differ to the end of its longer side.

        Returns:
            Their indices in `sequences.ids` [2B, W], and a mask [B, W]. The shorter side of a pair
            repeats its last token.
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
    columns: list[Mapping[str, Any]]  # [B] each row's fields, for reward functions
    rows: list[int]  # [B] see `Episode.row`
    sources: list[str]  # [B] the name of each row's source

    def __len__(self) -> int:
        return len(self.prompts)


def last_indices(lengths: Tensor) -> Tensor:
    """[B] where each row ends in a flat tensor whose rows have these `lengths`."""
    return lengths.cumsum(0) - 1


def sum_by_row(values: Tensor, lengths: Tensor) -> Tensor:
    """[B] the sum of each row of the flat `values`, on the CPU. It is added up in fp64."""
    numbers = values.numpy()
    sums = [numbers[row].sum(dtype=np.float64) for row in slices_of(lengths)]
    return torch.tensor(sums, dtype=values.dtype)


def prefix_mask(lengths: Tensor) -> Tensor:
    """[B, longest] True for the first `lengths[row]` columns of each row."""
    counts = lengths.numpy()
    return torch.from_numpy(np.arange(counts.max(initial=0)) < counts[:, None])


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    width = min(len(first), len(second))
    differs = first[:width] != second[:width]
    return int(differs.argmax()) if differs.any() else width


def join_rows(parts: Iterable[tuple[Sequence[int], Tensor]]) -> Tensor:
    """Put results back in row order. Each part has some rows' numbers, and their results."""
    by_row = {row: x for rows, results in parts for row, x in zip(rows, results, strict=True)}
    return torch.stack([by_row[row] for row in range(len(by_row))])


def _joined(rows: Iterable[Iterable[Any]], dtype: type) -> Tensor:
    return torch.from_numpy(np.fromiter(chain.from_iterable(rows), dtype))


def slices_of(lengths: Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(lengths.tolist(), initial=0))]


def _select(flat: Tensor, slices: list[slice], rows: Sequence[int]) -> Tensor:
    numbers = flat.numpy()  # slicing is several times faster in numpy
    return torch.from_numpy(np.concatenate([numbers[:0], *(numbers[slices[row]] for row in rows)]))


def lengthened(x: Tensor, length: int) -> Tensor:
    """With zeros appended along the first dimension, or `x` itself if it has that length."""
    missing = length - len(x)
    return torch.cat([x, x.new_zeros((missing, *x.shape[1:]))]) if missing else x
