"""Rewards. The names in `__all__` are public, as in `reward.fn=rlhf.rewards:exact_match`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlhf.rewards.builtin import exact_match, length_penalty, numeric_match, pattern_match
from rlhf.rewards.maths import math_match

if TYPE_CHECKING:
    from rlhf.rewards.judge.reward import LLMJudge
    from rlhf.rewards.model import RewardModel

__all__ = [
    "LLMJudge",
    "RewardModel",
    "exact_match",
    "length_penalty",
    "math_match",
    "numeric_match",
    "pattern_match",
]


# Imported on first use, so that the other rewards need no torch.
_MODULES = {"LLMJudge": "rlhf.rewards.judge.reward", "RewardModel": "rlhf.rewards.model"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'rlhf.rewards' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
