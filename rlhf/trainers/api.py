"""The trainers as a program sees them: a config goes in, and `fit()` does the rest."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from rlhf.config import rules
from rlhf.config.schema import Config, PPOConfig
from rlhf.errors import RLHFError
from rlhf.loop import RunResult, Trainer, fit
from rlhf.run import Run
from rlhf.trainers.ppo import PPO
from rlhf.trainers.reward import RewardModelling
from rlhf.trainers.sft import SFT


class _Launcher:
    def __init__(self, name: str, config: Config, build: Callable[[Run], Trainer]) -> None:
        if not isinstance(config, Config) or config.trainer != name:
            raise RLHFError(f"{type(self).__name__} takes the result of load_config({name!r}, ...).")
        rules.check(config)
        self.config, self._build = config, build

    def fit(self) -> RunResult:
        """Load the models, train, and export. Under a launcher, every rank calls this."""
        rules.check(self.config)
        with closing(Run(self.config)) as run:
            return fit(run, self._build(run))


class SFTTrainer(_Launcher):
    """Fine-tunes a language model on demonstrations."""

    def __init__(self, config: Config) -> None:
        super().__init__("sft", config, SFT)


class RewardTrainer(_Launcher):
    """Trains a reward model on preference pairs."""

    def __init__(self, config: Config) -> None:
        super().__init__("reward", config, RewardModelling)


class PPOTrainer(_Launcher):
    """Trains a language model against a reward.

    Args:
        reward: A function or a `RewardModel`, in place of `reward.fn` or `reward.model`.
    """

    def __init__(self, config: PPOConfig, reward: Callable[..., Any] | None = None) -> None:
        super().__init__("ppo", config, partial(PPO, reward=reward))
        rules.check_reward(config, reward)


TRAINERS: dict[str, Callable[[Any], _Launcher]] = {
    "sft": SFTTrainer,
    "reward": RewardTrainer,
    "ppo": PPOTrainer,
}
