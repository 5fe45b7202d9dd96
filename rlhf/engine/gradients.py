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
        self.clear()
        if ranks == 1:
            return whole
        shard = whole.chunk(ranks)[dist.get_rank()]
        dist.reduce_scatter_tensor(shard, whole)  # in place
        return shard.div_(ranks)

    def clear(self) -> None:
        self._sum = None

    def close(self) -> None:
        for hook in self._hooks:  # the garbage collector can't free a cycle through a hook
            hook.remove()

    def _add(self, offset: int, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        place = self._allocated()[offset : offset + gradient.numel()].view_as(gradient)
        place.add_(gradient, alpha=1 / self.loss_scale)

    def _allocated(self) -> Tensor:
        if self._sum is None and self._memory is not None:
            self._sum = self._memory.zero_()
        elif self._sum is None:
            self._sum = torch.zeros_like(self._flat_weights, dtype=torch.float32)
        return self._sum
