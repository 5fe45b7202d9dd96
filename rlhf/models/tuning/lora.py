"""Choose the weights that LoRA adapts, add the adapters, and describe them for peft."""

import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.engine.memory import full_shape
from rlhf.errors import RLHFError, first_line
from rlhf.libraries import import_peft
from rlhf.models.classes import is_skeleton, name_of
from rlhf.models.loading.source import Source
from rlhf.models.loading.stored_adapter import ADAPTER, StoredAdapter, TrainedOn
from rlhf.models.loading.vocabulary import token_layers
from rlhf.models.tuning.experts import adapt_experts, is_expert_stack

log = logging.getLogger(__name__)

# A state-space layer hands these weights straight to its kernels, which would bypass an adapter.
_READ_BY_KERNELS = ("out_proj", "dt_proj")


@dataclass(frozen=True)
class AdapterExport:
    """What an export needs besides the trained weights. A model has it as `exported_adapter`.

    Attributes:
        config: peft's config for the exported adapter.
        earlier: If the run started from an adapter, that one's tensors. The export joins both, so
            that it applies to the same base. The names are a weight's, and for LoRA's factors
            also ":down" or ":up". None if the two cannot be joined.
    """

    config: Any
    earlier: dict[str, Tensor] | None
    base: TrainedOn


def choose_targets(module: Any, blocks: Sequence[nn.Module], wanted: Sequence[str]) -> list[str]:
    """The names of the weights in `blocks` to adapt, in the model's order.

    Each of `wanted`, which is `lora.targets`, matches the end of a layer's or a stack's name.
    """
    inside = {part for block in blocks for part in block.modules()}
    uses = Counter(x for _, x in module.named_parameters(remove_duplicate=False))
    known, default, out_of_reach = {}, [], []
    for prefix, part in module.named_modules():
        for name, weight in part.named_parameters(recurse=False) if part in inside else ():
            key = f"{prefix}.{name}"
            if uses[weight] > 1:
                continue  # several layers' adapters could not be merged into one shared weight
            if name == "weight" and is_plain_linear(part):
                known[key] = prefix
                if not _is_unsafe_to_adapt(module, prefix):
                    default.append(key)
            elif is_expert_stack(part, weight):
                known[key] = key.removesuffix(".weight")
                default.append(key)
            elif "expert" in key and len(full_shape(weight)) > 1 and "bias" not in name:
                out_of_reach.append(key)
    if not wanted:
        if out_of_reach and not is_skeleton(module):
            log.info("LoRA does not reach the experts' weights, such as %s.", out_of_reach[0])
        if not default:
            raise RLHFError(f"lora.rank: {module.config.model_type} has no layers to adapt.")
        return default
    chosen = set()
    for target in wanted:
        matches = [key for key, name in known.items() if f".{name}".endswith(f".{target}")]
        # The name of a linear layer doesn't select experts as well.
        chosen.update([key for key in matches if key.endswith(".weight")] or matches)
        if not matches:
            names = ", ".join(dict.fromkeys(map(_short_name, known))) or "none"
            raise RLHFError(f"lora.targets={target}: the blocks' linear layers are {names}.")
    if unsafe := sorted(chosen - {*default}):
        raise RLHFError(
            f"lora.targets: this model's code or peft can pass over an adapter on "
            f"{_short_name(unsafe[0])}, which would then change nothing. Leave that layer out."
        )
    return [key for key in known if key in chosen]


def add_adapters(module: Any, targets: Sequence[str], rank: int, alpha: float, seed: int) -> None:
    """Add a trainable adapter to each of the weights `targets`. It starts as no change."""
    peft = import_peft()
    stacks = [name for name in targets if len(full_shape(module.get_parameter(name))) == 3]
    layers = [name.removesuffix(".weight") for name in targets if name not in stacks]
    if layers:
        config = _peft_config(module, [f"{name}.weight" for name in layers], rank, alpha)
        try:
            with warnings.catch_warnings(action="ignore"):  # its advice is for `get_peft_model`
                peft.inject_adapter_in_model(config, module, ADAPTER)
        except ValueError as error:
            raise RLHFError(f"lora.targets: peft refuses them. {first_line(error)}") from None
    module.eval()
    # In fp32 and from a generator of their own, so that they are alike at any stage and precision.
    generator = torch.Generator().manual_seed(seed)
    for name in layers:
        adapted = module.get_submodule(name)
        down, up = adapted.lora_A[ADAPTER], adapted.lora_B[ADAPTER]
        uniform = 2 * torch.rand(down.weight.shape, generator=generator) - 1
        down.weight = nn.Parameter(uniform / down.in_features**0.5)
        up.weight = nn.Parameter(torch.zeros(up.weight.shape))
    for name in stacks:
        owner, _, own_name = name.rpartition(".")
        adapt_experts(module.get_submodule(owner), own_name, rank, alpha / rank, generator)


