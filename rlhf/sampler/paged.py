"""The fast sampler: a scheduler, a paged KV cache and a model runner, as in vLLM."""

import heapq
import math
import sys
from bisect import bisect_right
from functools import partial
from statistics import fmean

import numpy as np
import torch

from rlhf.engine.recovery import MemoryBudget
from rlhf.kernels.sizes import state_slots
from rlhf.models.install.probe import count_probes, probe_rows, why_it_differs
from rlhf.models.packing import run_layout
from rlhf.models.policy import Policy
from rlhf.sampler.active import ActiveRequest
from rlhf.sampler.cache import BlockAllocator, PagedCache, StateAt
from rlhf.sampler.interface import Completion, Request, RunPass, Sampler, run_directly
from rlhf.sampler.layouts import DecodeLayout, PrefillLayout, PrefillRow
from rlhf.sampler.runner import ModelRunner
from rlhf.sampler.scheduler import Scheduler
from rlhf.sampler.states import StateAllocator

# Drawing a token holds a row's fp32 logits, and up to three more tensors of that size.
BYTES_PER_LOGIT = 16
# Growing the cache copies it and drops the CUDA graphs, which is not worth it for less than this.
_LEAST_GROWTH = 1.125


class PagedSampler(Sampler):
    """Each `step` prefills the waiting requests that can start. If none can, it decodes.

    If the memory budget allows, the runner keeps its KV cache and CUDA graphs for the next rollout.
    """

    def __init__(self, runner: ModelRunner, budget: MemoryBudget, has_turns: bool = False) -> None:
        """With `has_turns`, it has room for more snapshots of recurrent states."""
        body, sizes = runner.policy.body, runner.policy.body.backend.sizes
        self._runner, self._cache, self._budget = runner, runner.cache, budget
        self._block_bytes = sizes.block_size * body.installed.cache_bytes_per_token
        self._logit_bytes = BYTES_PER_LOGIT * body.module.config.get_text_config().vocab_size
        self._allocator = BlockAllocator(sizes.block_size)
        self._slot_bytes, self._has_turns = body.installed.state_bytes_per_row, has_turns
        self._states = StateAllocator() if self._slot_bytes else None
        self._state_rows = 0  # the requests that the pool of states is made for
        self._scheduler = Scheduler(
            self._allocator, self._states, sizes.prefill_tokens, sizes.decode_steps
        )
        if self._kept_blocks():  # all at once, since growing would drop the graphs
            runner.begin_rollout()
            self._resize(self._kept_blocks())
            self._have_states_for(budget.kept_cache_rows)
        self._has_new_requests = False

    def add(self, request: Request) -> None:
        self._scheduler.add(ActiveRequest(request, self._runner.params))
        self._has_new_requests = True

    def release(self, request_id: int) -> None:
        self._scheduler.release(request_id)

    @property
    def has_requests(self) -> bool:
        return self._scheduler.has_requests

    def capacity(self) -> int | None:
        requests = self._scheduler.all_requests()
        return self._rows_for(requests, self._scheduler.shared_blocks()) if requests else None

    @torch.no_grad()
    def step(self) -> list[Completion]:
        if not self._runner.is_settled:
            self._decode(then_prefills=self._has_new_requests or self._scheduler.may_start)
        else:
            if self._has_new_requests:
                self._share_out_memory()
            if started := self._scheduler.schedule_prefill():
                self.prefilled_tokens += self._runner.prefill(started)
            else:
                self._decode()
        self.most_running = max(self.most_running, len(self._scheduler.running))
        return [request.completion() for request in self._scheduler.remove_ended()]

    def close(self) -> None:
        self._runner.settle()
        # A cache that has grown is larger than the memory plan allows between rollouts.
        has_grown = self._state_rows > self._budget.kept_cache_rows
        if has_grown or not 0 < self._kept_blocks() == self._cache.total_blocks - 1:
            self._runner.release()

    def _decode(self, then_prefills: bool = False) -> None:
        """Before a prefill pass, only settle, so that it also replaces the requests that end."""
        running = self._scheduler.running if then_prefills else self._scheduler.schedule_decode()
        before = sum(request.length for request in running)
        if then_prefills:
            self._runner.settle()
        else:
            self.decode_steps += self._runner.decode(running)
        self.decoded_tokens += sum(request.length for request in running) - before

    def _kept_blocks(self) -> int:
        tokens = self._budget.kept_cache_tokens if self._runner.graphs.enabled else 0
        return tokens // self._cache.block_size

    def _resize(self, blocks: int) -> None:
        """Have this many blocks for requests, and one for scratch."""
        self._runner.grow_cache(blocks + 1)
        self._allocator.grow_to(blocks + 1)

    def _slots_for(self, rows: int) -> int:
        return state_slots(rows, self._has_turns)

    def _have_states_for(self, rows: int) -> None:
        if self._states:
            self._state_rows = rows
            self._runner.grow_states(self._slots_for(rows))
            self._states.grow_to(self._slots_for(rows))

    def _rows_for(self, requests: list[ActiveRequest], shared_blocks: int) -> int:
        """How many such requests fit when they are halfway to their token limits."""
        size = self._cache.block_size
        halfway = fmean(math.ceil((x.length + x.max_total_length) / 2 / size) for x in requests)
        halfway -= shared_blocks / len(requests)
        each, budget = halfway * self._block_bytes + self._logit_bytes, self._budget.cache_bytes
        fitting = bisect_right(
            range(1, int(budget / each) + 1),
            budget,
            key=lambda rows: rows * each + self._slots_for(rows) * self._slot_bytes,
        )
        return max(min(fitting, self._budget.rollout_rows or fitting), 1)

    def _share_out_memory(self) -> None:
        """Split the budget between the KV cache, and the running requests' states and logits."""
        self._has_new_requests = False
        requests, size = self._scheduler.all_requests(), self._cache.block_size
        shared, budget = self._scheduler.shared_blocks(), self._budget.cache_bytes
        running = self._scheduler.max_running = self._rows_for(requests, shared)
        if (rows := min(running, len(requests))) > self._state_rows:
            self._have_states_for(max(rows, min(2 * self._state_rows, running)))
        budget -= self._cache.states.total_slots * self._slot_bytes

        def affordable(rows: int) -> int:
            if not self._block_bytes:  # a model with no attention
                return sys.maxsize
            return (budget - rows * self._logit_bytes) // self._block_bytes

        all_needs = [math.ceil(x.max_total_length / size) for x in requests]
        needs, for_all = heapq.nlargest(running, all_needs), sum(all_needs) - shared
        present = self._cache.total_blocks - 1  # one is for scratch
        # The longest request has to fit whatever the budget.
        wanted = max(min(sum(needs), for_all, affordable(len(needs))), needs[0])
        if wanted <= present:
            return
        # Doubling keeps the copies few when requests arrive one by one.
        wanted = max(wanted, min(2 * present, affordable(running), running * needs[0]))
        if wanted >= _LEAST_GROWTH * present or needs[0] > present:
            self._resize(wanted)


