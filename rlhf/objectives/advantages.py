"""From rewards to advantages. Tensors are [B, R] unless stated."""

import torch
from torch import Tensor

from rlhf.precision import masked_var
from rlhf.precision.dtypes import result_dtype, select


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


def group_advantages(rewards: Tensor, samples: int, kind: str) -> Tensor:
    """[B] from the rewards [B] of `samples` neighbouring responses to each prompt.

    dr_grpo: r - the group's mean (Liu et al., 2025).
    grpo: that, over the group's sample standard deviation (Shao et al., 2024).
    rloo: r - the mean of the group's others (Ahmadian et al., 2024).

    There is no epsilon. A group of equal rewards gives exact zeros.
    """
    groups = rewards.double().view(-1, samples)
    groups = groups - groups[:, :1]
    centred = groups - groups.mean(1, keepdim=True)
    if kind == "grpo":
        spread = centred.std(1, keepdim=True)
        centred = centred / torch.where(spread == 0, 1, spread)
    elif kind == "rloo":
        centred = centred * samples / (samples - 1)
    return centred.flatten().to(result_dtype(rewards))


def rewards_to_go(rewards: Tensor, mask: Tensor) -> Tensor:
    """The sum of the rewards from each token on, which REINFORCE++ whitens (Hu, 2025)."""
    (rewards,) = select(mask, rewards)
    return rewards.flip(1).cumsum(1).flip(1)


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    """1 - Var(R - V) / Var(R): 1 for a perfect critic. 0 where the returns don't vary."""
    values, returns = select(mask, values, returns)
    total = masked_var(returns, mask)
    return torch.where(total > 0, 1 - masked_var(returns - values, mask) / total, 0)
