"""Statistics that merge exactly over micro-batches and ranks, and a clock for a step's phases."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlhf.precision import Stats, masked_stats
from rlhf.precision.statistics import stats_of_all, stats_of_mean, stats_to_cpu

Metrics = dict[str, Stats]  # by the name that each is logged under


@dataclass(frozen=True)
class LossOutput:
    """What a loss function returns for one micro-batch.

    Attributes:
        loss: A scalar with a gradient: the mean over the micro-batch's `count`.
        metrics: Statistics that are only logged.
        kl: Of each response's KL from the reference model. The KL controller acts on it.
        scores: Of a reward model's scores. Its normalizer tracks them.
        errors: By its message, a `flag` for each mistake that the loss may have met. If one is set
            on any rank, the optimizer step or the evaluation raises it on all of them.
    """

    loss: Tensor
    metrics: Metrics = field(default_factory=dict)
    kl: Stats | None = None
    scores: Stats | None = None
    errors: Metrics = field(default_factory=dict)

    def stats(self, count: int) -> "LossStats":
        """`count` is how many things the loss is a mean over."""
        loss = stats_of_mean(self.loss, count)
        return LossStats(loss, self.kl, self.scores, self.metrics, self.errors)


@dataclass(frozen=True)
class LossStats:
    """The fields of `LossOutput`, merged over any number of micro-batches, ranks or updates."""

    loss: Stats | None = None
    kl: Stats | None = None
    scores: Stats | None = None
    metrics: Metrics = field(default_factory=dict)
    errors: Metrics = field(default_factory=dict)

    @classmethod
    def merge(cls, parts: Iterable["LossStats"]) -> "LossStats":
        merged = cls()
        for part in parts:
            merged = cls(
                _merged(merged.loss, part.loss),
                _merged(merged.kl, part.kl),
                _merged(merged.scores, part.scores),
                merge([merged.metrics, part.metrics]),
                merge([merged.errors, part.errors]),
            )
        return merged

    @property
    def mean_loss(self) -> float:
        assert self.loss is not None
        return self.loss.mean.item()

    @property
    def first_error(self) -> str | None:
        return next((message for message, flag in self.errors.items() if flag.max), None)

    def cpu(self) -> "LossStats":
        """A copy that can be sent to other ranks. The host waits for the device once."""
        loss, kl, scores, *named = stats_to_cpu(
            [self.loss, self.kl, self.scores, *self.metrics.values(), *self.errors.values()]
        )
        moved = filter(None, named)
        metrics, errors = ({name: next(moved) for name in x} for x in (self.metrics, self.errors))
        return LossStats(loss, kl, scores, metrics, errors)


def flag(is_set: Tensor) -> Stats:
    """A boolean scalar as a statistic. After merging, its `max` says whether any was set."""
    return stats_of_mean(is_set, 1)


def measure(x: Tensor, mask: Tensor | None = None) -> Stats:
    """The count, mean, spread and range of `x`: of all of it, or where `mask` is True."""
    return stats_of_all(x) if mask is None else masked_stats(x, mask)


def merge(parts: Iterable[Metrics]) -> Metrics:
    merged: Metrics = {}
    for part in parts:
        for name, stats in part.items():
            merged[name] = merged[name].merge(stats) if name in merged else stats
    return merged


def means(metrics: Metrics) -> dict[str, float]:
    return {name: stats.mean.item() for name, stats in metrics.items()}


def repetition(tokens: Sequence[int]) -> float:
    """The share of a response's trigrams that repeat an earlier one."""
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def distribution(name: str, stats: Stats) -> dict[str, float]:
    """The metrics `name/mean`, `name/std`, `name/min` and `name/max`."""
    return {f"{name}/{part}": getattr(stats, part).item() for part in ("mean", "std", "min", "max")}


def prefixed(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def metric_name(text: str) -> str:
    """A user's text as one part of a name. Slashes, stars and such mean something to loggers."""
    return re.sub(r"[^\w.+-]+", "_", text[:100])


def _merged(first: Stats | None, second: Stats | None) -> Stats | None:
    return first.merge(second) if first and second else first or second


class Clock:
    """Times phases: `with clock("rollout")` adds to `clock.seconds["rollout"]`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            error.add_note(f"phase: {phase}")  # an out-of-memory message names it
            raise
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds[phase] += time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        return prefixed("time", self.seconds)
