"""Survive running out of memory: all ranks drop the attempt, lower their budget and repeat it.

That works only if the attempt makes no collective call. Otherwise the other ranks are already
waiting for the one that failed, and the job has to end.
"""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.distributed as dist

from rlhf.engine.ranks import Ranks
from rlhf.errors import OutOfMemory, RLHFError, first_line, is_out_of_memory

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_SHARD = "Shard more, with deepspeed=zero3 or deepspeed=zero3_offload."
_SMALLER = "Lower train.micro_batch_tokens, or data.max_length if one row is too much."
_REMEDIES = {
    "loading": _SHARD,
    "rollout": "Lower rollout.batch_size or rollout.max_new_tokens. "
    "With deepspeed=zero3, you can also set rollout.gather=false.",
    "reward": _SMALLER,
    "experience": _SMALLER,
    "eval": "Lower train.micro_batch_tokens, and in RL rollout.batch_size.",
    "update": f"{_SMALLER} Set model.gradient_checkpointing=true. {_SHARD}",
}
_REMEDIES["step"] = _REMEDIES["update"]


@dataclass
class MemoryBudget:
    """How much work a rank takes on at once.

    All models of a run share one budget, so that a policy and its reference see the same shapes,
    and round alike.

    Attributes:
        micro_batch_tokens: The most distinct tokens in a micro-batch. A longer row gets one too.
        micro_batch_size: The most rows in a micro-batch, if there is such a limit.
        cache_bytes: The memory for the sampler's KV cache, recurrent states and logits.
        rollout_rows: The most responses that are generated at once, if there is such a limit.
        inference_tokens: A higher limit than `micro_batch_tokens`, if there is one, for passes
            that need not round as training passes do.
        tree_tokens: A higher limit for rows that share a long prefix: see `split.Limits`.
        kept_cache_tokens: The size of a KV cache that stays allocated between rollouts, so that
            the CUDA graphs that use it stay valid. 0 if nothing is to be kept.
        kept_cache_rows: The responses that such a cache has recurrent states for.
        merge_adapters: Whether a rollout may copy the weights that LoRA adapts, to merge it.
        releases: Whoever keeps memory for those graphs adds the function that frees it.
    """

    micro_batch_tokens: int
    micro_batch_size: int | None
    cache_bytes: int
    rollout_rows: int | None = None
    inference_tokens: int | None = None
    tree_tokens: int | None = None
    kept_cache_tokens: int = 0
    kept_cache_rows: int = 0
    merge_adapters: bool = False
    releases: set[Callable[[], None]] = field(default_factory=set, repr=False)

    def release_kept(self) -> None:
        while self.releases:
            self.releases.pop()()

    def give_up_extras(self) -> str:
        """Do without kept graphs, merging and larger passes. Returns the passes' setting."""
        self.inference_tokens, self.kept_cache_tokens, self.merge_adapters = None, 0, False
        self.release_kept()
        return f"train.micro_batch_tokens={self.micro_batch_tokens}"

    def halve_micro_batches(self, row_sizes: Sequence[int], ranks: int) -> str:
        """Halve the micro-batches of rows of these sizes. Returns the new limit, as a setting."""
        self.tree_tokens = 0
        largest = min(self.micro_batch_tokens, sum(row_sizes) // ranks)
        self.micro_batch_tokens = min(self.micro_batch_tokens, max(largest // 2, *row_sizes))
        return self.give_up_extras()

    def halve_rollout_rows(self, running_rows: int) -> str:
        """Halve the responses that run at once. Returns the new limit, as a setting."""
        self.give_up_extras()
        if running_rows > 1:
            self.cache_bytes //= 2
        self.rollout_rows = max(running_rows // 2, 1)
        return f"rollout.batch_size={self.rollout_rows}"


def retry_when_out_of_memory(
    attempt: Callable[[], _T], lower: Callable[[], str], ranks: Ranks
) -> _T:
    """Call `attempt` until it has fitted the memory of every rank. Collective.

    Args:
        attempt: This rank's work. It must make no collective call.
        lower: Called on all ranks after a failure. It drops whatever the attempt has left behind,
            lowers the budget, and returns the new limit as a setting.

    Raises:
        MemoryError: On all ranks, when a repeat has failed and the budget can go no lower.
        RLHFError: On all ranks, if the attempt raises one on any.
    """
    last_limit = None
    while True:
        results, refusal, failure = [], None, None
        try:
            results.append(attempt())
        except RLHFError as error:
            refusal = error
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            failure = f"on rank {ranks.rank}: {first_line(error)}"
        refusals, failures = zip(*ranks.gather((refusal and str(refusal), failure)), strict=True)
        if message := next(filter(None, refusals), None):
            raise refusal or RLHFError(message)
        failure = next(filter(None, failures), None)
        if failure is None:
            return results[0]
        results.clear()
        limit = lower()
        if limit == last_limit:
            raise MemoryError(failure)
        last_limit = limit
        log.warning("Out of memory %.120s. Trying again, with %s from here on.", failure, limit)
        gc.collect()  # the traceback's cycles hold the attempt's activations
        if ranks.device.type == "cuda":
            torch.cuda.empty_cache()


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn a lack of memory that was not survived into one message, with the setting to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        # `Clock` adds a note with its phase to any error that passes through it.
        notes = [note.removeprefix("phase: ") for note in getattr(error, "__notes__", ())]
        phase = next((note for note in notes if note in _REMEDIES), "loading")
        message = f"Out of memory in the {phase} phase. {_REMEDIES[phase]}"
        is_first = _is_first_to_fail()
        if not isinstance(error, MemoryError):
            _abandon_collectives()
        raise OutOfMemory(f"{message} ({first_line(error)[:200]})", is_first) from None


def _is_first_to_fail() -> bool:
    """Asked of the ranks' key-value store, which answers while they wait in a collective."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return True
    with suppress(RuntimeError):  # the store has gone with the rank that was first
        return dist.distributed_c10d._get_default_store().add("rlhf/out_of_memory", 1) == 1
    return False


def _abandon_collectives() -> None:
    """At exit, NCCL would wait for the collective that the other ranks are stuck in."""
    if dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() == "nccl":
        dist.distributed_c10d._abort_process_group()
