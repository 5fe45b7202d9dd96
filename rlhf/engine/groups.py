"""Neighbouring ranks that work on the same rows, in sequence or tensor parallelism."""

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from rlhf.engine import patches
from rlhf.engine.ranks import Ranks

_T = TypeVar("_T")


@dataclass(frozen=True)
class Group:
    """This rank's group. Its methods are collective among the group's ranks.

    Attributes:
        rank: This rank's place among the `size` ranks.
        index: The group's place among the job's `count` groups.
    """

    rank: int
    size: int
    index: int
    count: int
    _for_tensors: Any = None
    _for_objects: Any = None

    @property
    def uses_nccl(self) -> bool:
        return dist.get_backend(self._for_tensors) != "gloo"

    def gather(self, item: _T) -> list[_T]:
        parts = [item] * self.size
        dist.all_gather_object(parts, item, self._for_objects)
        return parts

    def sum_(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self._for_tensors)
        return x

    def broadcast_(self, x: Tensor) -> Tensor:
        """From the group's first rank."""
        dist.broadcast(x, self.index * self.size, self._for_tensors)
        return x

    def exchange(self, x: Tensor) -> Tensor:
        """Rank r gets `x[r]` of every rank, in rank order. It is differentiable."""
        return patches.all_to_all(self._for_tensors, x)


@cache
def group_of(ranks: Ranks, size: int) -> Group:
    """Collective. The groups last as long as the process."""
    index, rank = divmod(ranks.rank, size)
    if size == 1:
        return Group(0, 1, index, ranks.size)
    members = [list(range(first, first + size)) for first in range(0, ranks.size, size)]
    # Every rank has to take part in making every group.
    made = [(dist.new_group(x), dist.new_group(x, backend="gloo")) for x in members]
    return Group(rank, size, index, len(members), *made[index])
