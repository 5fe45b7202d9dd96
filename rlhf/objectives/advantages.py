"""From rewards to advantages.

Per-token tensors are flat, [N]: the tokens that the policy wrote, episode after episode. `lengths`
[B] says how many belong to each episode. Tokens that the policy didn't write are not among them, so
they count as no step in time.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rlhf.batch import last_indices
from rlhf.precision.dtypes import result_dtype
from rlhf.precision.statistics import CHUNK, mean_and_variance


def gae(
    rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimation (Schulman et al., 2016).

    δ_t = r_t + γ·V_{t+1} - V_t, and A_t = δ_t + γλ·A_{t+1}. The value after an episode is 0.

    V_t is the critic's value of the state in which token t was chosen. Returns the advantages A
    [N], and the returns A + V [N] that the critic is trained on.
    """
    dtype, last = result_dtype(rewards, values), last_indices(lengths)
    next_values = values.to(dtype).roll(-1).index_fill_(0, last, 0)
    advantages = next_values.mul_(gamma).add_(rewards).sub_(values)
    _discounted_sums_(advantages.numpy(), lengths.numpy(), gamma * lam)
    return advantages, advantages + values


def rewards_to_go(rewards: Tensor, lengths: Tensor) -> Tensor:
    """[N] the sum of an episode's rewards from each token on, as in REINFORCE++ (Hu, 2025)."""
    return gae(rewards, torch.zeros_like(rewards), lengths, gamma=1, lam=1)[0]


def grpo_advantage(rewards: Tensor) -> Tensor:
    """(r - mean) / the sample standard deviation, with no epsilon (Shao et al., 2024)."""
    centred = dr_grpo_advantage(rewards)
    std = (centred.square().sum() / (len(rewards) - 1)).sqrt()
    return centred / std if std else centred


def dr_grpo_advantage(rewards: Tensor) -> Tensor:
    """r - mean, in fp64 (Liu et al., 2025)."""
    shifted = rewards.double() - rewards.max()  # so that equal rewards give exactly 0
    return shifted - shifted.mean()


def rloo_advantage(rewards: Tensor) -> Tensor:
    """r - the mean of the group's other rewards (Ahmadian et al., 2024)."""
    return dr_grpo_advantage(rewards) * len(rewards) / (len(rewards) - 1)


# These have the form of a user's own (docs/extending.md). Each takes the total rewards [G] of a
# group of two or more episodes, and returns their advantages [G]. Equal rewards give exact zeros.
GROUP_ADVANTAGES: dict[str, Callable[[Tensor], Tensor]] = {
    "grpo": grpo_advantage,
    "dr_grpo": dr_grpo_advantage,
    "rloo": rloo_advantage,
}


def whiten(advantages: Tensor) -> Tensor:
    """[N] (A - mean) / std, with no epsilon. Equal advantages give zeros."""
    mean, variance = mean_and_variance(advantages)
    whitened = torch.empty(len(advantages), dtype=result_dtype(advantages))
    for part, out in zip(advantages.split(CHUNK), whitened.split(CHUNK), strict=True):
        out.copy_((part.double() - mean) / (variance**0.5 or 1))
    return whitened


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 - Var(R - V) / Var(R) over [N]. It is 1 for a perfect critic, and 0 if R doesn't vary."""
    total = mean_and_variance(returns)[1]
    return 1 - mean_and_variance(returns - values)[1] / total if total > 0 else 0.0


def _discounted_sums_(terms: np.ndarray, lengths: np.ndarray, discount: float) -> None:
    """Replace each term x_t with x_t + discount · x_{t+1} + ..., up to the end of its episode.

    All episodes are walked backwards together, so Python loops only over the longest one.
    """
    longest_first = np.argsort(-lengths)
    positions, lengths = (lengths.cumsum() - 1)[longest_first], lengths[longest_first]
    sums = terms[positions]
    # For each step back, how many episodes still have a token there.
    for remaining in np.searchsorted(-lengths, -np.arange(1, lengths[0])):
        positions = positions[:remaining] - 1
        terms[positions] = sums = terms[positions] + discount * sums[:remaining]
