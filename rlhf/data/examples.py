"""Tokenized rows, ready to be batched."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlhf.batch import Pairs, Prompts, Sequences


@dataclass(frozen=True)
class Examples:
    store: Any  # a memory-mapped datasets.Dataset
    index: np.ndarray  # which of its rows these are; a row may repeat
    columns: set[str]  # the fields that the source's rows had

    def __len__(self) -> int:
        return len(self.index)

    def sequences(self, rows: Sequence[int]) -> Sequences:
        batch = self._read(rows)
        return Sequences.of(batch["ids"], batch["response"], batch["origin"])

    def pairs(self, rows: Sequence[int]) -> Pairs:
        batch = self._read(rows)
        sides = [
            side for pair in zip(batch["ids"], batch["rejected"], strict=True) for side in pair
        ]
        return Pairs(Sequences.of(sides, origins=[x for x in batch["origin"] for _ in range(2)]))

    def prompts(self, rows: Sequence[int]) -> Prompts:
        batch = self._read(rows)
        prompts, fields = (list(map(json.loads, batch[name])) for name in ("prompt", "fields"))
        return Prompts(Sequences.of(batch["ids"], origins=batch["origin"]), prompts, fields)

    def _read(self, rows: Sequence[int]) -> dict[str, list[Any]]:
        return self.store[self.index[list(rows)].tolist()]
