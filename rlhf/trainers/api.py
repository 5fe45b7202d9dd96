"""The trainers as a program sees them: a config goes in, and `fit()` does the rest."""

import copy
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, InitVar, astuple, dataclass, fields
from typing import Any, ClassVar

from rlhf.checkpoint.given import check_objects
from rlhf.config import rules
from rlhf.config.assignment import end_demo
from rlhf.config.completeness import (
    check_inputs,
    ends_demo,
    function_names,
    placeholder_rows,
    refuse_idle_data_settings,
)
from rlhf.config.schema import Config, ExtensibleConfig, RLConfig, flatten
from rlhf.engine.recovery import explaining_out_of_memory
from rlhf.errors import RLHFError
from rlhf.loop import Loop, RunResult, Trainer
from rlhf.run import Run
from rlhf.tracking.callbacks import Listener, check_listeners
from rlhf.trainers.rl.driver import Driver


def build_trainer(run: Run, **given: Any) -> Trainer:
    """The registered trainer of the run's method, with its models loaded.

    `given` holds what a program has passed to the trainer, such as rewards and tools.
    """
    trainer = run.config.method.trainer
    return (pkgutil.resolve_name(trainer) if isinstance(trainer, str) else trainer)(run, **given)


def _makes_tasks(config: Config, given: dict[str, Any]) -> bool:
    """Whether the run has an environment or an agent, and no setting that asks for columns."""
    needs_columns = config.data.prompt_template or any(astuple(config.data.columns))
    is_named = isinstance(config, RLConfig) and config.env.has_environment
    return bool(given["environment"] or given["agent"] or is_named) and not needs_columns


@dataclass(eq=False, repr=False)
class AnyTrainer:
    """Trains by the method that the config is for. The public classes each insist on their own."""

    _name: ClassVar[str | None] = None
    _optional_in_drive: ClassVar[tuple[str, ...]] = ("reward",)

    config: Config
    _: KW_ONLY
    model: InitVar[Any] = None  # not kept under this name, where it would pass for the trained one
    """A transformers model, in place of `model.path`. The run trains a copy, so this object never
    changes. The trained model is in the result's `export_dir`."""
    tokenizer: InitVar[Any] = None
    """In place of `model.tokenizer`. Default: the one that came with the model."""
    train_data: Any = None
    """A `Dataset`, a DataFrame or a list of rows, in place of `data.train`."""
    eval_data: Any = None
    """The same, in place of `data.eval`."""
    callbacks: Sequence[Listener] = ()
    """`rlhf.Callback` instances, or functions that are called after each step."""

    def __post_init__(self, model: Any, tokenizer: Any) -> None:
        if not isinstance(self.config, Config) or self._name not in (None, self.config.trainer):
            raise RLHFError(
                f"{type(self).__name__} takes the result of load_config({self._name!r}, ...)."
            )
        self._objects = {"model": model, "tokenizer": tokenizer}
        self._check(self._optional_in_drive)

    def fit(self) -> RunResult:
        """Load the models, train, and export. Under a launcher, every rank calls this."""
        with self._opened() as (_, loop):
            return loop.fit()

    @contextmanager
    def _opened(self, is_driven: bool = False) -> Iterator[tuple[Any, Loop]]:
        self._check(self._optional_in_drive if is_driven else ())  # `config` may have changed
        rows = {"train": self.train_data, "eval": self.eval_data}
        common = {item.name for item in fields(AnyTrainer)}
        given = {x.name: getattr(self, x.name) for x in fields(self) if x.name not in common}
        if is_driven:
            given["is_driven"] = True
        if self.train_data is None and not self.config.data.train:
            given["awaits_rows"] = is_driven
            if not is_driven or _makes_tasks(self.config, given):
                rows["train"] = placeholder_rows(self.config)
            else:
                refuse_idle_data_settings(self.config)
        config = copy.copy(self.config)
        if isinstance(config, ExtensibleConfig):
            config.from_python = function_names(given)
        with explaining_out_of_memory(), ExitStack() as cleanup:
            run = Run(config, cleanup, rows, is_driven)
            if any(x is not None for x in self._objects.values()):
                run.start_from(self._objects["model"], self._objects["tokenizer"])
            trainer = build_trainer(run, **given)
            yield trainer, Loop(run, trainer, self.callbacks)

    def _check(self, optional: Sequence[str]) -> None:
        check_listeners(self.callbacks)
        arguments = vars(self) | self._objects
        if ends_demo(arguments):
            end_demo(self.config)
        rules.check(self.config)
        check_inputs(self.config, arguments, optional)
        check_objects(self.config.model, **self._objects)


