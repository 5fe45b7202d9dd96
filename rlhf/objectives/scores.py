"""From raw scores to the scores that are trained on."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from rlhf.batch import last_indices, sum_by_row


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
        """`scale` is a divisor, or the standard deviation to divide by: "running" or "first".

        "running" is over all scores so far, and "first" over those of the first batch.
        """
        self._clip, self._scale, self._penalty = clip, scale, penalty
        self.moments = Moments()

    def __call__(self, scores: Tensor, lengths: Tensor, finished: Tensor) -> Tensor:
        """The shaped `scores` [N]. A whole response's score stands at its last token.

        `lengths` and `finished` are [B].
        """
        if self._clip is not None:
            scores = scores.clamp(-self._clip, self._clip)
        if self._scale != "first" or not self.moments.count:
            totals = sum_by_row(scores, lengths).double()
            self.moments.update(len(totals), totals.mean().item(), totals.var(correction=0).item())
        if self._scale is not None:
            scores = scores / (self.moments.std if isinstance(self._scale, str) else self._scale)
        if self._penalty:
            scores = scores.index_add(
                0, last_indices(lengths), -self._penalty * (~finished).float()
            )
        return scores
