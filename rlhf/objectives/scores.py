"""From raw scores to the scores that are trained on."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf.precision.dtypes import select


@dataclass
class Moments:
    """The mean and variance of the scores so far."""

    count: float = 0
    mean: float = 0.0
    var: float = 1.0

    @property
    def std(self) -> float:
        """1 where the scores have not varied, so that it can always be divided by."""
        return math.sqrt(self.var) or 1.0

    def update(self, count: int, mean: float, var: float, momentum: float | None = None) -> None:
        """Pool with a batch by count; or with a `momentum` μ, take μ·old + (1 - μ)·batch."""
        self.count += count
        share, gap = count / self.count if momentum is None else 1 - momentum, mean - self.mean
        between = share * (1 - share) * gap**2 if momentum is None else 0
        self.mean += share * gap
        self.var = (1 - share) * self.var + share * var + between

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.mean, self.var = state["count"], state["mean"], state["var"]


class ScoreShaper:
    """Clip, then divide by a standard deviation, then penalize unfinished responses.

    No mean is subtracted: the sign of a score keeps its meaning.
    """

    def __init__(self, clip: float | None, scale: str | float | None, penalty: float = 0) -> None:
        """`scale` is a number, "running", or "first" for the first batch's own."""
        self._clip, self._scale, self._penalty = clip, scale, penalty
        self.moments = Moments()

    def __call__(self, scores: Tensor, mask: Tensor, finished: Tensor) -> Tensor:
        """`scores` and `mask` are [B, R]; a whole response's score stands at its last token."""
        (scores,) = select(mask, scores)
        if self._clip is not None:
            scores = scores.clamp(-self._clip, self._clip)
        if self._scale != "first" or not self.moments.count:
            totals = scores.sum(1).double()
            self.moments.update(len(totals), totals.mean().item(), totals.var(correction=0).item())
        if self._scale is not None:
            scores = scores / (self.moments.std if isinstance(self._scale, str) else self._scale)
        last = torch.arange(mask.shape[1]) == mask.sum(1, keepdim=True) - 1
        return torch.where(last & ~finished[:, None], scores - self._penalty, scores)
