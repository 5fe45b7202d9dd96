"""Score one rollout by every signal, starting as soon as each reward allows."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace

from rlhf.episodes import Episode, FailedEpisode, Rollout
from rlhf.rewards.mixture import Mixture
from rlhf.rewards.scores import RewardInput, Score, reward_input, reward_inputs
from rlhf.rewards.totals import SignalScores

Futures = dict[int, Future[list[Score]]]  # by the index of an episode
KnownScores = dict[str, dict[str, list[Score]]]  # by signal, and then by term


class Scoring:
    """Call `start_episode` as each episode ends, `start` when all have, and then `result`."""

    def __init__(self, signals: Mapping[str, Mixture], progress: tuple[int, int]) -> None:
        """`progress` is that of the step that will train on the rollout."""
        self._signals, self._progress = signals, progress
        self._inputs: list[RewardInput] = []
        self._running: dict[str, dict[str, Futures]] = {signal: {} for signal in signals}
        # The scores that `start` had to compute at once. It skips those that a resume puts here.
        self.known: KnownScores = {signal: {} for signal in signals}

    def start_episode(self, index: int, episode: Episode | FailedEpisode) -> None:
        """Start the rewards that take one response at a time, for an episode of this rank."""
        for signal, mixture in self._signals.items():
            for name, reward in mixture.functions.items():
                if reward.takes_each_as_it_ends:
                    futures = self._running[signal].setdefault(name, {})
                    futures.pop(index, None)  # from an attempt that ran out of memory
                    if isinstance(episode, Episode):
                        item = replace(reward_input(episode), progress=self._progress)
                        futures[index] = reward.background.submit([item])

    def start(self, rollout: Rollout, was_streamed: bool = True) -> None:
        """Start the other rewards that can run in the background, and run the rest. Collective.

        `was_streamed` is False if `start_episode` was not called, as after a resume.
        """
        self._inputs = [replace(item, progress=self._progress) for item in reward_inputs(rollout)]
        for signal, mixture in self._signals.items():
            known, running = self.known[signal], self._running[signal]
            for name, reward in mixture.functions.items():
                if name not in known and reward.runs_in_background:
                    futures = running.setdefault(name, {})
                    if not (was_streamed and reward.takes_each_as_it_ends):
                        futures[0] = reward.background.submit(reward.own_share(self._inputs))
            for name, score in mixture.rewards.items():
                if name not in known and name not in running:
                    known[name] = score(self._inputs)

    def result(self) -> SignalScores:
        """Wait for the rewards that are still running. Collective."""
        totals = {}
        for signal, mixture in self._signals.items():
            scores, running = dict(self.known[signal]), self._running[signal]
            for name in mixture.rewards:  # in the same order on every rank
                if name in running:
                    futures = [future for _, future in sorted(running[name].items())]
                    scores[name] = mixture.functions[name].collect(futures)
            totals[signal] = mixture.add_up(self._inputs, scores)
        return totals
