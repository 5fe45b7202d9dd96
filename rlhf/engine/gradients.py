"""Add up a step's gradients on each rank, and send them to the other ranks only once."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn


class GradientSum:
    """The fp32 sum of the micro-batches' gradients, for one group of parameters.

    ZeRO keeps a group's weights in one flat tensor, of which each rank updates an equal shard. The
    sum has the same layout, so one reduce-scatter gives every rank the gradient of its own shard.
    """

    def __init__(self, parameters: list[nn.Parameter], flat_weights: Tensor) -> None:
        """`parameters` are views of `flat_weights`."""
        self.loss_scale = 1.0  # of the backward pass that is running
        self._flat_weights = flat_weights
        self._sum: Tensor | None = None  # on a GPU, it takes memory only during a step
        self._written: dict[int, int] = {}  # the start and end of each part that has a gradient
        # A CPU keeps this memory between steps, since freeing it would fragment the heap.
        self._memory: Tensor | None = None
        if flat_weights.is_cpu:
            self._memory = torch.empty_like(flat_weights, dtype=torch.float32)
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(
                partial(self._add, int(parameter.storage_offset() - flat_weights.storage_offset()))
            )
            for parameter in parameters
        ]

    def reduce(self) -> Tensor:
        """The mean over ranks of this rank's shard. The sum starts anew. Collective."""
        whole, ranks = self._allocated(), dist.get_world_size()
        # A parameter's first gradient is copied in, so only the rest has to be zeroed.
        starts, ends = [*sorted(self._written), len(whole)], [0, *sorted(self._written.values())]
        for end, next_start in zip(ends, starts, strict=True):
            if end < next_start:
                whole[end:next_start].zero_()
        self.clear()
        if ranks == 1:
            return whole
        shard = whole.chunk(ranks)[dist.get_rank()]
        dist.reduce_scatter_tensor(shard, whole)  # in place
        return shard.div_(ranks)

    def clear(self) -> None:
        self._sum, self._written = None, {}

    def close(self) -> None:
        for hook in self._hooks:  # the garbage collector can't free a cycle through a hook
            hook.remove()

    def _add(self, offset: int, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        end = offset + gradient.numel()
        place = self._allocated()[offset:end].view_as(gradient)
        if offset in self._written:
            place.add_(gradient, alpha=1 / self.loss_scale)
        elif end > offset:
            self._written[offset] = end
            place.copy_(gradient)
            if self.loss_scale != 1:
                place.mul_(1 / self.loss_scale)

    def _allocated(self) -> Tensor:
        if self._sum is None and self._memory is not None:
            self._sum = self._memory
        elif self._sum is None:
            self._sum = torch.empty_like(self._flat_weights, dtype=torch.float32)
        return self._sum
