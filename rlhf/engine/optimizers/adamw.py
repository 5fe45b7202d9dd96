"""AdamW whose step can be skipped. The other kinds build on it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.config.sections import OptimizerConfig
from rlhf.engine.memory import full_shape
from rlhf.engine.patches import Piece
from rlhf.objectives.schedule import lr_factor


class GatedAdamW(torch.optim.AdamW):
    """AdamW that can be told to leave a step out.

    DeepSpeed has no way to drop accumulated gradients. A step during which `gate` returns False
    does that at every stage, and changes neither the weights nor the moments.

    ZeRO replaces each group's parameters with flat shards of their master weights.
    """

    def __init__(self, model: nn.Module, config: OptimizerConfig) -> None:
        self._model, self._config = model, config
        self._shapes = {x: full_shape(p) for x, p in model.named_parameters() if p.requires_grad}
        self._groups = [names for names in self._group_names() if names]
        self.names = [name for names in self._groups for name in names]
        self.gate: Callable[[], bool] = lambda: True
        groups = [{"params": list(map(model.get_parameter, names))} for names in self._groups]
        super().__init__(groups, fused=True)
        self.restore_settings()

    def attach(self, pieces: Callable[[], dict[Tensor, list[Piece]]]) -> None:
        """Called once ZeRO has made its shards. `pieces` says what each of them holds."""

    def restore_settings(self) -> None:
        """Apply the config's settings again, since loading a checkpoint restores its own."""
        config = self._config
        for group, names in zip(self.param_groups, self._groups, strict=True):
            decay = config.weight_decay if len(self._shapes[names[0]]) > 1 else 0.0
            group.update(lr=config.lr, betas=config.betas, eps=config.eps, weight_decay=decay)

    def set_lr(self, step: int, total: int) -> float:
        config = self._config
        warmup = math.ceil(config.warmup * (total if config.warmup < 1 else 1))
        factor = lr_factor(step, total, config.schedule, warmup, config.min_lr_ratio)
        for group in self.param_groups:
            group["lr"] = config.lr * factor
        return config.lr * factor

    def step(self, closure: Any = None) -> Any:
        if self.gate():
            self._update()

    def set_moment(self, flat: Tensor, key: str, value: Tensor, steps: float) -> None:
        """Take a copy of `value`, which is laid out as `flat` is, for one of `shards.MOMENTS`."""
        self.state[flat].update(
            {key: value.clone(), "step": torch.tensor(steps, device=flat.device)}
        )

    @staticmethod
    def state_bytes(model: nn.Module, name: str) -> float:
        """Of the state for each element of the parameter `name`."""
        return 8

    @staticmethod
    def step_flops(model: nn.Module, name: str) -> float:
        """Of the matmuls in a step of the parameter `name`."""
        return 0

    def _group_names(self) -> list[list[str]]:
        matrices = [name for name, shape in self._shapes.items() if len(shape) > 1]
        return [matrices, [name for name, shape in self._shapes.items() if len(shape) <= 1]]

    def _update(self) -> None:
        super().step()
