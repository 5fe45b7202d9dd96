"""Turn prompts into a rollout: each rank plays its share, and all ranks get all episodes."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import torch

from rlhf.batch import Prompts
from rlhf.config.data import ASSUMED_TOKENS
from rlhf.config.schema import RLConfig, SamplingConfig
from rlhf.data.prepare import Data
from rlhf.engine.engine import Engine
from rlhf.engine.groups import group_of
from rlhf.environments.session import Session
from rlhf.environments.spec import EnvironmentSpec
from rlhf.episodes import Episode, FailedEpisode, Rollout
from rlhf.kernels.exact import NotExactError
from rlhf.models.policy import Policy
from rlhf.planning.parallel import TENSOR, give_up
from rlhf.planning.workload import Choices
from rlhf.rollout.agent import AgentPlayer, with_lowest_reward
from rlhf.rollout.exchange import gather_episodes
from rlhf.rollout.interleave import OnEnd
from rlhf.rollout.play import Play, Player, Start, make_task
from rlhf.rollout.problems import ProblemLog
from rlhf.rollout.sampling import Sampling
from rlhf.runtime import Runtime
from rlhf.sampler.graphs import CudaCapture, Graphs
from rlhf.sampler.interface import Sampler, run_directly
from rlhf.sampler.lockstep import Lockstep
from rlhf.sampler.padded import PaddedSampler
from rlhf.sampler.paged import PagedSampler, why_paging_fails
from rlhf.sampler.params import SamplingParams
from rlhf.sampler.runner import ModelRunner
from rlhf.sampler.shared import SharedSampler, TensorParallel

log = logging.getLogger(__name__)


class CollectorSpec:
    """Validates the settings for sampling against the tokenizer and the data, without weights."""

    def __init__(
        self,
        config: SamplingConfig,
        data: Data,
        environments: EnvironmentSpec | None,
        awaits_rows: bool = False,
    ) -> None:
        """With `awaits_rows`, a program will give rows of which `data` says nothing."""
        self.config, self.environments = config.rollout, environments
        self.params = SamplingParams.from_config(config.rollout, data.chat)
        longest_prompt = data.longest
        has_environment = bool(environments and environments.has_environment)
        if environments and has_environment:
            example = make_task(data.chat, "", {}, (config.seed,))
            if examples := data.train or data.eval:
                first = examples.prompts([0])
                example = make_task(data.chat, first.prompts[0], first.columns[0], (config.seed,))
            environments.check_data(None if awaits_rows else data.train.columns, example)
        if has_environment or awaits_rows:
            # `reset` may add to a prompt. Without a limit, the model's whole context is too much.
            expected = config.data.max_length or longest_prompt + ASSUMED_TOKENS
            longest_prompt = min(expected, data.limit)
        penalizes = isinstance(config, RLConfig) and config.reward.unfinished_penalty > 0
        settings = (config.rollout, config.env, data.chat, data.limit)
        self.player = (
            AgentPlayer(*settings, environments.open_agent, penalizes)
            if environments and environments.agent
            else Player(*settings, environments, penalizes)
        )
        self.longest_row = longest_prompt + config.rollout.new_tokens  # of any episode

    def load(
        self, runtime: Runtime, policy: Engine[Policy], leaves_environments_open: bool = False
    ) -> "Collector":
        """With `leaves_environments_open`, those of a rollout are closed when the next begins."""
        return Collector(self, policy, runtime.plan, leaves_environments_open)


class Collector:
    """Runs the sampler on every rank. It handles ZeRO, which the sampler knows nothing about."""

    def __init__(
        self,
        spec: CollectorSpec,
        policy: Engine[Policy],
        plan: Choices,
        leaves_environments_open: bool,
    ) -> None:
        self._spec, self._policy, self.ranks = spec, policy, policy.ranks
        self._leaves_environments_open = leaves_environments_open
        self.left_open: list[Session] = []  # closed when the next rollout begins
        self._problems = ProblemLog()
        policy.budget.rollout_rows = policy.budget.rollout_rows or spec.config.batch_size
        self._is_paged = policy.model.body.is_packed
        if self._is_paged and (problem := why_paging_fails(policy.model, policy.run_pass)):
            if policy.model.body.backend.is_exact:
                raise NotExactError(f"for this model, {problem}")
            log.info("Sampling uses transformers' cache, which is slower: %s.", problem)
            self._is_paged = False
        self._split = self._split_over(plan.tensor_parallel) if plan.tensor_parallel > 1 else None
        stays_sharded = policy.is_sharded and not plan.gather_for_rollout and not self._split
        self._lockstep = Lockstep(policy) if stays_sharded else None
        self._run_pass = self._lockstep.run_pass if self._lockstep else run_directly
        group = self._split.group if self._split else None
        can_capture = policy.model.body.backend.has_graphs and not self._lockstep
        can_capture = can_capture and (group is None or group.uses_nccl)
        graphs = Graphs(CudaCapture() if can_capture else None)
        self._runner = ModelRunner(policy.model, spec.params, graphs, self._run_pass, group)

    @property
    def policy_version(self) -> int:
        return self._policy.version

    @torch.no_grad()
    def collect(
        self,
        prompts: Prompts,
        seed: Sequence[int],
        group_size: int = 1,
        first_row: int = 0,
        may_be_empty: bool = False,
        on_end: OnEnd | None = None,
    ) -> Rollout:
        """Play a group of `group_size` episodes for each prompt, all to their end. Collective.

        For `seed` and `first_row`, see `start`. `on_end` is called for each episode of this rank.
        If the environment fails in every episode, that is an error, unless `may_be_empty`.
        """
        self.check(prompts)
        episodes = len(prompts) * group_size
        starts = [
            self.start(prompts, *divmod(index, group_size), seed, group_size, first_row)
            for index in self.ranks.share(episodes)
        ]

        def make_plays() -> dict[int, Play]:
            self._close_environments()  # those of an attempt that ran out of memory
            return {start.id: self.play(start, self.left_open) for start in starts}

        with self.sampling(episodes, max(prompts.sequences.sizes)) as sampling:
            own = sampling.play(make_plays, on_end)
        return self.gather(own, sampling, may_be_empty)

    def check(self, prompts: Prompts) -> None:
        """Refuse rows that no environment can take. Every rank has all rows, so all refuse."""
        if environments := self._spec.environments:
            for prompt, columns in zip(prompts.prompts, prompts.columns, strict=True):
                environments.check_label(prompt, columns)

    def start(
        self,
        prompts: Prompts,
        row: int,
        sample: int,
        seed: Sequence[int],
        group_size: int,
        first_row: int,
    ) -> Start:
        """One episode. Its random numbers depend only on `seed`, `first_row + row` and `sample`."""
        sequences = prompts.sequences
        return Start(
            id=row * group_size + sample,
            seed=(*seed, (first_row + row) * group_size + sample),
            task_seed=(*seed, first_row + row),
            sample=sample,
            prompt=prompts.prompts[row],
            prompt_ids=sequences.ids[sequences.token_slices[row]].numpy(),
            columns=prompts.columns[row],
            origin=sequences.origins[row],
            row=prompts.rows[row],
            source=prompts.sources[row],
            group=row,
            policy_version=self.policy_version,
            temperature=self._policy.model.temperature,
        )

    def play(self, start: Start, left_open: list[Session]) -> Play:
        """The episode's session is added to `left_open`, if rewards will read its environment."""
        return self._spec.player.play(start, left_open if self._leaves_environments_open else None)

    @contextmanager
    def sampling(self, episodes: int, longest_prompt: int = 0) -> Iterator[Sampling]:
        """Around one rollout, in which all ranks run up to `episodes` at once. Collective."""
        policy, open_sampler = self._policy, partial(self._open_sampler, longest_prompt)
        self._close_environments()
        with ExitStack() as stack:
            if not self._lockstep:
                stack.enter_context(self._split.weights() if self._split else policy.gathered())
            ways = self._lockstep, not (self._lockstep or self._split)
            sampling = Sampling(open_sampler, *ways, policy.budget, self.ranks, episodes)
            yield stack.enter_context(closing(sampling))

    def gather(
        self, own: Sequence[Episode | FailedEpisode], sampling: Sampling, may_be_empty: bool = False
    ) -> Rollout:
        """All ranks' episodes, checked, and in the order of their groups. Collective."""
        rollout = with_lowest_reward(gather_episodes(own, self.ranks))
        in_order = sorted(rollout, key=lambda episode: (episode.group, episode.sample))
        if in_order != rollout.episodes:
            rollout = Rollout(in_order, rollout.failed)
        rollout.decode_counts = sampling.counts()
        self._problems.report(rollout, may_be_empty)
        self._policy.require_finite_tokens(rollout.logprobs, rollout.sequences, Policy.logprobs)
        return rollout

    @contextmanager
    def _open_sampler(self, longest_prompt: int) -> Iterator[Sampler]:
        """Sharded weights can't be joined or merged."""
        model, budget = self._policy.model, self._policy.budget
        backend, ranks = model.body.backend, self.ranks.size
        with (
            backend.sampling() if self._lockstep else model.sampling(ranks, budget),
            closing(self._make_sampler(longest_prompt)) as sampler,
        ):
            yield sampler

    def _make_sampler(self, longest_prompt: int) -> Sampler:
        budget, spec = self._policy.budget, self._spec
        longest = max(spec.longest_row, longest_prompt + spec.config.new_tokens)
        if self._is_paged and longest <= self._policy.model.body.longest_short_row:
            budget.releases.add(self._runner.release)
            paged = PagedSampler(self._runner, budget, has_turns=spec.environments is not None)
            return SharedSampler(paged, self._split.group) if self._split else paged
        return PaddedSampler(self._policy.model, self._spec.params, budget, self._run_pass)

    def _split_over(self, ranks: int) -> TensorParallel | None:
        split = TensorParallel(self._policy, group_of(self.ranks, ranks))
        is_paged = all(self.ranks.gather(self._is_paged))
        if problem := split.why_it_fails() if is_paged else "it can't use the paged cache":
            is_required = bool(self._spec.config.tensor_parallel)
            give_up(self._policy.model.module.config, TENSOR, problem, is_required)
            self._policy.budget.give_up_extras()  # they were planned for a part of the policy
            return None
        return split

    def _close_environments(self) -> None:
        wait([session.close() for session in self.left_open])
        self.left_open.clear()
