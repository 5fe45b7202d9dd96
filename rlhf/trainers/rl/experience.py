"""A rollout with the numbers that the losses of RL need, whole and in micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.batch import PrefixTree, Sequences
from rlhf.precision.dtypes import to_device


@dataclass(frozen=True)
class Experience:
    """What training needs of a rollout. Tensors are flat, [N]: one number per response token."""

    sequences: Sequences
    sampler_logprobs: Tensor  # as the sampler reported them while it drew the tokens
    lags: Tensor  # the optimizer steps since each token was sampled
    # The denominator of PPO's ratio. None if the training pass's own log-probs are used.
    old_logprobs: Tensor | None
    reference_logprobs: Tensor | None  # None in a run without a reference model
    advantages: Tensor | None = None  # None until the method has computed them
    values: Tensor | None = None  # the critic's estimates before training, if there is a critic
    returns: Tensor | None = None  # the targets that the critic is trained towards
    old_from_sampler: bool = False  # and not from a pass before training
    episode_of_row: Sequence[int] = ()  # see `Rollout`


@dataclass(frozen=True, kw_only=True)
class PaddedExperience(Experience):
    """One micro-batch of an `Experience`, on the device. The tensors are [B, R]."""

    mask: Tensor  # True for a response token, and False for padding
    weights: Tensor  # [B, 1] the weight of each episode's tokens in the policy's loss

    @property
    def count(self) -> int:
        return self.sequences.count


@dataclass(frozen=True)
class ExperienceRows:
    """Some rows of an `Experience`, as an engine's `Batch`. Nothing is copied until `to`."""

    experience: Experience
    rows: list[int]
    weights: Tensor  # one for each of `rows`
    skipped: frozenset[int] = frozenset()  # episodes that are counted, but not run

    def __getitem__(self, rows: Sequence[int]) -> "ExperienceRows":
        return replace(self, rows=[self.rows[x] for x in rows], weights=self.weights[list(rows)])

    def to(self, device: torch.device) -> PaddedExperience:
        whole = self.experience.sequences
        sequences = whole[self.rows]

        def padded(flat: Any) -> Any:
            if not isinstance(flat, Tensor):
                return flat
            by_row = [flat[whole.response_slices[row]] for row in self.rows]
            return to_device(pad_sequence(by_row, batch_first=True), device)

        tensors = {k: padded(x) for k, x in vars(self.experience).items() if k != "sequences"}
        mask, weights = (to_device(x, device) for x in (sequences.mask, self.weights[:, None]))
        return PaddedExperience(sequences, **tensors, mask=mask, weights=weights)

    def tree(self, is_packed: bool) -> PrefixTree:
        places = {row: place for place, row in enumerate(self.rows) if row not in self.skipped}
        tree = self.experience.sequences.tree(is_packed, list(places))
        return replace(tree, rows=[places[row] for row in tree.rows])

    @property
    def sizes(self) -> list[int]:
        return self.experience.sequences.lengths[self.rows].tolist()

    @property
    def count(self) -> int:
        return int(self.experience.sequences.response_lengths[self.rows].sum())

    @property
    def origins(self) -> list[str]:
        return [self.experience.sequences.origins[row] for row in self.rows]


@dataclass(frozen=True)
class Minibatches:
    """Which rows each optimizer step trains on. Iterating gives those of all epochs in turn."""

    epochs: list[list[list[int]]]
    skipped: frozenset[int] = frozenset()  # rows that no pass runs

    @classmethod
    def shuffled(
        cls, episodes: list[list[int]], epochs: int, count: int, seed: Sequence[int]
    ) -> "Minibatches":
        """`count` in each epoch, or one for each of fewer `episodes`, which list their rows."""
        size = len(episodes)
        orders = [np.random.default_rng([*seed, x]).permutation(size) for x in range(epochs)]
        splits = [np.array_split(order, min(count, size)) for order in orders]
        return cls([[[row for x in part for row in episodes[x]] for part in y] for y in splits])

    def skipping(self, rows: Iterable[int]) -> "Minibatches":
        """Each minibatch still runs one, since the optimizer steps on a gradient of 0 too."""
        skipped = set(rows)
        for own in self:
            if skipped.issuperset(own):
                skipped.remove(own[0])
        return replace(self, skipped=frozenset(skipped))

    def __iter__(self) -> Iterator[list[int]]:
        return (rows for epoch in self.epochs for rows in epoch)

    def __len__(self) -> int:
        return sum(map(len, self.epochs))

    @property
    def first_epoch(self) -> list[list[int]]:
        """The minibatches in which old log-probs, reference log-probs and values are computed.

        Rounding depends on a batch's shape. With the shapes of the first optimizer step, that
        step's ratio is exactly 1 and a run's first logged KL exactly 0, even in 16 bits.
        """
        return [[row for row in rows if row not in self.skipped] for rows in self.epochs[0]]
