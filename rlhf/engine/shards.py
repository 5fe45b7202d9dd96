"""Read whole master weights out of a DeepSpeed checkpoint, one at a time, without DeepSpeed's help.

Its own converter joins all the shards of stages 1 and 2 in memory first. Here files are mapped,
and only the tensor in hand is copied.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf.engine.backends import PREFIX
from rlhf.engine.engine import TAG


def read_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Parameters and stored buffers by name. A tied parameter may appear under several names."""
    model = _load(sorted((folder / TAG).glob("*model_states.pt"))[0])
    files = sorted((folder / TAG).glob("*optim_states.pt"), key=_rank)
    shards = [_load(file)["optimizer_state_dict"] for file in files]
    if not shards:  # stage 0
        found = iter(model["module"].items())
    elif shards[0]["zero_stage"] == 3:
        found = _stage_3(model["param_shapes"], shards)
    else:
        found = _stages_1_and_2(model["param_shapes"], shards)
    for name, tensor in found:
        yield name.removeprefix(PREFIX), tensor
    for name in model["buffer_names"] if shards else ():
        yield name.removeprefix(PREFIX), model["module"][name]


def _stages_1_and_2(groups: list[dict[str, Any]], shards: list[Any]) -> Iterator[Any]:
    """A group's parameters lie end to end, and each rank holds one stretch of that."""
    paddings = shards[0].get("param_alignment_paddings")
    for index, shapes in enumerate(groups):
        stretches = [shard["single_partition_of_fp32_groups"][index] for shard in shards]
        start = 0
        for position, (name, shape) in enumerate(shapes.items()):
            yield name, torch.cat(_slice(stretches, start, shape.numel())).view(shape)
            start += shape.numel() + (paddings[index][position] if paddings else 0)


def _stage_3(groups: list[dict[str, Any]], shards: list[Any]) -> Iterator[Any]:
    """Each rank holds an equal part of every parameter, the last one padded."""
    start = 0
    for name, shape in (item for shapes in groups for item in shapes.items()):
        part = -(-shape.numel() // len(shards))
        pieces = [x for shard in shards for x in _slice(shard["fp32_flat_groups"], start, part)]
        yield name, torch.cat(pieces)[: shape.numel()].view(shape)
        start += part


def _slice(stretches: list[Tensor], start: int, length: int) -> list[Tensor]:
    """Views of `torch.cat(stretches)[start : start + length]`."""
    pieces = []
    for stretch in stretches:
        pieces.append(stretch.detach()[max(start, 0) : max(start + length, 0)])
        start -= len(stretch)
    return pieces


def _rank(file: Path) -> int:
    return int(re.findall(r"zero_pp_rank_(\d+)", file.name)[0])


def _load(file: Path) -> Any:
    return torch.load(file, map_location="cpu", mmap=True, weights_only=False)
