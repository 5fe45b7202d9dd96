"""Run stock models on tokens without padding, by giving them our attention function.

A model sees one long row and explicit positions. Which token may look at which is known only to a
`Layout`, which travels to the attention function among the keyword arguments.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor, nn

from rlhf.batch import Sequences
from rlhf.models.kernels import Rows, Scoring, attend_rows

IMPLEMENTATION = "rlhf"


class Layout(Protocol):
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """All are [tokens, heads, D]."""


class Packed:
    """Whole rows. What a row has in common with the start of the row before it is computed once.

    That covers the prompt of a preference pair, a prompt sampled several times, and a system
    message. `observe` is shown each layer's keys and values, in the order of `sequences.ids`.
    """

    def __init__(
        self,
        sequences: Sequences,
        device: torch.device,
        observe: Callable[[nn.Module, Tensor, Tensor, Scoring], None] | None = None,
    ) -> None:
        first = _first_occurrences(sequences)
        is_new = first == torch.arange(len(first))
        self.index = (is_new.cumsum(0) - 1)[first]  # [T] from `sequences.ids` to `self.ids`
        self.ids = sequences.ids[is_new].to(device)
        self.positions = sequences.positions[is_new].to(device)
        self._rows, self._observe = Rows(sequences.lengths, device), observe
        self._expand = None if is_new.all() else self.index.to(device)
        self._contract = is_new.nonzero().squeeze(1).to(device)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        if self._expand is not None:
            q, k, v = (repeated(x, self._expand) for x in (q, k, v))
        if self._observe:
            self._observe(layer, k, v, scoring)
        out = attend_rows(q, k, v, self._rows, scoring)
        return out if self._expand is None else out.index_select(0, self._contract)


def repeated(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with the gradients of a row that is taken many times added up in fp32."""
    return (x.float() if x.requires_grad else x).index_select(0, index).to(x.dtype)


def run_layout(body: Any, layout: Layout) -> Tensor:
    """[tokens, H] the last hidden states."""
    inputs = {"input_ids": layout.ids[None], "position_ids": layout.positions[None]}
    return body(**inputs, use_cache=False, rlhf_layout=layout).last_hidden_state[0]


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, _mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers hands over [1, heads, tokens, D], and takes back [1, tokens, heads, D]."""
    scale = kwargs.get("scaling") or q.shape[-1] ** -0.5
    scoring = Scoring(scale, kwargs.get("sliding_window"), kwargs.get("softcap"))
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    return kwargs["rlhf_layout"].attend(module, q, k, v, scoring)[None], None


def _first_occurrences(sequences: Sequences) -> Tensor:
    """[T] for each token, the earliest token that is sure to have the same hidden states."""
    first = torch.arange(len(sequences.ids))
    rows, places = sequences.ids.split(sequences.sizes), first.split(sequences.sizes)
    for row in range(1, len(rows)):
        width = min(len(rows[row]), len(rows[row - 1]))
        common = int((rows[row][:width] == rows[row - 1][:width]).cumprod(0).sum())
        places[row][:common] = places[row - 1][:common]
    return first


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
