"""Estimates over prompts or pairs, each with a 95% percentile bootstrap interval."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np

_RESAMPLES = 2000
_RIDGE = 0.01  # keeps the fit finite where length alone decides


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def mean(values: np.ndarray) -> Estimate | None:
    return _bootstrap(np.mean, values) if len(values) else None


def wins(rewards: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """1 for a win, 0 for a loss, and ½ for a tie."""
    return (np.sign(rewards - baseline) + 1) / 2


def win_rate_at_equal_length(won: np.ndarray, longer_by: np.ndarray) -> Estimate | None:
    """A logistic regression of winning on the difference in length, read at a difference of 0.

    The difference is scaled and passed through tanh, as by Dubois et al. (2024). The result is None
    where one side is nearly always the longer, since then no data is near 0.
    """
    if not longer_by.any():
        return mean(won)
    if min((longer_by >= 0).sum(), (longer_by <= 0).sum()) < max(0.05 * len(won), 3):
        return None
    lead = np.tanh(longer_by / np.sqrt(np.mean(longer_by.astype(float) ** 2)))
    return _bootstrap(_chance_at_zero, won, lead)


def calibration(margins: np.ndarray, bins: int = 5) -> dict[str, Any]:
    """How often a model is right, against how sure it is. `margins` are chosen less rejected.

    It gives the side that it prefers a chance of σ(|margin|). The error is the mean gap between the
    two, over bins of equal width from ½ to 1 (Guo et al., 2017).
    """
    sure, right = _logistic(np.abs(margins)), wins(margins, np.zeros(1))
    place = np.minimum(((sure - 0.5) * 2 * bins).astype(int), bins - 1)
    table = [
        {"pairs": int(rows.sum()), "confidence": sure[rows].mean(), "accuracy": right[rows].mean()}
        for rows in (place == index for index in np.unique(place))
    ]
    error = sum(x["pairs"] * abs(x["confidence"] - x["accuracy"]) for x in table) / len(margins)
    return {"error": error, "bins": table}


def repetition(tokens: Sequence[int]) -> float:
    """The share of a response's trigrams that it has used before."""
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def _bootstrap(statistic: Callable[..., Any], *columns: np.ndarray) -> Estimate:
    chance, count = np.random.default_rng(0), len(columns[0])
    draws = (chance.integers(count, size=count) for _ in range(_RESAMPLES))
    found = [statistic(*(column[rows] for column in columns)) for rows in draws]
    low, high = np.percentile(found, [2.5, 97.5]).tolist()
    return {"value": float(statistic(*columns)), "low": low, "high": high}


def _chance_at_zero(won: np.ndarray, lead: np.ndarray) -> float:
    features, weights = np.stack([np.ones_like(lead), lead], 1), np.zeros(2)
    for _ in range(50):  # Newton's method
        chance = _logistic(features @ weights)
        curvature = (features.T * (chance * (1 - chance))) @ features + _RIDGE * np.eye(2)
        step = np.linalg.solve(curvature, features.T @ (won - chance) - _RIDGE * weights)
        weights += step / max(1, np.abs(step).max() / 2)
        if np.abs(step).max() < 1e-6:
            break
    return float(_logistic(weights[0]))


def _logistic(x: Any) -> Any:
    return (1 + np.tanh(x / 2)) / 2
