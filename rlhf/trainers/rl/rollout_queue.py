"""Give each step its scored rollout. With `rollout.ahead`, it was sampled some steps earlier."""

from dataclasses import dataclass
from typing import Any

from rlhf.episodes import Episode, FailedEpisode, Rollout
from rlhf.metrics import Clock
from rlhf.rewards.scores import reward_inputs
from rlhf.rewards.scoring import Scoring
from rlhf.rewards.totals import SignalScores
from rlhf.trainers.rl.actor import Actor
from rlhf.trainers.rl.stored_rollouts import restore_rollout, store_rollout


@dataclass(frozen=True)
class _Started:
    """A rollout that has been sampled, and its scoring by each signal, which may be running."""

    rollout: Rollout
    scorings: dict[str, Scoring]

    def finish(self, clock: Clock) -> tuple[Rollout, SignalScores]:
        with clock("reward"):
            return self.rollout, {name: x.result() for name, x in self.scorings.items()}


class RolloutQueue:
    """Samples and scores rollouts, and holds each until its step.

    The step's number alone decides which weights sample its rollout: a slow reward doesn't change
    that. A checkpoint holds the rollouts that are ahead, so a resumed run is the same. `take` and
    `take_further` are collective.
    """

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._started: dict[int, _Started] = {}  # by the step that will train on it
        self._stored: dict[str, Any] = {}  # the same from a checkpoint, until the first step

    def take(self, rows: list[int], step: int, clock: Clock) -> tuple[Rollout, SignalScores]:
        """The step's rollout, of these rows of the training data, and its scores."""
        actor = self._actor
        self._restore(clock)
        last = min(step + actor.config.rollout.ahead, self._total)
        for later in (step, *range(step + 1, last + 1)):
            if later not in self._started:
                own_rows = rows if later == step else actor.order.batch(later)
                self._started[later] = self._start(own_rows, later, 0, clock)
        return self._started.pop(step).finish(clock)

    def take_further(
        self, rows: list[int], step: int, earlier_rollouts: int, clock: Clock
    ) -> tuple[Rollout, SignalScores]:
        """One more rollout for a step that has had `earlier_rollouts`."""
        return self._start(rows, step, earlier_rollouts, clock).finish(clock)

    def state_dict(self) -> dict[str, Any]:
        """Rewards that run in the background are not waited for. A resumed run calls them again."""
        return self._stored | {
            str(step): store_rollout(x.rollout, {name: s.known for name, s in x.scorings.items()})
            for step, x in self._started.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored = dict(state)

    @property
    def _total(self) -> int:
        return self._actor.runtime.progress[1]

    def _start(self, rows: list[int], step: int, earlier_rollouts: int, clock: Clock) -> _Started:
        actor, scorings = self._actor, self._scorings(step)

        def on_end(index: int, episode: Episode | FailedEpisode) -> None:
            for scoring in scorings.values():
                scoring.start_episode(index, episode)

        with clock("rollout"):
            rollout = actor.rollout(actor.data.train.prompts(rows), step, earlier_rollouts, on_end)
        with clock("reward"):
            inputs = reward_inputs(rollout)
            for scoring in scorings.values():
                scoring.score_rollout(inputs)
        return _Started(rollout, scorings)

    def _restore(self, clock: Clock) -> None:
        for step in sorted(map(int, self._stored)):
            rollout, known = restore_rollout(self._stored.pop(str(step)))
            if step < self._actor.runtime.progress[0]:  # a program's own loop has passed it
                continue
            scorings = self._scorings(step)
            with clock("reward"):
                for name, scoring in scorings.items():
                    scoring.known.update(known[name])
                    scoring.score_rollout(reward_inputs(rollout), was_streamed=False)
            self._started[step] = _Started(rollout, scorings)

    def _scorings(self, step: int) -> dict[str, Scoring]:
        signals = self._actor.signals.items()
        return {name: Scoring(mixture, (step, self._total)) for name, mixture in signals}
