"""Run stock models on tokens without padding, by giving them our attention function.

The model sees one long row of tokens, with explicit positions. Only an `AttentionLayout` knows
which token may attend to which. It reaches the attention function as a keyword argument.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from rlhf.batch import Sequences, common_prefix_length, prefix_mask
from rlhf.kernels.backend import AttentionSpec, Backend, RowLengths
from rlhf.precision.dtypes import to_device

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


class PackedLayout:
    """Whole rows, laid end to end. A prefix that a row shares with the one before is computed once.

    That covers the prompt of a preference pair, a prompt sampled several times, and a system
    message. Only attention's keys and values are repeated for every row.

    Attributes:
        packed_index: [T] for each token of `sequences.ids`, its index in `ids`.
    """

    def __init__(
        self,
        sequences: Sequences,
        backend: Backend,
        on_keys: Callable[[nn.Module, Tensor, Tensor, AttentionSpec], None] | None = None,
        kinds: Tensor | None = None,
    ) -> None:
        """`on_keys` is called with each layer's keys and values, for all of `sequences.ids`.

        Rows of different `kinds` [B] share no prefix.
        """
        first, device = _first_occurrences(sequences, kinds), backend.device
        is_new = first == torch.arange(len(first))
        self.packed_index = (is_new.cumsum(0) - 1)[first]
        self.ids = to_device(sequences.ids[is_new], device)
        self.positions = to_device(sequences.positions[is_new], device)
        self._backend, self._on_keys = backend, on_keys
        # A row's new tokens are its last ones, and its only queries. A row without any is left out.
        row_of_token = torch.repeat_interleave(sequences.lengths)
        queries = torch.bincount(row_of_token[is_new], minlength=len(sequences))
        has_queries = queries > 0
        self._rows = RowLengths(sequences.lengths[has_queries], device, queries[has_queries])
        key_index = self.packed_index[has_queries[row_of_token]]
        self._key_index = to_device(key_index, device) if len(key_index) > len(self.ids) else None

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
    ) -> Tensor:
        if self._on_keys:
            index = to_device(self.packed_index, self._backend.device)
            self._on_keys(layer, select_tokens(k, index), select_tokens(v, index), spec)
        if self._key_index is not None:
            k, v = (select_tokens(x, self._key_index) for x in (k, v))
        return self._backend.attention(q, k, v, self._rows, spec)


def select_tokens(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`. If a token is selected many times, its gradients are added up in fp32."""
    return (x.float() if x.requires_grad else x).index_select(0, index).to(x.dtype)


def run_layout(body: Any, layout: AttentionLayout) -> Tensor:
    """[tokens, H] the last hidden states of a model's `body` for the tokens of `layout`."""
    return body(**layout_inputs(layout), use_cache=False).last_hidden_state[0]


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
        NotImplementedError: If the model passes what `AttentionSpec` can't hold, such as sinks.
    """
    for name, x in (("attention_mask", attention_mask), *kwargs.items()):
        if isinstance(x, Tensor) and name not in _BOOKKEEPING:
            raise NotImplementedError(f"its attention takes `{name}`")
    scale = kwargs.get("scaling") or q.shape[-1] ** -0.5
    spec = AttentionSpec(scale, kwargs.get("sliding_window"), kwargs.get("softcap"))
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    return kwargs["rlhf_layout"].attend(module, q, k, v, spec)[None], None


def _first_occurrences(sequences: Sequences, kinds: Tensor | None) -> Tensor:
    """[T] for each token, the index of the earliest token that has the same hidden states."""
    ids, first = sequences.ids.numpy(), np.arange(len(sequences.ids))
    for index, (before, row) in enumerate(pairwise(sequences.token_slices)):
        if kinds is None or kinds[index] == kinds[index + 1]:
            common = common_prefix_length(ids[before], ids[row])
            first[row][:common] = first[before][:common]
    return torch.from_numpy(first)


transformers.AttentionInterface.register(IMPLEMENTATION, attend_by_layout)
