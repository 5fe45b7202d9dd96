"""The rewards of a run, added up with their weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from rlhf.chat.encoder import Chat
from rlhf.config.secrets import resolve
from rlhf.data.truth import GroundTruth
from rlhf.environments.spec import EnvironmentSpec
from rlhf.errors import RLHFError
from rlhf.job import Job
from rlhf.models.loading.source import Source
from rlhf.rewards.arguments import BUILT_IN, Arguments
from rlhf.rewards.baseline import Baseline
from rlhf.rewards.factory import call_if_factory
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.model import source_of
from rlhf.rewards.scores import Reward, RewardInput, Score
from rlhf.rewards.spec import RewardModelSpec
from rlhf.rewards.terms import ENVIRONMENT, RewardTerm
from rlhf.rewards.totals import BatchScores, TermScores, add_up
from rlhf.runtime import ModelSpec, Runtime
from rlhf.user_code.signatures import Signature


class MixtureSpec:
    """Validates rewards against the data's columns, without loading weights."""

    def __init__(
        self,
        job: Job,
        terms: list[RewardTerm],
        columns_by_source: Mapping[str, set[str]] | None,
        chat: Chat | None,
        environments: EnvironmentSpec | None = None,
        with_turn_rewards: bool = False,
        samples_ahead: bool = False,
    ) -> None:
        """
        Args:
            columns_by_source: A term can take the columns of the sources that it applies to. None
                if a program will give the rows.
            chat: The policy's tokenizer and template, if there is a policy.
            with_turn_rewards: Add the rewards that the environments give, as one more term.
            samples_ahead: Whether `rollout.ahead` is set, so that functions run in the background.
        """
        self.terms, self.with_turn_rewards = terms, with_turn_rewards
        has_environment = bool(environments and environments.has_environment)
        has_objects = has_environment and not (environments and environments.agent)
        gives_rewards = bool(environments and environments.gives_rewards)
        self._gets_turn_rewards = with_turn_rewards and gives_rewards
        self.reads_environments = False
        self.functions: dict[str, FunctionReward] = {}
        self._baselines: dict[str, Baseline] = {}
        for term in terms:
            config = term.config
            if term.name == ENVIRONMENT and has_environment:
                raise RLHFError(f"The reward name {ENVIRONMENT!r} is taken. Choose another.")
            columns = None
            if columns_by_source is not None:
                own = (x for source, x in columns_by_source.items() if term.applies_to(source))
                columns = {name for names in own for name in names}
            self._baselines[term.name] = Baseline(config.relative_to, columns, chat)
            if isinstance(term.reward, RewardModelSpec):
                continue
            with job.ranks.together():
                args = resolve(config.args)
                function, args = call_if_factory(term.name, term.reward, args, columns, chat)
            # A worker is another process, which an environment can't be sent to.
            offers_environments = has_objects and not config.workers and not config.url
            arguments = _arguments(job, term, function, args, columns, chat, offers_environments)
            self.reads_environments |= arguments([]).reads_environments
            reward = FunctionReward(term, arguments, self._baselines[term.name], job, samples_ahead)
            job.cleanup.callback(reward.close)
            self.functions[term.name] = reward

    def __bool__(self) -> bool:
        """Whether there is anything to score by."""
        return bool(self.terms) or self._gets_turn_rewards

    @property
    def models(self) -> list[ModelSpec[Any]]:
        return [x.reward.model for x in self.terms if isinstance(x.reward, RewardModelSpec)]

    @property
    def model_source(self) -> Source | None:
        """The source of the first term that is a reward model, if there is one."""
        return next(filter(None, (source_of(term.reward) for term in self.terms)), None)

    def load(self, runtime: Runtime) -> "Mixture":
        rewards: dict[str, Reward] = {}
        for term in self.terms:
            if isinstance(term.reward, RewardModelSpec):
                model = partial(term.reward.score, runtime.load_frozen(term.reward.model))
                relative = partial(self._baselines[term.name].relative_scores, model)
                rewards[term.name] = partial(term.score_own_sources, relative)
            else:
                rewards[term.name] = self.functions[term.name]
        return Mixture(self, rewards, runtime)


def _arguments(
    job: Job,
    term: RewardTerm,
    function: Callable[..., Any],
    args: Mapping[str, Any],
    columns: set[str] | None,
    chat: Chat | None,
    offers_environments: bool,
) -> Callable[[Sequence[RewardInput]], Arguments]:
    """A function's arguments for some inputs. A program's rows may have columns that data lacks."""
    truth_column, reader = term.config.ground_truth, f"the reward {term.name}"

    @cache
    def with_columns(names: frozenset[str]) -> Arguments:
        truth = GroundTruth(reader, "reward.ground_truth", truth_column, names, job.rules)
        return Arguments(
            term.name, function, args, names, chat, truth, offers_environments, job.rules
        )

    def for_inputs(inputs: Sequence[RewardInput]) -> Arguments:
        if columns is None and not inputs:  # until there are rows, trust them to have all it needs
            needed = [*Signature(function).required, *filter(None, [truth_column])]
            return with_columns(frozenset(needed) - BUILT_IN)
        return with_columns(frozenset(columns or ()).union(*(item.columns for item in inputs)))

    return for_inputs


class Mixture:
    """A weighted sum of rewards, with its models loaded. It is false if it has no terms."""

    def __init__(self, spec: MixtureSpec, rewards: dict[str, Reward], runtime: Runtime) -> None:
        """Each of `rewards` is collective: every rank passes all inputs, and gets all scores."""
        self._spec, self._runtime = spec, runtime
        self.rewards, self.functions = rewards, spec.functions

    def __bool__(self) -> bool:
        return bool(self._spec)

    def __call__(self, inputs: Sequence[RewardInput]) -> BatchScores:
        """Score all inputs. Collective. Those that no term could score are in `unscored`."""
        inputs = [replace(item, progress=self._runtime.progress) for item in inputs]
        return self.add_up(inputs, {name: score(inputs) for name, score in self.rewards.items()})

    def add_up(self, inputs: Sequence[RewardInput], scores: dict[str, list[Score]]) -> BatchScores:
        """The weighted sum of the terms' `scores`, and of the environments' rewards."""
        terms = [TermScores(x.name, x.config.weight, scores[x.name]) for x in self._spec.terms]
        if self._spec.with_turn_rewards:
            terms.append(TermScores(ENVIRONMENT, 1, [Score(x.turn_rewards) for x in inputs]))
        return add_up(inputs, terms)