class SFTTrainer(AnyTrainer):
    """Fine-tunes a language model on demonstrations."""

    _name = "sft"


class RewardTrainer(AnyTrainer):
    """Trains a reward model on preferences, or by regression on scores."""

    _name = "reward"


class CostTrainer(AnyTrainer):
    """Trains a cost model on pairs with safety labels."""

    _name = "cost"


@dataclass(eq=False, repr=False, kw_only=True)
class DPOTrainer(AnyTrainer):
    """Trains a language model on preferences, with no reward model: by DPO, IPO, SimPO or ORPO."""

    _name = "dpo"

    preference_loss: Callable[..., Any] | None = None
    """In place of `dpo.loss`: a function from a pair's log-probs to a loss for each pair."""


class KTOTrainer(AnyTrainer):
    """Trains a language model on responses that are labelled good or bad."""

    _name = "kto"


class DistillTrainer(AnyTrainer):
    """Trains a language model to predict as a teacher does, on its own responses to prompts."""

    _name = "distill"


@dataclass(eq=False, repr=False)
class _RLTrainer(AnyTrainer):
    _optional_in_drive = ("reward", "train_data")

    reward: Any = None
    """In place of `reward.fn` or `reward.model`: a function, a `RewardModel`, a transformers
    classifier (alone, as `(model, tokenizer)` or as a pipeline), a pair of any of these with its
    weight, or a dict such as `{"fn": check, "sources": ["maths"]}`, which may also have a `weight`
    and a `name`. Several are given as a list, or as a dict by name."""
    _: KW_ONLY
    metrics: Any = None
    """Rewards in the same forms, which are only logged, and only at evaluation."""
    tools: Sequence[Callable[..., Any]] | None = None
    """In place of `env.tools`: functions that the model can call."""
    environment: Callable[..., Any] | None = None
    """In place of `env.factory`: a class or a function that makes one environment for each episode.
    Its rewards are added to `reward`, if there is one."""
    agent: Callable[..., Any] | None = None
    """In place of `env.agent`: a function that plays an episode, and calls the policy through an
    OpenAI-compatible endpoint. What it returns is added to `reward`, if there is one."""
    policy_loss: Callable[..., Any] | None = None
    """In place of `ppo.loss`: a function that returns a loss for each token."""

    def drive(self) -> Driver:
        """In place of `fit()`: load the models, and let your program take the steps.

        Call the result's `rollout`, `score` and `update`. Leaving its `with` block exports, and so
        does its `finish`. The trainer needs no reward if you pass scores, and no data if you pass
        rows.
        """
        for key in filter(flatten(self.config).get, ("rollout.ahead", "grpo.drop_flat_groups")):
            raise RLHFError(
                f"{key} has no effect in drive(), where your program does the sampling."
            )
        return Driver(self._opened(is_driven=True), self.config)


class PPOTrainer(_RLTrainer):
    """Trains a language model against a reward, with a critic."""

    _name = "ppo"


@dataclass(eq=False, repr=False, kw_only=True)
class GRPOTrainer(_RLTrainer):
    """Trains a language model against a reward, by comparing several responses to each prompt."""

    _name = "grpo"

    advantage: Callable[..., Any] | None = None
    """In place of `grpo.advantage`: a function from one group's rewards to an advantage for each
    response, or for each token."""


@dataclass(eq=False, repr=False)
class PPOLagTrainer(_RLTrainer):
    """Trains a language model against a reward, while its cost stays under a threshold."""

    _name = "ppo_lag"

    cost: Any = None
    """In the forms that `reward` takes."""
