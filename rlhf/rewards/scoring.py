"""The scoring of one rollout, which starts as soon as each reward allows."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from rlhf.episodes import Episode, FailedEpisode
from rlhf.rewards.mixture import Mixture
from rlhf.rewards.scores import RewardInput, Score, reward_input
from rlhf.rewards.totals import BatchScores

Futures = dict[int, Future[list[Score]]]  # by the index of an episode


class Scoring:
    """Call `start_episode` as each episode ends, `score_rollout` when all have, then `result`."""

    def __init__(self, mixture: Mixture, progress: tuple[int, int]) -> None:
        """`progress` is that of the step that will train on the rollout."""
        self._mixture, self._progress = mixture, progress
        self._inputs: list[RewardInput] = []
        self._running: dict[str, Futures] = {}
        # By the name of a term, the scores that `score_rollout` had to compute at once.
        self.known: dict[str, list[Score]] = {}

    def start_episode(self, index: int, episode: Episode | FailedEpisode) -> None:
        """Start the rewards that take one response at a time, for an episode of this rank."""
        for name, reward in self._mixture.functions.items():
            if reward.takes_each_as_it_ends:
                futures = self._running.setdefault(name, {})
                futures.pop(index, None)  # from an attempt that ran out of memory
                if isinstance(episode, Episode):
                    item = replace(reward_input(episode), progress=self._progress)
                    futures[index] = reward.background.submit([item])

    def score_rollout(self, inputs: Sequence[RewardInput], was_streamed: bool = True) -> None:
        """Start the other rewards that can run in the background, and run the rest. Collective.

        `was_streamed` is False if `start_episode` was not called, as after a resume.
        """
        self._inputs = [replace(item, progress=self._progress) for item in inputs]
        for name, reward in self._mixture.functions.items():
            if name not in self.known and reward.runs_in_background:
                futures = self._running.setdefault(name, {})
                if not (was_streamed and reward.takes_each_as_it_ends):
                    futures[0] = reward.background.submit(reward.own_share(self._inputs))
        for name, score in self._mixture.rewards.items():
            if name not in self.known and name not in self._running:
                self.known[name] = score(self._inputs)

    def result(self) -> BatchScores:
        """Wait for the rewards that are still running. Collective."""
        scores = dict(self.known)
        for name in self._mixture.rewards:  # in the same order on every rank
            if name in self._running:
                futures = [future for _, future in sorted(self._running[name].items())]
                scores[name] = self._mixture.functions[name].collect(futures)
        return self._mixture.add_up(self._inputs, scores)
