"""The `AttentionLayout`s of sampling, which read and write the cache: prefill and decoding."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.batch import common_prefix_length
from rlhf.images.table import is_image
from rlhf.kernels.backend import AttentionSpec, Backend, BlockTables, Recurrence, RowLengths, Spans
from rlhf.kernels.recurrent.segments import Segments
from rlhf.precision.dtypes import to_device
from rlhf.sampler.cache import NO_STATE, SCRATCH_BLOCK, PagedCache, StateAt


class PrefillRow(NamedTuple):
    ids: np.ndarray
    blocks: list[int]
    num_cached: int = 0  # the blocks already hold this many of the first tokens, but not the last
    initial_state: StateAt = NO_STATE  # of at most `num_cached` tokens
    kept_states: Sequence[StateAt] = ()  # to be written. Empty if the model has no recurrent layer

    @property
    def first(self) -> int:
        """Its first token to compute, unless another row of the pass does that."""
        return self.initial_state.length if self.kept_states else self.num_cached


def in_chunks(rows: Sequence[PrefillRow], size: int) -> Iterator[dict[int, PrefillRow]]:
    """The passes that prefill `rows`. Each has the starts of some, by their index.

    If a row has over `size` tokens to compute, each pass takes all rows to their next multiple of
    `size`. So rows with one prefix still share it, and the first pass reads all initial states.
    """
    waiting = dict(enumerate(rows))
    if all(len(row.ids) - row.first <= size for row in rows):
        yield waiting
        return
    while waiting:
        parts = {index: _first_chunk(row, size) for index, row in waiting.items()}
        yield {index: chunk for index, (chunk, _) in parts.items()}
        waiting = {index: rest for index, (_, rest) in parts.items() if rest}


def _first_chunk(row: PrefillRow, size: int) -> tuple[PrefillRow, PrefillRow | None]:
    """The chunk, and the row that goes on after it, unless it is the last."""
    end = min((row.first // size + 1) * size, len(row.ids) - 1)
    end += int(is_image(row.ids[end:]).argmin())  # an image's tokens may all see each other
    if end == len(row.ids) - 1 or is_image(row.ids[end]):
        return row, None
    at_end = [StateAt(end, x.slot) for x in row.kept_states[-1:]]  # in the row's own slot
    earlier = [x for x in row.kept_states if x.length <= end] + at_end
    later, state = [x for x in row.kept_states if x.length > end], next(iter(at_end), NO_STATE)
    return (
        row._replace(ids=row.ids[:end], num_cached=min(row.num_cached, end), kept_states=earlier),
        row._replace(num_cached=max(row.num_cached, end), initial_state=state, kept_states=later),
    )


class PrefillLayout:
    """The `AttentionLayout` of a prefill pass, after which the cache holds all tokens of B rows.

    It computes neither the tokens that are cached, nor a prefix that a row shares with the one
    before. The keys and values of that prefix are copied, except where the rows share its blocks.
    Rows have to be sorted by their tokens, so that a shared block is computed only once.

    With recurrent layers, it skips only tokens after which it has the state: see `_StatePaths`.

    Attributes:
        last_tokens: [B] the index in `ids` of each row's last token.
    """

    def __init__(self, cache: PagedCache, rows: Sequence[PrefillRow], backend: Backend) -> None:
        self._backend, device = backend, backend.device

        def joined(parts: list[np.ndarray]) -> Tensor:
            return to_device(torch.from_numpy(np.concatenate(parts)), device)

        slots = [cache.slots(row.blocks)[: len(row.ids)] for row in rows]
        sources = [x.copy() for x in slots]  # where each token's keys are first stored
        starts = [row.num_cached for row in rows]  # each row's first token whose keys are new
        forks = [0] * len(rows)  # the tokens that each can take from the row before
        for index, (before, row) in enumerate(pairwise(rows), 1):
            shared = common_prefix_length(before.ids, row.ids)
            if shared < len(before.ids):  # then only this row computes its own last token
                shared = min(shared, len(row.ids) - 1)
            sources[index][row.num_cached : shared] = sources[index - 1][row.num_cached : shared]
            starts[index], forks[index] = max(row.num_cached, shared), shared
        self._paths = _StatePaths(rows, forks, device) if rows[0].kept_states else None
        firsts = self._paths.firsts if self._paths else starts  # each row's first token to compute
        lengths = torch.tensor([len(row.ids) for row in rows])
        queries = lengths - torch.tensor(firsts)
        positions = [
            np.arange(first, len(row.ids)) for first, row in zip(firsts, rows, strict=True)
        ]

        self._cache, self.positions = cache, joined(positions)
        self.ids = joined([row.ids[at] for row, at in zip(rows, positions, strict=True)])
        self._by_row = positions
        self.last_tokens = to_device(queries.cumsum(0) - 1, device)
        # A token that is computed only for the state leaves its keys as they are: others read them.
        written = zip(slots, positions, starts, strict=True)
        self._new_slots = joined([np.where(at < n, SCRATCH_BLOCK, x[at]) for x, at, n in written])
        taken = [slice(row.num_cached, start) for row, start in zip(rows, starts, strict=True)]
        copy_from, copy_to = (
            np.concatenate([x[part] for x, part in zip(own, taken, strict=True)])
            for own in (sources, slots)
        )
        copies = np.unique(copy_to, return_index=True)[1]  # one for each slot
        copies = copies[copy_from[copies] != copy_to[copies]]
        self._copy_from, self._copy_to = joined([copy_from[copies]]), joined([copy_to[copies]])
        # A row that repeats the one before has no queries, and takes no part in attention.
        self._key_slots = joined([x for x, at in zip(slots, positions, strict=True) if len(at)])
        self._rows = RowLengths(lengths[queries > 0], device, queries[queries > 0])
        self._visited: set[nn.Module] = set()
        self._spans: Spans | None = None
        cache.states.clear_scratch()

    def computed(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """The index of each of `ids` among the tokens of `rows`, which may be longer than here."""
        offsets = np.cumsum([0, *map(len, rows)])
        return np.concatenate([x + at for x, at in zip(offsets, self._by_row, strict=False)])

    def add_spans(self, is_in_span: np.ndarray) -> None:
        """As in `PackedLayout`. A span's start may be cached: it was computed with all the span."""
        self._spans = Spans(self._rows, is_in_span)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
    ) -> Tensor:
        self._visit(layer)
        cache = self._cache
        cache.write(layer, self._new_slots, k, v)
        if len(self._copy_to):
            cache.write(layer, self._copy_to, *cache.gather(layer, self._copy_from))
        keys, values = cache.gather(layer, self._key_slots)
        out = self._backend.attention(q, keys, values, self._rows, spec)
        if self._spans:
            return self._backend.span_attention(out, q, keys, values, self._spans, spec)
        return out

    def recur(self, layer: nn.Module, spec: Recurrence, *inputs: Tensor) -> Tensor:
        self._visit(layer)
        pool, paths = self._cache.states, self._paths
        assert paths is not None
        initial = pool.layers[layer][paths.root_slots] if layer in pool.layers else None
        out, finals = self._backend.scan(spec, inputs, paths.segments, initial)
        pool.write(layer, paths.kept_slots, finals[paths.kept])
        return out

    def _visit(self, layer: nn.Module) -> None:
        if layer in self._visited:  # the cache has one place for each layer and token
            raise NotImplementedError("a layer runs several times for each token")
        self._visited.add(layer)


