"""Watch two differences that should be nothing but rounding."""

import logging
from collections.abc import Mapping

log = logging.getLogger(__name__)

_RATIO = (
    "The policy gave different log-probs in two passes over the same tokens (%.2g nats a token), "
    "so PPO's ratio starts away from 1. Try precision=fp32 or model.fast_paths=false."
)
_GAP = (
    "The sampler's log-probs differ from the trainer's by %.2g nats a token, over half the clip "
    "range. Set ppo.importance_cap=2 to correct for it, or ask `rlhf doctor` for a precision."
)


class DriftWatch:
    """Both are means of |difference| in log-probs. Each warns once."""

    def __init__(self, clip: float) -> None:
        self._limits = {
            "precision/first_log_ratio": (1e-3, _RATIO),
            "precision/sampler_gap": (clip / 2, _GAP),
        }

    def check(self, metrics: Mapping[str, float]) -> None:
        for name, (limit, message) in list(self._limits.items()):
            if metrics[name] > limit:
                log.warning(message, metrics[name])
                del self._limits[name]
