"""The step of every RL trainer: sample, score, and let a method update the models."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from rlhf.batch import Rollout
from rlhf.checkpoint.store import Stateful
from rlhf.config.schema import RLConfig
from rlhf.data.examples import Examples
from rlhf.metrics import Clock
from rlhf.run import Run
from rlhf.tracking.report import Report
from rlhf.trainers.actor import Actor, Scores, describe


class Method(Protocol):
    """It is made from a run and an actor, whose models it loads together with its own."""

    @property
    def state(self) -> Mapping[str, Stateful]: ...

    def update(self, rollout: Rollout, scores: Scores, step: int, clock: Clock) -> dict[str, float]:
        """Learn from a scored rollout. Returns what is to be logged."""


class Reinforcement:
    def __init__(self, method: Callable[[Run, Any, Actor], Method], run: Run, **given: Any) -> None:
        assert isinstance(run.config, RLConfig)
        self.actor = Actor(run, run.config, given)
        self.method = method(run, run.config, self.actor)
        self.data, self.state = self.actor.data, self.method.state

    def step(self, rows: list[int], step: int) -> Report:
        clock = Clock()
        with clock("rollout"):
            rollout = self.actor.rollout(self.data.train.prompts(rows), step)
        with clock("reward"):
            scores = self.actor.score(rollout)
        return self.learn(rollout, scores, step, clock)

    def learn(self, rollout: Rollout, scores: Scores, step: int, clock: Clock) -> Report:
        logged = self.method.update(rollout, scores, step, clock)
        return describe(rollout, scores) | Report(logged | clock.seconds)

    def evaluate(self, examples: Examples) -> Report:
        return self.actor.evaluate(examples)
