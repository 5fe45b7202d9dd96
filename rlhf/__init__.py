"""Train language models from human feedback.

The public API is the `__all__` of this module, `rlhf.precision` and `rlhf.rewards`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlhf.config import load_config
    from rlhf.errors import RLHFError
    from rlhf.loop import RunResult
    from rlhf.rewards import RewardModel
    from rlhf.tracking.callbacks import Callback, StepInfo
    from rlhf.trainers.api import (
        CostTrainer,
        DistillTrainer,
        DPOTrainer,
        GRPOTrainer,
        KTOTrainer,
        PPOLagTrainer,
        PPOTrainer,
        RewardTrainer,
        SFTTrainer,
    )
    from rlhf.trainers.rl.driver import Driver, Responses

__version__ = "0.2.0"

__all__ = [
    "Callback",
    "CostTrainer",
    "DPOTrainer",
    "DistillTrainer",
    "Driver",
    "GRPOTrainer",
    "KTOTrainer",
    "PPOLagTrainer",
    "PPOTrainer",
    "RLHFError",
    "Responses",
    "RewardModel",
    "RewardTrainer",
    "RunResult",
    "SFTTrainer",
    "StepInfo",
    "load_config",
]

# Resolved on first use, so that `import rlhf.precision` loads neither transformers nor DeepSpeed.
# The names that are not listed here are the trainers.
_HOMES = {
    "Callback": "rlhf.tracking.callbacks",
    "Driver": "rlhf.trainers.rl.driver",
    "RLHFError": "rlhf.errors",
    "Responses": "rlhf.trainers.rl.driver",
    "RewardModel": "rlhf.rewards",
    "RunResult": "rlhf.loop",
    "StepInfo": "rlhf.tracking.callbacks",
    "load_config": "rlhf.config",
}


def __getattr__(name: str) -> Any:
    if name == "precision":
        return import_module("rlhf.precision")
    if name not in __all__:
        raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "rlhf.trainers.api")), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "precision"]
