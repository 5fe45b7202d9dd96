"""Turn prompts into a rollout: each rank plays its share, and all ranks get all episodes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import closing

import torch

from rlhf.batch import Prompts
from rlhf.config.data import ASSUMED_TOKENS
from rlhf.config.schema import RLConfig, SamplingConfig
from rlhf.data.prepare import Data
from rlhf.engine.engine import Engine
from rlhf.engine.recovery import retry_when_out_of_memory
from rlhf.environments.session import Session
from rlhf.environments.spec import EnvironmentSpec
from rlhf.episodes import Episode, FailedEpisode, Rollout
from rlhf.kernels.exact import NotExactError
from rlhf.models.policy import Policy
from rlhf.rollout.exchange import gather_episodes
from rlhf.rollout.interleave import OnEnd, play_all
from rlhf.rollout.play import Player, Start, make_task
from rlhf.rollout.problems import ProblemLog
from rlhf.runtime import Runtime
from rlhf.sampler.graphs import CudaCapture, Graphs
from rlhf.sampler.interface import Sampler, run_directly
from rlhf.sampler.lockstep import Lockstep
from rlhf.sampler.padded import PaddedSampler
from rlhf.sampler.paged import PagedSampler, why_paging_fails
from rlhf.sampler.params import SamplingParams
from rlhf.sampler.runner import ModelRunner

log = logging.getLogger(__name__)

Played = list[Episode | FailedEpisode]


class CollectorSpec:
    """Validates the settings for sampling against the tokenizer and the data, without weights."""

    def __init__(
        self, config: SamplingConfig, data: Data, environments: EnvironmentSpec | None
    ) -> None:
        self.config, self.environments = config.rollout, environments
        self.params = SamplingParams.from_config(config.rollout, data.chat)
        longest_prompt = data.longest
        if environments and environments.has_environment:
            examples = data.train or data.eval
            assert examples is not None
            first = examples.prompts([0])
            example = make_task(data.chat, first.prompts[0], first.columns[0], (config.seed,))
            environments.check_data(examples.columns, example)
            # `reset` may add to a prompt. Without a limit, the model's whole context is too much.
            expected = config.data.max_length or longest_prompt + ASSUMED_TOKENS
            longest_prompt = min(expected, data.limit)
        penalizes = isinstance(config, RLConfig) and config.reward.unfinished_penalty > 0
        self.player = Player(
            config.rollout, config.env, data.chat, data.limit, environments, penalizes
        )
        self.longest_row = longest_prompt + config.rollout.new_tokens  # of any episode

    def load(
        self, runtime: Runtime, policy: Engine[Policy], leaves_environments_open: bool = False
    ) -> "Collector":
        """With `leaves_environments_open`, those of a rollout are closed when the next begins."""
        return Collector(self, policy, runtime.plan.gather_for_rollout, leaves_environments_open)


class Collector:
    """Runs the sampler on every rank. It handles ZeRO, which the sampler knows nothing about."""

    def __init__(
        self,
        spec: CollectorSpec,
        policy: Engine[Policy],
        gather_weights: bool,
        leaves_environments_open: bool,
    ) -> None:
        """With `gather_weights`, ZeRO-3 gathers the weights once per rollout, not in every pass."""
        self._spec, self._policy, self._ranks = spec, policy, policy.ranks
        self._lockstep = Lockstep(policy) if policy.is_sharded and not gather_weights else None
        self._run_pass = self._lockstep.run_pass if self._lockstep else run_directly
        self._left_open: list[Session] | None = [] if leaves_environments_open else None
        self._problems = ProblemLog()
        policy.budget.rollout_rows = policy.budget.rollout_rows or spec.config.batch_size
        self._is_paged = policy.model.body.is_packed
        if self._is_paged and (problem := why_paging_fails(policy.model, policy.run_pass)):
            if policy.model.body.backend.is_exact:
                raise NotExactError(f"for this model, {problem}")
            log.info("Sampling uses transformers' cache, which is slower: %s.", problem)
            self._is_paged = False
        can_capture = policy.model.body.backend.has_graphs and not self._lockstep
        graphs = Graphs(CudaCapture() if can_capture else None)
        self._runner = ModelRunner(policy.model, spec.params, graphs, self._run_pass)

    @torch.no_grad()
    def collect(
        self,
        prompts: Prompts,
        seed: Sequence[int],
        group_size: int = 1,
        first_index: int = 0,
        may_be_empty: bool = False,
        on_end: OnEnd | None = None,
    ) -> Rollout:
        """Play a group of `group_size` episodes for each prompt. Collective.

        An episode's random numbers depend only on `seed` and on its index in the rollout, which is
        counted from `first_index`. `on_end` is called for each episode of this rank. If the
        environment fails in every episode, that is an error, unless `may_be_empty`.
        """
        if environments := self._spec.environments:  # every rank has all rows, so all refuse
            for prompt, columns in zip(prompts.prompts, prompts.columns, strict=True):
                environments.check_label(prompt, columns)
        starts = list(self._starts(prompts, seed, group_size, first_index))

        def play(when_idle: Callable[[], float | None]) -> Played:
            self._close_environments()
            plays = {x.id: self._spec.player.play(x, self._left_open) for x in starts}
            with closing(self._make_sampler(max(prompts.sequences.sizes))) as sampler:
                return play_all(plays, sampler, when_idle, on_end)

        if self._lockstep:
            own = play(self._lockstep.when_idle)
            self._lockstep.finish()
        else:
            own = self._with_whole_weights(
                lambda: play(lambda: None),
                episodes_per_rank=-(-len(prompts) * group_size // self._ranks.size),
            )
        rollout = gather_episodes(own, self._ranks)
        self._problems.report(rollout, may_be_empty)
        self._policy.require_finite_tokens(rollout.logprobs, rollout.sequences, Policy.logprobs)
        return rollout

    def _starts(
        self, prompts: Prompts, seed: Sequence[int], group_size: int, first_index: int
    ) -> Iterator[Start]:
        """This rank's share of the episodes."""
        prompt_ids = prompts.sequences.ids.split(prompts.sequences.sizes)
        for index in self._ranks.share(len(prompts) * group_size):
            row = index // group_size
            yield Start(
                id=index,
                seed=(*seed, first_index + index),
                task_seed=(*seed, first_index // group_size + row),
                sample=index % group_size,
                prompt=prompts.prompts[row],
                prompt_ids=prompt_ids[row].numpy(),
                columns=prompts.columns[row],
                origin=prompts.sequences.origins[row],
                group=row,
                policy_version=self._policy.version,
            )

    def _make_sampler(self, longest_prompt: int) -> Sampler:
        budget, spec = self._policy.budget, self._spec
        longest = max(spec.longest_row, longest_prompt + spec.config.new_tokens)
        if self._is_paged and longest <= self._policy.model.body.longest_short_row:
            budget.releases.add(self._runner.release)
            return PagedSampler(self._runner, budget)
        return PaddedSampler(self._policy.model, self._spec.params, budget, self._run_pass)

    def _close_environments(self) -> None:
        if self._left_open:
            wait([session.close() for session in self._left_open])
            self._left_open.clear()

    def _with_whole_weights(self, play: Callable[[], Played], episodes_per_rank: int) -> Played:
        """The ranks sample independently, so one that runs out of memory can safely try again."""
        budget = self._policy.budget

        def lower_budget() -> str:
            running = min(episodes_per_rank, budget.rollout_rows or episodes_per_rank)
            return budget.halve_rollout_rows(running)

        with self._policy.gathered(), self._policy.model.sampling(self._ranks.size):
            return retry_when_out_of_memory(play, lower_budget, self._ranks)
