"""torch's Muon for the matrices in a model's blocks, and AdamW for its other weights.

Muon orthogonalizes a whole matrix's update (Jordan et al., 2024). That is scaled to the size of
AdamW's (Liu et al., 2025), so the two share a learning rate and a weight decay.

At ZeRO's stages 1 and 2 a rank's shard holds whole matrices, except at its two ends. The ranks that
share a matrix each step all of it, and keep their own part.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlhf.engine.memory import full_shape
from rlhf.engine.optimizers.adamw import GatedAdamW
from rlhf.engine.patches import Piece
from rlhf.kernels.choose import choose_backend

_Matrix = tuple[str, int]  # a parameter's name, and the number of the expert if it is a stack


class Muon(GatedAdamW):
    """The first group has the matrices. Their momentum is stored as AdamW's first moment is."""

    def attach(self, pieces: Callable[[], dict[Tensor, list[Piece]]]) -> None:
        """Collective."""
        flats, by_flat = self.param_groups[0]["params"], pieces()
        if not _takes_muon(self._model, self.names[0]):
            flats = []
        self._matrices = {flat: dict(self._cut(by_flat[flat])) for flat in flats}
        own = [
            x for parts in self._matrices.values() for x in parts if not self._is_whole(parts[x])
        ]
        by_rank = [own] * dist.get_world_size()
        dist.all_gather_object(by_rank, own)
        self._shared: list[_Matrix] = sorted({matrix for part in by_rank for matrix in part})

    def set_moment(self, flat: Tensor, key: str, value: Tensor, steps: float) -> None:
        if key == "exp_avg" or flat not in self._matrices:
            super().set_moment(flat, key, value, steps)

    @staticmethod
    def state_bytes(model: nn.Module, name: str) -> float:
        return 4 if _takes_muon(model, name) else 8

    @staticmethod
    def step_flops(model: nn.Module, name: str) -> float:
        """Five Newton-Schulz iterations, of three matmuls each."""
        if not _takes_muon(model, name):
            return 0
        shape = full_shape(model.get_parameter(name))
        short, long = sorted(shape[-2:])
        return math.prod(shape[:-2]) * 5 * 2 * short**2 * (2 * long + short)

    def _group_names(self) -> list[list[str]]:
        matrices, others = super()._group_names()
        own = dict.fromkeys(name for name in matrices if _takes_muon(self._model, name))
        return [list(own), [name for name in matrices if name not in own], others]

    @torch.no_grad()
    def _update(self) -> None:
        groups = self.param_groups  # DeepSpeed may leave only one of them here
        with_muon = [x for x in groups if x["params"][0] in self._matrices]
        for group in with_muon:
            for flat in (x for x in group["params"] if x.grad is not None):
                self._update_matrices(flat, group)
        self.param_groups = groups[len(with_muon) :]
        try:
            super()._update()
        finally:
            self.param_groups = groups

    def _update_matrices(self, flat: Tensor, group: dict[str, Any]) -> None:
        state, pieces = self.state[flat], self._matrices[flat]
        if not state:
            self.set_moment(flat, "exp_avg", flat.new_zeros(()).expand_as(flat), 0.0)
        state["step"] += 1
        assert flat.grad is not None
        tensors = flat, flat.grad, state["exp_avg"]
        for matrix in self._shared:  # first, so that no rank waits for another's own matrices
            whole, piece = flat.new_zeros((3, *self._shapes[matrix[0]][-2:])), pieces.get(matrix)
            if piece:
                part = whole.flatten(1)[:, piece.first : piece.first + piece.size]
                part.copy_(torch.stack(list(map(piece.of, tensors))))
            dist.all_reduce(whole)
            if piece:
                _step(group, *whole)
                for tensor, values in zip(tensors, part, strict=True):
                    piece.of(tensor).copy_(values)
        for piece in filter(self._is_whole, pieces.values()):
            _step(group, *(piece.of(x).view(self._shapes[piece.name][-2:]) for x in tensors))

    def _cut(self, pieces: list[Piece]) -> Iterator[tuple[_Matrix, Piece]]:
        """Each matrix's piece. Its `first` counts from the start of the matrix."""
        for name, start, size, first in pieces:
            each = self._elements(name)
            for number in range(first // each, -(-(first + size) // each)):
                low, high = max(first, number * each), min(first + size, (number + 1) * each)
                yield (name, number), Piece(name, start + low - first, high - low, low % each)

    def _is_whole(self, piece: Piece) -> bool:
        return piece.size == self._elements(piece.name)

    def _elements(self, name: str) -> int:
        return self._shapes[name][-2] * self._shapes[name][-1]


def _takes_muon(model: nn.Module, name: str) -> bool:
    """A block's name has its number. Embeddings, heads and convolutions are left to AdamW."""
    owner = model.get_submodule(name.rpartition(".")[0])
    dimensions = 3 if "Expert" in type(owner).__name__ else 2
    is_matrix = len(full_shape(model.get_parameter(name))) == dimensions
    return is_matrix and not isinstance(owner, nn.Embedding) and bool(re.search(r"\.\d+\.", name))


def _step(group: dict[str, Any], weight: Tensor, gradient: Tensor, momentum: Tensor) -> None:
    weight = weight.detach()
    weight.grad = gradient
    library = torch.optim.Muon(
        [weight], group["lr"], group["weight_decay"], adjust_lr_fn="match_rms_adamw"
    )
    library.state[weight]["momentum_buffer"] = momentum
    # It multiplies in bf16, which a CPU without such instructions does far faster through fp32.
    with choose_backend(weight.device, torch.bfloat16, fast=False).function_mode() or nullcontext():
        library.step()
