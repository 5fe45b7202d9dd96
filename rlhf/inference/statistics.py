"""Estimates over prompts or pairs, with 95% confidence intervals.

Every array has one entry or row for each prompt or pair. An estimate over no entries is None.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

import numpy as np
from scipy import special

_RESAMPLES, _RESAMPLES_IN_MEMORY = 2000, 100
_NEWTON_STEPS = 100  # at most. About six are usual.
_BINS = 5  # of confidence, for the calibration error
_MIN_BOOTSTRAP = 20  # with fewer values, a percentile bootstrap's interval is far too narrow
_TIE = 1e-3  # a smaller gap, as a share of the scores' standard deviation, is a tie
_RIDGE = 0.01  # an L2 penalty, which keeps the logistic fit finite if length predicts every win


class Estimate(TypedDict):
    """`low` and `high` are None if the data says nothing about the uncertainty."""

    value: float
    low: float | None
    high: float | None
    count: int


def mean(values: np.ndarray, bounds: tuple[float, float] | None = None) -> Estimate | None:
    """The mean, with a percentile bootstrap interval, or Student's t interval for a few values.

    `bounds` are the lowest and the highest possible value. Without them, values that are all equal
    have no interval.
    """
    if not len(values):
        return None
    value, count = float(values.mean()), len(values)
    if bounds and np.isin(values, bounds).all():
        low, high = np.interp(_wilson(int((values == bounds[1]).sum()), count), (0, 1), bounds)
        return {"value": value, "low": float(low), "high": float(high), "count": count}
    estimate: Estimate = {"value": value, "low": None, "high": None, "count": count}
    if np.ptp(values) > 0 and count >= _MIN_BOOTSTRAP:
        estimate = _bootstrap(partial(np.mean, axis=-1), values)
    elif np.ptp(values) > 0:
        margin = float(special.stdtrit(count - 1, 0.975) * values.std(ddof=1) / math.sqrt(count))
        estimate["low"], estimate["high"] = value - margin, value + margin
    return _allow_for_unseen(estimate, bounds) if bounds else estimate


def known_range(scores: set[float]) -> tuple[float, float] | None:
    """The range of a reward whose scores show that it only passes or fails.

    Zeros alone don't: they may come from a bonus, or from a penalty that never fired.
    """
    if scores == {1}:
        return 0, 1
    return (min(scores), max(scores)) if scores in ({0, 1}, {-1, 0}, {-1, 1}) else None


def share(flags: np.ndarray) -> Estimate | None:
    """The share of true flags, with Wilson's interval. That has a width even at 0% and 100%."""
    if not len(flags):
        return None
    low, high = _wilson(int(flags.sum()), len(flags))
    return {"value": float(flags.mean()), "low": low, "high": high, "count": len(flags)}


