"""Name and shape a run's LoRA weights as peft saves them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from rlhf.checkpoint.base import Weights, adapter_settings
from rlhf.checkpoint.blueprint import ADAPTER_FOLDER, EARLIER_ADAPTER, NOT_JOINABLE
from rlhf.errors import RLHFError
from rlhf.models.loading.stored_adapter import ADAPTER, PEFT_PREFIX, PEFT_TOKEN_ROWS
from rlhf.models.loading.vocabulary import TOKEN_ROWS
from rlhf.models.tuning.experts import DOWN, UP

# For each adapted weight, its factors: down [E, rank, inputs] and up [E, outputs, rank].
# E is the number of experts, or 1.
_Factors = dict[str, list[Tensor]]


def as_peft_saves(trained: Weights, blueprint: Path) -> Iterator[tuple[str, Tensor]]:
    """The tensors of adapter_model.safetensors: LoRA's factors, token rows and score heads.

    If the run started from an adapter, the two are joined into one of their summed ranks.
    """
    folder, settings = blueprint / ADAPTER_FOLDER, adapter_settings(blueprint)
    if (folder / NOT_JOINABLE).exists():
        raise RLHFError(
            "There is no adapter to export: the run started from one that cannot be joined with "
            "its own. Export the merged model."
        )
    downs: _Factors = {}
    ups: _Factors = {}
    earlier = load_file(folder / EARLIER_ADAPTER) if (folder / EARLIER_ADAPTER).exists() else {}
    for name, tensor in earlier.items():
        weight, _, factor = name.partition(":")
        if factor == "down":
            downs[weight] = [tensor]
        elif factor == "up":  # peft will multiply it by the joined adapter's scale
            ups[weight] = [tensor * (settings["r"] / settings["lora_alpha"])]
        else:
            yield PEFT_PREFIX + name, tensor

    heads = tuple(f"{name}." for name in settings["modules_to_save"] or ())
    for name, tensor in trained:
        if name.endswith(TOKEN_ROWS):
            yield PEFT_PREFIX + name.removesuffix(f".{TOKEN_ROWS}") + PEFT_TOKEN_ROWS, tensor
        elif name.startswith(heads):
            yield PEFT_PREFIX + name, tensor
        for factors, letter, suffix in ((downs, "A", DOWN), (ups, "B", UP)):
            weight = name.replace(f".lora_{letter}.{ADAPTER}.", ".").removesuffix(suffix)
            if weight != name:
                factor_3d = tensor.detach().float().cpu().reshape(-1, *tensor.shape[-2:]).clone()
                factors.setdefault(weight, []).append(factor_3d)

    for weight in downs:
        down, up = torch.cat(downs[weight], 1), torch.cat(ups[weight], 2)
        unused = settings["r"] - down.shape[1]  # where only one of two joined adapters has a part
        down = torch.nn.functional.pad(down, (0, 0, 0, unused))
        up = torch.nn.functional.pad(up, (0, unused))
        layer = PEFT_PREFIX + _peft_layer(weight, settings)
        yield f"{layer}.lora_A.weight", down.flatten(0, 1)
        yield f"{layer}.lora_B.weight", up.permute(1, 2, 0).flatten(1).contiguous()


def _peft_layer(weight: str, settings: dict[str, Any]) -> str:
    """peft wraps a module once for each of its targeted parameters, the first one innermost."""
    owner = weight.rpartition(".")[0]
    parameters = settings.get("target_parameters") or []
    siblings = [name for name in parameters if name.rpartition(".")[0] == owner]
    if weight not in siblings:
        return owner
    depth = len(siblings) - 1 - siblings.index(weight)
    return ".".join([owner, *("base_layer" for _ in range(depth))])
