"""AdamW whose step can be skipped."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rlhf.config.sections import OptimizerConfig
from rlhf.engine.memory import full_shape
from rlhf.objectives.schedule import lr_factor


class GatedAdamW(torch.optim.AdamW):
    """AdamW that can be told to leave a step out.

    DeepSpeed has no way to drop accumulated gradients. A step during which `gate` returns False
    does that at every stage, and changes neither the weights nor the moments.
    """

    def __init__(self, model: nn.Module, config: OptimizerConfig) -> None:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        matrices = [name for name, p in trained.items() if len(full_shape(p)) > 1]
        others = [name for name, p in trained.items() if len(full_shape(p)) <= 1]
        self.names, self._config = matrices + others, config
        self.gate: Callable[[], bool] = lambda: True
        groups = [{"params": [trained[name] for name in names]} for names in (matrices, others)]
        super().__init__(groups if others else groups[:1], fused=True)
        self.restore_settings()

    def restore_settings(self) -> None:
        """Apply the config's settings again, since loading a checkpoint restores its own."""
        config = self._config
        for group, decay in zip(self.param_groups, (config.weight_decay, 0.0), strict=False):
            group.update(lr=config.lr, betas=config.betas, eps=config.eps, weight_decay=decay)

    def set_lr(self, step: int, total: int) -> float:
        config = self._config
        warmup = math.ceil(config.warmup * (total if config.warmup < 1 else 1))
        factor = lr_factor(step, total, config.schedule, warmup, config.min_lr_ratio)
        for group in self.param_groups:
            group["lr"] = config.lr * factor
        return config.lr * factor

    def step(self, closure: Any = None) -> Any:
        return super().step(closure) if self.gate() else None
