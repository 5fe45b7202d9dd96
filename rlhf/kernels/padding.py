"""Attention by torch's `scaled_dot_product_attention`, on rows that are padded in groups.

Padding all rows to the longest would make every row cost as much as that one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlhf.kernels.formulas import Formula, with_gradients_of
from rlhf.kernels.sizes import Sizes
from rlhf.precision.dtypes import at_least_fp32, to_device

if TYPE_CHECKING:
    from rlhf.kernels.backend import AttentionSpec, BlockTables, RowLengths

_COST_OF_COPYING_A_KEY = 32  # in scores of one query against one key
_FEWEST_QUERIES_IN_A_PIECE = 256
KEY_ALIGNMENT = 128  # a piece's keys start at a multiple of this in their row, as exact sums need
_LONG_ROW = 1024  # tokens, from which torch's causal attention saves work on any device


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, spec: "AttentionSpec") -> Tensor:
    """All are [G, heads, tokens, D]. Without a `bias` [G or 1, 1, queries, keys], it is causal."""
    bias = None if bias is None else bias.to(q.dtype)
    if spec.softcap is None and spec.sinks is None:
        options = {"is_causal": bias is None, "enable_gqa": q.shape[1] != k.shape[1]}
        return scaled_dot_product_attention(q, k, v, bias, scale=spec.scale, **options)
    # It has no soft cap or sinks. The scores are computed again in the backward pass, because
    # keeping every layer's would take more memory than all other activations.
    by_matmuls = partial(attend_by_matmuls, bias=bias)
    return attend_with_gradients_of(by_matmuls, by_matmuls, q, k, v, spec)


def attend_with_gradients_of(
    definition: Formula, kernel: Formula, q: Tensor, k: Tensor, v: Tensor, spec: "AttentionSpec"
) -> Tensor:
    """`with_gradients_of` for two forms of attention, which take `spec` as a keyword."""

    def call(form: Formula, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return form(q, k, v, spec=replace(spec, sinks=sinks))

    return with_gradients_of(partial(call, definition), partial(call, kernel), q, k, v, spec.sinks)


def attend_by_matmuls(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    spec: "AttentionSpec",
    matmul: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
) -> Tensor:
    """`attend`, step by step. It holds all the scores."""
    wide, by_head = at_least_fp32(q.dtype), (*q.shape[:3], -1)
    if bias is None:
        bias = bias_for(torch.arange(q.shape[2], device=q.device)[None], k.shape[2], None)
    folded = (*k.shape[:2], q.shape[1] // k.shape[1] * q.shape[2], -1)  # each key head's queries
    dots = matmul(q.to(wide).reshape(folded), k.to(wide).mT)
    weights = weights_of(dots.view(by_head), bias, spec).to(v.dtype)
    return matmul(weights.view(folded), v).view(by_head)


def weights_of(dots: Tensor, bias: Tensor, spec: "AttentionSpec") -> Tensor:
    """Attention's weights, from the dot products of queries and keys."""
    if spec.softcap:
        scores = (dots * (spec.scale / spec.softcap)).tanh() * spec.softcap + bias
    else:
        scores = torch.add(bias, dots, alpha=spec.scale)
    if spec.sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks_for(scores, spec.sinks)], -1).softmax(-1)[..., :-1].contiguous()


def sinks_for(x: Tensor, sinks: Tensor) -> Tensor:
    """[G, heads, Q, 1] for such an `x`, or for a decode step's [G, key heads, their queries, …]."""
    return sinks.view(x.shape[1], -1, 1).expand(*x.shape[:3], 1)


def bias_for(positions: Tensor, keys: int, window: int | None, is_causal: bool = True) -> Tensor:
    """[G, 1, Q, keys] for queries at `positions` [G, Q]: 0 where one sees a key, and else -inf."""
    own, key = positions[:, None, :, None], torch.arange(keys, device=positions.device)
    is_near = key > own - (window or keys)
    return torch.where(is_near & (key <= own) if is_causal else is_near, 0.0, -torch.inf)