def mean_by_prompt(values: np.ndarray) -> np.ndarray:
    """[prompts] from [prompts, samples]. NaNs are left out, and a row of only NaNs gives NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=1) / (~np.isnan(values)).sum(axis=1)


def pass_at_k(passed: np.ndarray, scored: np.ndarray, k: int) -> Estimate | None:
    """The chance that at least one of k samples passes, averaged over the prompts.

    If c of a prompt's n scored samples passed, 1 − C(n − c, k)/C(n, k) is an unbiased estimate of
    that chance (Chen et al., 2021). A prompt with n below k has none, and is left out.
    """
    counts = zip(passed.tolist(), scored.tolist(), strict=True)
    chances = [1 - math.comb(n - c, k) / math.comb(n, k) for c, n in counts if n >= k]
    return mean(np.array(chances), bounds=(0, 1))


def wins(rewards: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """For each prompt, 1 if the reward beats the baseline's, 0 if it loses, and ½ for a tie.

    Nearly equal scores tie, because a gap such as 0.99987 against 0.99986 is only noise.
    """
    gap = rewards - baseline
    spread = np.concatenate([rewards, baseline]).std() if len(gap) else 0
    return np.where(np.abs(gap) <= _TIE * spread, 0.5, gap > 0)


def win_rate(won: np.ndarray) -> Estimate | None:
    """The mean of the result of `wins`."""
    return mean(won, bounds=(0, 1))


def win_rate_at_equal_length(won: np.ndarray, longer_by: np.ndarray) -> Estimate | None:
    """Regress winning on the difference in length, and predict the win rate at a difference of 0.

    The difference is scaled and passed through tanh, as by Dubois et al. (2024). The result is None
    if one side is nearly always the longer, since then there is no data near 0.
    """
    if not longer_by.any():
        return win_rate(won)
    if min((longer_by >= 0).sum(), (longer_by <= 0).sum()) < max(0.05 * len(won), 3):
        return None
    if np.ptp(won) == 0:  # there is nothing to fit
        return win_rate(won)
    scale = np.sqrt(np.mean(longer_by.astype(float) ** 2))
    estimate = _bootstrap(_fitted_win_rate_at_zero, won, np.tanh(longer_by / scale))
    return _allow_for_unseen(estimate, bounds=(0, 1))


def calibration(margins: np.ndarray) -> dict[str, Any]:
    """Compare a reward model's confidence with its accuracy.

    A margin is the chosen response's score minus the rejected one's, and the confidence in it is
    σ(|margin|). The expected calibration error is the mean gap between confidence and accuracy,
    over bins of equal width from ½ to 1 (Guo et al., 2017).
    """
    confidence = special.expit(np.abs(margins))
    correct = (np.sign(margins) + 1) / 2
    bin_of_pair = np.minimum(((confidence - 0.5) * 2 * _BINS).astype(int), _BINS - 1)
    table = [
        {"pairs": int(x.sum()), "confidence": confidence[x].mean(), "accuracy": correct[x].mean()}
        for x in (bin_of_pair == index for index in np.unique(bin_of_pair))
    ]
    error = sum(x["pairs"] * abs(x["confidence"] - x["accuracy"]) for x in table) / len(margins)
    return {"error": error, "bins": table}


def _allow_for_unseen(estimate: Estimate, bounds: tuple[float, float]) -> Estimate:
    """Widen an interval for prompts unlike any in the sample, and clip it to `bounds`.

    An interval that comes from the sample's spread shrinks to a point as its values become equal.
    But a kind of prompt that was seen 0 times in n may still have a share as large as Wilson's
    upper limit for 0 of n, and may score at either bound.
    """
    value, (lowest, highest) = estimate["value"], bounds
    _, unseen = _wilson(0, estimate["count"])
    ends = [value + unseen * (bound - value) for bound in bounds]
    ends += [end for end in (estimate["low"], estimate["high"]) if end is not None]
    low, high = float(max(min(ends), lowest)), float(min(max(ends), highest))
    return estimate | {"low": low, "high": high}


def _wilson(successes: int, count: int) -> tuple[float, float]:
    z = float(special.ndtri(0.975))

    def lower_end(k: int) -> float:
        return (k + z * z / 2 - z * math.sqrt(k * (1 - k / count) + z * z / 4)) / (count + z * z)

    failures = count - successes
    return lower_end(successes) if successes else 0.0, 1 - lower_end(failures) if failures else 1.0


def _bootstrap(statistic: Callable[..., Any], *columns: np.ndarray) -> Estimate:
    """`statistic(*columns)`, with a percentile interval. The columns are resampled together.

    `statistic` reduces the last axis, since it is given many resamples at once.
    """
    count, chance, found = len(columns[0]), np.random.default_rng(0), []
    for _ in range(_RESAMPLES // _RESAMPLES_IN_MEMORY):
        drawn = chance.integers(count, size=(_RESAMPLES_IN_MEMORY, count))
        found.append(statistic(*(column[drawn] for column in columns)))
    low, high = np.percentile(found, [2.5, 97.5]).tolist()
    return {"value": float(statistic(*columns)), "low": low, "high": high, "count": count}


def _fitted_win_rate_at_zero(won: np.ndarray, length_gap: np.ndarray) -> np.ndarray:
    """Fit P(win) = σ(intercept + slope × length_gap) by Newton's method. Returns σ(intercept).

    The arguments are [..., prompts], and there is a fit for each leading index.
    """
    features = np.stack([np.ones_like(length_gap), length_gap], axis=-2)
    weights = np.zeros((*won.shape[:-1], 2, 1))
    for _ in range(_NEWTON_STEPS):
        chance = special.expit((weights * features).sum(-2))
        gradient = features @ (chance - won)[..., None] + _RIDGE * weights
        hessian = features * (chance * (1 - chance))[..., None, :] @ features.swapaxes(-1, -2)
        step = np.linalg.solve(hessian + _RIDGE * np.eye(2), gradient)
        weights -= step
        if np.abs(step).max() < 1e-8:
            break
    return special.expit(weights[..., 0, 0])
