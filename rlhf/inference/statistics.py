"""Estimates over prompts or pairs, with 95% intervals: percentile bootstraps, unless stated."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np

_RESAMPLES = 2000
_TIE = 1e-3
_RIDGE = 0.01  # keeps the fit finite where length alone decides


class Estimate(TypedDict):
    value: float
    low: float
    high: float
    count: int


def mean(values: np.ndarray) -> Estimate | None:
    return _bootstrap(np.mean, values) if len(values) else None


def share(flags: np.ndarray) -> Estimate | None:
    """With Wilson's interval, which keeps its width where all are true or none is."""
    if not (count := len(flags)):
        return None
    value, extra = float(flags.mean()), 1.96**2 / count
    half = np.sqrt(extra * value * (1 - value) + extra**2 / 4)
    low, high = ((value + extra / 2 + side * half) / (1 + extra) for side in (-1, 1))
    return {"value": value, "low": max(low, 0.0), "high": min(high, 1.0), "count": count}


def wins(rewards: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """1 for a win, 0 for a loss, and ½ for a tie.

    A gap under a thousandth of the scores' spread is a tie: 0.99987 against 0.99986 says nothing.
    """
    gap = rewards - baseline
    spread = np.concatenate([rewards, baseline]).std() if len(gap) else 0
    return np.where(np.abs(gap) <= _TIE * spread, 0.5, gap > 0)


def win_rate(won: np.ndarray) -> Estimate | None:
    """Where one side takes every prompt, all resamples would be alike."""
    return share(won) if _is_one_sided(won) else mean(won)


def win_rate_at_equal_length(won: np.ndarray, longer_by: np.ndarray) -> Estimate | None:
    """A logistic regression of winning on the difference in length, read at a difference of 0.

    The difference is scaled and passed through tanh, as by Dubois et al. (2024). The result is None
    where one side is nearly always the longer, since then no data is near 0.
    """
    if not longer_by.any():
        return win_rate(won)
    if min((longer_by >= 0).sum(), (longer_by <= 0).sum()) < max(0.05 * len(won), 3):
        return None
    if _is_one_sided(won):
        return share(won)
    lead = np.tanh(longer_by / np.sqrt(np.mean(longer_by.astype(float) ** 2)))
    return _bootstrap(_chance_at_zero, won, lead)


def calibration(margins: np.ndarray, bins: int = 5) -> dict[str, Any]:
    """How often a model is right, against how sure it is. `margins` are chosen less rejected.

    It gives the side that it prefers a chance of σ(|margin|). The error is the mean gap between the
    two, over bins of equal width from ½ to 1 (Guo et al., 2017).
    """
    sure, right = _logistic(np.abs(margins)), (np.sign(margins) + 1) / 2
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


def _is_one_sided(won: np.ndarray) -> bool:
    return bool((won == 0).all() or (won == 1).all())


def _bootstrap(statistic: Callable[..., Any], *columns: np.ndarray) -> Estimate:
    chance, count = np.random.default_rng(0), len(columns[0])
    draws = (chance.integers(count, size=count) for _ in range(_RESAMPLES))
    found = [statistic(*(column[rows] for column in columns)) for rows in draws]
    low, high = np.percentile(found, [2.5, 97.5]).tolist()
    return {"value": float(statistic(*columns)), "low": low, "high": high, "count": count}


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
