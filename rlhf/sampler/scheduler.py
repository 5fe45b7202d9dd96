"""Decide which requests run next, and which blocks of the KV cache they own. No tensors here."""

import math
from collections import Counter, deque
from itertools import pairwise, takewhile

import numpy as np

from rlhf.batch import common_prefix_length
from rlhf.sampler.active import ActiveRequest
from rlhf.sampler.cache import BlockAllocator
from rlhf.sampler.states import StateAllocator

# A prefill pass copies a cached token's keys and values, one layer at a time. That takes about this
# share of the memory of a token that it computes.
_COST_OF_A_CACHED_TOKEN = 1 / 8


class Scheduler:
    """Continuous batching: first come, first served.

    Preempted requests and an episode's later turns go before new requests.

    A request takes blocks as it grows. When none is free, they are evicted from the caches that are
    kept between turns. When none of those is left, the newest running request is preempted: it
    gives its blocks up, and waits again. Whatever a request has lost is later prefilled again.

    Prefix caching: a request that starts shares any full blocks that hold its first tokens, also
    free ones that an ended request has left. Nothing writes to a block with several owners, apart
    from the prefill pass that fills it.

    With recurrent layers, a request also owns a slot of `states`, and the cache saves it only the
    tokens up to a state that was kept. There must be a slot for every request that may run.
    """

    def __init__(
        self,
        allocator: BlockAllocator,
        states: StateAllocator | None,
        prefill_tokens: int,
        decode_steps: int,
    ) -> None:
        self._allocator, self._states = allocator, states
        self._prefill_tokens = prefill_tokens  # a prefill pass takes requests until it has so many
        self._decode_steps = decode_steps  # tokens decoded before the scheduler is asked again
        self.max_running = 0  # the sampler sets it, once the requests' lengths are known
        self.running: list[ActiveRequest] = []
        self._new: deque[ActiveRequest] = deque()  # waiting
        self._resuming: deque[ActiveRequest] = deque()  # waiting: preempted, or a further turn
        self._between_turns: dict[tuple[int, int], ActiveRequest] = {}  # by key, the oldest first
        self._branches: dict[int, set[int]] = {}  # by id, those that have been among them

    @property
    def has_requests(self) -> bool:
        return bool(self.running or self._resuming or self._new)

    @property
    def may_start(self) -> bool:
        """Whether a request waits, and there is a row for it. It may still lack blocks."""
        return bool(self._resuming or self._new) and len(self.running) < self.max_running

    def all_requests(self) -> list[ActiveRequest]:
        """Those that run, wait or are kept."""
        return [*self.running, *self._resuming, *self._new, *self._between_turns.values()]

    def add(self, request: ActiveRequest) -> None:
        """Queue a request. It takes over the cache kept under its key, as far as both agree."""
        earlier = self._between_turns.pop(request.request.key, None)
        if earlier is None:
            ids, size = request.all_ids(), self._allocator.block_size
            request.prefix_key = ids[: (len(ids) - 1) // size * size].tobytes()
            self._new.append(request)
            return
        # The last token has to be computed in any case, since the next is drawn from its logits.
        self._truncate(earlier, common_prefix_length(earlier.all_ids(), request.all_ids()[:-1]))
        request.blocks, request.num_cached = earlier.blocks, earlier.num_cached
        request.slot = earlier.slot
        if request.all_ids().tobytes().startswith(earlier.prefix_key):
            request.prefix_key = earlier.prefix_key
        # One that has only paused has nothing to prefill.
        has_paused = bool(request.new_ids) and request.num_cached == request.length - 1
        can_run = has_paused and len(self.running) < self.max_running
        can_run = can_run and (self._states is None or self._states.resume(request))
        (self.running if can_run else self._resuming).append(request)

    def shared_blocks(self) -> int:
        """How many blocks `all_requests` save, at least, by sharing their prompts' starts."""
        counts = Counter(request.prefix_key for request in self.all_requests())
        prompts = [(np.frombuffer(key, np.int64), counts[key]) for key in sorted(counts)]
        size = self._allocator.block_size
        in_groups = sum(len(ids) // size * (count - 1) for ids, count in prompts)
        across = sum(common_prefix_length(a, b) // size for (a, _), (b, _) in pairwise(prompts))
        return in_groups + across

    def release(self, request_id: int) -> None:
        """Free the blocks that are kept under this id, if any."""
        for branch in self._branches.pop(request_id, ()):
            self._free((request_id, branch))

    def schedule_prefill(self) -> list[ActiveRequest]:
        """Start as many waiting requests as fit. Returns them: they need a prefill pass now."""
        started, tokens = list[ActiveRequest](), 0.0
        unfilled: set[int] = set()  # the blocks that this pass will fill
        snapshots: dict[ActiveRequest, list[int]] = {}
        size = self._allocator.block_size
        # A spare block for each request that will grow keeps new ones from being preempted at once.
        spare = sum(map(self._will_grow, self.running)) if self._resuming or self._new else 0
        while self.may_start:
            queue = self._resuming or self._new
            request, ids = queue[0], queue[0].all_ids()
            # A repeated prompt is not computed again, so a full pass still takes it.
            repeats = bool(started) and np.array_equal(ids, started[-1].all_ids())
            if tokens >= self._prefill_tokens and not repeats:
                break
            shared = self._share_prefix(request, ids, unfilled)
            if not self._grow(request, spare):
                if shared:  # or it would wait with blocks that cannot be evicted
                    self._truncate(request, 0)
                break
            # The last token is left out: a request that shares these blocks has to compute its own.
            self._allocator.offer(ids[:-1], request.blocks)
            unfilled.update(request.blocks[request.num_cached // size :])
            self.running.append(queue.popleft())
            started.append(request)
            cached = max(request.num_cached, shared * size)
            if self._states:
                request.initial_state = self._states.find(ids[: request.num_cached])
                # Another request has left these blocks, so more may come for them.
                snapshots[request] = [request.num_cached] if shared else []
                if request.request.may_continue:  # in case the next turn can't use its last state
                    snapshots[request].append((len(ids) - 1) // size * size)
            if repeats:
                tokens += _COST_OF_A_CACHED_TOKEN * (request.length - cached)
            else:
                if self._states and cached == request.num_cached:  # it forks from no other row
                    cached = request.initial_state.length
                tokens += request.length - (1 - _COST_OF_A_CACHED_TOKEN) * cached
            spare += self._will_grow(request)
        if self._states and started:
            if self._new:  # as when only a part of a group has found rows
                ids, following = started[-1].all_ids()[:-1], self._new[0].all_ids()[:-1]
                snapshots[started[-1]].append(common_prefix_length(ids, following) // size * size)
            self._states.start(snapshots, self._idle())
        return started

    def schedule_decode(self) -> list[ActiveRequest]:
        """The requests to decode now. Each has blocks for its next `decode_steps` tokens."""
        index = 0
        while index < len(self.running):
            if self._grow(self.running[index]):
                index += 1
            else:
                preempted = self.running.pop()
                self._empty(preempted)
                self._resuming.appendleft(preempted)
        return list(self.running)

    def remove_ended(self) -> list[ActiveRequest]:
        """Take out the requests that have ended, free or keep their blocks, and return them."""
        ended = [request for request in self.running if request.has_ended]
        if ended:
            self.running = [request for request in self.running if not request.has_ended]
        for request in ended:
            if request.request.may_continue:
                self._free(request.request.key)  # in case two requests with one key ran at once
                self._truncate(request, request.num_cached)
                if self._states:
                    self._states.pause(request)
                self._between_turns[request.request.key] = request
                self._branches.setdefault(request.id, set()).add(request.request.branch)
            else:
                self._empty(request)
        return ended

    def _free(self, key: tuple[int, int]) -> None:
        if key in self._between_turns:
            self._empty(self._between_turns.pop(key))

    def _empty(self, request: ActiveRequest) -> None:
        self._truncate(request, 0)
        if self._states:
            self._states.free(request)

    def _idle(self) -> list[ActiveRequest]:
        """Those that may hold a cache, in the order of eviction: one used soon goes last."""
        return [*self._between_turns.values(), *reversed(self._resuming)]

    def _share_prefix(self, request: ActiveRequest, ids: np.ndarray, unfilled: set[int]) -> int:
        """Swap a request's blocks for others', if those hold more of it. Returns their number."""
        allocator = self._allocator
        blocks = allocator.find(ids[:-1])
        if len(blocks) * allocator.block_size <= request.num_cached:
            return 0
        allocator.share(blocks)
        allocator.free(request.blocks)
        filled = list(takewhile(lambda block: block not in unfilled, blocks))
        request.blocks, request.num_cached = blocks, len(filled) * allocator.block_size
        return len(blocks)

    def _grow(self, request: ActiveRequest, spare: int = 0) -> bool:
        """Give a request the blocks for its next tokens, if `spare` more could still be had."""
        allocator = self._allocator
        tokens = min(request.length + self._decode_steps, request.max_length)
        missing = math.ceil(tokens / allocator.block_size) - len(request.blocks)
        if missing + spare > allocator.free_blocks:
            idle = [x for x in self._idle() if x.blocks and x is not request]
            owners = Counter(block for x in idle for block in x.blocks)
            unused = {block for block, count in owners.items() if count == allocator.owners[block]}
            if missing + spare > allocator.free_blocks + len(unused):
                return False
            for other in idle:  # a cache loses its last blocks, so the rest is still of use
                while allocator.free_blocks < missing and unused.intersection(other.blocks[-1:]):
                    self._truncate(other, (len(other.blocks) - 1) * allocator.block_size)
        request.blocks += allocator.allocate(missing)
        return True

    def _will_grow(self, request: ActiveRequest) -> bool:
        return len(request.blocks) * self._allocator.block_size < request.max_length

    def _truncate(self, request: ActiveRequest, tokens: int) -> None:
        """Leave at most the first `tokens` of a request in the cache, and free its other blocks."""
        allocator = self._allocator
        request.num_cached = min(request.num_cached, tokens)
        used, rest = divmod(request.num_cached, allocator.block_size)
        # The next tokens are written to the rest of the last block, so it cannot be a shared one.
        if rest and allocator.owners[request.blocks[used]] > 1:
            request.num_cached -= rest
        elif rest:
            allocator.withdraw(request.blocks[used])
            used += 1
        allocator.free(request.blocks[used:])
        del request.blocks[used:]