class _StatePaths:
    """How states flow through a prefill pass.

    A row forks from the row before, if the pass computes the state at the fork and that saves
    tokens. Otherwise it is a root, and starts from its `initial_state`.

    Attributes:
        firsts: Each row's first token to compute.
        root_slots: The slot that each of `segments.roots` starts from.
        kept: The segments whose final states go to `kept_slots`.
    """

    def __init__(self, rows: Sequence[PrefillRow], forks: list[int], device: torch.device) -> None:
        self.firsts: list[int] = []
        previous, roots, ends, slots = [], [], [], []
        path, tokens = np.empty(0, dtype=np.int64), 0
        for row, fork in zip(rows, forks, strict=True):
            # A path has a -1, and then the index in the pass of each of a row's tokens, or -1.
            if fork > row.initial_state.length and path[fork] >= 0:
                first, path = fork, path[: fork + 1]
            else:
                first, path = row.initial_state.length, np.full(row.initial_state.length + 1, -1)
                roots.append(row.initial_state.slot)
            path = np.concatenate([path, tokens + np.arange(len(row.ids) - first)])
            tokens += len(row.ids) - first
            self.firsts.append(first)
            previous.append(path[first:-1])
            ends += [path[state.length] for state in row.kept_states]
            slots += [state.slot for state in row.kept_states]
        assert min(ends) >= 0
        self.segments = segments = Segments.of_tree(np.concatenate(previous), device, ends)
        self.kept = segments.place(np.searchsorted(segments.starts, ends, side="right") - 1)
        self.root_slots, self.kept_slots = segments.place(roots), segments.place(slots)


class DecodeLayout:
    """The `AttentionLayout` of a decode step: one new token for each of B requests."""

    def __init__(
        self,
        cache: PagedCache,
        ids: Tensor,
        positions: Tensor,
        blocks: Tensor,
        slots: Tensor,
        backend: Backend,
    ) -> None:
        """
        Args:
            ids: [B] the new tokens, which are at `positions` [B].
            blocks: [B, W] the block tables.
            slots: [B] of the states, which the step updates in place.
        """
        self.ids, self.positions, self._cache, self._backend = ids, positions, cache, backend
        self._tables = BlockTables(blocks, positions + 1, cache.block_size)
        self._slots = slots

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
    ) -> Tensor:
        return self._backend.decode_attention(q, k, v, self._cache.read(layer), self._tables, spec)

    def recur(self, layer: nn.Module, spec: Recurrence, *inputs: Tensor) -> Tensor:
        return self._backend.step(spec, inputs, self._cache.states.layers[layer], self._slots)
