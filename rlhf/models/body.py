"""Run a causal model's body over ragged rows: packed where the model allows it, else padded."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.batch import Sequences
from rlhf.errors import RLHFError
from rlhf.images.families import FAMILIES
from rlhf.images.table import FIRST_IMAGE_ID
from rlhf.kernels.backend import Backend, select_tokens
from rlhf.kernels.choose import choose_backend
from rlhf.models.classes import blocks, sees_images, text_body
from rlhf.models.install.changes import Changes
from rlhf.models.install.options import BodyOptions
from rlhf.models.install.probe import dtype_of, probe_rows
from rlhf.models.install.setup import Installed, install
from rlhf.models.packing import PackedLayout, layout_inputs, padded_inputs
from rlhf.models.positions import angles_by_row, longest_short_row
from rlhf.models.router import router_loss_of
from rlhf.models.sequence_parallel import Share, SplitLayout
from rlhf.models.vision.inputs import PADDING, Vision
from rlhf.precision.dtypes import to_device

log = logging.getLogger(__name__)


class States(NamedTuple):
    """The last hidden states of N tokens, or under sequence parallelism of this rank's `share`."""

    hidden: Tensor
    share: Share | None = None

    def own(self, x: Tensor) -> Tensor:
        """The entries of `x` [N], on the CPU, that belong to `hidden`."""
        return self.share.of(x) if self.share else x

    def joined(self, results: Tensor) -> Tensor:
        """[N, ...] from a result for each of `hidden`."""
        return self.share.joined(results) if self.share else results


