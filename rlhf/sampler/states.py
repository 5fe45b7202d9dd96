"""Decide which slots of the pool of recurrent states the requests own. No tensors here.

A state sums up all tokens so far, and can't be cut back to fewer. So it serves only a request that
starts with just those tokens, and whose blocks hold their keys and values. Any other request starts
from a shorter state or from none, and computes the tokens in between again.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from rlhf.sampler.active import ActiveRequest
from rlhf.sampler.cache import NO_STATE, SCRATCH_SLOT, StateAt


class StateAllocator:
    """A running request owns a slot, and keeps it between its turns unless another needs it.

    Free slots hold snapshots: the states of prefixes that later requests are likely to have.
    """

    def __init__(self) -> None:
        self.total_slots = 1  # the scratch slot
        self._free: OrderedDict[int, None] = OrderedDict()  # in the order of their next use
        self._ids: dict[int, bytes] = {}  # whose state a slot holds, unless its owner is running

    def grow_to(self, total_slots: int) -> None:
        for slot in reversed(range(self.total_slots, total_slots)):
            self._add_empty(slot)
        self.total_slots = max(self.total_slots, total_slots)

    def find(self, ids: np.ndarray) -> StateAt:
        """The state of the longest start of `ids` that a slot holds."""
        tokens = ids.tobytes()
        held = ((slot, own) for slot, own in self._ids.items() if tokens.startswith(own))
        return max(
            (StateAt(len(own) // ids.itemsize, slot) for slot, own in held), default=NO_STATE
        )

    def start(
        self, snapshots: dict[ActiveRequest, list[int]], idle: Sequence[ActiveRequest]
    ) -> None:
        """Give slots to the requests of a prefill pass, which have found their `initial_state`.

        Each layer reads all initial states before it writes any, so their slots can be given away.

        Args:
            snapshots: For each request, the lengths at which its state is worth keeping.
            idle: Those that lose their slots if none is free, in that order.
        """
        in_use = {request.initial_state.slot for request in snapshots}
        for slot in sorted(in_use.intersection(self._free)):
            self._free.move_to_end(slot)
        # A row may fork from another row of the pass, which skips the tokens of its initial state.
        wanted = {
            request: [x for x in lengths if x > self.find(request.all_ids()[:-1]).length]
            for request, lengths in snapshots.items()
        }
        owners = (request for request in idle if request.slot)
        for request in snapshots:
            if not request.slot:
                if not self._free:
                    self.free(next(owners))
                request.slot = self._free.popitem(last=False)[0]
            self._ids.pop(request.slot, None)
        for request, lengths in wanted.items():
            request.snapshots = list(self._snapshots(request.all_ids(), lengths, in_use))

    def pause(self, request: ActiveRequest) -> None:
        """Keep the state of a request that has ended, for its next turn."""
        if request.has_overrun:
            self.free(request)
        else:
            self._ids[request.slot] = request.all_ids()[:-1].tobytes()

    def resume(self, request: ActiveRequest) -> bool:
        """Let a request run on with no prefill, if its slot holds all its tokens but the last."""
        if self._ids.get(request.slot) != request.all_ids()[:-1].tobytes():
            return False
        del self._ids[request.slot]
        return True

    def free(self, request: ActiveRequest) -> None:
        if request.slot:
            self._add_empty(request.slot)
            request.slot = SCRATCH_SLOT

    def _snapshots(
        self, ids: np.ndarray, lengths: list[int], in_use: set[int]
    ) -> Iterable[StateAt]:
        """Each replaces the snapshot that was used longest ago, but none of this pass's."""
        for length in lengths:
            slot, tokens = next(iter(self._free), None), ids[:length].tobytes()
            if slot is not None and slot not in in_use and tokens not in self._ids.values():
                in_use.add(slot)
                self._free.move_to_end(slot)
                self._ids[slot] = tokens
                yield StateAt(length, slot)

    def _add_empty(self, slot: int) -> None:
        self._ids.pop(slot, None)
        self._free[slot] = None
        self._free.move_to_end(slot, last=False)
