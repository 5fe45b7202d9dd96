"""Estimates of the KL from the reference model, its penalty's coefficient, and its budget."""

import math
from dataclasses import dataclass

from torch import Tensor

from rlhf.precision.dtypes import masked_fp32

# Probability ratios are clamped to e^20. That is more than training ever needs, and small enough
# that their squares can still be summed in fp32.
MAX_LOG_RATIO = 20.0


def kl_estimate(
    logprobs: Tensor, reference: Tensor, mask: Tensor | None = None, estimator: str = "k1"
) -> Tensor:
    """Per-token estimates of KL(policy ‖ reference), from tokens that the policy sampled.

    With r = reference / policy, k1 is -log r, and k3 is r - 1 - log r, which is never negative
    (Schulman, "Approximating KL Divergence", 2020).

    The log-probs are flat [N] in fp32, or [B, R] with a `mask`, outside which the result is 0.
    """
    if mask is not None:
        logprobs, reference = masked_fp32(mask, logprobs, reference)
    if estimator == "k1":
        return logprobs - reference
    log_ratio = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


@dataclass
class KLController:
    """β ← β·(1 + clip(KL / target - 1, ±0.2)·samples / horizon) (Ziegler et al., 2019).

    Without a target β stays fixed.
    """

    coef: float
    target: float | None
    horizon: int

    def __post_init__(self) -> None:
        self._start = self.coef

    def update(self, kl: float, samples: int) -> None:
        if self.target is not None and math.isfinite(kl):
            error = min(max(kl / self.target - 1, -0.2), 0.2)
            # A batch above the horizon would otherwise be able to make β negative.
            self.coef *= 1 + error * min(samples / self.horizon, 1)

    def state_dict(self) -> dict[str, float]:
        return {"coef": self.coef, "start": self._start}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """The saved β is kept only if β is still adaptive, and `kl.coef` has not been changed."""
        if self.target is not None and state["start"] == self._start:
            self.coef = state["coef"]


@dataclass
class KLBudget:
    """A run ends after the first step whose KL is above `limit`, and stays ended on a resume."""

    limit: float | None
    last_kl: float | None = None

    @property
    def is_exceeded(self) -> bool:
        return self.limit is not None and self.last_kl is not None and self.last_kl > self.limit

    def state_dict(self) -> dict[str, float | None]:
        return {"last_kl": self.last_kl}

    def load_state_dict(self, state: dict[str, float | None]) -> None:
        self.last_kl = state["last_kl"]
