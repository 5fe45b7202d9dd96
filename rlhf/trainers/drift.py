"""Watch two differences that should be nothing but rounding."""

import logging

from torch import Tensor

from rlhf.batch import Experience
from rlhf.precision import Stats, masked_mean

log = logging.getLogger(__name__)

MAX_FIRST_LOG_RATIO = 1e-3


class DriftWatch:
    """Both are means of |difference| in log-probs, in nats a token. Each warns once."""

    def __init__(self, clip: float) -> None:
        self._max_gap = clip / 2
        self._warned: set[str] = set()

    def __call__(self, first: Stats, sampled: Tensor, experience: Experience) -> dict[str, float]:
        """`first`: the first minibatch against the old log-probs, before any update."""
        ratio = first.mean.item()
        gap = masked_mean((sampled - experience.logprobs).abs(), experience.mask).item()
        if ratio > MAX_FIRST_LOG_RATIO:
            self._warn(
                "The policy gave different log-probs in two passes over the same tokens (%.2g nats "
                "a token), so PPO's ratio starts away from 1. Try precision=fp32.",
                ratio,
            )
        if gap > self._max_gap:
            self._warn(
                "The sampler's log-probs differ from the trainer's by %.2g nats a token, over half "
                "the clip range. Set ppo.importance_cap=2 to correct for it, or see what `rlhf "
                "doctor` recommends for precision.",
                gap,
            )
        return {"precision/first_log_ratio": ratio, "precision/sampler_gap": gap}

    def _warn(self, message: str, value: float) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, value)
