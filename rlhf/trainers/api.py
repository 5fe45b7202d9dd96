"""The trainers as a program sees them: a config goes in, and `fit()` does the rest."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from rlhf.checkpoint.given import check_objects
from rlhf.config import rules
from rlhf.config.completeness import check_inputs, placeholder_rows
from rlhf.config.load import end_demo
from rlhf.config.schema import Config, flatten
from rlhf.engine.recovery import explaining_out_of_memory
from rlhf.errors import RLHFError
from rlhf.loop import Loop, RunResult, Trainer
from rlhf.run import Run
from rlhf.tracking.callbacks import Callbacks, Listener
from rlhf.trainers.rl.driver import Driver


def build_trainer(run: Run, **given: Any) -> Trainer:
    """The registered trainer of the run's method, with its models loaded.

    `given` holds what a program has passed to an RL trainer, such as rewards and tools.
    """
    trainer = run.config.method.trainer
    return (pkgutil.resolve_name(trainer) if isinstance(trainer, str) else trainer)(run, **given)


class AnyTrainer:
    """Trains by the method that the config is for. The public classes each insist on their own."""

    _name: ClassVar[str | None] = None

    def __init__(
        self,
        config: Config,
        *,
        model: Any = None,
        tokenizer: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        callbacks: Sequence[Listener] = (),
    ) -> None:
        """
        Args:
            model: A transformers model, in place of `model.path`. The run trains a copy, so this
                object never changes. The trained model is in the result's `export_dir`.
            tokenizer: In place of `model.tokenizer`. Default: the one that came with the model.
            train_data: A `Dataset`, a DataFrame or a list of rows, in place of `data.train`.
            eval_data: The same, in place of `data.eval`.
            callbacks: `rlhf.Callback` instances, or functions that are called after each step.
        """
        self._set_up(config, {"train": train_data, "eval": eval_data}, callbacks, model, tokenizer)

    def fit(self) -> RunResult:
        """Load the models, train, and export. Under a launcher, every rank calls this."""
        with self._opened() as (_, loop):
            return loop.fit()

    def _set_up(
        self,
        config: Config,
        rows: dict[str, Any],
        callbacks: Sequence[Listener],
        model: Any,
        tokenizer: Any,
        **given: Any,
    ) -> None:
        if not isinstance(config, Config) or self._name not in (None, config.trainer):
            raise RLHFError(
                f"{type(self).__name__} takes the result of load_config({self._name!r}, ...)."
            )
        if model is not None:
            end_demo(config)
        self.config, self._rows, self._given = config, rows, given
        self._model, self._tokenizer = model, tokenizer
        self._callbacks = Callbacks(callbacks)
        self._check(optional=("reward",))  # `drive` needs none

    @contextmanager
    def _opened(self, is_driven: bool = False) -> Iterator[tuple[Any, Loop]]:
        self._check(("reward",) if is_driven else ())  # `config` may have been changed since
        rows, given = self._rows, self._given | ({"is_driven": True} if is_driven else {})
        if rows["train"] is None and not self.config.data.train:
            rows = rows | {"train": placeholder_rows(self.config)}
        with explaining_out_of_memory(), ExitStack() as cleanup:
            run = Run(self.config, cleanup, rows)
            if self._model is not None or self._tokenizer is not None:
                run.start_from(self._model, self._tokenizer)
            trainer = build_trainer(run, **given)
            yield trainer, Loop(run, trainer, self._callbacks)

    def _check(self, optional: Sequence[str]) -> None:
        rules.check(self.config)
        rows = self._rows["train"], self._rows["eval"]
        objects = {"model": self._model, "tokenizer": self._tokenizer}
        check_inputs(self.config, *rows, optional=optional, **self._given | objects)
        check_objects(self.config.model, **objects)


class SFTTrainer(AnyTrainer):
    """Fine-tunes a language model on demonstrations."""

    _name = "sft"


class RewardTrainer(AnyTrainer):
    """Trains a reward model on preferences, or by regression on scores."""

    _name = "reward"


class CostTrainer(AnyTrainer):
    """Trains a cost model on pairs with safety labels."""

    _name = "cost"


class DPOTrainer(AnyTrainer):
    """Trains a language model on preferences, with no reward model."""

    _name = "dpo"


class KTOTrainer(AnyTrainer):
    """Trains a language model on responses that are labelled good or bad."""

    _name = "kto"


class DistillTrainer(AnyTrainer):
    """Trains a language model to predict as a teacher does, on its own responses to prompts."""

    _name = "distill"


class _RLTrainer(AnyTrainer):
    def __init__(
        self,
        config: Config,
        reward: Any = None,
        *,
        metrics: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        environment: Callable[..., Any] | None = None,
        policy_loss: Callable[..., Any] | None = None,
        model: Any = None,
        tokenizer: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        callbacks: Sequence[Listener] = (),
    ) -> None:
        """The other arguments are those of `SFTTrainer`.

        Args:
            reward: In place of `reward.fn` or `reward.model`: a function, a `RewardModel`, a pair
                of either with its weight, or a list of those, or a dict of them by name.
            metrics: Rewards in the same forms, which are only logged, and only at evaluation.
            tools: In place of `env.tools`: functions that the model can call.
            environment: In place of `env.factory`: a class or a function that makes one
                environment for each episode. Its rewards are added to `reward`, if there is one.
            policy_loss: In place of `ppo.loss`: a function that returns a loss for each token.
        """
        rows = {"train": train_data, "eval": eval_data}
        given = {"metrics": metrics, "tools": tools, "environment": environment}
        given |= {"reward": reward, "policy_loss": policy_loss}
        self._set_up(config, rows, callbacks, model, tokenizer, **given)

    @contextmanager
    def drive(self) -> Iterator[Driver]:
        """In place of `fit()`: call `rollout`, `score` and `update` yourself. Leaving exports."""
        settings = flatten(self.config)
        for key in filter(settings.get, ("rollout.ahead", "grpo.drop_flat_groups")):
            raise RLHFError(
                f"{key} has no effect in drive(), where your program does the sampling."
            )
        with self._opened(is_driven=True) as (trainer, loop), loop.running():
            yield Driver(trainer, loop)


class PPOTrainer(_RLTrainer):
    """Trains a language model against a reward, with a critic."""

    _name = "ppo"


class GRPOTrainer(_RLTrainer):
    """Trains a language model against a reward, by comparing several responses to each prompt."""

    _name = "grpo"

    def __init__(
        self,
        config: Config,
        reward: Any = None,
        *,
        metrics: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        environment: Callable[..., Any] | None = None,
        policy_loss: Callable[..., Any] | None = None,
        advantage: Callable[..., Any] | None = None,
        model: Any = None,
        tokenizer: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        callbacks: Sequence[Listener] = (),
    ) -> None:
        """The other arguments are those of `PPOTrainer`.

        Args:
            advantage: In place of `grpo.advantage`: a function from one group's rewards to their
                advantages.
        """
        rows = {"train": train_data, "eval": eval_data}
        given = {"metrics": metrics, "tools": tools, "environment": environment}
        given |= {"reward": reward, "policy_loss": policy_loss, "advantage": advantage}
        self._set_up(config, rows, callbacks, model, tokenizer, **given)


class PPOLagTrainer(_RLTrainer):
    """Trains a language model against a reward, while its cost stays under a threshold."""

    _name = "ppo_lag"

    def __init__(
        self,
        config: Config,
        reward: Any = None,
        cost: Any = None,
        *,
        metrics: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        environment: Callable[..., Any] | None = None,
        policy_loss: Callable[..., Any] | None = None,
        model: Any = None,
        tokenizer: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        callbacks: Sequence[Listener] = (),
    ) -> None:
        """`cost` takes the forms that `reward` does. The rest is as for `PPOTrainer`."""
        rows = {"train": train_data, "eval": eval_data}
        given = {"metrics": metrics, "tools": tools, "environment": environment}
        given |= {"reward": reward, "cost": cost, "policy_loss": policy_loss}
        self._set_up(config, rows, callbacks, model, tokenizer, **given)
