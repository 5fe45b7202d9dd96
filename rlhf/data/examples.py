"""Tokenized rows, ready to be batched."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import torch

from rlhf.batch import Labelled, Pairs, Prompts, Sequences
from rlhf.data.comparisons import Comparison
from rlhf.data.slices import Slices
from rlhf.data.stored import restore


@dataclass(frozen=True)
class Examples:
    """The training or the held-out examples of a run.

    The methods that take `rows`, which are B positions in this set, read them into a batch.

    Attributes:
        store: A memory-mapped table with the tokenized rows of all sources.
        index: For each example, its row in `store`. A row may appear several times.
        columns_by_source: For each source in `store`, the names of the fields that its rows had.
        files: The names of the cache's files, which are hashes of what they depend on.
    """

    store: pa.Table
    index: np.ndarray
    columns_by_source: dict[str, set[str]]
    files: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.index)

    def sequences(self, rows: Sequence[int]) -> Sequences:
        """B sequences with their trained tokens marked, for SFT and KTO."""
        batch = self._read(rows)
        return Sequences.of(batch["ids"], batch["response"], batch["origin"])

    def pairs(self, rows: Sequence[int]) -> Pairs:
        """B preference pairs, as 2B sequences: chosen, rejected, chosen, rejected and so on."""
        batch = self._read(rows)

        def interleave(chosen: str, rejected: str) -> list[Any]:
            return [x for pair in zip(batch[chosen], batch[rejected], strict=True) for x in pair]

        ids, origins = interleave("ids", "rejected"), interleave("origin", "origin")
        masks = interleave("response", "rejected_response")  # empty for a reward model
        sides = Sequences.of(ids, masks if any(masks) else None, origins)
        return Pairs(sides, torch.tensor(batch["labels"]).flatten())

    def labelled(self, rows: Sequence[int]) -> Labelled:
        """B sequences with their regression targets, [B, outputs]."""
        batch = self._read(rows)
        return Labelled(
            Sequences.of(batch["ids"], origins=batch["origin"]), torch.tensor(batch["labels"])
        )

    @property
    def columns(self) -> set[str]:
        """The names of the fields that any source's rows had."""
        return {name for names in self.columns_by_source.values() for name in names}

    @property
    def sources(self) -> list[str]:
        """The name of each example's source."""
        return self.store.column("source").take(self.index).to_pylist()

    @cached_property
    def slices(self) -> Slices:
        return Slices(self.store.select(["source", "subset"]).take(self.index))

    @property
    def comparisons(self) -> list[Comparison]:
        """For a reward or cost model: each pair as text."""
        batch = self._read(range(len(self)))
        lines = zip(*(batch[x] for x in ("comparison", "origin", "source", "subset")), strict=True)
        return [Comparison(*json.loads(text), *place) for text, *place in lines]

    @property
    def origins(self) -> list[str]:
        """Where each example came from, such as its file and line."""
        return self.store.column("origin").take(self.index).to_pylist()

    @cached_property
    def verdicts(self) -> torch.Tensor:
        """For responses that are labelled good or bad: whether each example is good."""
        labels = pyarrow.compute.list_flatten(self.store.column("labels")).to_numpy()
        return torch.from_numpy(labels[self.index] > 0)

    @property
    def prompt_hashes(self) -> np.ndarray:
        """A number for each example, which is equal where the prompts are."""
        return self.store.column("group").to_numpy()[self.index]

    @property
    def longest(self) -> int:
        """The number of tokens in the longest example. A pair's two sides are added together."""
        sides = self.store.select(["ids", "rejected"]).columns
        lengths = [pyarrow.compute.list_value_length(x).fill_null(0).to_numpy() for x in sides]
        return int(np.sum(lengths, 0)[self.index].max())

    @property
    def outputs(self) -> int:
        """How many numbers a row's target has."""
        return len(self._read([0])["labels"][0])

    @property
    def identity(self) -> str:
        """A hash that changes whenever an example's tokens do."""
        return hashlib.sha256(repr(self.files).encode() + self.index.tobytes()).hexdigest()

    def prompts(self, rows: Sequence[int]) -> Prompts:
        """B prompts for sampling, each with its ids, its text or messages, and its columns."""
        batch = self._read(rows)
        prompts = list(map(json.loads, batch["prompt"]))
        fields = list(map(restore, batch["fields"]))
        sequences = Sequences.of(batch["ids"], origins=batch["origin"])
        return Prompts(sequences, prompts, fields, batch["row"], batch["source"])

    def _read(self, rows: Sequence[int]) -> dict[str, list[Any]]:
        """Arrow's own `take` would first join the whole table's chunks in memory.

        Restoring the rows' images makes them known to their ids and marks.
        """
        chunks, starts = self._chunks
        stored = self.index[list(rows)]
        places = zip(stored, np.searchsorted(starts, stored, "right") - 1, strict=True)
        parts = [chunks[chunk].slice(row - starts[chunk], 1) for row, chunk in places]
        batch = pa.Table.from_batches(parts, self.store.schema).to_pydict()
        for text in filter(None, batch["images"]):
            restore(text)
        return batch

    @cached_property
    def _chunks(self) -> tuple[list[pa.RecordBatch], np.ndarray]:
        """The store's chunks, and the row at which each starts."""
        chunks = self.store.to_batches()
        return chunks, np.cumsum([0, *map(len, chunks)])
