"""What attention is told: how it scores, and which tokens belong to which row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.kernels.shared import SharedByLayers
from rlhf.precision.dtypes import at_least_fp32, to_device

KEY_ALIGNMENT = 128  # a piece's keys start at a multiple of this in their row, as exact sums need
_SECTION_KEYS = 1.5  # a section's keys, as a multiple of its tree's distinct tokens


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer scores a query against a key."""

    scale: float
    window: int | None = None  # tokens that a query sees, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, whose value is 0


class RowLengths(SharedByLayers):
    """The lengths of B rows that lie end to end."""

    keeps_biases = True  # of padded attention, for all layers. Each has queries × keys numbers

    def __init__(
        self, lengths: Tensor, device: torch.device, query_lengths: Tensor | None = None
    ) -> None:
        """With `query_lengths` [B], only that many last tokens of a row are queries: at least 1."""
        self.lengths, self.device = lengths, device
        self.query_lengths = lengths if query_lengths is None else query_lengths
        self.longest, self.most_queries = int(lengths.max()), int(self.query_lengths.max())

    @cached_property
    def cumulative(self) -> Tensor:
        """[B + 1] where each row starts, and where the last one ends."""
        return to_device(pad(self.lengths.cumsum(0), (1, 0)).int(), self.device)

    @cached_property
    def cumulative_queries(self) -> Tensor:
        """[B + 1] the same bounds among the queries."""
        return to_device(pad(self.query_lengths.cumsum(0), (1, 0)).int(), self.device)


class Section(NamedTuple):
    """Some consecutive rows of a `RowTree`."""

    rows: RowLengths
    queries: slice
    key_index: Tensor  # on the device: the rows' keys, end to end

    def select(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return q[self.queries], select_tokens(k, self.key_index), select_tokens(v, self.key_index)


def select_tokens(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`. If a token is selected many times, its gradients are added up in fp32."""
    is_traced = x.requires_grad and torch.is_grad_enabled()
    return (x.to(at_least_fp32(x.dtype)) if is_traced else x).index_select(0, index).to(x.dtype)


class RowTree(SharedByLayers):
    """B rows that share prefixes, among tokens that are each there once."""

    def __init__(
        self, paths: Sequence[np.ndarray], queries: Sequence[int], device: torch.device
    ) -> None:
        """`paths` index each row's tokens. Its last `queries` are its own, and lie end to end."""
        self.paths, self.queries, self.device = paths, queries, device

    def sections(self, window: int | None) -> list[Section]:
        """A kernel wants each row's keys side by side, so they are copied, a section at a time."""
        paths, queries = list(self.paths), self.queries
        if window:  # keys that no query sees are left out
            for row, path in enumerate(paths):
                unseen = max(len(path) - queries[row] + 1 - window, 0)
                paths[row] = path[unseen - unseen % KEY_ALIGNMENT :]
        starts, keys, most = [0], 0, _SECTION_KEYS * sum(queries)
        for row, path in enumerate(paths):
            keys += len(path)
            if keys > most:
                starts.append(row)
                keys = len(path)
        first_queries, sections = np.cumsum([0, *queries]).tolist(), list[Section]()
        for start, end in pairwise([*starts, len(paths)]):
            lengths = torch.tensor(list(map(len, paths[start:end])))
            rows = RowLengths(lengths, self.device, torch.tensor(queries[start:end]))
            rows.keeps_biases = not sections
            index = to_device(torch.from_numpy(np.concatenate(paths[start:end])), self.device)
            sections.append(Section(rows, slice(first_queries[start], first_queries[end]), index))
        return sections


class Spans:
    """Runs of tokens that also see the later tokens of their run, as an image's do in Gemma 3."""

    def __init__(self, rows: RowLengths | RowTree, is_in_span: np.ndarray) -> None:
        """`is_in_span` has a bool for each query. A span ends, at the latest, with its row."""
        if isinstance(rows, RowTree):
            paths, queries = rows.paths, rows.queries
        else:
            ends = np.cumsum(rows.lengths.tolist())
            paths, queries = np.split(np.arange(ends[-1]), ends[:-1]), rows.query_lengths.tolist()
        self.sections: list[Section] = []  # one for each span
        for path, (first, last) in zip(paths, pairwise(np.cumsum([0, *queries])), strict=True):
            edges = np.diff(is_in_span[first:last], prepend=False, append=False).nonzero()[0]
            for start, end in (first + edges).reshape(-1, 2).tolist():
                keys = torch.from_numpy(path[: len(path) - (last - end)])
                length, count = torch.tensor([[len(keys)], [end - start]])
                own = RowLengths(length, rows.device, count)
                self.sections.append(Section(own, slice(start, end), to_device(keys, rows.device)))
        self.queries = to_device(torch.from_numpy(is_in_span.nonzero()[0]), rows.device)


class BlockTables(SharedByLayers):
    """Where B rows lie in a paged cache."""

    def __init__(self, blocks: Tensor, lengths: Tensor, block_size: int) -> None:
        """`blocks` [B, W] lists each row's blocks, and `lengths` [B] counts its tokens."""
        self.blocks, self.lengths, self.block_size = blocks, lengths, block_size

    @cached_property
    def last_slots(self) -> tuple[Tensor, Tensor]:
        """The block [B] of each row's last token, and the token's offset [B] in it."""
        last = self.lengths - 1
        return self.blocks.gather(1, last[:, None] // self.block_size)[:, 0], last % self.block_size
