"""The paged KV cache: keys and values lie in blocks of a few tokens, which any request can own.

A request's block table lists its blocks in order. A token's slot is its index in the whole cache:
the block's number times the block size, plus the token's offset in the block.

Requests that start with the same tokens share the full blocks that hold those.

A recurrent layer has no keys, but a state of fixed size for each request. States lie in a pool
beside the blocks, and a request has the same slot of that pool in every layer.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.batch import lengthened

# No request owns it. It fills up block tables, and takes the writes of a batch's padding rows.
SCRATCH_BLOCK = 0
# The same among the states. Zeroed, it is also the state that a row starts with.
SCRATCH_SLOT = 0

# A full block is known by the number of the prefix before it, and by its own tokens.
_Content = tuple[int, bytes]
_EMPTY_PREFIX = 0


class BlockAllocator:
    """Counts each block's owners, and finds the blocks that hold a given prefix.

    A block that has lost its owners can still be found, until it is needed for other tokens.
    """

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.total_blocks = 1  # the scratch block
        self._free: OrderedDict[int, None] = OrderedDict()  # in the order of their next use
        self.owners: Counter[int] = Counter()  # how many each block has
        # Each content's block, and the number of the prefix that ends with it. No number is used
        # twice, so withdrawing a block also hides those that follow it.
        self._by_content: dict[_Content, tuple[int, int]] = {}
        self._content_of: dict[int, _Content] = {}
        self._prefixes = count(_EMPTY_PREFIX + 1)

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def grow_to(self, total_blocks: int) -> None:
        for block in reversed(range(self.total_blocks, total_blocks)):
            self._add_free(block)
        self.total_blocks = max(self.total_blocks, total_blocks)

    def allocate(self, number: int) -> list[int]:
        blocks = [self._free.popitem(last=False)[0] for _ in range(number)]
        for block in blocks:
            self.withdraw(block)
        self.owners.update(blocks)
        return blocks

    def share(self, blocks: list[int]) -> None:
        """Add an owner to each of these blocks, which `find` has returned."""
        for block in blocks:
            self._free.pop(block, None)
        self.owners.update(blocks)

    def free(self, blocks: list[int]) -> None:
        """Take one owner from each of a request's blocks. The first is the last to be reused."""
        for block in reversed(blocks):
            self.owners[block] -= 1
            if not self.owners[block]:
                self._add_free(block)

    def offer(self, ids: np.ndarray, blocks: list[int]) -> None:
        """Let `find` return those of `blocks` that the tokens `ids` fill."""
        prefix = _EMPTY_PREFIX
        for tokens, block in zip(self._full_blocks(ids), blocks, strict=False):
            content = prefix, tokens
            if content not in self._by_content:
                self._by_content[content] = block, next(self._prefixes)
                self._content_of[block] = content
            holder, prefix = self._by_content[content]
            if holder != block:
                break  # other blocks hold the same

    def withdraw(self, block: int) -> None:
        """Call this before a block that may have been offered gets other tokens."""
        if block in self._content_of:
            del self._by_content[self._content_of.pop(block)]

    def find(self, ids: np.ndarray) -> list[int]:
        """The offered blocks that hold the start of `ids`, in order."""
        blocks, prefix = [], _EMPTY_PREFIX
        for tokens in self._full_blocks(ids):
            if (prefix, tokens) not in self._by_content:
                break
            block, prefix = self._by_content[prefix, tokens]
            blocks.append(block)
        return blocks

    def _add_free(self, block: int) -> None:
        """Blocks that can't be found are used first, and then those that were freed longest ago."""
        self._free[block] = None
        self._free.move_to_end(block, last=block in self._content_of)

    def _full_blocks(self, ids: np.ndarray) -> Iterator[bytes]:
        size = self.block_size
        return (ids[end - size : end].tobytes() for end in range(size, len(ids) + 1, size))


class StateAt(NamedTuple):
    """The slot of the states after a row's first `length` tokens."""

    length: int
    slot: int


NO_STATE = StateAt(0, SCRATCH_SLOT)


class StatePool:
    """Each recurrent layer's states, as a tensor of [slots, ...], once it has written any."""

    def __init__(self) -> None:
        self.total_slots = 1
        self.layers: dict[nn.Module, Tensor] = {}

    def grow_to(self, total_slots: int) -> None:
        """Add slots. As with blocks, the tensors move."""
        for layer, stored in self.layers.items():
            self.layers[layer] = lengthened(stored, total_slots)
        self.total_slots = total_slots

    def clear_scratch(self) -> None:
        if self.layers:
            torch._foreach_zero_([stored[SCRATCH_SLOT] for stored in self.layers.values()])

    def write(self, layer: nn.Module, slots: Tensor, states: Tensor) -> None:
        if layer not in self.layers:
            self.layers[layer] = states.new_zeros((self.total_slots, *states.shape[1:]))
        self.layers[layer].index_copy_(0, slots, states)


class PagedCache:
    """Each attention layer's keys and values, as two tensors of [blocks, block_size, heads, D]."""

    def __init__(self, block_size: int, total_blocks: int) -> None:
        self.block_size, self.total_blocks = block_size, total_blocks
        self.states = StatePool()
        self._layers: dict[nn.Module, list[Tensor]] = {}

    def grow_to(self, total_blocks: int) -> None:
        """Add blocks. The tensors move, so CUDA graphs that read them are no longer valid."""
        for stored in self._layers.values():
            stored[:] = [lengthened(x, total_blocks) for x in stored]
        self.total_blocks = total_blocks

    def clear(self) -> None:
        """Zero it, so that a NaN from an earlier rollout cannot spread."""
        for stored in self._layers.values():
            for x in stored:
                x.zero_()

    def write(self, layer: nn.Module, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store `keys` and `values` [T, heads, D] at `slots` [T]."""
        if layer not in self._layers:
            # Zeros, since attention gives an unused slot a weight of 0, and 0 × NaN would be NaN.
            shape = (self.total_blocks, self.block_size)
            self._layers[layer] = [x.new_zeros((*shape, *x.shape[1:])) for x in (keys, values)]
        for stored, new in zip(self._layers[layer], (keys, values), strict=True):
            stored.flatten(0, 1).index_copy_(0, slots, new)

    def read(self, layer: nn.Module) -> list[Tensor]:
        return self._layers[layer]

    def gather(self, layer: nn.Module, slots: Tensor) -> list[Tensor]:
        """Copies of the keys and values [T, heads, D] at `slots` [T]."""
        return [stored.flatten(0, 1).index_select(0, slots) for stored in self._layers[layer]]

    def slots(self, blocks: list[int]) -> np.ndarray:
        """All the slots of these blocks, in order."""
        return (np.array(blocks)[:, None] * self.block_size + np.arange(self.block_size)).ravel()
