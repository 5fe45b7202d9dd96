"""Score responses on another thread, while the main thread samples or trains."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait

from rlhf.rewards.scores import Reward, RewardInput, Score
from rlhf.user_code.threads import SerialThread


class Background:
    """Runs jobs one after another, so calls of the function never overlap."""

    def __init__(self, score: Reward, joins_jobs: bool) -> None:
        """With `joins_jobs`, all the jobs that are waiting go into one call of `score`."""
        self._score, self._joins_jobs, self._thread = score, joins_jobs, SerialThread()
        self._waiting: deque[Sequence[RewardInput]] = deque()  # the jobs that no call has taken
        self._scores: deque[Score] = deque()  # those of the jobs that joined an earlier call
        self._error: BaseException | None = None
        self._last: list[Future[list[Score]]] = []

    def submit(self, inputs: Sequence[RewardInput]) -> Future[list[Score]]:
        if inputs:
            self._waiting.append(inputs)
        self._last = [self._thread.submit(lambda: self._next_scores(len(inputs)))]
        return self._last[0]

    def finish(self) -> None:
        """Wait for all jobs, and end the thread. Later jobs start afresh."""
        self._thread.release()
        wait(self._last)
        self._waiting.clear()
        self._error = None

    def _next_scores(self, count: int) -> list[Score]:
        if self._error:  # the run ends with it, so later jobs fail with it too, and at once
            raise self._error
        if len(self._scores) < count:
            jobs = len(self._waiting) if self._joins_jobs else 1
            inputs = [item for _ in range(jobs) for item in self._waiting.popleft()]
            try:
                self._scores += self._score(inputs)
            except BaseException as error:
                self._error = error
                raise
        return [self._scores.popleft() for _ in range(count)]
