"""Give a model its fp32 parts and its backend. Each change is checked against the stock model."""

import logging
import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.errors import RLHFError
from rlhf.kernels.backend import AttentionSpec, Backend, Recurrence
from rlhf.kernels.choose import choose_backend
from rlhf.kernels.exact import NotExactError
from rlhf.kernels.recurrent.segments import Segments
from rlhf.models.classes import blocks, has_experts
from rlhf.models.install import layers, recurrent
from rlhf.models.install.changes import Changes
from rlhf.models.install.exact import make_exact
from rlhf.models.install.fp32_attention import choose_fp32_attention
from rlhf.models.install.offload import Offloader
from rlhf.models.install.options import BodyOptions
from rlhf.models.install.packed_weights import results_as_views
from rlhf.models.install.probe import (
    agree,
    count_probes,
    dtype_of,
    padded_states,
    probe_rows,
    why_it_differs,
)
from rlhf.models.install.recognize import replace_formulas, replace_linear_layers
from rlhf.models.install.residual import add_branches_in_fp32, keep_residual_in_fp32
from rlhf.models.install.tiles import in_tiles
from rlhf.models.packing import IMPLEMENTATION, PackedLayout, run_layout
from rlhf.models.positions import longest_short_row, widest_shifted_row
from rlhf.models.tuning.experts import use_grouped_matmuls

log = logging.getLogger(__name__)

OVERFLOWS = "it overflows on a few random tokens"  # a reason to run padded


@dataclass(frozen=True)
class Installed:
    """What a model has been given.

    Attributes:
        formulas: The names of those that its modules have handed to the backend.
        why_padded: None if it runs on packed rows, with the backend's attention.
        cache_bytes_per_token: Of one token's keys and values, if it runs packed.
        joins: Whether a rollout may join the layers that get the same input into one matmul.
    """

    backend: Backend
    formulas: tuple[str, ...] = ()
    why_padded: str | None = "model.fast_paths is false"
    cache_bytes_per_token: int = 0
    joins: bool = False
    state_bytes_per_row: int = 0

    def describe(self) -> str:
        attention = "transformers' attention on padded rows" if self.why_padded else "packed rows"
        formulas = f"; our {', '.join(self.formulas)}" if self.formulas else ""
        return f"{self.backend.name}; {attention}{formulas}"


def install(body: Any, options: BodyOptions) -> Installed:
    """For a causal model without its head. It runs passes, so the weights must be on the device."""
    device, dtype = options.device, dtype_of(body)
    use_grouped_matmuls(body.config)
    plain = choose_backend(device, dtype, fast=False)
    with plain.function_mode() or nullcontext():
        if options.fp32_residual and dtype != torch.float32:
            keep_residual_in_fp32(body, dtype)
        _require_causal(body, device)
        in_fp32 = choose_fp32_attention(body, options.fp32_attention, options.fp32_residual, plain)
        expected = padded_states(body, device)
    installed = _install_exact(body, options, expected) if options.exact else None
    if installed is None:
        fast, needs = options.fast_paths, recurrent.operations_of(body)
        backend = choose_backend(device, dtype, fast=fast, fp32_attention=in_fp32, recurrent=needs)
        installed = _install_backend(body, backend, options, expected, Changes())
    if options.fast_paths and installed.why_padded:
        kind = body.config.model_type
        log.info("This %s runs padded, which is slower: %s.", kind, installed.why_padded)
    is_tiled = options.tiles and not installed.why_padded and _tile_blocks(body, installed.backend)
    if options.gradient_checkpointing and not is_tiled:
        recompute_blocks(body)
    _offload_activations(body, options)
    return installed


def install_in_encoder(module: Any, options: BodyOptions) -> Installed:
    """For a classifier that runs by its own forward pass, such as BERT."""
    backend = choose_backend(options.device, dtype_of(module), fast=options.fast_paths)
    if options.fp32_attention is True:  # `auto` measures only causal models
        choose_fp32_attention(module.base_model, True, False, backend)
    replace_linear_layers(module, backend, Changes())
    _widen_own_matmuls(module, backend, Changes())
    if options.gradient_checkpointing:
        recompute_blocks(module)
    _offload_activations(module, options)
    return Installed(backend, why_padded="it is an encoder")


