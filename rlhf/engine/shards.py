"""Read whole tensors out of a DeepSpeed checkpoint, one at a time, whatever wrote it.

DeepSpeed's own converters join all the shards of stages 1 and 2 in memory, or write a second copy
to disk. Here files are mapped, and a tensor is copied only if it spans several shards.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf.engine.optimizers.eight_bit import PIECES, moment_of
from rlhf.engine.patches import read_file

PREFIX = "model."  # of every weight's name in a DeepSpeed checkpoint
TAG = "zero"  # the folder that DeepSpeed writes its own files into
MOMENTS = ("exp_avg", "exp_avg_sq")

Named = Iterator[tuple[str, Tensor]]


class Shards:
    def __init__(self, folder: Path) -> None:
        self._model = read_file(min((folder / TAG).glob("*model_states.pt")), mmap=True)
        files = sorted((folder / TAG).glob("*optim_states.pt"), key=_rank)  # none at stage 0
        self._ranks = [read_file(file, mmap=True)["optimizer_state_dict"] for file in files]
        self._is_stage_3 = any(rank.get("zero_stage") == 3 for rank in self._ranks)

    def weights(self) -> Named:
        """The master weights. A tied one may appear under each of its names."""
        if not self._ranks:
            buffers = self._model["buffer_names"]
            return _without_prefix(
                item for item in self._model["module"].items() if item[0] not in buffers
            )
        key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        return _without_prefix(self._whole([rank[key] for rank in self._ranks]))

    def buffers(self) -> Named:
        return _without_prefix(
            (name, self._model["module"][name]) for name in self._model["buffer_names"]
        )

    def moments(self, key: str) -> Named:
        """One of AdamW's `MOMENTS`, for each trained weight. Under Muon some lack the second."""
        states = self._adam_states()
        if any(PIECES in state for of_rank in states for state in of_rank.values()):
            return self._from_pieces(states, key)
        if not self._ranks:
            names = self._model["optimized_names"]
            return (
                (names[index], state[key]) for index, state in states[0].items() if key in state
            )
        if not states[0]:
            return iter(())
        flats = [[state[i].get(key) for i in sorted(state)] for state in states]
        return _without_prefix(self._whole(flats))

    @property
    def optimizer_steps(self) -> float:
        return max((float(state["step"]) for state in self._adam_states()[0].values()), default=0)

    def _adam_states(self) -> list[dict[int, Any]]:
        key = "optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"
        return [x["state"] for x in [r[key] for r in self._ranks] or [self._model["optimizer"]]]

    def _from_pieces(self, states: list[dict[int, Any]], key: str) -> Named:
        """8-bit moments are stored by parameter, with a piece on each rank that has some of it."""
        by_name: dict[str, list[Any]] = {}
        for state in (state for of_rank in states for state in of_rank.values()):
            for name, piece in state.get(PIECES, {}).items():
                by_name.setdefault(name, []).append(piece)
        for name, weight in self.weights():
            if name in by_name:
                yield name, _joined([moment_of(x, key) for x in by_name[name]]).view(weight.shape)

    def _whole(self, flats: list[list[Any]]) -> Named:
        """`flats` holds, for each rank, its flat tensors. Below stage 3, None skips a group."""
        groups = self._model["param_shapes"]
        if self._is_stage_3:  # each rank has an equal part of every parameter, the last one padded
            start = 0
            for name, shape in (item for shapes in groups for item in shapes.items()):
                part = -(-shape.numel() // len(flats))
                pieces = [piece for flat in flats for piece in _slice(flat, start, part)]
                yield name, _joined(pieces)[: shape.numel()].view(shape)
                start += part
            return
        paddings = self._ranks[0].get("param_alignment_paddings")
        for index, shapes in enumerate(groups):  # stages 1 and 2 cut each flat group into shards
            start, shards = 0, [flat[index] for flat in flats]
            if shards[0] is None:
                continue
            for position, (name, shape) in enumerate(shapes.items()):
                yield name, _joined(_slice(shards, start, shape.numel())).view(shape)
                start += shape.numel() + (paddings[index][position] if paddings else 0)


def _without_prefix(tensors: Named) -> Named:
    return ((name.removeprefix(PREFIX), tensor) for name, tensor in tensors)


def _slice(shards: list[Tensor], start: int, length: int) -> list[Tensor]:
    """Views of `torch.cat(shards)[start : start + length]`."""
    pieces = []
    for shard in shards:
        pieces.append(shard.detach()[max(start, 0) : max(start + length, 0)])
        start -= len(shard)
    return pieces


def _joined(pieces: list[Tensor]) -> Tensor:
    filled = [piece for piece in pieces if len(piece)]
    return filled[0] if len(filled) == 1 else torch.cat(pieces)


def _rank(file: Path) -> int:
    return int(re.findall(r"zero_pp_rank_(\d+)", file.name)[0])
