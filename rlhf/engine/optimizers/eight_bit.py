"""bitsandbytes' AdamW, whose moments have 8 bits (Dettmers et al., 2022).

It is given each parameter's piece of a shard as a tensor of its own. So no block of moments spans
two parameters, and a small parameter keeps fp32 moments, as it would without ZeRO. So does an
embedding: a rare token's second moment would be rounded to 0.
"""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rlhf.engine.memory import full_shape
from rlhf.engine.optimizers.adamw import GatedAdamW
from rlhf.engine.patches import Piece
from rlhf.libraries import import_bitsandbytes

PIECES = "pieces"  # the key of a shard's state, under which each piece's is, by parameter name
_BLOCK, _FEWEST = 256, 4096  # elements that share a scale, and that an 8-bit tensor has
_SUFFIXES = {"exp_avg": 1, "exp_avg_sq": 2}  # of the library's keys


class EightBitAdamW(GatedAdamW):
    def attach(self, pieces: Callable[[], dict[Tensor, list[Piece]]]) -> None:
        self._pieces = pieces()

    def set_moment(self, flat: Tensor, key: str, value: Tensor, steps: float) -> None:
        functional, suffix = import_bitsandbytes().functional, _SUFFIXES[key]
        code = functional.create_dynamic_map(signed=key == "exp_avg").to(flat.device)
        for piece in self._pieces[flat]:
            moment, state = piece.of(value).clone(), self._state_of(flat, piece)
            if _has_8_bits(self._model, piece.name, piece.size):
                moment, scales = functional.quantize_blockwise(moment, code, blocksize=_BLOCK)
                state.update({f"absmax{suffix}": scales.absmax, f"qmap{suffix}": code})
            state.update({f"state{suffix}": moment, "step": int(steps)})
        self.state[flat]["step"] = steps

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would cast the 8-bit moments to their parameter's dtype."""
        super().load_state_dict(state_dict | {"state": {}})
        flats = [flat for group in self.param_groups for flat in group["params"]]
        for index, state in state_dict["state"].items():
            flat = flats[index]
            self.state[flat] = tree_map_only(Tensor, methodcaller("to", flat.device), state)

    @staticmethod
    def state_bytes(model: nn.Module, name: str) -> float:
        size = torch.Size(full_shape(model.get_parameter(name))).numel()
        return 2 * (1 + 4 / _BLOCK) if _has_8_bits(model, name, size) else 8

    def _update(self) -> None:
        for group in self.param_groups:
            states: dict[Tensor, dict[str, Any]] = {}
            for flat in (x for x in group["params"] if x.grad is not None):
                self.state[flat]["step"] = self.state[flat].get("step", 0) + 1
                for piece in self._pieces[flat]:
                    weight, state = piece.of(flat), self._state_of(flat, piece)
                    weight.grad, states[weight] = piece.of(flat.grad), state
                    if not state and _is_embedding(self._model, piece.name):
                        zeros = torch.zeros_like(weight)
                        state.update(step=0, state1=zeros, state2=zeros.clone())
            if states:
                settings = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
                library = import_bitsandbytes().optim.AdamW8bit(list(states), **settings)
                library.state.update(states)
                library.step()

    def _state_of(self, flat: Tensor, piece: Piece) -> dict[str, Any]:
        return self.state[flat].setdefault(PIECES, {}).setdefault(piece.name, {})


def moment_of(state: dict[str, Any], key: str) -> Tensor:
    """One of `shards.MOMENTS` in fp32, from a piece's state."""
    suffix = _SUFFIXES[key]
    stored = state[f"state{suffix}"]
    if stored.is_floating_point():
        return stored
    return import_bitsandbytes().functional.dequantize_blockwise(
        stored, absmax=state[f"absmax{suffix}"], code=state[f"qmap{suffix}"], blocksize=_BLOCK
    )


def _has_8_bits(model: nn.Module, name: str, size: int) -> bool:
    return size >= _FEWEST and not _is_embedding(model, name)


def _is_embedding(model: nn.Module, name: str) -> bool:
    return isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
