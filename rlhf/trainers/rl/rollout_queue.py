"""Give each step its scored rollout. With `rollout.ahead`, it was sampled some steps earlier."""

from typing import Any

from rlhf.episodes import Rollout
from rlhf.metrics import Clock
from rlhf.rewards.scoring import Scoring
from rlhf.rewards.totals import SignalScores
from rlhf.trainers.rl.actor import Actor
from rlhf.trainers.rl.stored_rollouts import restore_rollout, store_rollout


class RolloutQueue:
    """Holds each rollout, and its scoring, until its step.

    The step's number alone decides which weights sample its rollout: a slow reward doesn't change
    that. A checkpoint holds the rollouts that are ahead, so a resumed run is the same.
    """

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._started: dict[int, tuple[Rollout, Scoring]] = {}  # by the step that trains
        self._stored: dict[str, Any] = {}  # those of later steps, as a checkpoint holds them

    def take(self, rows: list[int], step: int, clock: Clock) -> tuple[Rollout, SignalScores]:
        """The step's rollout, of these rows of the training data, and its scores. Collective."""
        self._restore(step, clock)
        _, total_steps = self._actor.runtime.progress
        last = min(step + self._actor.config.rollout.ahead, total_steps)
        for later in (step, *range(step + 1, last + 1)):
            if later not in self._started:
                own_rows = rows if later == step else self._actor.order.batch(later)
                self._started[later] = self._actor.sample_and_score(own_rows, later, clock)
                if later > step:
                    rollout, scoring = self._started[later]
                    self._stored[str(later)] = store_rollout(rollout, scoring.known)
        self._stored.pop(str(step), None)
        rollout, scoring = self._started.pop(step)
        with clock("reward"):
            return rollout, scoring.result()

    def state_dict(self) -> dict[str, Any]:
        """Rewards that run in the background are not waited for. A resumed run calls them again."""
        return dict(self._stored)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored = dict(state)

    def _restore(self, first_step: int, clock: Clock) -> None:
        for step in sorted(set(map(int, self._stored)) - self._started.keys()):
            if step < first_step:  # a program's own loop has passed it
                del self._stored[str(step)]
                continue
            rollout, known = restore_rollout(self._stored[str(step)])
            scoring = self._actor.scoring(step)
            scoring.known = known
            with clock("reward"):
                scoring.start(rollout, was_streamed=False)
            self._started[step] = rollout, scoring
