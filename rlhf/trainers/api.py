"""The trainers as a program sees them: a config goes in, and `fit()` does the rest."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from rlhf.config import rules
from rlhf.config.schema import Config
from rlhf.engine.memory import explaining_shortage
from rlhf.errors import RLHFError
from rlhf.loop import Loop, RunResult, Trainer
from rlhf.run import Run
from rlhf.trainers.ppo import PPO
from rlhf.trainers.reward import RewardModelling
from rlhf.trainers.sft import SFT


class _Fit:
    def __init__(
        self, name: str, config: Config, build: Callable[[Run], Trainer], **inputs: Any
    ) -> None:
        if not isinstance(config, Config) or config.trainer != name:
            raise RLHFError(
                f"{type(self).__name__} takes the result of load_config({name!r}, ...)."
            )
        self.config, self._build, self._inputs = config, build, inputs
        self._check()

    def fit(self) -> RunResult:
        """Load the models, train, and export. Under a launcher, every rank calls this."""
        self._check()  # `config` may have been changed since
        rows = {use: self._inputs[f"{use}_data"] for use in ("train", "eval")}
        with ExitStack() as cleanup, explaining_shortage():
            run = Run(self.config, cleanup, rows)
            return Loop(run, self._build(run)).fit()

    def _check(self) -> None:
        rules.check(self.config)
        rules.check_inputs(self.config, **self._inputs)


class SFTTrainer(_Fit):
    """Fine-tunes a language model on demonstrations.

    Args:
        train_data: A `datasets.Dataset`, a DataFrame or a list of rows, in place of `data.train`.
        eval_data: The same, in place of `data.eval`.
    """

    def __init__(self, config: Config, *, train_data: Any = None, eval_data: Any = None) -> None:
        super().__init__("sft", config, SFT, train_data=train_data, eval_data=eval_data)


class RewardTrainer(_Fit):
    """Trains a reward model on preferences. The arguments are those of `SFTTrainer`."""

    def __init__(self, config: Config, *, train_data: Any = None, eval_data: Any = None) -> None:
        super().__init__(
            "reward", config, RewardModelling, train_data=train_data, eval_data=eval_data
        )


class PPOTrainer(_Fit):
    """Trains a language model against a reward. Data is given as to `SFTTrainer`.

    Args:
        reward: In place of `reward.fn` or `reward.model`: a function, a `RewardModel`, a pair of
            either with its weight, or a list of those, or a dict of them by name.
        metrics: Rewards in the same forms, which are only logged, and only at evaluation.
    """

    def __init__(
        self,
        config: Config,
        reward: Any = None,
        *,
        metrics: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
    ) -> None:
        build, data = partial(PPO, reward=reward, metrics=metrics), {"eval_data": eval_data}
        super().__init__(
            "ppo", config, build, train_data=train_data, reward=reward, metrics=metrics, **data
        )


TRAINERS: dict[str, Callable[[Config], _Fit]] = {
    "sft": SFTTrainer,
    "reward": RewardTrainer,
    "ppo": PPOTrainer,
}
