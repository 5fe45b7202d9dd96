"""Statistics over the entries that a mask selects.

Sums run in fp64, so that bf16's largest values don't overflow and a small spread survives a large
offset. The tensors here hold a number per token, so that costs nothing next to a forward pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from rlhf.precision.dtypes import as_mask, result_dtype

# A whole rollout's numbers are widened to fp64 this many at a time, which stay in the CPU's cache.
CHUNK = 2**16


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean; 0 for an empty mask."""
    return _mean(_for_sums(x), as_mask(mask, x)).to(result_dtype(x))


def masked_var(x: Tensor, mask: Tensor) -> Tensor:
    """The population variance; 0 for an empty mask."""
    mask = as_mask(mask, x)
    return _mean(_centre(x, mask).square(), mask).to(result_dtype(x))


def masked_min(x: Tensor, mask: Tensor) -> Tensor:
    """The minimum; +inf for an empty mask, so that ranks merge with a plain minimum."""
    return -masked_max(-x.to(result_dtype(x)), mask)


def masked_max(x: Tensor, mask: Tensor) -> Tensor:
    """The maximum; -inf for an empty mask, so that ranks merge with a plain maximum."""
    filled = torch.where(as_mask(mask, x), x.to(result_dtype(x)), -math.inf)
    return filled.amax() if filled.numel() else filled.new_full((), -math.inf)


def masked_whiten(x: Tensor, mask: Tensor) -> Tensor:
    """(x - mean) / std, with no epsilon. 0 outside the mask, and for constant input."""
    mask = as_mask(mask, x)
    centred = _centre(x, mask)
    variance = _mean(centred.square(), mask)
    whitened = centred / torch.where(variance == 0, 1, variance).sqrt()
    return torch.where(mask, whitened, 0).to(result_dtype(x))


def masked_stats(x: Tensor, mask: Tensor) -> "Stats":
    """Count, mean, standard deviation, minimum and maximum, ready to merge. No gradient."""
    x, mask = x.detach(), as_mask(mask, x)
    wide = _for_sums(x)
    squares = _centre(x, mask).square().sum()
    parts = (mask.sum(), _mean(wide, mask), squares, masked_min(x, mask), masked_max(x, mask))
    return Stats(torch.stack([part.to(wide.dtype) for part in parts]), result_dtype(x))


@dataclass(frozen=True, repr=False, eq=False)
class Stats:
    """What `masked_stats` returns. Each statistic is a scalar tensor."""

    _moments: Tensor  # count, mean, sum of squared deviations, min, max
    _dtype: torch.dtype

    @property
    def count(self) -> Tensor:
        return self._moments[0].long()

    @property
    def mean(self) -> Tensor:
        return self._moments[1].to(self._dtype)

    @property
    def std(self) -> Tensor:
        """The population standard deviation."""
        return (self._moments[2] / self._moments[0].clamp(min=1)).sqrt().to(self._dtype)

    @property
    def min(self) -> Tensor:
        return self._moments[3].to(self._dtype)

    @property
    def max(self) -> Tensor:
        return self._moments[4].to(self._dtype)

    def merge(self, other: "Stats") -> "Stats":
        """The statistics of both sets of entries together (Chan, Golub and LeVeque, 1979)."""
        count_a, mean_a, squares_a, min_a, max_a = self._moments
        count_b, mean_b, squares_b, min_b, max_b = other._moments.to(self._moments)
        count = count_a + count_b
        share, gap = count_b / count.clamp(min=1), mean_b - mean_a
        squares = squares_a + squares_b + gap * (gap * count_a * share)
        parts = (count, mean_a + gap * share, squares, min_a.minimum(min_b), max_a.maximum(max_b))
        return Stats(torch.stack(parts), torch.promote_types(self._dtype, other._dtype))

    def cpu(self) -> "Stats":
        """A copy that can be pickled and sent to another rank."""
        return Stats(self._moments.cpu(), self._dtype)

    def __repr__(self) -> str:
        names = ("count", "mean", "std", "min", "max")
        return f"Stats({', '.join(f'{name}={getattr(self, name).item():g}' for name in names)})"


def stats_of_all(x: Tensor) -> Stats:
    """`masked_stats` of every entry, in little memory."""
    if not x.numel():
        return masked_stats(x, torch.tensor(True))
    parts = []
    for chunk in x.detach().flatten().split(CHUNK):
        wide = _for_sums(chunk)
        low, high = wide.aminmax()
        shifted = wide - high  # so that equal entries have a variance of exactly 0
        squares = (shifted - shifted.mean()).square().sum()
        moments = torch.stack([wide.new_full((), len(wide)), wide.mean(), squares, low, high])
        parts.append(Stats(moments, result_dtype(x)))
    return reduce(Stats.merge, parts)


def stats_of_mean(mean: Tensor, count: int) -> Stats:
    """For a `mean` that stands for `count` entries, so that it is merged with the right weight."""
    wide = _for_sums(mean.detach())
    moments = torch.stack([wide.new_full((), count), wide, wide.new_zeros(()), wide, wide])
    return Stats(moments, result_dtype(mean))


def mean_and_variance(x: Tensor) -> tuple[float, float]:
    """Of every entry, in fp64. The variance is the population's."""
    count, mean, squares, _, _ = stats_of_all(x)._moments.tolist()
    return mean, squares / max(count, 1)


def stats_to_cpu(each: Sequence[Stats | None]) -> list[Stats | None]:
    """`Stats.cpu` of each, with one copy for all that are on a GPU."""
    on_gpu = [stats for stats in each if stats and not stats._moments.is_cpu]
    if not on_gpu:
        return list(each)
    moments = torch.stack([stats._moments for stats in on_gpu]).cpu()
    moved = {x: Stats(row.clone(), x._dtype) for x, row in zip(on_gpu, moments, strict=True)}
    return [stats and moved.get(stats, stats) for stats in each]


def _for_sums(x: Tensor) -> Tensor:
    return x.float() if x.device.type == "mps" else x.double()  # Apple's GPUs have no fp64


def _mean(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, x, 0).sum() / mask.sum().clamp(min=1)


def _centre(x: Tensor, mask: Tensor) -> Tensor:
    """x - mean, and 0 outside the mask."""
    x = _for_sums(x)
    # Measuring from one of the entries makes constant input exactly zero.
    x = torch.where(mask, x - masked_max(x.detach(), mask), 0)
    return torch.where(mask, x - _mean(x, mask), 0)
