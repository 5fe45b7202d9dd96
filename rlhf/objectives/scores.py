"""From a reward's raw scores to the scores that are trained on."""

import math
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from rlhf.precision.dtypes import select


@dataclass
class RunningMoments:
    """The mean and variance of all scores so far, pooled by count."""

    count: float = 0
    mean: float = 0.0
    var: float = 1.0

    def update(self, scores: Tensor) -> None:
        scores = scores.double()
        self.count += len(scores)
        share, gap = len(scores) / self.count, scores.mean().item() - self.mean
        within = (1 - share) * self.var + share * scores.var(correction=0).item()
        self.mean, self.var = self.mean + share * gap, within + share * (1 - share) * gap**2


class ScoreShaper:
    """Clip, then divide by a standard deviation, then penalize unfinished responses.

    No mean is subtracted: the sign of a score keeps its meaning.
    """

    def __init__(self, clip: float | None, scale: str | float | None, penalty: float) -> None:
        self._clip, self._scale, self._penalty = clip, scale, penalty
        self._moments = RunningMoments()

    def __call__(self, scores: Tensor, mask: Tensor, finished: Tensor) -> Tensor:
        """`scores` and `mask` are [B, R]; a whole response's score stands at its last token."""
        (scores,) = select(mask, scores)
        if self._clip is not None:
            scores = scores.clamp(-self._clip, self._clip)
        self._moments.update(scores.sum(1))
        if self._scale == "running":
            scores = scores / (math.sqrt(self._moments.var) or 1.0)
        elif self._scale is not None:
            scores = scores / float(self._scale)
        last = torch.arange(mask.shape[1]) == mask.sum(1, keepdim=True) - 1
        return torch.where(last & ~finished[:, None], scores - self._penalty, scores)

    def state_dict(self) -> dict[str, float]:
        return asdict(self._moments)

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._moments = RunningMoments(**state)
