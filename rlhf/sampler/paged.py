"""The fast sampler: a scheduler, a paged KV cache and a model runner, as in vLLM."""

import heapq
import math
from functools import partial
from statistics import fmean

import numpy as np
import torch

from rlhf.engine.recovery import MemoryBudget
from rlhf.models.install.probe import PROBES, probe_rows, why_it_differs
from rlhf.models.packing import run_layout
from rlhf.models.policy import Policy
from rlhf.sampler.active import ActiveRequest
from rlhf.sampler.cache import BlockAllocator, DecodeLayout, PagedCache, PrefillLayout, PrefillRow
from rlhf.sampler.graphs import Graphs
from rlhf.sampler.interface import Completion, Request, RunPass, Sampler, run_directly
from rlhf.sampler.params import SamplingParams
from rlhf.sampler.runner import ModelRunner
from rlhf.sampler.scheduler import Scheduler, SchedulerLimits

# Drawing a token holds a row's fp32 logits, and up to three more tensors of that size.
BYTES_PER_LOGIT = 16
# Growing the cache copies it and drops the CUDA graphs, which is not worth it for less than this.
_LEAST_GROWTH = 1.125


class PagedSampler(Sampler):
    """Each `step` prefills the waiting requests that can start. If none can, it decodes.

    If the memory budget allows, the next rollout's sampler reuses this one's runner, KV cache and
    CUDA graphs.
    """

    def __init__(
        self,
        policy: Policy,
        params: SamplingParams,
        budget: MemoryBudget,
        graphs: Graphs,
        run_pass: RunPass = run_directly,
    ) -> None:
        body, self._params, self._cache_bytes = policy.body, params, budget.cache_bytes
        block_size, decode_steps = body.backend.sizes.block_size, body.backend.sizes.decode_steps
        self._block_bytes = block_size * body.installed.cache_bytes_per_token
        self._logit_bytes = BYTES_PER_LOGIT * body.module.config.get_text_config().vocab_size
        self._max_running, self._budget, self._graphs = budget.rollout_rows, budget, graphs
        # `_share_out_memory` sets `max_running`, once the requests' lengths are known.
        limits = SchedulerLimits(0, body.backend.sizes.prefill_tokens, decode_steps)
        self._allocator = BlockAllocator(block_size)
        self._scheduler = Scheduler(self._allocator, limits)
        self._runner: ModelRunner = budget.kept.pop(graphs, None) or ModelRunner(
            policy, params, PagedCache(block_size, 1), graphs, run_pass
        )
        self._cache = self._runner.cache
        if self._kept_blocks():  # all at once, since growing would drop the graphs
            self._runner.begin_rollout()
            self._resize(self._kept_blocks())
        self._has_new_requests = False

    def add(self, request: Request) -> None:
        self._scheduler.add(ActiveRequest(request, self._params))
        self._has_new_requests = True

    def release(self, request_id: int) -> None:
        self._scheduler.release(request_id)

    @property
    def has_requests(self) -> bool:
        return self._scheduler.has_requests

    @torch.no_grad()
    def step(self) -> list[Completion]:
        if self._has_new_requests:
            self._share_out_memory()
        if started := self._scheduler.schedule_prefill():
            self.prefilled_tokens += self._runner.prefill(started)
        else:
            self._runner.decode(self._scheduler.schedule_decode())
        return [request.completion() for request in self._scheduler.remove_ended()]

    def close(self) -> None:
        # A cache that has grown is larger than the memory plan allows between rollouts.
        if 0 < self._kept_blocks() == self._cache.total_blocks - 1:
            self._budget.kept[self._graphs] = self._runner
        else:
            self._runner.forget_graphs()  # they refer back to the runner, and would keep its cache

    def _kept_blocks(self) -> int:
        tokens = self._budget.kept_cache_tokens if self._graphs.enabled else 0
        return tokens // self._cache.block_size

    def _resize(self, blocks: int) -> None:
        """Have this many blocks for requests, and one for scratch."""
        if blocks + 1 > self._cache.total_blocks:
            self._runner.forget_graphs()
            self._cache.grow_to(blocks + 1)
        self._allocator.grow_to(blocks + 1)

    def _share_out_memory(self) -> None:
        """Split the budget between the KV cache and the logits of the running requests."""
        self._has_new_requests = False
        requests, size = self._scheduler.all_requests(), self._cache.block_size
        # Run as many requests as fit when they are halfway to their token limits.
        halfway = fmean(math.ceil((x.length + x.max_total_length) / 2 / size) for x in requests)
        shared = self._scheduler.shared_blocks()
        halfway -= shared / len(requests)
        fitting = int(self._cache_bytes / (halfway * self._block_bytes + self._logit_bytes))
        running = max(min(fitting, self._max_running or fitting), 1)
        self._scheduler.limits.max_running = running

        needs = [math.ceil(x.max_total_length / size) for x in requests]
        self._grow_cache(heapq.nlargest(running, needs), sum(needs) - shared, running)

    def _grow_cache(self, needs: list[int], for_all: int, max_running: int) -> None:
        """Make room for requests that need these numbers of blocks, the largest first.

        `for_all` blocks would hold every request at once, with each prompt stored only once.
        """

        def affordable(rows: int) -> int:
            return (self._cache_bytes - rows * self._logit_bytes) // self._block_bytes

        present = self._cache.total_blocks - 1  # one is for scratch
        # The longest request has to fit whatever the budget.
        wanted = max(min(sum(needs), for_all, affordable(len(needs))), needs[0])
        if wanted <= present:
            return
        # Doubling keeps the copies few when requests arrive one by one.
        wanted = max(wanted, min(2 * present, affordable(max_running), max_running * needs[0]))
        if wanted >= _LEAST_GROWTH * present or needs[0] > present:
            self._resize(wanted)


@torch.no_grad()
def why_paging_fails(policy: Policy, run_pass: RunPass = run_directly) -> str | None:
    """None if decoding from the paged cache gives this model's own hidden states. Else why not."""
    body = policy.body
    whole = probe_rows(body.module, PROBES)
    block_size = 4
    width = math.ceil(max(whole.sizes) / block_size)
    blocks = torch.arange(len(whole) * width).view(len(whole), width)
    cache = PagedCache(block_size, blocks.numel())
    tables = zip(whole.tolist(), blocks.tolist(), strict=True)
    prompts = [PrefillRow(np.array(ids[:-1]), table) for ids, table in tables]
    ids, positions = (x.to(body.device) for x in (whole.ids[whole.ends], whole.lengths - 1))

    def decoded() -> torch.Tensor:
        run_pass(partial(run_layout, body.module, PrefillLayout(cache, prompts, body.backend)))
        layout = DecodeLayout(cache, ids, positions, blocks.to(body.device), body.backend)
        return run_pass(partial(run_layout, body.module, layout))

    problem = why_it_differs(decoded, run_pass(partial(body.hidden, whole, whole.ends)), body.dtype)
    return problem and f"decoding from the paged cache {problem}"