@torch.no_grad()
def why_paging_fails(policy: Policy, run_pass: RunPass = run_directly) -> str | None:
    """None if decoding from the paged cache gives this model's own hidden states. Else why not."""
    body = policy.body
    whole = probe_rows(body.module, count_probes(body.module))
    block_size = 4
    width = math.ceil(max(whole.sizes) / block_size)
    blocks = torch.arange(len(whole) * width).view(len(whole), width)
    cache = PagedCache(block_size, blocks.numel())
    slots, has_states = torch.arange(1, len(whole) + 1), body.installed.state_bytes_per_row
    cache.states.grow_to(len(whole) + 1)
    prompts = []
    for row, table, slot in zip(whole.tolist(), blocks.tolist(), slots.tolist(), strict=True):
        kept = [StateAt(len(row) - 1, slot)] if has_states else []
        prompts.append(PrefillRow(np.array(row[:-1]), table, kept_states=kept))
    ids, positions = (x.to(body.device) for x in (whole.ids[whole.ends], whole.lengths - 1))

    def decoded() -> torch.Tensor:
        run_pass(partial(run_layout, body.module, PrefillLayout(cache, prompts, body.backend)))
        places = blocks.to(body.device), slots.to(body.device)
        layout = DecodeLayout(cache, ids, positions, *places, body.backend)
        return run_pass(partial(run_layout, body.module, layout))

    problem = why_it_differs(
        decoded, run_pass(partial(body.hidden, whole, whole.ends)), body.module
    )
    return problem and f"decoding from the paged cache {problem}"
