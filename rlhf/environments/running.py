"""Run an episode's jobs in order, under `env.timeout` and `env.threads`.

A job is what one method of a session does, written as plain blocking code. It makes each call of a
user's function through `invoke`.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from rlhf.environments.interface import EnvironmentFailed
from rlhf.user_code import randomness
from rlhf.user_code.deadline import TimedOut
from rlhf.user_code.idle import IdleClock
from rlhf.user_code.loading import user_traceback
from rlhf.user_code.runner import Abandoned, Runner
from rlhf.user_code.threads import SerialThread

T = TypeVar("T")
Invoke = Callable[[str, Callable[[], Any]], Any]  # takes a name for messages, and the function
Slots = AbstractContextManager[Any]

_THREAD_ERRORS = ("only works in main thread", "SQLite objects created in a thread")


class Raised(EnvironmentFailed):
    """A user's function raised `error`, perhaps only because it `needs_main_thread`."""

    def __init__(self, name: str, error: BaseException) -> None:
        traceback = user_traceback(error)
        self.error = error
        self.needs_main_thread = any(sign in traceback for sign in _THREAD_ERRORS)
        text = f"{name} raised:\n{traceback}"
        if self.needs_main_thread:
            text = f"{name} can only run on the main thread. Set env.threads=0.\n{traceback}"
        super().__init__(text)


class Jobs:
    """An episode's calls share a thread, since an object such as an SQLite connection needs that.

    The jobs, which wait for those calls, have a second thread.
    """

    def __init__(
        self, runner: Runner, slots: Slots | None, generators: randomness.Generators
    ) -> None:
        """Each call takes one of the `slots`. With None, all runs at once on the calling thread."""
        self._runner, self._slots, self._generators = runner, slots, generators
        self._job_thread, self._call_thread = SerialThread(), SerialThread()
        self._is_closing = self._is_in_last_job = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if self._slots is not None:
            return self._job_thread.submit(lambda: self._run(job))
        future = Future[T]()
        try:
            future.set_result(self._run(job))
        except (EnvironmentFailed, TimedOut) as error:
            future.set_exception(error)
        return future

    def submit_last(self, job: Callable[[], None]) -> Future[None]:
        """Earlier jobs fail instead of starting another call. The threads end after this job."""

        def last_job() -> None:
            self._is_in_last_job = True
            try:
                job()
            finally:
                self._call_thread.release()

        self._is_closing = True
        future = self.submit(last_job)
        self._job_thread.release()
        return future

    def invoke(
        self,
        name: str,
        function: Callable[[], Any],
        when_late: Callable[[Future[Any]], object] | None = None,
        clock: IdleClock | None = None,
    ) -> Any:
        """The result of a function, sync or async. The last two are as in `Runner.call_on`."""
        fault = "made no call of the model for" if clock else "took longer than"
        late = f"{name} {fault} {self._runner.seconds:g} s (env.timeout)."
        try:
            if self._slots is None:
                return self._runner.call_here(function, late)
            with self._slots:
                if self._is_closing and not self._is_in_last_job:
                    raise Abandoned
                return self._runner.call_on(self._call_thread, function, late, when_late, clock)
        except TimedOut:
            raise
        except Abandoned:
            raise EnvironmentFailed(f"{name} had not ended when its episode was closed.") from None
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._slots is None:
                raise
            raise Raised(name, error) from None

    def _run(self, job: Callable[[], T]) -> T:
        try:
            with randomness.using(self._generators):
                return job()
        except (EnvironmentFailed, TimedOut):
            raise
        except (Exception, SystemExit) as error:  # such as from a row that can't be copied
            raise Raised("The environment", error) from None
