"""AdamW with a gate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rlhf.config.sections import OptimizerConfig
from rlhf.engine.patches import full_shape


class GatedAdamW(torch.optim.AdamW):
    """AdamW that can be told to leave a step out.

    DeepSpeed has no way to drop accumulated gradients. A step with the gate closed does that, at
    every stage, and changes neither the weights nor the moments.
    """

    def __init__(self, model: nn.Module, config: OptimizerConfig) -> None:
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if len(full_shape(p)) > 1]},
            {"params": [p for p in trained if len(full_shape(p)) <= 1], "weight_decay": 0.0},
        ]
        super().__init__(
            groups, config.lr, config.betas, config.eps, config.weight_decay, fused=True
        )
        self.gate: Callable[[], bool] = lambda: True

    def step(self, closure: Any = None) -> Any:
        return super().step(closure) if self.gate() else None
