"""Decode a batch of rows with any model: on transformers' own cache and masks, or with no cache."""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask

from rlhf.batch import Sequences, prefix_mask
from rlhf.errors import first_line, is_out_of_memory
from rlhf.images.table import is_image
from rlhf.models.body import Body
from rlhf.models.classes import has_experts
from rlhf.models.install.changes import Changes
from rlhf.models.install.probe import probe_rows
from rlhf.models.vision.inputs import PADDING
from rlhf.models.vision.positions import position_shift
from rlhf.precision.dtypes import to_device
from rlhf.sampler.interface import RunPass

log = logging.getLogger(__name__)

# The cache's name depends on the model and on the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class CachedDecoder:
    """B rows that are padded on the left, with transformers' cache of their earlier tokens."""

    def __init__(self, body: Body, prompts: Sequence[list[int]], pad_id: int = 0) -> None:
        self._body = body
        self._accepted = inspect.signature(body.module.forward).parameters
        mask = prefix_mask(torch.tensor(list(map(len, prompts)))).flip(1)
        ids = torch.full(mask.shape, pad_id)
        ids.masked_scatter_(mask, torch.tensor([token for row in prompts for token in row]))
        self._ids, self._mask = to_device(ids, body.device), to_device(mask.long(), body.device)
        self._cache: dict[str, Any] = {}  # by its name, once there is one
        self._shifts = self._mask.new_zeros((len(prompts), 1))  # of positions, after images
        self._with_images: Callable[[], dict[str, Any]] = dict  # inputs of the first pass
        if is_image(ids).any():
            rows, tokens = [np.array(row) for row in prompts], np.full(mask.shape, PADDING)
            tokens[mask.numpy()] = np.arange(sum(map(len, rows)))
            self._with_images = partial(body.image_inputs, rows, tokens)
            self._shifts = to_device(torch.tensor([[position_shift(x)] for x in rows]), body.device)

    def last_hidden(self) -> Tensor:
        """[B, H] the hidden state of each row's last token. Call it once for each `append`."""
        inputs = {"input_ids": self._ids, "attention_mask": self._mask, **self._cache}
        if "position_ids" in self._accepted:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            inputs["position_ids"] = positions[:, -self._ids.shape[1] :] + self._shifts
        with Changes() as changes:
            changes.set(
                self._body.module.config, "_attn_implementation", self._body.stock_attention
            )
            if self._mask.is_cuda and self._cache:
                ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = _always_a_mask
                # The library's own entry lies below ours.
                changes.callback(ALL_MASK_ATTENTION_FUNCTIONS.__delitem__, "sdpa")
            output = self._body.module(**inputs | self._with_images(), use_cache=True)
        self._with_images = dict
        names = [name for name in _CACHE_NAMES if name in self._accepted and name in output]
        self._cache = {name: output[name] for name in names[:1]}
        return output.last_hidden_state[:, -1]

    def append(self, tokens: Tensor) -> None:
        """Add `tokens` [B], one to each row."""
        self._ids, self._mask = tokens[:, None], nn.functional.pad(self._mask, (0, 1), value=1)

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows."""
        index = to_device(torch.tensor(rows), self._body.device)
        self._ids, self._mask, self._shifts = (
            self._ids[index],
            self._mask[index],
            self._shifts[index],
        )
        for cache in self._cache.values():
            cache.reorder_cache(index)

    def cache_bytes(self) -> int:
        return _bytes_in(self._cache, set())


class UncachedDecoder:
    """The same, by running the whole rows again for every token, as training runs them."""

    def __init__(self, body: Body, prompts: Sequence[list[int]]) -> None:
        self._body, self._rows = body, [list(prompt) for prompt in prompts]

    def last_hidden(self) -> Tensor:
        sequences = Sequences.of(self._rows)
        return self._body.hidden(sequences, sequences.ends)

    def append(self, tokens: Tensor) -> None:
        for row, token in zip(self._rows, tokens.tolist(), strict=True):
            row.append(token)

    def keep(self, rows: list[int]) -> None:
        self._rows = [self._rows[row] for row in rows]


Decoder = CachedDecoder | UncachedDecoder


@dataclass(frozen=True)
class Decoding:
    """How a model is decoded.

    Attributes:
        decoder_class: The fastest that gives the model's own hidden states.
        can_drop_rows: Whether it still does so after `keep`.
        row_bytes: What a row takes in the cache whatever its length, such as recurrent states.
        token_bytes: What each of its tokens adds, padding included.
    """

    decoder_class: type[Decoder]
    can_drop_rows: bool = True
    row_bytes: int = 0
    token_bytes: int = 0


@torch.no_grad()
def find_decoding(body: Body, run_pass: RunPass) -> Decoding:
    """Try the model's cache on a few tokens. If it is of no use, it says so.

    Some families have no cache, and some recurrent ones let the padding into their state.
    """
    whole = probe_rows(body.module)
    expected = run_pass(UncachedDecoder(body, whole.tolist()).last_hidden).float()
    sizes: list[int] = []  # of the cache, before and after the last token

    def decoded(kept_rows: list[int] | None, pad_id: int = 0) -> Tensor:
        decoder = CachedDecoder(body, [row[:-1] for row in whole.tolist()], pad_id)
        run_pass(decoder.last_hidden)
        sizes.append(decoder.cache_bytes())
        decoder.append(whole.ids[whole.ends].to(body.device))
        if kept_rows:
            decoder.keep(kept_rows)
        hidden = run_pass(decoder.last_hidden).float()
        sizes.append(decoder.cache_bytes())
        return hidden

    def differ(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
        return bool((found - wanted).norm() > tolerance * wanted.norm())  # not if they overflow

    def why_it_fails(kept_rows: list[int] | None) -> str | None:
        is_fp32 = body.dtype == torch.float32
        try:
            found = decoded(kept_rows)
            if not sizes[0]:
                return "it returns none"
            # The comparison below is loose in 16 bits. This one isn't, since other padding changes
            # no rounding, unless it changes the size of an expert's matmul.
            is_sharp = not (is_fp32 or kept_rows or has_experts(body.module))
            if is_sharp and differ(decoded(None, pad_id=int(whole.ids.max())), found, 1e-3):
                return "its cache takes in the padding"
        except Exception as error:  # each family fails in its own way
            if is_out_of_memory(error):
                raise
            return f"decoding from its cache failed ({first_line(error)})"
        # In 16 bits, rounding may send a token to another expert.
        differs = differ(found, expected[kept_rows or slice(None)], 1e-3 if is_fp32 else 0.25)
        return "cached and whole passes did not agree" if differs else None

    if reason := why_it_fails(None):
        kind = body.module.config.model_type
        log.warning("This %s samples without a cache, which is slower: %s.", kind, reason)
        return Decoding(UncachedDecoder)
    before, after = (size // len(whole) for size in sizes[:2])
    token_bytes = max(after - before, 0)
    row_bytes = max(after - token_bytes * max(whole.sizes), 0)
    return Decoding(CachedDecoder, why_it_fails([1, 2]) is None, row_bytes, token_bytes)


def _always_a_mask(*args: Any, **options: Any) -> Any:
    """transformers reads a mask to see whether it can be left out, which makes the host wait."""
    return sdpa_mask(*args, **options | {"allow_is_causal_skip": False})


def _bytes_in(value: Any, seen: set[int]) -> int:
    """Of all tensors in a cache, whatever its class."""
    if id(value) in seen or isinstance(value, nn.Module | type):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return sum(_bytes_in(part, seen) for part in value)
