"""Score a rollout by every signal. Training, evaluation and `Driver` all score through this."""

from collections.abc import Mapping

from rlhf.episodes import Episode, FailedEpisode, Rollout
from rlhf.rewards.mixture import Mixture
from rlhf.rewards.scores import Score, reward_inputs
from rlhf.rewards.scoring import Scoring
from rlhf.rewards.totals import SignalScores

KnownScores = dict[str, dict[str, list[Score]]]  # by signal, and then by term


class RolloutScoring:
    """Call `start_episode` as each episode ends, `start` when all have, and then `result`."""

    def __init__(self, signals: Mapping[str, Mixture], progress: tuple[int, int]) -> None:
        """The arguments are those of `Scoring`, with a mixture for each signal."""
        self._scorings = {name: Scoring(x, progress) for name, x in signals.items()}

    def start_episode(self, index: int, episode: Episode | FailedEpisode) -> None:
        for scoring in self._scorings.values():
            scoring.start_episode(index, episode)

    def start(self, rollout: Rollout, was_streamed: bool = True) -> None:
        """Collective. `was_streamed` is False if the episodes didn't go to `start_episode`."""
        inputs = reward_inputs(rollout)
        for scoring in self._scorings.values():
            scoring.score_rollout(inputs, was_streamed)

    def result(self) -> SignalScores:
        """Wait for the rewards that run in the background. Collective."""
        return {name: scoring.result() for name, scoring in self._scorings.items()}

    @property
    def known(self) -> KnownScores:
        """The scores that `start` has computed at once. A checkpoint keeps them."""
        return {name: scoring.known for name, scoring in self._scorings.items()}

    def restore(self, known: KnownScores) -> None:
        """Before `start`, which then leaves these terms out."""
        for name, scoring in self._scorings.items():
            scoring.known.update(known[name])