class _Piece(NamedTuple):
    """Some consecutive queries of a row, with the keys up to the last of them."""

    first_query: int
    queries: int
    first_key: int
    keys: int


class _Group:
    """G pieces, each padded to Q queries and K keys. Padding repeats the nearest real token.

    If most of the tokens are queries, each query is put at its own position and Q is K: the causal
    kernel, which needs no bias, is then the cheaper one.

    Attributes:
        query_index: [G, Q] indexes the pass's queries.
        key_index: [G, K] indexes its keys.
        is_query: [G, Q] False for padding.
    """

    def __init__(
        self, pieces: list[_Piece], window: int | None, sizes: Sizes, device: torch.device
    ) -> None:
        first_query, queries, first_key, keys = np.array(pieces).T[:, :, None]
        self._width, self._window, self._device = int(keys.max()), window, device
        is_square = bool((queries == keys).all())
        if sizes.skips_hidden_keys or self._width >= _LONG_ROW:
            is_square = 2 * queries.max() > self._width
        self.is_causal = is_square and (window is None or window >= self._width)
        places = np.arange(self._width if is_square else queries.max())[None]
        positions = places if is_square else keys - queries + places
        offsets = positions - (keys - queries)
        self.query_index = first_query + offsets.clip(0, queries - 1)
        self.key_index = first_key + np.minimum(np.arange(self._width), keys - 1)
        self.is_query = self.query_index == first_query + offsets
        self._positions = torch.from_numpy(np.minimum(positions, self._width - 1))
        self._biases: dict[torch.dtype, Tensor] = {}

    def bias(self, dtype: torch.dtype, keep: bool) -> Tensor:
        """If it is kept, all layers share it. From a mask, each would keep a bias of its own."""
        if dtype not in self._biases:
            positions = to_device(self._positions, self._device)
            self._biases[dtype] = bias_for(positions, self._width, self._window).to(dtype)
        return self._biases[dtype] if keep else self._biases.pop(dtype)


class PaddedRows:
    """Packed rows as groups, with the indices that lead there and back."""

    def __init__(self, rows: "RowLengths", window: int | None, sizes: Sizes) -> None:
        pieces = list(_pieces(rows.query_lengths.tolist(), rows.lengths.tolist(), window))
        self._keeps_biases = rows.keeps_biases
        self._groups = [
            _Group([pieces[index] for index in members], window, sizes, rows.device)
            for members in group_similar_rows(
                [x.queries for x in pieces], [x.keys for x in pieces], sizes.attention_call_cost
            )
        ]
        queries, keys, is_query = (
            np.concatenate([getattr(group, name).ravel() for group in self._groups])
            for name in ("query_index", "key_index", "is_query")
        )
        places = is_query.nonzero()[0]
        self._queries, self._keys, self._unpad = (
            _Gather(index, rows.device)
            for index in (queries, keys, places[queries[places].argsort()])
        )

    def attend(
        self, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, spec: "AttentionSpec"
    ) -> Tensor:
        """See `Backend.attention`. `attend` is called for each group."""
        queries = _by_group(self._queries(q), [x.query_index.shape for x in self._groups])
        keys, values = (
            _by_group(self._keys(x), [x.key_index.shape for x in self._groups]) for x in (k, v)
        )
        outputs = []
        for group, *inputs in zip(self._groups, queries, keys, values, strict=True):
            bias = None if group.is_causal else group.bias(q.dtype, self._keeps_biases)
            outputs.append(attend(inputs[0], inputs[1], inputs[2], bias, spec).transpose(1, 2))
        flat = [x.flatten(0, 1) for x in outputs]
        return self._unpad(torch.cat(flat) if len(flat) > 1 else flat[0])


