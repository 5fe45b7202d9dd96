"""A score for each response, from a function or a model."""

from rlhf.rewards.model import RewardModel

__all__ = ["RewardModel"]