def describe_export(
    module: Any,
    source: Source,
    targets: Sequence[str],
    rank: int,
    alpha: float,
    heads: Sequence[str],
    tokens: Sequence[int],
) -> AdapterExport:
    """Call this before `add_adapters`, which renames weights.

    The modules `heads` are trained whole, and so are the rows of the `tokens`.
    """
    weights = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    token_weights = [f"{name_of(module, layer)}.weight" for layer in token_layers(module)]
    earlier = _earlier_tensors(module, source.adapter, heads) if source.adapter else {}
    adapted = {*targets, *(name.partition(":")[0] for name in earlier or () if ":" in name)}
    whole = [name for name in earlier or () if ":" not in name]
    saved_modules = [*heads, *dict.fromkeys(name.rpartition(".")[0] for name in whole)]
    # peft cannot both replace a module and adapt it.
    changed = [*adapted, *token_weights] if tokens else adapted
    if any(name.rpartition(".")[0] in saved_modules for name in changed):
        earlier = None

    earlier_ranks = [x.shape[1] for name, x in (earlier or {}).items() if name.endswith(":down")]
    total_rank = rank + max(earlier_ranks, default=0)
    total_alpha = alpha * total_rank / rank if earlier_ranks else alpha  # the scale stays the same
    config = _peft_config(module, [x for x in weights if x in adapted], total_rank, total_alpha)
    config.inference_mode = True
    config.modules_to_save = saved_modules or None
    config.task_type = "SEQ_CLS" if heads else "CAUSAL_LM"
    if tokens:
        layers = token_layers(module)
        is_tied = len(layers) == 2 and layers[0].weight is layers[1].weight
        own_rows = token_weights[:1] if is_tied else token_weights
        config.trainable_token_indices = {x.removesuffix(".weight"): list(tokens) for x in own_rows}
    base = TrainedOn()
    if source.adapter:
        base.nf4_weights = [source.adapter.rename(x, module) for x in source.adapter.nf4_weights]
    return AdapterExport(config, earlier, base)


def _earlier_tensors(
    module: Any, adapter: StoredAdapter, heads: Sequence[str]
) -> dict[str, Tensor] | None:
    factors = adapter.factors()
    if factors is None:
        return None
    tensors = {adapter.rename(name, module): x for name, x in adapter.whole.items()}
    for name, (down, up) in factors.items():
        own_name = adapter.rename(name, module)
        tensors |= {f"{own_name}:down": down, f"{own_name}:up": up}
    weights = dict(module.named_parameters(remove_duplicate=False))
    trained = tuple(f"{head}." for head in heads)
    return {
        name: x
        for name, x in tensors.items()
        if name.partition(":")[0] in weights and not name.startswith(trained)
    }


def _peft_config(module: Any, weights: Sequence[str], rank: int, alpha: float) -> Any:
    peft = import_peft()
    layers = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
    # A router is a module with a `weight`, but no linear layer.
    linear = [name for name in layers if isinstance(module.get_submodule(name), nn.Linear | Conv1D)]
    parameters = [name for name in weights if name.removesuffix(".weight") not in linear]
    return peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=linear,
        target_parameters=parameters or None,
        fan_in_fan_out=any(isinstance(module.get_submodule(name), Conv1D) for name in linear),
    )


def is_plain_linear(part: nn.Module) -> bool:
    """Other subclasses of nn.Linear, such as routers, compute something else."""
    is_falcons = type(part).__name__ == "FalconLinear"
    return type(part) in (nn.Linear, Conv1D) or is_falcons


def _is_unsafe_to_adapt(module: Any, layer: str) -> bool:
    """Whether an adapter on the linear `layer` would be passed over, here or in peft."""
    if module.config.model_type == "laguna" and ".shared_experts." in layer:
        return True  # peft garbles these names as it loads an adapter, and drops their weights
    parent, _, name = layer.rpartition(".")
    return name in _READ_BY_KERNELS and "Mixer" in type(module.get_submodule(parent)).__name__


def _short_name(weight: str) -> str:
    """`q_proj` for a linear layer, and `experts.down_proj` for a stack of experts."""
    owner, name = weight.split(".")[-2:]
    return owner if name == "weight" else f"{owner}.{name}"
