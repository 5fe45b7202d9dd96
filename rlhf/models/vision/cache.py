"""The features of frozen encoders, kept in CPU memory for all models that have the same encoder."""

import hashlib
import os
from collections import OrderedDict
from typing import Any
from weakref import WeakValueDictionary

import psutil
import torch
from torch import Tensor

_MEMORY_SHARE = 1 / 16  # of a node's, for each cache and all its ranks
# What features depend on in a model's config, besides its `vision_config`.
_SETTINGS = (
    *("model_type", "scale_factor", "mm_tokens_per_image", "projector_hidden_act"),
    *("vision_feature_layer", "vision_feature_select_strategy"),
)


class FeatureCache:
    """By an image's key. When it is full, the images that were used longest ago make room."""

    def __init__(self, limit: int) -> None:
        self._free_bytes = limit
        self._features: OrderedDict[int, Tensor] = OrderedDict()

    def get(self, key: int) -> Tensor | None:
        if key in self._features:
            self._features.move_to_end(key)
        return self._features.get(key)

    def add(self, key: int, features: Tensor) -> None:
        self._features[key] = features
        self._free_bytes -= features.nbytes
        while self._free_bytes < 0:
            self._free_bytes += self._features.popitem(last=False)[1].nbytes


_caches: WeakValueDictionary[str, FeatureCache] = WeakValueDictionary()


def cache_bytes() -> int:
    """The limit of one cache on one rank."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(psutil.virtual_memory().total * _MEMORY_SHARE / ranks)


def cache_for(encoder: Any, *circumstances: object) -> FeatureCache:
    """Encoders share one if all their weights, their settings and the `circumstances` are equal."""
    tower = encoder.config.vision_config
    settings = tower.to_dict() | {"_name_or_path": None, "dtype": None}
    settings |= {name: getattr(encoder.config, name, None) for name in _SETTINGS}
    described = (sorted(settings.items()), tower._attn_implementation, circumstances)
    digest = hashlib.sha256(repr(described).encode())
    for name, weight in encoder.state_dict().items():
        digest.update(f"{name} {weight.dtype}".encode())
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy().data)
    return _caches.setdefault(digest.hexdigest(), FeatureCache(cache_bytes()))
