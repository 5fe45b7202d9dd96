"""The distance from the reference model, and the coefficient that prices it."""

import math
from dataclasses import dataclass

from torch import Tensor

from rlhf.precision.dtypes import select

# Ratios are held at e^20: beyond any use, and far enough from fp32's limit to square and sum.
MAX_LOG_RATIO = 20.0


def kl_estimate(logprobs: Tensor, reference: Tensor, mask: Tensor, estimator: str = "k1") -> Tensor:
    """Per-token estimates of KL(policy ‖ reference), from tokens that the policy sampled.

    With r = reference / policy, k1 is -log r, and k3 is r - 1 - log r, which is never negative
    (Schulman, "Approximating KL Divergence", 2020).
    """
    logprobs, reference = select(mask, logprobs, reference)
    log_ratio = reference - logprobs
    if estimator == "k1":
        return -log_ratio
    log_ratio = log_ratio.clamp(max=MAX_LOG_RATIO)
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
        """A β that the settings now fix, or start elsewhere, wins over the saved one."""
        if self.target is not None and state.get("start", self._start) == self._start:
            self.coef = state["coef"]
