"""Run stock models on tokens without padding, by giving them our attention function.

The model sees one long row of tokens, with explicit positions. Only an `AttentionLayout` knows
which token may attend to which. It reaches the attention function as a keyword argument.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from rlhf.batch import Sequences, prefix_mask
from rlhf.kernels.backend import (
    AttentionSpec,
    Backend,
    Recurrence,
    RowLengths,
    RowTree,
    Spans,
    select_tokens,
)
from rlhf.kernels.recurrent.segments import Segments
from rlhf.precision.dtypes import at_least_fp32, to_device

IMPLEMENTATION = "rlhf"  # the name that transformers knows our attention function by
# Tensors that models pass to their attention function, but that have no part in its result.
_BOOKKEEPING = frozenset({"position_ids", "cache_position"})


class AttentionLayout(Protocol):
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """One layer's attention. All tensors are [tokens, heads, D]."""

    def recur(self, layer: nn.Module, spec: Recurrence, *inputs: Tensor) -> Tensor:
        """One layer's convolution or linear attention. All tensors are [tokens, ...]."""


class PackedLayout:
    """The distinct tokens of some rows, end to end. A prefix of several rows is computed once.

    That covers a system message, the prompt of a pair or of a group, and turns that rows share.

    Attributes:
        packed_index: [T] for each token of `sequences.ids`, its index in `ids`.
    """

    def __init__(
        self,
        sequences: Sequences,
        backend: Backend,
        on_keys: Callable[[nn.Module, Tensor, Tensor, AttentionSpec], None] | None = None,
        kinds: Tensor | None = None,
        on_inputs: Callable[[nn.Module, Recurrence, tuple[Tensor, ...]], None] | None = None,
    ) -> None:
        """`on_keys` is called with each layer's keys and values, for all of `sequences.ids`.

        `on_inputs` is the same for recurrent layers. Rows of different `kinds` [B] share no prefix.
        """
        self._backend, self._on_keys, device = backend, on_keys, backend.device
        index, queries = _pack(sequences, kinds)
        self.packed_index = torch.from_numpy(index)
        ids, positions = np.empty((2, sum(queries.values())), dtype=np.int64)
        ids[index], positions[index] = sequences.ids.numpy(), sequences.positions.numpy()
        self.ids, self.positions = (
            to_device(torch.from_numpy(x), device) for x in (ids, positions)
        )
        paths = [index[sequences.token_slices[row]] for row in queries]
        self._paths, self._on_inputs = paths, on_inputs
        self._rows: RowLengths | RowTree = RowTree(paths, list(queries.values()), device)
        if sum(map(len, paths)) == len(ids):
            self._rows = RowLengths(sequences.lengths[list(queries)], device)
        self._spans: Spans | None = None

    def add_spans(self, is_in_span: np.ndarray) -> None:
        """Let the tokens in each run of True, among `ids`, all see each other."""
        self._spans = Spans(self._rows, is_in_span)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
    ) -> Tensor:
        if spec.sinks is not None and torch.is_grad_enabled():
            # A copy, since ZeRO-3 frees the parameter. Its gradient is added up in fp32.
            spec = replace(spec, sinks=spec.sinks.to(at_least_fp32(spec.sinks.dtype), copy=True))
        if self._on_keys:
            index = to_device(self.packed_index, self._backend.device)
            self._on_keys(layer, select_tokens(k, index), select_tokens(v, index), spec)
        if isinstance(self._rows, RowTree):
            out = self._backend.tree_attention(q, k, v, self._rows, spec)
        else:
            out = self._backend.attention(q, k, v, self._rows, spec)
        return self._backend.span_attention(out, q, k, v, self._spans, spec) if self._spans else out

    def recur(self, layer: nn.Module, spec: Recurrence, *inputs: Tensor) -> Tensor:
        if self._on_inputs:
            index = to_device(self.packed_index, self._backend.device)
            self._on_inputs(layer, spec, tuple(x[index] for x in inputs))
        return self._backend.recur(spec, inputs, self._segments)

    @cached_property
    def _segments(self) -> Segments:
        previous = np.full(len(self.ids), -1)
        for path in self._paths:
            previous[path[1:]] = path[:-1]
        return Segments.of_tree(previous, self._backend.device)


def run_layout(body: Any, layout: AttentionLayout, **inputs: Any) -> Tensor:
    """[tokens, H] the last hidden states of a model's `body` for the tokens of `layout`."""
    return body(**layout_inputs(layout) | inputs, use_cache=False).last_hidden_state[0]


def layout_inputs(layout: AttentionLayout) -> dict[str, Any]:
    """The keyword arguments that make a model's body run on the tokens of `layout`."""
    ids, positions = layout.ids[None], layout.positions[None]
    return {"input_ids": ids, "position_ids": positions, "rlhf_layout": layout}


def padded_inputs(sequences: Sequences, device: torch.device) -> tuple[dict[str, Any], Tensor]:
    """The same for padded rows, and [T] each token's position in the flattened output.

    Padding is on the right, where no real token can see it, so it needs no mask.
    """
    ends, is_real = sequences.lengths.cumsum(0)[:, None], prefix_mask(sequences.lengths)
    index = (ends - sequences.lengths[:, None] + torch.arange(is_real.shape[1])).minimum(ends - 1)
    return {"input_ids": to_device(sequences.ids[index], device)}, is_real.flatten().nonzero()[:, 0]


def attend_by_layout(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers hands over [1, heads, tokens, D], and takes back [1, tokens, heads, D].

    Raises:
        NotImplementedError: If the model passes what `AttentionSpec` can't hold.
    """
    sinks = kwargs.pop("s_aux", None)
    refuse_tensors("attention", {"attention_mask": attention_mask, **kwargs})
    scale = kwargs.get("scaling") or q.shape[-1] ** -0.5
    spec = AttentionSpec(scale, kwargs.get("sliding_window"), kwargs.get("softcap"), sinks)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    return kwargs["rlhf_layout"].attend(module, q, k, v, spec)[None], None


def refuse_tensors(operation: str, arguments: dict[str, Any]) -> None:
    """Raises NotImplementedError for a tensor among the `arguments` that an operation ignores."""
    for name, x in arguments.items():
        if isinstance(x, Tensor) and name not in _BOOKKEEPING:
            raise NotImplementedError(f"its {operation} takes `{name}`")


def _pack(sequences: Sequences, kinds: Tensor | None) -> tuple[np.ndarray, dict[int, int]]:
    """Give each distinct token to the first row that has it, in a walk of the rows' tree.

    Returns:
        [T] each token's packed index. And by row, in packed order, how many of its last tokens are
        its own: they are its queries. A row with none is left out, and those with most come first.
    """
    by_kind: dict[object, list[int]] = {}
    for row, kind in enumerate([None] * len(sequences) if kinds is None else kinds.tolist()):
        by_kind.setdefault(kind, []).append(row)
    trees = [sequences.tree(True, rows) for rows in by_kind.values()]
    walk = [step for x in trees for step in zip(x.rows, x.sizes, x.shared, strict=True)]
    own = {row: size - shared for row, size, shared in walk if size > shared}
    queries = dict(sorted(own.items(), key=lambda item: -item[1]))
    ends = dict(zip(queries, accumulate(queries.values()), strict=True))
    index = before = np.empty(len(sequences.ids), dtype=np.int64)
    for row, _, shared in walk:
        path = index[sequences.token_slices[row]]
        path[:shared] = before[:shared]
        if row in queries:
            path[shared:] = np.arange(ends[row] - queries[row], ends[row])
        before = path
    return index, queries


transformers.AttentionInterface.register(IMPLEMENTATION, attend_by_layout)
