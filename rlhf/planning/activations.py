"""The memory that a pass through a model's body takes for each token.

One block of each kind is run forward and backward on the meta device, so that the figures follow
the model's own code: experts, linear attention and adapters need no formulas of their own.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from rlhf.config.schema import Config
from rlhf.kernels.backend import AttentionSpec, Backend, Recurrence
from rlhf.kernels.choose import choose_backend
from rlhf.kernels.recurrent.segments import Segments
from rlhf.models.classes import blocks, text_body
from rlhf.models.install.changes import Changes
from rlhf.models.install.fp32_attention import keep_attention_in_fp32
from rlhf.models.install.recognize import replace_formulas
from rlhf.models.install.recurrent import replace_mixers
from rlhf.models.install.residual import add_branches_in_fp32, keep_residual_in_fp32
from rlhf.models.install.setup import why_config_pads
from rlhf.models.packing import IMPLEMENTATION
from rlhf.planning.models import ModelUse
from rlhf.planning.tracing import ByteCounter, FusedKernels

# The trace is of one row. Up to this length it also shows attention that is quadratic in memory.
_LONGEST_TRACE = 2048


@dataclass(frozen=True)
class Activations:
    """Bytes per token, for the whole body."""

    kept: float  # from the forward pass until the backward pass
    backward: float  # the peak of the backward pass, with `kept`
    block_inputs: float  # what gradient checkpointing keeps, beside the last block's output
    inference: float  # the peak of a pass without gradients
    cache: float  # what generation keeps: keys, values, and a padded model's recurrent states
    stream: float  # one copy of the residual stream
    block_backward: float  # the peak of one block's backward pass
    # What one block's attention or recurrence takes, and what it gives.
    operands: float
    mixed: float
    state: float = 0  # of a packed model's recurrent layers, for a whole row
    notes: tuple[str, ...] = ()  # what transformers said about kernels that are not installed


@dataclass(frozen=True)
class _Block:
    """Bytes per token, for one block. Its input is not counted, and its output is."""

    kept: float
    backward: float
    inference: float
    cache: float
    operands: float
    mixed: float
    state: float = 0  # for a whole row


class _Layout:
    """One row of a packed model. It holds what the sampler's cache would, if the model samples."""

    def __init__(self, backend: Backend, row: int, samples: bool, pads: bool) -> None:
        self._backend, self._segments = backend, Segments([row], backend.device)
        self._samples, self._pads = samples, pads
        self.cache: list[Tensor] = []
        self.state_bytes = self.operand_bytes = self.mixed_bytes = 0

    def attend(self, _: nn.Module, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
        """Holds what `Backend.attention` does."""
        if self._samples and not torch.is_grad_enabled():
            self.cache += [k.clone(), v.clone()]
        self._count((q, k, v), len(q) * q.shape[1] * v.shape[2] * v.element_size())
        is_fused = not self._pads and (q.dtype == torch.float32 or not spec.softcap)
        if not is_fused:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        out = functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)
        return out if is_fused else out.clone()

    def recur(self, _: nn.Module, spec: Recurrence, *inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return self._backend.recur(spec, inputs, self._segments)
        out, state = self._backend.scan(spec, inputs, self._segments)
        self.state_bytes += state.nbytes
        self._count(inputs, out.nbytes)
        return out

    def _count(self, operands: tuple[Tensor, ...], result_bytes: int) -> None:
        if not torch.is_grad_enabled():
            self.operand_bytes += sum(x.nbytes for x in operands)
            self.mixed_bytes += result_bytes


def measure_activations(
    module: Any, use: ModelUse, config: Config, dtype: torch.dtype, row: int, pads_attention: bool
) -> Activations:
    """Trace a model on the meta device, which this sets up as a run sets up the real one.

    `row` is the longest row's tokens. With `pads_attention`, the GPU has no kernel for packed rows.
    """
    body, text = text_body(module), module.config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or -1  # -1 means no limit
    row = min(row, _LONGEST_TRACE, positions if positions > 0 else row)
    in_fp32 = config.numerics.fp32_residual
    with _kernel_notes() as notes:
        try:
            backend = _set_up(body, use, config, dtype)
            inputs: dict[str, Any] = {"use_cache": use.samples}
            if is_likely_packed(body, config):
                layout = _Layout(backend, row, use.samples, pads_attention)
                inputs = {"use_cache": False, "rlhf_layout": layout}
            traced = _trace(body, row, inputs)
        except Exception:  # as from code whose shapes depend on values, which meta tensors lack
            traced = []
    measured = traced or [_typical_block(text, config, dtype)] * text.num_hidden_layers

    # Blocks below the first trained one need no backward pass, unless the embedding is trained.
    is_trained = [any(p.requires_grad for p in block.parameters()) for block in blocks(body)]
    above = measured[is_trained.index(True) :] if any(is_trained) else measured
    stream = text.hidden_size * (4 if in_fp32 else dtype.itemsize)  # one copy of the residual
    *below, kept = accumulate((block.kept for block in above), initial=stream)
    return Activations(
        kept=kept,
        backward=max(held + block.backward for held, block in zip(below, above, strict=True)),
        block_inputs=len(above) * stream,
        inference=max(block.inference for block in measured) + 2 * stream,
        cache=sum(block.cache for block in measured),
        stream=stream,
        block_backward=max(block.backward for block in above),
        operands=max(block.operands for block in measured),
        mixed=max(block.mixed for block in measured),
        state=sum(block.state for block in measured),
        notes=tuple(notes),
    )


def typical_bytes(module: Any, config: Config, dtype: torch.dtype, is_trained: bool) -> float:
    """Roughly a pass's peak for each token, without the trace, which slows a start down."""
    text = module.config.get_text_config()
    block = _typical_block(text, config, dtype)
    if not is_trained:
        return block.inference
    kept = 4 * text.hidden_size if config.model.gradient_checkpointing else block.kept
    return len(blocks(module)) * kept + block.backward


def is_likely_packed(body: Any, config: Config) -> bool:
    """Whether it runs packed, and so uses the fast sampler, as far as that shows without a pass."""
    return config.model.fast_paths and not why_config_pads(body)


def _set_up(body: Any, use: ModelUse, config: Config, dtype: torch.dtype) -> Backend:
    """The formulas are traced as they run before they are compiled, which takes more memory."""
    backend = choose_backend(torch.device("meta"), dtype)
    for parameter in body.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    if config.numerics.fp32_residual and dtype != torch.float32:
        keep_residual_in_fp32(body, dtype)
    if use.fp32_attention and dtype != torch.float32:
        keep_attention_in_fp32(body, config.numerics.fp32_residual, backend)
    if config.model.fast_paths:
        replace_formulas(body, backend, Changes())
    if config.model.fast_paths and config.numerics.fp32_residual and dtype != torch.float32:
        add_branches_in_fp32(body, backend, Changes())
    if is_likely_packed(body, config):
        body.config._attn_implementation = IMPLEMENTATION
        replace_mixers(body, Changes())
    return backend


def _trace(body: Any, row: int, inputs: dict[str, Any]) -> list[_Block]:
    """The figures of every block. The model itself supplies their arguments."""
    found: dict[Any, tuple[_Block, Any]] = {}  # by kind: the figures, and the block's output
    in_order: list[_Block] = []

    def intercept(kind: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kind not in found:
            found[kind] = _run_block(forward, *args, **kwargs)
        in_order.append(found[kind][0])
        return found[kind][1]

    for block in blocks(body):
        kind = tuple((name, p.shape, p.requires_grad) for name, p in block.named_parameters())
        block.forward = partial(intercept, kind, block.forward)
    ids = torch.zeros((1, row), dtype=torch.long, device="meta")
    with torch.no_grad(), FusedKernels(), ByteCounter():
        body(input_ids=ids, **inputs)
    return in_order


def _run_block(
    forward: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any
) -> tuple[_Block, Any]:
    """A block's figures, and its output."""

    def first(output: Any) -> Tensor:
        return output if isinstance(output, Tensor) else output[0]

    def without_cache(argument: Any) -> Any:
        return None if isinstance(argument, transformers.Cache) else argument

    layout = kwargs.get("rlhf_layout")
    if layout:
        layout.cache, layout.state_bytes, layout.operand_bytes, layout.mixed_bytes = [], 0, 0, 0
    with ByteCounter() as inference:
        output = forward(hidden, *args, **kwargs)
    extra_outputs = () if isinstance(output, Tensor) else output[1:]
    returned = sum(x.nbytes for x in (first(output), *extra_outputs) if isinstance(x, Tensor))
    cache = sum(x.nbytes for x in layout.cache) if layout else max(inference.held - returned, 0)

    hidden = hidden.detach().requires_grad_()
    kwargs = {name: without_cache(argument) for name, argument in kwargs.items()}
    with ByteCounter() as training, torch.enable_grad():
        result = first(forward(hidden, *map(without_cache, args), **kwargs))
        kept = training.held
        # The weights' gradients are left out, since they don't grow with the tokens.
        torch.autograd.grad(result, hidden, torch.empty_like(result))
    tokens = hidden.shape[:-1].numel()
    mixing = (layout.operand_bytes, layout.mixed_bytes) if layout else (0, 0)
    sizes = (kept, training.peak, inference.peak - cache, cache, *mixing)
    state = layout.state_bytes if layout else 0
    return replace(_Block(*(size / tokens for size in sizes)), state=state), output


def _typical_block(text: Any, config: Config, dtype: torch.dtype) -> _Block:
    """For a model that cannot be traced: attention and a gated MLP, with the experts in use."""
    width = text.hidden_size
    mlp = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    mlp = max(mlp) if isinstance(mlp, list) else mlp or 4 * width
    mlp *= getattr(text, "num_experts_per_tok", None) or 1
    mlp_tensors = 3 if config.model.fast_paths else 4  # our gate keeps one fewer
    kept = (6 * width + mlp_tensors * mlp) * dtype.itemsize + 8 * width
    heads = getattr(text, "num_attention_heads", None) or 1
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    queries, cache = dtype.itemsize * width, 2 * dtype.itemsize * width * key_heads / heads
    return _Block(kept, 1.5 * kept, 0.75 * kept, cache, queries + cache, queries)


@contextmanager
def _kernel_notes() -> Iterator[list[str]]:
    """Collect transformers' warnings about missing kernels, which a run would otherwise silence."""
    notes: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        notes.append(record.getMessage())
        return False

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addFilter(collect)
    try:
        yield notes
    finally:
        logger.removeFilter(collect)
        logger.setLevel(level)
