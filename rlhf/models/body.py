"""Run a causal model's body over ragged rows: packed where the model allows it, else padded."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlhf.batch import Sequences
from rlhf.errors import RLHFError, first_line, is_out_of_memory
from rlhf.models.attention import AttentionParams, RowLengths
from rlhf.models.exact import NotExactError
from rlhf.models.exact.install import make_exact
from rlhf.models.exact.kernels import Kernels
from rlhf.models.fp32_attention import Decision, choose_fp32_attention, is_needed
from rlhf.models.fused import fuse
from rlhf.models.fused.norm import round_inside_norms
from rlhf.models.last_mlp import find_last_mlp, only_for
from rlhf.models.linear import use_fastest_cpu_products
from rlhf.models.packing import (
    IMPLEMENTATION,
    PackedLayout,
    layout_inputs,
    run_layout,
    select_tokens,
)
from rlhf.models.residual import blocks, keep_residual_in_fp32
from rlhf.models.router import router_loss_of
from rlhf.models.tuning.experts import use_grouped_products
from rlhf.models.tuning.parts import Tuning
from rlhf.precision.dtypes import to_device
from rlhf.precision.products import speed_up_cpu_products

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BodyOptions:
    device: torch.device
    fp32_residual: bool = True
    gradient_checkpointing: bool = False
    fast_paths: bool = True
    tuning: Tuning | None = None  # None for a model that is not trained
    router_loss_coef: float | None = None  # None leaves it to the model's config
    exact: bool | Literal["auto"] = False  # "auto": wherever the model and the device allow it
    fp32_attention: bool | Decision = is_needed


class Body:
    """The part of a model below its output head: from token ids to the last hidden states."""

    def __init__(self, module: Any, options: BodyOptions) -> None:
        self.module, self.device, self._options = module, options.device, options
        self.is_packed = False
        self.exact_kernels: Kernels | None = None
        self.cache_bytes_per_token = 0  # of one token's keys and values; known for a packed model
        self._stock_attention = module.config._attn_implementation
        self.router_loss = None
        if options.tuning:
            self.router_loss = router_loss_of(module, options.router_loss_coef)
        self._router_losses: Tensor | None = None
        self._last_mlp: nn.Module | None = None  # see `skip_unread_tokens`

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    @property
    def has_fast_paths(self) -> bool:
        return self._options.fast_paths

    @property
    def is_exact(self) -> bool:
        """Whether a token's results are the same bits in any batch, and in decoding."""
        return self.exact_kernels is not None

    def calibrate(self) -> None:
        """Apply the options. It runs forward passes, so the weights must be on their device."""
        use_grouped_products(self.module.config)
        if self.device.type == "cpu":
            speed_up_cpu_products(self.dtype, self._options.fast_paths)
        has_fp32_stream = self._options.fp32_residual and self.dtype != torch.float32
        if has_fp32_stream:
            keep_residual_in_fp32(self.module, self.dtype)
        self._require_causal()
        choose_fp32_attention(
            self.module, self._options.fp32_attention, self._options.fp32_residual, self.device
        )
        reason: str | None = "model.fast_paths is false"
        if self._options.fast_paths:
            fuse(self.module, self.device)
            if self.device.type == "cpu":
                use_fastest_cpu_products(self.module)
            if reason := self._start_packing():
                name = self.module.config.model_type
                log.info("This %s runs padded, which is slower: %s.", name, reason)
            if has_fp32_stream and self.device.type == "cuda":
                probe = self.probe()
                round_inside_norms(self.module, partial(self.hidden, probe, probe.ends))
        if self._options.exact:
            self._become_exact(why_padded=reason)
        if self._options.gradient_checkpointing:
            recompute_blocks(self.module)
        if self.router_loss or self._options.router_loss_coef:
            self._check_router_loss()

    def skip_unread_tokens(self) -> None:
        """After `calibrate`: have `hidden` run the last MLP only on the tokens that it returns.

        Not on a GPU, whose memory plan counts every block alike. Nor with gradient checkpointing,
        which runs the block again later.
        """
        if not self.is_packed or self.device.type != "cpu" or self._options.gradient_checkpointing:
            return
        if (mlp := find_last_mlp(self.module)) is None:
            return
        probe = self.probe()
        plain, self._last_mlp = self.hidden(probe, probe.ends), mlp
        try:
            fits = self.agree(self.hidden(probe, probe.ends), plain)
        except Exception as error:  # each family fails in its own way
            if is_out_of_memory(error):
                raise
            fits = False
        if not fits:
            self._last_mlp = None

    def hidden(self, sequences: Sequences, at: Tensor) -> Tensor:
        """[len(at), H] the last hidden states of the tokens `sequences.ids[at]`."""
        router_loss = self.router_loss if torch.is_grad_enabled() else None
        options = {"output_router_logits": True} if router_loss else {}
        output, index = self._run(sequences, at, **options)
        if router_loss:
            tokens = to_device(index, self.device)
            self._router_losses = router_loss.by_row(
                output.router_logits, tokens, sequences.lengths
            )
        states = output.last_hidden_state.flatten(0, 1)
        return select_tokens(states, to_device(index[at], self.device))

    def take_router_losses(self) -> Tensor:
        """[B] each row's `router_loss`, from the last call of `hidden` that had gradients."""
        losses, self._router_losses = self._router_losses, None
        assert losses is not None
        return losses

    @contextmanager
    def stock_attention(self) -> Iterator[None]:
        """Inside this context `module` uses transformers' own attention, and takes padded rows."""
        config = self.module.config
        ours, config._attn_implementation = config._attn_implementation, self._stock_attention
        try:
            yield
        finally:
            config._attn_implementation = ours

    def agree(self, fast: Tensor, plain: Tensor) -> bool:
        """Whether two computations of the same hidden states differ only by rounding."""
        tolerance = {torch.bfloat16: 0.05, torch.float16: 0.01}.get(self.dtype, 1e-4)
        return bool((fast - plain).float().norm() <= tolerance * plain.float().norm())

    def probe(self) -> Sequences:
        """Three random rows of unequal length for self-checks. Two of them share a prefix."""
        generator = torch.Generator().manual_seed(0)
        vocabulary = self.module.config.get_text_config().vocab_size
        ids = torch.randint(vocabulary, (16,), generator=generator).tolist()
        return Sequences.of([ids[:7], ids[:2] + ids[7:9], ids[9:]])

    def _run(
        self, sequences: Sequences, at: Tensor | None = None, **options: Any
    ) -> tuple[Any, Tensor]:
        """transformers' output, and [T] on the CPU, each token's position in it when flattened.

        If `at` is given, the output may be right only for those tokens.
        """
        if self.is_packed:
            layout = PackedLayout(sequences, self.device)
            inputs, index = layout_inputs(layout), layout.packed_index
        else:
            # Padding is on the right, where no real token can see it, so it needs no mask.
            rows = RowLengths(sequences.lengths, torch.device("cpu"))
            inputs = {"input_ids": to_device(sequences.ids[rows.pad_index], self.device)}
            index = rows.unpad_index
        skipping: AbstractContextManager[None] = nullcontext()
        if self._last_mlp is not None and at is not None:
            skipping = only_for(self._last_mlp, index[at].unique())
        with skipping:
            return self.module(**inputs, use_cache=False, **options), index

    def _become_exact(self, why_padded: str | None) -> None:
        try:
            if why_padded:
                kind = self.module.config.model_type
                raise NotExactError(f"this {kind} runs padded, because {why_padded}")
            self.exact_kernels = make_exact(self.module, self.probe(), self.device, self.dtype)
        except NotExactError:
            if self._options.exact != "auto":
                raise

    def _require_causal(self) -> None:
        """Some families have a causal class, but look ahead unless their config says otherwise."""
        ids = self.probe().ids[:16].view(2, 8).clone()
        ids[1, :4] = ids[0, :4]
        output = self.module(input_ids=ids.to(self.device), use_cache=False)
        first, second = output.last_hidden_state[:, :4]
        if first.isfinite().all() and not self.agree(first, second):
            config = self.module.config
            raise RLHFError(
                f"{config.name_or_path}: this {config.model_type} model is not causal. "
                "What it computes for a token depends on the tokens that follow."
            )

    def _check_router_loss(self) -> None:
        """The loss needs each layer's router logits, with a row for each position."""
        kind = self.module.config.model_type
        if self.router_loss:
            output, _ = self._run(self.probe(), output_router_logits=True)
            positions = output.last_hidden_state.shape[:2].numel()
            layers = getattr(output, "router_logits", None) or [None]
            if all(isinstance(x, Tensor) and x.shape[:-1].numel() == positions for x in layers):
                log.info("The routers' auxiliary loss has a weight of %g.", self.router_loss.coef)
                return
        if self._options.router_loss_coef:
            raise RLHFError(f"model.router_loss_coef: this {kind} model gives no router logits.")
        log.warning("The routers' auxiliary loss is left out: %s gives no router logits.", kind)
        self.router_loss = None

    def _start_packing(self) -> str | None:
        """Switch to packing if it gives the same results as padding. Otherwise return why not."""
        config = self.module.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if not getattr(self.module, "_supports_attention_backend", False):
            return "it has attention code of its own"
        if kinds - {"full_attention", "sliding_attention"}:
            return "it has layers other than full and sliding attention"
        if _rope_depends_on_length(config):
            return "its position encoding depends on the batch's length"
        windows: set[int | None] = set()

        def observe(_: nn.Module, k: Tensor, v: Tensor, params: AttentionParams) -> None:
            windows.add(params.window)
            self.cache_bytes_per_token += k[0].nbytes + v[0].nbytes

        probe = self.probe()
        plain = self.hidden(probe, torch.arange(len(probe.ids)))
        layout = PackedLayout(probe, self.device, observe)
        self.module.config._attn_implementation = IMPLEMENTATION
        try:
            fits = self.agree(run_layout(self.module, layout)[layout.packed_index], plain)
            reason = None if fits else "packed and padded passes did not agree"
        except Exception as error:  # each family fails in its own way
            if is_out_of_memory(error):
                raise
            reason = f"a packed pass failed ({first_line(error)})"
        # The probe is shorter than any window, so it can't show that one is missing.
        window = getattr(config, "sliding_window", None)
        if window and kinds != {"full_attention"} and window not in windows:
            reason = reason or "its sliding window exists only as a mask"
        self.is_packed = reason is None
        if reason:
            self.module.config._attn_implementation = self._stock_attention
        return reason


def recompute_blocks(module: Any) -> None:
    """Turn gradient checkpointing on.

    transformers' own switch for it works only in training mode, which would also enable dropout.
    """
    if not blocks(module):
        kind = module.config.model_type
        raise RLHFError(f"model.gradient_checkpointing: {kind} doesn't support it.")
    for block in blocks(module):
        block.forward = partial(_recomputed, block.forward)


def _rope_depends_on_length(config: Any) -> bool:
    return "dynamic" in str(getattr(config, "rope_parameters", None))


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