def _install_exact(body: Any, options: BodyOptions, expected: Tensor) -> Installed | None:
    """With `auto`, None if the model or the device can't be exact. The model is then as it was."""
    try:
        needs = recurrent.operations_of(body)
        backend = choose_backend(options.device, dtype_of(body), exact=True, recurrent=needs)
        with Changes() as changes:
            installed = _install_backend(body, backend, options, expected, changes)
            if reason := installed.why_padded:
                raise NotExactError(f"this {body.config.model_type} runs padded, because {reason}")
            make_exact(body, backend, changes)
            changes.pop_all()
    except NotExactError as error:
        if options.exact != "auto":
            raise
        log.warning(
            "numerics.exact=auto stays off: %s. A repeat of this run may differ by rounding.",
            error.reason,
        )
        return None
    return installed


def _install_backend(
    body: Any, backend: Backend, options: BodyOptions, expected: Tensor, changes: Changes
) -> Installed:
    """`expected` are the model's `padded_states` as it is."""
    replace_linear_layers(body, backend, changes)
    widening, fusing = changes.enter_context(Changes()), changes.enter_context(Changes())
    _widen_own_matmuls(body, backend, widening)
    if not options.fast_paths:
        return Installed(backend)
    formulas = replace_formulas(body, backend, fusing)
    if options.fp32_residual and dtype_of(body) != torch.float32:
        add_branches_in_fp32(body, backend, fusing)
    states = cache(partial(padded_states, body, backend.device))
    # A model that overflows has no results to compare. The run goes on to say in which layer.
    if expected.isfinite().all() and (problem := why_it_differs(states, expected, body)):
        log.warning("This model keeps its own layers, which is slower: ours %s.", problem)
        fusing.close()
        formulas = []
    else:
        expected = states()
        if options.fp32_residual and dtype_of(body) != torch.float32:
            _round_inside_norms(body, backend.device, expected)
    joins = (
        options.samples and backend.joins_layers and _takes_views(body, backend.device, expected)
    )
    why_padded, cache_bytes, state_bytes = _start_packing(body, backend, expected, changes)
    if not why_padded and not has_experts(body):
        widening.close()  # the backend does all its matmuls
    return Installed(backend, tuple(formulas), why_padded, cache_bytes, joins, state_bytes)


def _takes_views(body: nn.Module, device: torch.device, expected: Tensor) -> bool:
    with results_as_views(body):
        return not why_it_differs(partial(padded_states, body, device), expected, body)


def _widen_own_matmuls(body: nn.Module, backend: Backend, changes: Changes) -> None:
    """On a CPU that lacks the dtype. In each part that checkpointing may rerun by itself."""
    if not backend.is_exact and (mode := backend.function_mode()):
        adapted_experts = [x for x in body.modules() if hasattr(x, "lora_scale")]
        for module in [*(blocks(body) or [body]), *adapted_experts]:
            changes.set(module, "forward", partial(layers.in_mode, mode, module.forward))


def _round_inside_norms(body: nn.Module, device: torch.device, before: Tensor) -> None:
    """With an fp32 residual stream, have the blocks' norms give 16 bits.

    Attention and the MLP round their inputs anyway, so this saves work and changes no bit. If the
    hidden states do change, something else reads those results, and they stay in fp32.
    """
    forwards = [child.forward for block in blocks(body) for child in block.children()]
    if norms := [x for x in forwards if isinstance(x, layers.RMSNorm)]:
        for norm in norms:
            norm.rounds = True
        is_unchanged = torch.equal(padded_states(body, device), before)
        for norm in norms:
            norm.rounds = is_unchanged


def _start_packing(
    body: Any, backend: Backend, expected: Tensor, changes: Changes
) -> tuple[str | None, int, int]:
    """Switch to packed rows if the model can take them.

    Returns why not, the cache's bytes for a token, and the recurrent states' for a row.
    """
    if reason := why_config_pads(body):
        return reason, 0, 0
    windows, sizes, states = set[int | None](), list[int](), dict[nn.Module, int]()

    def observe(_: nn.Module, k: Tensor, v: Tensor, spec: AttentionSpec) -> None:
        windows.add(spec.window)
        sizes.append(k[0].nbytes + v[0].nbytes)

    def observe_state(layer: nn.Module, spec: Recurrence, inputs: tuple[Tensor, ...]) -> None:
        _, state = backend.scan(spec, tuple(x[:1] for x in inputs), Segments([1], backend.device))
        states[layer] = state.nbytes

    probe = probe_rows(body, count_probes(body))
    layout = PackedLayout(probe, backend, observe, on_inputs=observe_state)
    last_tokens = layout.packed_index[probe.ends].to(backend.device)
    packing = changes.enter_context(Changes())
    packing.set(body.config, "_attn_implementation", IMPLEMENTATION)
    recurrent.replace_mixers(body, packing)
    with recurrent.watching_for_leaks(body, last_tokens) as leaks:
        problem = why_it_differs(
            lambda: run_layout(body, layout)[layout.packed_index], expected, body
        )
    reason = problem and (f"a packed pass {problem}" if expected.isfinite().all() else OVERFLOWS)
    if leaks:
        reason = f"its {leaks[0]} has a recurrence that rlhf can't keep apart by row"
    if states and any(isinstance(x, nn.Conv1d) and x not in states for x in body.modules()):
        reason = reason or "it has a convolution that rlhf can't keep apart by row"
    # The probe is shorter than any window, so it can't show that one is missing.
    config = body.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    if window and _attention_types(body) != {"full_attention"} and window not in windows:
        reason = reason or "its sliding window exists only as a mask"
    if reason:
        packing.close()
    return reason, sum(sizes), sum(states.values())


