"""Track the scores of a reward or cost model in training, for the normalizer of its export."""

import math
from dataclasses import asdict
from typing import Any

from rlhf.config.supervised import NormalizerConfig
from rlhf.models.normalizer import Normalizer
from rlhf.precision import Stats


class NormalizerTracker:
    """Writes the scores' mean and variance to the model's config, which every export includes."""

    def __init__(self, config: NormalizerConfig, model_config: Any) -> None:
        self._config, self._model_config = config, model_config
        self._moments = Normalizer(apply=config.apply)

    def update(self, scores: Stats) -> dict[str, float]:
        """Add one step's `scores`, merged over all ranks. Returns the metrics to log."""
        if self._config.kind is None:
            return {}
        mean, var = scores.mean.item(), scores.std.item() ** 2
        if math.isfinite(mean + var):
            momentum = self._config.momentum if self._config.kind == "moving_average" else None
            self._moments.update(int(scores.count), mean, var, momentum)
        self._publish()
        return {"normalizer/mean": self._moments.mean, "normalizer/std": self._moments.std}

    def state_dict(self) -> dict[str, Any]:
        return self._moments.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._moments.load_state_dict(state)
        self._publish()

    def _publish(self) -> None:
        if self._config.kind is not None:
            self._model_config.score_normalizer = asdict(self._moments)
