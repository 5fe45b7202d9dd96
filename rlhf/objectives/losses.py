"""The losses. Each is a mean over its batch; the engine weights it by that batch's count."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from rlhf.objectives.kl import MAX_LOG_RATIO
from rlhf.precision import masked_mean
from rlhf.precision.dtypes import result_dtype, select


def pairwise_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Mean of -log σ(chosen - rejected) over scores [B] (Bradley and Terry, 1952)."""
    dtype = result_dtype(chosen, rejected)
    return masked_mean(softplus(rejected.to(dtype) - chosen.to(dtype)), torch.tensor(True))


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped objective (Schulman et al., 2017, equation 7), and where it was clipped.

    With ρ = exp(logprobs - old_logprobs): -mean of min(ρ·A, clip(ρ, 1 ± ε)·A). All are [B, R].
    """
    logprobs, old_logprobs, advantages = select(mask, logprobs, old_logprobs, advantages)
    ratio = (logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO).exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip, 1 + clip)
    return masked_mean(plain.maximum(clipped), mask), clipped > plain


def importance_weights(
    logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor, cap: float
) -> Tensor:
    """min(trainer's probability / sampler's, cap) a token (Ionides, 2008). All are [B, R]."""
    logprobs, sampler_logprobs = select(mask, logprobs, sampler_logprobs)
    return (logprobs - sampler_logprobs).exp().clamp(max=cap)
