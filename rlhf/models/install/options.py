"""How a model is to compute."""

from dataclasses import dataclass
from typing import Literal

import torch

from rlhf.models.install.fp32_attention import Decision, is_needed
from rlhf.models.tuning.parts import Tuning


@dataclass(frozen=True)
class BodyOptions:
    device: torch.device
    fp32_residual: bool = True
    gradient_checkpointing: bool = False
    fast_paths: bool = True
    tuning: Tuning | None = None  # None for a model that is not trained
    router_loss_coef: float | None = None  # None leaves it to the model's config
    exact: bool | Literal["auto"] = False  # "auto": wherever the model and the device allow it
    fp32_attention: bool | Decision = is_needed
    tiles: bool = False  # for a trained model it takes the place of `gradient_checkpointing`
    offload_activations: bool = False
    samples: bool = True  # False saves the checks that only a rollout needs