class Body:
    """The part of a model below its output head: from token ids to the last hidden states."""

    def __init__(self, model: Any, options: BodyOptions) -> None:
        module, self._config = text_body(model), model.config
        self.vision = Vision(model, options) if sees_images(model) else None
        self.module, self.device, self._options = module, options.device, options
        self.installed = Installed(choose_backend(self.device, self.dtype, fast=False))
        self.stock_attention = module.config._attn_implementation  # it takes padded rows
        self.longest_short_row = longest_short_row(module.config)
        self.router_loss = None
        if options.tuning:
            self.router_loss = router_loss_of(module, options.router_loss_coef)
        self._router_losses: Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.module)

    @property
    def backend(self) -> Backend:
        return self.installed.backend

    @property
    def is_packed(self) -> bool:
        return self.installed.why_padded is None

    def calibrate(self) -> None:
        """Apply the options. It runs forward passes, so the weights must be on their device."""
        options = self._options
        if self.router_loss:  # transformers' hooks would collect the routers' logits of each tile
            options = replace(options, tiles=False)
        self.installed = install(self.module, options)
        if self.vision:
            self.vision.install(self.backend.is_exact)
        if self.router_loss or self._options.router_loss_coef:
            self._check_router_loss()

    def hidden(self, sequences: Sequences, at: Tensor) -> Tensor:
        """[len(at), H] the last hidden states of the tokens `sequences.ids[at]`, on one rank."""
        assert sequences.group is None
        return self.states(sequences, at).hidden

    def states(self, sequences: Sequences, at: Tensor, as_sampled: bool = False) -> States:
        """`hidden`, or this rank's share of it if the rows are split over a group.

        With `as_sampled`, each is the state that its token had as the last of its row.
        """
        rows = len(sequences)
        if as_sampled and max(sequences.sizes) > self.longest_short_row:
            sequences, at = _with_short_starts(sequences, at, int(self.longest_short_row))
        router_loss = self.router_loss if torch.is_grad_enabled() else None
        options = {"output_router_logits": True} if router_loss else {}
        output, index, layout = self._run(sequences, **options)
        if router_loss:
            joins = [layout.joined] if isinstance(layout, SplitLayout) else []
            tokens = to_device(index, self.device)
            losses = router_loss.by_row(output.router_logits, tokens, sequences.lengths, *joins)
            self._router_losses = losses[:rows]
        share, places = layout.share(index[at]) if sequences.group else (None, index[at])
        states = output.last_hidden_state.flatten(0, 1)
        return States(select_tokens(states, to_device(places, self.device)), share)

    def image_inputs(
        self, rows: Sequence[np.ndarray], tokens: np.ndarray, layout: Any = None
    ) -> dict[str, Any]:
        """The keyword arguments of `module` that differ for a pass over `rows` that have images.

        Args:
            tokens: In the shape of the input's ids, the index of each among all the rows' tokens,
                or `PADDING`.
            layout: That of the pass, unless it is padded.
        """
        if self.vision is None:
            raise RLHFError(
                f"{self._config.name_or_path} is given an image, but is a "
                f"{self._config.model_type} model. Images are supported in {', '.join(FAMILIES)}."
            )
        return self.vision.inputs(rows, tokens, layout)

    def take_router_losses(self) -> Tensor:
        """[B] each row's `router_loss`, from the last call of `hidden` that had gradients."""
        losses, self._router_losses = self._router_losses, None
        assert losses is not None
        return losses

    def _run(self, sequences: Sequences, **options: Any) -> tuple[Any, Tensor, Any]:
        """transformers' output, [T] each token's place among all that are run, and any layout."""
        is_long = sequences.lengths > self.longest_short_row
        is_mixed = bool(is_long.any() and not is_long.all())
        layout: Any = None
        if sequences.group:
            layout = SplitLayout(sequences, self.backend, sequences.group)
            inputs, index = layout_inputs(layout), layout.packed_index
        elif self.is_packed:
            layout = PackedLayout(sequences, self.backend, kinds=is_long if is_mixed else None)
            inputs, index = layout_inputs(layout), layout.packed_index
        else:
            inputs, index = padded_inputs(sequences, self.device)
        if (ids := sequences.ids.numpy()).max() >= FIRST_IMAGE_ID:
            shape = (1, layout.width) if sequences.group else inputs["input_ids"].shape
            tokens = np.full(shape, PADDING)
            tokens.flat[index.numpy()] = np.arange(len(ids))
            tokens = tokens[:, layout.own] if sequences.group else tokens
            inputs |= self.image_inputs([ids[x] for x in sequences.token_slices], tokens, layout)
        with Changes() as changes:
            if is_mixed:
                places = torch.zeros(inputs["input_ids"].shape, dtype=torch.bool)
                places.view(-1)[index] = is_long.repeat_interleave(sequences.lengths)
                self._choose_angles_by_row(to_device(places, self.device), changes)
            return self.module(**inputs, use_cache=False, **options), index, layout

    def _choose_angles_by_row(self, is_long: Tensor, changes: Changes) -> None:
        inside = {part for block in blocks(self.module) for part in block.modules()}
        found = [x for x in self.module.modules() if type(x).__name__.endswith("RotaryEmbedding")]
        if not found or inside.intersection(found):
            raise RLHFError(
                f"This {self.module.config.model_type} model's LongRoPE can't run short and long "
                f"rows together. Set data.max_length={self.longest_short_row}."
            )
        for rotary in found:
            by_row = partial(angles_by_row, rotary.forward, int(self.longest_short_row), is_long)
            changes.set(rotary, "forward", by_row)

    def _check_router_loss(self) -> None:
        """The loss needs each layer's router logits, with a row for each position."""
        kind = self.module.config.model_type
        layers: Any = ()
        if self.router_loss:
            output, *_ = self._run(probe_rows(self.module), output_router_logits=True)
            positions = output.last_hidden_state.shape[:2].numel()
            layers = getattr(output, "router_logits", None) or ()
            fits = (isinstance(x, Tensor) and x.shape[:-1].numel() == positions for x in layers)
            if layers and all(fits):
                log.info("The routers' auxiliary loss has a weight of %g.", self.router_loss.coef)
                return
        if layers or self._options.router_loss_coef:
            raise RLHFError(
                f"This {kind} model gives no router logits for each token, so it can't have the "
                "routers' auxiliary loss. Set model.router_loss_coef=0."
            )
        log.info("This %s has no routers' loss, as in transformers: it gives no logits.", kind)
        self.router_loss = None


def _with_short_starts(sequences: Sequences, at: Tensor, length: int) -> tuple[Sequences, Tensor]:
    """Add the first `length` tokens of longer rows as rows of their own, and point `at` there."""
    row, position = torch.repeat_interleave(sequences.lengths)[at], sequences.positions[at]
    moves = (position < length) & (sequences.lengths[row] > length)
    cut, number = row[moves].unique(return_inverse=True)
    rows, at = sequences.tolist(), at.clone()
    at[moves] = len(sequences.ids) + number * length + position[moves]
    return Sequences.of([*rows, *(rows[x][:length] for x in cut.tolist())]), at
