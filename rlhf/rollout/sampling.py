"""Run episodes on one rollout's sampler: in step with the other ranks, and within the memory."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import TypeVar

from rlhf.engine.ranks import Ranks
from rlhf.engine.recovery import MemoryBudget, retry_when_out_of_memory
from rlhf.episodes import DecodeCounts
from rlhf.errors import RLHFError
from rlhf.rollout.interleave import OnEnd, Playing, play_all
from rlhf.sampler.interface import Sampler
from rlhf.sampler.lockstep import Lockstep
from rlhf.sampler.shared import SharedSampler

_T = TypeVar("_T")


class Sampling:
    """`Collector.sampling` gives one. No weight may change until it is closed."""

    def __init__(
        self,
        open_sampler: Callable[[], AbstractContextManager[Sampler]],
        lockstep: Lockstep | None,
        is_independent: bool,
        budget: MemoryBudget,
        ranks: Ranks,
        episodes: int,
    ) -> None:
        """`episodes` is the most that all ranks will run at once.

        Ranks that don't sample independently have a `lockstep`, or else a `SharedSampler`.
        """
        self._open_sampler, self._lockstep, self._opened = open_sampler, lockstep, ExitStack()
        self._budget, self._ranks, self._is_independent = budget, ranks, is_independent
        self._episodes_per_rank = -(-episodes // ranks.size)
        self._sampler: Sampler | None = None
        self._counts = (0, 0, 0)  # those of the last sampler that was closed

    def capacity(self) -> float | None:
        """That of this rank's sampler. Between plays, it doesn't depend on any timing."""
        return self._sampler.capacity() if self._sampler else None

    def play(
        self, make_plays: Callable[[], Mapping[int, Playing[_T]]], on_end: OnEnd | None = None
    ) -> list[_T]:
        """The results of this rank's plays. Collective.

        Where the ranks sample independently, one that runs out of memory can safely try again.
        `make_plays` is then called again, on every rank.
        """

        def attempt(when_idle: Callable[[], float | None] = lambda: None) -> list[_T]:
            return play_all(make_plays(), self._open(), when_idle, on_end)

        if self._is_independent:
            return retry_when_out_of_memory(attempt, self._lower_budget, self._ranks)
        others = self._lockstep or self._open()
        assert isinstance(others, Lockstep | SharedSampler)
        results, failures = list[_T](), []
        # A rank whose episodes have failed still has to take part in the others' passes.
        for part in (lambda: results.extend(attempt(others.when_idle)), others.finish):
            try:
                part()
            except (RLHFError, OSError) as error:
                failures.append(error)
        with self._ranks.together():
            if failures:
                raise failures[0]
        return results

    def close(self) -> None:
        if sampler := self._sampler:
            self._opened.close()
            self._counts = (sampler.decode_steps, sampler.decoded_tokens, sampler.most_running)
        self._sampler = None

    def counts(self) -> DecodeCounts:
        """Of all ranks, once it is closed. All wait for the slowest. Collective."""
        steps, tokens, rows = zip(*self._ranks.gather(self._counts), strict=True)
        return DecodeCounts(max(steps), sum(tokens), max(steps) * sum(rows))

    def _open(self) -> Sampler:
        self._sampler = self._sampler or self._opened.enter_context(self._open_sampler())
        return self._sampler

    def _lower_budget(self) -> str:
        self.close()
        most = self._episodes_per_rank
        return self._budget.halve_rollout_rows(min(most, self._budget.rollout_rows or most))
