"""A preallocated cache of keys and values, and the layouts that write and read it."""

from functools import partial

import torch
from torch import Tensor, nn

from rlhf.batch import Sequences
from rlhf.models.kernels import Scoring, attend_cache
from rlhf.models.packing import Packed


class Cache:
    """For each layer, keys and values as [slots, places, heads, D]."""

    def __init__(self, slots: int, places: int, device: torch.device) -> None:
        self.places, self._slots, self._device = places, slots, device
        self._layers: dict[nn.Module, list[Tensor]] = {}

    def tensors(self) -> list[Tensor]:
        return [x for layer in self._layers.values() for x in layer]

    def prefill(self, prompts: Sequences, first_slot: int) -> Packed:
        """The layout that puts these prompts into the slots from `first_slot` on."""
        where = ((prompts.rows + first_slot) * self.places + prompts.positions).to(self._device)
        return Packed(prompts, self._device, partial(self.write, where))

    def write(self, where: Tensor, layer: nn.Module, k: Tensor, v: Tensor, _: Scoring) -> None:
        if layer not in self._layers:
            # Zeros, because a masked place still meets a weight of 0, and 0 × NaN is NaN.
            shape = (self._slots, self.places)
            self._layers[layer] = [x.new_zeros((*shape, *x.shape[1:])) for x in (k, v)]
        for stored, new in zip(self._layers[layer], (k, v), strict=True):
            stored.flatten(0, 1).index_copy_(0, where, new)

    def read(self, layer: nn.Module, slots: int, places: int) -> list[Tensor]:
        return [stored[:slots, :places] for stored in self._layers[layer]]


class Decoding:
    """One new token in each of the first slots. No position lies at or beyond `places`."""

    def __init__(self, cache: Cache, ids: Tensor, positions: Tensor, places: int) -> None:
        self.ids, self.positions, self._cache, self._places = ids, positions, cache, places
        self._where = torch.arange(len(ids), device=ids.device) * cache.places + positions
        self._lengths = positions + 1

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        self._cache.write(self._where, layer, k, v, scoring)
        keys, values = self._cache.read(layer, len(self.ids), self._places)
        return attend_cache(q, keys, values, self._lengths, scoring)