def why_config_pads(body: Any) -> str | None:
    """What keeps a model from packed rows, as far as that shows without a pass."""
    config = body.config.get_text_config()
    # Hybrids that call transformers' attention function don't all say so.
    if not getattr(body, "_supports_attention_backend", False) and not recurrent.mixers(body):
        return "it has attention code of its own"
    if mixer := recurrent.unknown_mixer(body):
        return f"its {mixer} has a recurrence that rlhf can't keep apart by row"
    if others := _attention_types(body) - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {min(others)}"
    if "dynamic" in str(getattr(config, "rope_parameters", None)):
        return "its position encoding depends on the batch's length"
    if math.isfinite(widest_shifted_row(config)):
        return "its attention's temperature ignores the positions that it is given"
    return None


def _attention_types(body: Any) -> set[str]:
    kinds = set(getattr(body.config.get_text_config(), "layer_types", None) or ())
    return kinds - recurrent.LAYER_TYPES if recurrent.mixers(body) else kinds


def _require_causal(body: Any, device: torch.device) -> None:
    """Some families have a causal class, but look ahead unless their config says otherwise."""
    ids = probe_rows(body).ids[:16].view(2, 8).clone()
    ids[1, :4] = ids[0, :4]
    first, second = body(input_ids=ids.to(device), use_cache=False).last_hidden_state[:, :4]
    if first.isfinite().all() and not agree(first, second, dtype_of(body)):
        raise RLHFError(
            f"{body.config.name_or_path}: this {body.config.model_type} model is not causal. "
            "What it computes for a token depends on the tokens that follow."
        )


def _tile_blocks(body: Any, backend: Backend) -> bool:
    """Returns False, and changes nothing, if the blocks' code mixes tokens by itself."""

    def tile(size: int, changes: Changes) -> None:
        for block in blocks(body):
            changes.set(block, "forward", partial(in_tiles, block, block.forward, size))

    layout = PackedLayout(probe_rows(body, count_probes(body)), backend)
    states = partial(run_layout, body, layout)
    expected = states()[layout.packed_index]
    with Changes() as changes:
        tile(len(layout.ids) // 2 + 1, changes)
        problem = why_it_differs(lambda: states()[layout.packed_index], expected, body)
    if problem and expected.isfinite().all():
        log.warning("Long rows take more memory than planned: a pass in tiles %s.", problem)
        return False
    tile(backend.sizes.tile_tokens, Changes())
    return bool(blocks(body))


def _offload_activations(module: Any, options: BodyOptions) -> None:
    if options.offload_activations and options.device.type == "cuda":
        offloader = Offloader()
        # The frozen blocks below the first trained one keep nothing.
        for block in dropwhile(_is_frozen, blocks(module)):
            block.forward = partial(offloader.run, block.forward)


def _is_frozen(module: nn.Module) -> bool:
    return not any(x.requires_grad for x in module.parameters())


def why_not_parallel(body: Any) -> str | None:
    """What rules out sequence and tensor parallelism, as far as that shows without a pass."""
    if math.isfinite(longest_short_row(body.config)):
        return "its position encoding depends on a row's length"
    return why_config_pads(body)


def recompute_blocks(module: Any) -> None:
    """Turn gradient checkpointing on.

    transformers' own switch for it works only in training mode, which would also enable dropout.
    """
    if not blocks(module):
        kind = module.config.model_type
        raise RLHFError(f"model.gradient_checkpointing: {kind} doesn't support it.")
    for block in blocks(module):
        block.forward = partial(layers.checkpointed, block.forward)