def group_similar_rows(
    queries: Sequence[int], keys: Sequence[int], call_cost: int
) -> list[list[int]]:
    """Split the rows into groups, each of whose padding costs less than one more call would.

    `queries` and `keys` [B] count each row's. The groups list row numbers in ascending order.
    """
    costs = list(map(_cost, queries, keys))
    groups: list[list[int]] = [[]]
    most_queries = most_keys = unpadded = 0
    for row in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        most_queries, most_keys = max(most_queries, queries[row]), max(most_keys, keys[row])
        unpadded += costs[row]
        if (len(groups[-1]) + 1) * _cost(most_queries, most_keys) - unpadded > call_cost:
            groups.append([])
            most_queries, most_keys, unpadded = queries[row], keys[row], costs[row]
        groups[-1].append(row)
    return [sorted(group) for group in groups]


@dataclass(frozen=True, eq=False)
class CachedRows:
    """G rows of a decode step, each with W blocks of the cache."""

    rows: Tensor | slice
    blocks: Tensor  # [G × W]
    bias: Tensor  # [G, 1, 1, W × block_size]

    @classmethod
    def of(
        cls, tables: "BlockTables", rows: Tensor | slice, width: int, window: int | None
    ) -> "CachedRows":
        bias = bias_for(tables.lengths[rows, None] - 1, width * tables.block_size, window)
        return cls(rows, tables.blocks[rows, :width].flatten(), bias)

    def gather(self, *cache: Tensor) -> list[Tensor]:
        """The rows' keys and values, as [G, key heads, tokens, D]."""
        copies = (x.index_select(0, self.blocks) for x in cache)
        return [x.view(len(self.bias), -1, *x.shape[2:]).transpose(1, 2) for x in copies]


def split_tables(
    tables: "BlockTables", window: int | None, most_blocks: int
) -> tuple[list[CachedRows], Tensor | None]:
    """Groups of consecutive rows, made without reading their lengths. No index reorders them."""
    rows, width = tables.blocks.shape
    size = max(most_blocks // width, 1)
    parts = (slice(start, start + size) for start in range(0, rows, size))
    return [CachedRows.of(tables, part, width, window) for part in parts], None


def _pieces(queries: list[int], keys: list[int], window: int | None) -> Iterator[_Piece]:
    """Whole rows, or with a sliding window parts of them, so that the cost stays linear."""
    end_of_queries = end_of_keys = 0
    for own_queries, own_keys in zip(queries, keys, strict=True):
        end_of_queries, end_of_keys = end_of_queries + own_queries, end_of_keys + own_keys
        size = max(window, _FEWEST_QUERIES_IN_A_PIECE) if window else own_queries
        for later in range(0, own_queries, size):
            count = min(size, own_queries - later)
            unseen = max(own_keys - later - count + 1 - (window or own_keys), 0)
            seen = own_keys - later - unseen // KEY_ALIGNMENT * KEY_ALIGNMENT
            yield _Piece(end_of_queries - later - count, count, end_of_keys - later - seen, seen)


def _cost(queries: int, keys: int) -> int:
    """A causal kernel skips half of a whole row's scores, so no row costs more than that."""
    return keys * (min(queries, keys // 2) + _COST_OF_COPYING_A_KEY)


class _Gather:
    """Selects tokens by an index, unless that would change nothing."""

    def __init__(self, index: np.ndarray, device: torch.device) -> None:
        self._index, self._device = index, device
        self._is_in_order = np.array_equal(index, np.arange(len(index)))

    def __call__(self, x: Tensor) -> Tensor:
        is_unchanged = self._is_in_order and len(x) == len(self._index)
        return x if is_unchanged else x.index_select(0, self._on_device)

    @cached_property
    def _on_device(self) -> Tensor:
        return to_device(torch.from_numpy(self._index), self._device)


def _by_group(x: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """From [tokens, heads, D] to [G, heads, tokens, D] for each group."""
    # The backward pass of a split is a copy, which one group can do without.
    parts = x.split([rows * width for rows, width in shapes]) if len(shapes) > 1 else [x]
    return [x.unflatten(0, shape).transpose(1, 2) for x, shape in zip(parts, shapes, strict=True)]
