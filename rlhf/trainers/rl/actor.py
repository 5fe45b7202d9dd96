"""What every RL method has: prompts, a policy and its reference, a sampler, and rewards."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from rlhf.batch import Prompts, Sequences, sum_by_row
from rlhf.config.schema import RLConfig, eval_temperature
from rlhf.data.examples import Examples
from rlhf.environments.finding import data_options, find_environments
from rlhf.episodes import Rollout
from rlhf.errors import RLHFError
from rlhf.inputs import load_ptx_data
from rlhf.metrics import Clock
from rlhf.models.policy import Policy, require_policy
from rlhf.models.score_head import NewHead
from rlhf.objectives.kl import kl_estimate
from rlhf.results import EvalResult
from rlhf.rewards.mixture import Mixture, MixtureSpec
from rlhf.rewards.scoring import Scoring
from rlhf.rewards.terms import check_sources, find_terms, require_known_sources, term_configs
from rlhf.rewards.totals import SignalScores
from rlhf.rollout.collector import CollectorSpec
from rlhf.rollout.interleave import OnEnd
from rlhf.rollout.partial import PartialRollouts
from rlhf.run import Run
from rlhf.runtime import ModelSpec, Runtime
from rlhf.trainers.rl.held_out import Measurements
from rlhf.trainers.rl.summaries import samples_to_log
from rlhf.trainers.specs import fit_to_data

log = logging.getLogger(__name__)

# Part of a rollout's seed, so that rollouts for different purposes get different random numbers.
_TRAIN, _EVAL, _FURTHER_TRAIN = 1, 2, 3


class ActorSpec:
    """Validates an actor's inputs without loading weights."""

    def __init__(
        self,
        run: Run,
        config: RLConfig,
        from_program: Mapping[str, Any],
        with_reference: bool = True,
        with_value_head: bool = False,
    ) -> None:
        """
        Args:
            from_program: What a program passed as "reward", "cost", "metrics", "tools",
                "environment" or "agent". "is_driven" says that it takes the steps itself, and may
                score them. "awaits_rows" says that the run has no data, so its columns are unknown.
        """
        self.config, self.has_reference = config, with_reference
        source = run.find_model("model.path", config.model.path)
        require_policy(source)
        find = partial(
            find_terms, find_model=run.find_model, files=run.user_files, save_model=run.save_reward
        )
        terms = {
            name: find(name, term_configs(signal), from_program.get(name))
            for name, signal in config.signals.items()
        }
        metric_terms = find("reward", config.reward.metrics, from_program.get("metrics"))
        given = map(from_program.get, ("tools", "environment", "agent"))
        environments = find_environments(run, config.env, *given)
        self.data = data = run.load_data(source, **data_options(environments))
        self.source = source = fit_to_data(run, source, data)
        load_ptx = partial(load_ptx_data, config, source, data.chat)
        self.ptx_data = run.read("ptx.data", load_ptx) if config.ptx.coef else None
        awaits_rows = bool(from_program.get("awaits_rows"))
        self.collector = CollectorSpec(config, data, environments, awaits_rows)
        self.columns, sources = None, None  # of the data, if they are known
        if not awaits_rows:
            self.columns, sources = data.train.columns, data.train.columns_by_source
            for name, found in terms.items():
                check_sources(found, sources, environments, name)
        if data.eval:
            require_known_sources(metric_terms, set(data.eval.sources), "held-out row")
        mixture = partial(
            MixtureSpec, run, columns_by_source=sources, chat=data.chat, environments=environments
        )
        self.order, samples_ahead = run.order(data), config.rollout.ahead > 0
        self.signals = {
            name: mixture(found, with_turn_rewards=name == "reward", samples_ahead=samples_ahead)
            for name, found in terms.items()
        }
        self.eval_only_rewards = mixture(metric_terms)
        if environments and not self.signals["reward"] and not from_program.get("is_driven"):
            raise RLHFError(
                "The environment gives no rewards, since it has neither step nor get_reward. Set "
                "reward.model or reward.fn."
            )
        if data.eval and not self.signals["reward"]:
            raise RLHFError("Evaluation needs a reward. Give the trainer one, or no held-out rows.")

        build = partial(Policy.load, source, temperature=config.rollout.temperature)
        # If only a part of the policy is trained, its frozen weights are the reference model.
        is_own_reference = with_reference and bool(config.lora.rank or config.model.top_layers)
        self.reference = None
        if with_reference and not is_own_reference:
            self.reference = ModelSpec("reference", source, "language", build)
        value_head = NewHead(config.seed) if with_value_head else None
        self.policy = ModelSpec(
            "policy",
            source,
            "language",
            partial(build, is_own_reference=is_own_reference, value_head=value_head),
            optimizer=config.optimizer,
            samples=True,
            has_turns=environments is not None,
            is_own_reference=is_own_reference,
        )

    @property
    def mixtures(self) -> list[MixtureSpec]:
        return [*self.signals.values(), self.eval_only_rewards]

    @property
    def models(self) -> list[ModelSpec[Any]]:
        rewards = [model for mixture in self.mixtures for model in mixture.models]
        return [self.policy, *filter(None, [self.reference]), *rewards]

    @property
    def longest_row(self) -> int:
        episode = self.collector.longest_row
        return max(episode, self.ptx_data.longest) if self.ptx_data else episode

    def load(self, runtime: Runtime) -> "Actor":
        return Actor(self, runtime)


