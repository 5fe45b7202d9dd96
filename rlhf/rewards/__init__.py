"""Rewards. The names in `__all__` are public, as in `reward.fn=rlhf.rewards:exact_match`."""

from rlhf.rewards.builtin import exact_match, length_penalty, numeric_match, pattern_match
from rlhf.rewards.model import RewardModel

__all__ = ["RewardModel", "exact_match", "length_penalty", "numeric_match", "pattern_match"]
