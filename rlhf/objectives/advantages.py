"""From rewards to advantages. Tensors are [B, R]."""

import torch
from torch import Tensor

from rlhf.precision import masked_var
from rlhf.precision.dtypes import select


def with_kl_penalty(rewards: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """r - β·KL at every token (Ziegler et al., 2019)."""
    rewards, kl = select(mask, rewards, kl)
    return rewards - kl_coef * kl


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Advantages and returns by generalized advantage estimation (Schulman et al., 2016).

    δ_t = r_t + γ·V_{t+1} - V_t, and A_t = δ_t + γλ·A_{t+1}. The value after a response is 0.
    """
    rewards, values = select(mask, rewards, values)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values
    for t in reversed(range(mask.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages, advantages + values


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    """1 - Var(R - V) / Var(R): 1 for a perfect critic. 0 where the returns don't vary."""
    values, returns = select(mask, values, returns)
    total = masked_var(returns, mask)
    return torch.where(total > 0, 1 - masked_var(returns - values, mask) / total, 0)
