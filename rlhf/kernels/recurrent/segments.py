"""Runs of tokens, each of which starts a row or continues another run."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlhf.precision.dtypes import to_device

_T = TypeVar("_T")


class Segments:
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
        self._derived: dict[tuple[Any, ...], Any] = {}

    def derive(self, make: Callable[..., _T], *args: Any) -> _T:
        """`make(self, *args)`, computed once for all layers."""
        if (key := (make, *args)) not in self._derived:
            self._derived[key] = make(self, *args)
        return self._derived[key]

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

    @cached_property
    def levels(self) -> list[list[int]]:
        """The roots, then their children, and so on."""
        children: dict[int, list[int]] = {}
        for segment, parent in enumerate(self.parents):
            children.setdefault(parent, []).append(segment)
        levels = [self.roots]
        while below := [child for x in levels[-1] for child in children.get(x, ())]:
            levels.append(below)
        return levels


class Waves:
    """Segments cut into chunks. A wave has the chunks that continue those of the wave before.

    Its chunks are padded to one width, by repeating their last tokens. All waves' places, end to
    end, go by chunk, then by head, then by token.

    Attributes:
        sizes: The number of places in each wave.
        widths: The width of each wave.
        tokens, heads: [places] what lies at each place.
        is_real: [places] False for padding.
        places: [tokens × heads] the place of each.
        sources: For each wave, which chunk of the wave before each of its chunks continues. In the
            first wave, which root. None if that is all of them, in order.
        ends: For each wave, the chunks that end a segment.
        order: [S] where each segment's end is among those chunks.
    """

    def __init__(self, segments: Segments, size: int, heads: int, multiple: int) -> None:
        """A chunk has at most `size` tokens, and a width is a `multiple`."""
        waves, last = _cut(segments, size)
        self.widths, self.sources = list[int](), list[Tensor | None]()
        parts, before = [], len(segments.roots)
        for wave in waves:
            starts, lengths, sources = np.array(wave).T[..., None, None]
            offsets = np.arange(lengths.max() + -lengths.max() % multiple)
            tokens = starts + np.minimum(offsets, lengths - 1)
            columns = np.broadcast_arrays(tokens, np.arange(heads)[:, None], offsets < lengths)
            parts.append(np.stack(columns).reshape(3, -1))
            is_same = np.array_equal(sources.ravel(), np.arange(before))
            self.sources.append(None if is_same else segments.place(sources.ravel()))
            self.widths.append(len(offsets))
            before = len(wave)
        self.sizes = [part.shape[1] for part in parts]
        tokens, own_heads, is_real = np.concatenate(parts, 1)
        real, places = np.flatnonzero(is_real), np.empty(segments.starts[-1] * heads, np.int64)
        places[(tokens * heads + own_heads)[real]] = real
        self.tokens, self.heads, self.places = map(segments.place, (tokens, own_heads, places))
        self.is_real = segments.place(is_real).bool()
        by_end, ends = sorted(last, key=last.__getitem__), [list[int]() for _ in waves]
        for wave_number, chunk in sorted(last.values()):
            ends[wave_number].append(chunk)
        self.ends = segments.place([x for own in ends for x in own]).split(list(map(len, ends)))
        self.order = segments.place(np.argsort(by_end))

    def split(self, x: Tensor, zeros: bool = False) -> list[Tensor]:
        """From [tokens, heads or fewer, D] to [chunks × heads, width, D] for each wave.

        With `zeros`, the padding is 0.
        """
        repeats = len(self.places) // x.shape[:2].numel()
        index = self.tokens * x.shape[1] + self.heads // repeats
        whole = x.flatten(0, 1).index_select(0, index)
        parts = (whole.where(self.is_real[:, None], 0) if zeros else whole).split(self.sizes)
        return [part.unflatten(0, (-1, n)) for part, n in zip(parts, self.widths, strict=True)]


def _cut(
    segments: Segments, size: int
) -> tuple[list[list[tuple[int, int, int]]], dict[int, tuple[int, int]]]:
    """Each wave's chunks (start, length, source), and each segment's last wave and chunk."""
    waves: list[list[tuple[int, int, int]]] = []
    last: dict[int, tuple[int, int]] = {}
    roots = {segment: number for number, segment in enumerate(segments.roots)}
    for segment in (x for level in segments.levels for x in level):
        parent, end = segments.parents[segment], segments.starts[segment + 1]
        wave, chunk = last[parent] if parent >= 0 else (-1, roots[segment])
        for start, stop in pairwise([*range(segments.starts[segment], end, size), end]):
            wave += 1
            if wave == len(waves):
                waves.append([])
            waves[wave].append((start, stop - start, chunk))
            chunk = len(waves[wave]) - 1
        last[segment] = wave, chunk
    return waves, last
