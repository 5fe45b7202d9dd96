"""An RL run's metrics so far, and the statistics that tell a change in them from noise.

A metric that the run lacks is NaN. Comparisons with NaN are false, so no rule acts on it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

WINDOW = 3  # the fewest steps that are averaged, so that one odd batch decides nothing
_LONGEST_WINDOW = 20  # of the recent steps, so that a long run's late trouble shows soon


@dataclass(frozen=True)
class Change:
    """A metric's mean over two stretches of steps, and the standard error of their difference."""

    before: float = math.nan
    after: float = math.nan
    error: float = math.nan

    @property
    def z(self) -> float:
        """The change in standard errors."""
        return (self.after - self.before) / (self.error + 1e-12)

    def __str__(self) -> str:
        return f"from {self.before:.3g} to {self.after:.3g}"


class History:
    """
    Attributes:
        settings: The run's config, by dotted key.
        is_base_model: The policy was never taught to end a response.
        held_out: The number of prompts in an evaluation.
        evaluations: By metric, each value with the number of steps that came before it.
    """

    def __init__(
        self, settings: Mapping[str, Any], lines: Iterable[Mapping[str, Any]], is_base_model: bool
    ) -> None:
        """`lines` are those of metrics.jsonl."""
        self.settings, self.is_base_model = settings, is_base_model
        self.steps, self.held_out = 0, 0
        self.evaluations: dict[str, list[tuple[int, float]]] = defaultdict(list)
        self._columns: dict[str, list[float]] = defaultdict(list)
        for line in lines:
            self.add(line)

    def add(self, line: Mapping[str, Any]) -> None:
        numbers = {k: x for k, x in line.items() if isinstance(x, int | float) and math.isfinite(x)}
        is_step = "reward/mean" in numbers
        for name, value in numbers.items():
            if name.startswith("eval/"):
                self.evaluations[name].append((self.steps + is_step, value))
            elif is_step:
                column = self._columns[name]
                column += [math.nan] * (self.steps - len(column)) + [value]
        self.steps += is_step

    def __getitem__(self, name: str) -> np.ndarray:
        """The metric at each step."""
        column = self._columns.get(name, [])
        return np.array(column + [math.nan] * (self.steps - len(column)), dtype=float)

    def setting(self, key: str, default: Any = 0) -> Any:
        """`default` also stands for null, and for a key that this method or release lacks."""
        return self.settings.get(key) or default

    @property
    def batch(self) -> int:
        """The responses of a step."""
        return int(self.setting("train.batch_size", 1) * self.setting("grpo.samples", 1))

    @property
    def progress(self) -> float:
        """The share of the run that is done."""
        if total := self.setting("train.steps"):
            return float(self.steps / total)
        epochs = self._columns.get("epoch") or [math.nan]
        return epochs[-1] / float(self.setting("train.epochs", 1))

    @property
    def unbiased(self) -> int:
        """The first step that is a fair sample. `rollout.partial` trains short episodes first."""
        return int(min(self.setting("rollout.partial"), self.steps // 3))

    @property
    def window(self) -> int:
        """How many steps count as the first ones, and as the recent ones."""
        return max(min(self.steps // 3, _LONGEST_WINDOW), WINDOW)

    def first(self, name: str) -> float:
        return mean(self[name][self.unbiased :][: self.window])

    def recent(self, name: str) -> float:
        return mean(self[name][-self.window :])

    def level(self, reward: float) -> float:
        """Where a reward lies between the run's lowest score (0) and its highest (1)."""
        low, high = np.fmin.reduce(self["reward/min"]), np.fmax.reduce(self["reward/max"])
        return float((reward - low) / (high - low)) if high > low else math.nan

    def change(self, name: str, before: slice, after: slice) -> Change:
        """The noise of a step is taken from successive differences, which a trend hardly affects.

        That estimate is poor in a short run, so a reward's is at least its sampling error.
        """
        values = self[name]
        one, other = values[before], values[after]
        if not len(one) or not len(other):
            return Change()
        differences = np.diff(values)
        variance = mean((differences - mean(differences)) ** 2) / 2
        if name == "reward/mean":
            variance = max(variance, mean(self["reward/std"] ** 2) / self.batch)
        return Change(mean(one), mean(other), math.sqrt(variance * (1 / len(one) + 1 / len(other))))

    def trend(self, name: str) -> Change:
        """From the start to the last third.

        The start is the first third, or less of it if that shows a rise more clearly: a long
        run may have learned all in its first steps.
        """
        third = max(self.steps // 3, 1)
        lengths = {third, min(third, WINDOW), min(third, _LONGEST_WINDOW)}
        start, end = self.unbiased, slice(-third, None)
        whole = self.change(name, slice(start, start + third), end)
        rise = max((self.change(name, slice(x), end) for x in sorted(lengths)), key=lambda x: x.z)
        return rise if rise.z > max(whole.z, 2) else whole

    def best_steps(self) -> slice:
        """The stretch with the highest reward, among those before the recent steps."""
        size = min(self.window, max(self.steps // 3, 1))
        sums = np.convolve(self["reward/mean"][: -self.window], np.ones(size), "valid")
        skipped = min(self.unbiased, len(sums) - 1)
        start = skipped + int(sums[skipped:].argmax())
        return slice(start, start + size)


def mean(values: np.ndarray) -> float:
    """Of the values that are known."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan
