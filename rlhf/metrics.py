"""Named statistics that merge exactly over micro-batches and ranks, and a clock for phases."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from rlhf.precision import Stats, masked_stats

Metrics = dict[str, Stats]


def measure(x: Tensor, mask: Tensor | None = None) -> Stats:
    return masked_stats(x, torch.tensor(True) if mask is None else mask)


def measure_mean(mean: Tensor, count: int) -> Stats:
    """A mean that stands for `count` entries, so that it merges with the right weight."""
    return measure(mean.detach().expand(count))


def merge(parts: Iterable[Metrics]) -> Metrics:
    merged: Metrics = {}
    for part in parts:
        for name, stats in part.items():
            merged[name] = merged[name].merge(stats) if name in merged else stats
    return merged


def means(metrics: Metrics) -> dict[str, float]:
    return {name: stats.mean.item() for name, stats in metrics.items()}


def spread(name: str, stats: Stats) -> dict[str, float]:
    return {f"{name}/{part}": getattr(stats, part).item() for part in ("mean", "std", "min", "max")}


def prefixed(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


class Clock:
    """Seconds by phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            error.add_note(f"phase: {phase}")
            raise
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds[f"time/{phase}"] += time.perf_counter() - start
