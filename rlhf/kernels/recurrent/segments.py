"""Runs of tokens, each of which starts a row or continues another run."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlhf.kernels.shared import SharedByLayers
from rlhf.precision.dtypes import to_device


class Segments(SharedByLayers):
    """S runs of at least one token, which lie end to end.

    Attributes:
        parents: For each, the segment whose final state it starts from, or -1 for a root.
        starts: [S + 1] where each starts, and where the last one ends.
    """

    def __init__(
        self, lengths: Sequence[int], device: torch.device, parents: Sequence[int] | None = None
    ) -> None:
        self.lengths, self.device = list(lengths), device
        self.parents = [-1] * len(lengths) if parents is None else list(parents)
        self.starts = [0, *accumulate(lengths)]
        self.roots = [segment for segment, parent in enumerate(self.parents) if parent < 0]

    @classmethod
    def of_tree(cls, previous: np.ndarray, device: torch.device, ends: Sequence[int] = ()) -> Self:
        """Cut tokens at every fork, and after the tokens `ends`.

        `previous` [tokens] is the index of the one before, or -1.
        """
        follows = (previous == np.arange(len(previous)) - 1) & (previous >= 0)
        starts = np.union1d(np.flatnonzero(~follows), previous[~follows] + 1)
        starts = np.union1d(starts, np.array(ends, dtype=np.int64) + 1)
        starts = starts[starts < len(previous)]
        parents = np.searchsorted(starts, previous[starts], side="right") - 1
        return cls(np.diff(starts, append=len(previous)).tolist(), device, parents.tolist())

    def place(self, index: Sequence[int] | np.ndarray) -> Tensor:
        return to_device(torch.as_tensor(index, dtype=torch.long), self.device)

    def parents_first(self) -> list[int]:
        """All segments, in an order in which each comes after its parent."""
        children: dict[int, list[int]] = {}
        for segment, parent in enumerate(self.parents):
            children.setdefault(parent, []).append(segment)
        order = list(self.roots)
        for segment in order:
            order.extend(children.get(segment, ()))
        return order


class Waves:
    """Segments cut into chunks. A wave has the chunks that continue those of the wave before.

    Attributes:
        tokens: For each wave, [chunks] the index of each chunk's first token, and its length.
        sources: For each wave, [chunks] the place in the wave before of the chunk that each
            continues. In the first wave, its place among the roots.
        ends: For each wave, the places of the chunks that end a segment.
        order: [S] each segment's place among those chunks.
    """

    def __init__(self, segments: Segments, size: int) -> None:
        waves: list[list[tuple[int, int, int]]] = []
        last: dict[int, tuple[int, int]] = {}  # the wave and place of each segment's last chunk
        roots = {segment: place for place, segment in enumerate(segments.roots)}
        for segment in segments.parents_first():
            parent, end = segments.parents[segment], segments.starts[segment + 1]
            wave, place = last[parent] if parent >= 0 else (-1, roots[segment])
            for start, stop in pairwise([*range(segments.starts[segment], end, size), end]):
                wave += 1
                if wave == len(waves):
                    waves.append([])
                waves[wave].append((start, stop - start, place))
                place = len(waves[wave]) - 1
            last[segment] = wave, place
        tables = [np.array(wave).T for wave in waves]
        self.tokens, self.sources = [x[:2] for x in tables], [x[2] for x in tables]
        self.ends: list[list[int]] = [[] for _ in waves]
        by_end = sorted(last, key=last.__getitem__)
        for segment in by_end:
            self.ends[last[segment][0]].append(last[segment][1])
        self.order = np.argsort(by_end)