class Actor:
    """Samples episodes from the policy, scores them, and gives their log-probs."""

    def __init__(self, spec: ActorSpec, runtime: Runtime) -> None:
        self.runtime, self.config, self.order = runtime, spec.config, spec.order
        self.data, self.ptx_data, self.has_reference = spec.data, spec.ptx_data, spec.has_reference
        self.vocab_size = spec.source.vocab_size
        self.signals = {name: mixture.load(runtime) for name, mixture in spec.signals.items()}
        self._eval_only_rewards = spec.eval_only_rewards.load(runtime)
        self._reference = runtime.load_frozen(spec.reference) if spec.reference else None
        self.policy = runtime.load_trained(spec.policy)
        rewards_read_environments = any(mixture.reads_environments for mixture in spec.mixtures)
        self.collector = spec.collector.load(runtime, self.policy, rewards_read_environments)
        self.partial = PartialRollouts(
            self.config, self.collector, self.data.train, self.order, (self.config.seed, _TRAIN)
        )

    def rollout(
        self, prompts: Prompts, step: int, earlier_rollouts: int = 0, on_end: OnEnd | None = None
    ) -> Rollout:
        """Sample a group of episodes for each prompt. `on_end` gets each episode of this rank.

        A rollout's random numbers differ from those of the step's `earlier_rollouts`.
        """
        purpose = (_FURTHER_TRAIN, step, earlier_rollouts) if earlier_rollouts else (_TRAIN, step)
        seed = (self.config.seed, *purpose)
        return self.collector.collect(prompts, seed, self.config.samples, on_end=on_end)

    def greedy_rollout(self, prompts: Prompts, step: int) -> Rollout:
        """One episode for each prompt. Environments get the tasks of the step's first rollout."""
        with self.policy.model.at_temperature(0):
            return self.collector.collect(prompts, (self.config.seed, _TRAIN, step))

    def sample_and_score(
        self, rows: list[int], step: int, clock: Clock, earlier_rollouts: int = 0
    ) -> tuple[Rollout, Scoring]:
        """A rollout of these rows of the training data, and its scoring, which may be running.

        With `rollout.partial`, a step's first rollout has as many groups, of the rows that are due.
        """
        scoring, is_partial = self.scoring(step), self.partial.is_in_use and not earlier_rollouts
        with clock("rollout"):
            if is_partial:
                rollout = self.partial.collect(step, last_step=self.runtime.progress[1])
            else:
                prompts = self.data.train.prompts(rows)
                rollout = self.rollout(prompts, step, earlier_rollouts, scoring.start_episode)
        with clock("reward"):
            scoring.start(rollout, was_streamed=not is_partial)
        return rollout, scoring

    def scoring(self, step: int, signals: Mapping[str, Mixture] | None = None) -> Scoring:
        """A new scoring, for a rollout that `step` will train on. By default, of all signals."""
        return Scoring(signals or self.signals, (step, self.runtime.progress[1]))

    def score(self, rollout: Rollout, signals: Mapping[str, Mixture] | None = None) -> SignalScores:
        """The scores of a rollout of this step. "reward" also includes each `Turn.reward`."""
        scoring = self.scoring(self.runtime.progress[0], signals)
        scoring.start(rollout, was_streamed=False)
        return scoring.result()

    def logprobs(self, sequences: Sequences, minibatches: list[list[int]] | None = None) -> Tensor:
        """[N] the policy's log-probs of the response tokens. See `Engine.infer_tokens`."""
        return self.policy.infer_tokens(sequences, Policy.logprobs, minibatches)

    def reference_logprobs(
        self, sequences: Sequences, minibatches: list[list[int]] | None = None
    ) -> Tensor:
        """[N] the reference model's log-probs of the response tokens."""
        if self._reference is None:
            return self.policy.infer_tokens(sequences, Policy.reference_logprobs, minibatches)
        return self._reference.infer_tokens(sequences, Policy.logprobs, minibatches)

    @contextmanager
    def at_eval_temperature(self) -> Iterator[None]:
        """The reference model has it too, so that the KL is that of the sampled distribution."""
        with ExitStack() as stack:
            for engine in filter(None, (self.policy, self._reference)):
                stack.enter_context(engine.model.at_temperature(eval_temperature(self.config)))
            yield

    def evaluate(self, examples: Examples) -> EvalResult:
        """One episode for each prompt. Every evaluation uses the same random numbers.

        A signal's mean leaves out the responses that it could not score.
        """
        rows, size = range(len(examples)), self.config.train.batch_size * self.config.samples
        measured, samples = Measurements(), []
        signals = self.signals | {"metric": self._eval_only_rewards}
        for start in rows[::size]:
            asked, seed = rows[start : start + size], (self.config.seed, _EVAL, start)
            scoring = Scoring(signals, self.runtime.progress)
            rollout = self.collector.collect(
                examples.prompts(asked), seed, may_be_empty=start > 0, on_end=scoring.start_episode
            )
            played = measured.add_episodes(asked, rollout)
            if not played:
                continue
            scoring.start(rollout)
            scores = scoring.result()
            measured.add_terms("metric", played, scores.pop("metric"))
            for name, signal in scores.items():
                measured.add_total(name, played, signal)
                measured.add_terms(name, played, signal)
            if self.has_reference:
                sequences = rollout.sequences
                kl = kl_estimate(self.logprobs(sequences), self.reference_logprobs(sequences))
                measured.add("kl", played, sum_by_row(kl, rollout.response_lengths).tolist())
            samples += samples_to_log(rollout, scores)
        metrics = examples.slices.figures(measured.figures)
        for name in self.signals:
            if name not in metrics:
                log.warning("No held-out response got a %s, so eval/%s is not logged.", name, name)
        return EvalResult(metrics, samples)
