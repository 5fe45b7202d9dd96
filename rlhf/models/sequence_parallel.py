"""Split a pass's tokens over a group of ranks, as in DeepSpeed Ulysses (Jacobs et al., 2023).

Each rank runs the model on an equal stretch of the packed tokens. For attention the ranks trade
tokens for heads: each gets all the tokens of a few heads, attends as one rank would, and trades the
results back. Convolutions and linear attention do the same.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.batch import Sequences, lengthened
from rlhf.engine.groups import Group
from rlhf.images.table import is_image
from rlhf.kernels.backend import AttentionSpec, Backend, Recurrence, select_tokens
from rlhf.kernels.recurrent.convolution import Convolution
from rlhf.models.packing import PackedLayout
from rlhf.precision.dtypes import to_device


class SplitLayout:
    """The `AttentionLayout` of this rank's stretch of a `PackedLayout`. The last is padded.

    Attributes:
        packed_index: [T] as in the whole layout. This rank's stretch is `own` of those places.
    """

    def __init__(self, sequences: Sequences, backend: Backend, group: Group) -> None:
        self._whole = whole = PackedLayout(sequences, backend)
        self._sequences, self._group, self._device = sequences, group, backend.device
        self._tokens, self.packed_index = len(whole.ids), whole.packed_index
        each = math.ceil(self._tokens / group.size)
        self.own, self.width = slice(group.rank * each, (group.rank + 1) * each), each * group.size
        self.ids = lengthened(whole.ids, self.width)[self.own]
        self.positions = lengthened(whole.positions, self.width)[self.own]
        self._indices: dict[tuple[int, int], Tensor] = {}

    def share(self, places: Tensor) -> tuple["Share", Tensor]:
        """This rank's among `places` of the whole layout, and where they are in its stretch."""
        own = ((self.own.start <= places) & (places < self.own.stop)).nonzero()[:, 0]
        if not len(own):  # ZeRO needs every rank to run the head, and to have a gradient for it
            return Share(self._group, torch.tensor([len(places)]), len(places)), own.new_zeros(1)
        return Share(self._group, own, len(places)), places[own] - self.own.start

    def joined(self, x: Tensor) -> Tensor:
        """[width, ...] from every rank's `x` for its stretch. Collective."""
        return self.share(torch.arange(self.width))[0].joined(x)

    def add_spans(self, _: np.ndarray) -> None:
        """Attention needs the spans of all tokens, and not only of this rank's."""
        is_in_span = np.zeros(self._tokens, dtype=bool)
        is_in_span[self.packed_index.numpy()] = is_image(self._sequences.ids.numpy())
        self._whole.add_spans(is_in_span)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
    ) -> Tensor:
        heads = q.shape[1]
        spec = replace(spec, sinks=self._own_heads(spec.sinks, heads))
        q, k, v = (self._by_head(x, heads) for x in (q, k, v))
        return self._by_token(self._whole.attend(layer, q, k, v, spec), heads)

    def recur(self, layer: nn.Module, spec: Recurrence, *inputs: Tensor) -> Tensor:
        heads = max(x.shape[1] for x in inputs)
        if isinstance(spec, Convolution):  # each channel is a head
            weight, bias = (self._own_heads(x, heads) for x in (spec.weight, spec.bias))
            spec = Convolution(weight, bias, spec.activation)
        by_head = [self._by_head(x, heads) for x in inputs]
        return self._by_token(self._whole.recur(layer, spec, *by_head), heads)

    def _by_head(self, x: Tensor, heads: int) -> Tensor:
        """From this rank's tokens of all heads, [n, heads or fewer, ...], to the reverse."""
        if x.shape[1] % self._group.size:
            x = select_tokens(x.transpose(0, 1), self._index(heads, x.shape[1])).transpose(0, 1)
        by_rank = x.unflatten(1, (self._group.size, -1)).transpose(0, 1)
        return self._group.exchange(by_rank).flatten(0, 1)[: self._tokens]

    def _by_token(self, x: Tensor, heads: int) -> Tensor:
        by_rank = self._group.exchange(
            lengthened(x, self.width).unflatten(0, (self._group.size, -1))
        )
        return by_rank.transpose(0, 1).flatten(1, 2)[:, :heads]

    def _own_heads(self, weight: Tensor | None, heads: int) -> Any:
        own = self._index(heads, heads).chunk(self._group.size)[self._group.rank]
        return None if weight is None else weight.index_select(0, own)

    def _index(self, heads: int, shared: int) -> Tensor:
        if (heads, shared) not in self._indices:
            index = torch.tensor(dealt_heads(heads, shared, self._group.size))
            self._indices[heads, shared] = to_device(index, self._device)
        return self._indices[heads, shared]


def dealt_heads(heads: int, shared: int, ranks: int) -> list[int]:
    """Which of `shared` key heads each rank needs for its query heads, rank after rank.

    All ranks get equally many. So the last query head may be repeated, whose repeats are dropped
    afterwards, and a key head may go to several ranks, or several times to one.
    """
    each, per_key = math.ceil(heads / ranks), heads // shared
    firsts = range(0, each * ranks, math.gcd(each, per_key))
    return [min(head, heads - 1) // per_key for head in firsts]


class Share:
    """The ones among `count` tokens that this rank computes. `own` may name a spare one."""

    def __init__(self, group: Group, own: Tensor, count: int) -> None:
        self._group, self._own, self._count = group, own, count

    def of(self, x: Tensor) -> Tensor:
        """From `x` [count] on the CPU."""
        return x[self._own.clamp(max=self._count - 1)]

    def joined(self, x: Tensor) -> Tensor:
        """[count, ...] from every rank's results for its own tokens. Collective."""
        whole = x.new_zeros((self._count + 1, *x.shape[1:]))
        whole = whole.index_copy(0, to_device(self._own, x.device), x)
        return _Sum.apply(whole, self._group)[: self._count]


class _Sum(torch.autograd.Function):
    """All ranks go on to compute the same loss. So each already has the whole gradient here."""

    @staticmethod
    def forward(_: Any, x: Tensor, group: Group) -> Tensor:
        return group.sum_(x.clone())

    @staticmethod
    def backward(_: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
