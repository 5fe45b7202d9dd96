"""Call a user's function, sync or async, under a time limit."""

import inspect
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from rlhf.user_code.call import Call
from rlhf.user_code.deadline import Deadline, TimedOut
from rlhf.user_code.event_loop import EventLoop
from rlhf.user_code.idle import IdleClock
from rlhf.user_code.threads import SerialThread

_LONGEST_WAIT = 1e8  # seconds; a lock refuses a timeout that is much longer


class Abandoned(Exception):
    """The runner was stopped before the call had ended."""


class Runner:
    """Its calls share one event loop, since they may keep a client that is tied to it.

    A call returns or raises what the function does. A late one raises `TimedOut(timeout_message)`:
    the function is interrupted, and the subprocesses that it started are killed.
    """

    def __init__(self, seconds: float | None) -> None:
        """With None for `seconds`, there is no time limit."""
        self.seconds = seconds and min(seconds, _LONGEST_WAIT)
        self._deadline = Deadline(self.seconds) if self.seconds else None
        self._loop = EventLoop()
        self._stopped, self._closed = Future[None](), Future[None]()

    def call_here(self, function: Callable[[], Any], timeout_message: str) -> Any:
        """On this thread, one call at a time. If a late call won't stop, the process is killed."""

        def call() -> Any:
            result = function()
            return self._loop.run_here(result) if inspect.isawaitable(result) else result

        return self._deadline.call(call, timeout_message) if self._deadline else call()

    def call_on(
        self,
        thread: SerialThread,
        function: Callable[[], Any],
        timeout_message: str,
        when_late: Callable[[Future[Any]], object] | None = None,
        clock: IdleClock | None = None,
    ) -> Any:
        """On `thread`, while this one keeps the time. A late call that won't stop is left behind.

        With `when_late`, a late sync function may finish, and `when_late` then gets its future.
        With a `clock`, only the time that it shows counts.
        """
        abandoned = self._closed if when_late else self._stopped
        if abandoned.done():
            raise Abandoned
        call = Call(function, self._loop)
        clock = clock or IdleClock()
        clock.restart()
        future = thread.submit(call.run)
        endings, left = [future, abandoned, clock.expired], self.seconds
        while not wait(endings, left, FIRST_COMPLETED).done:
            if (left := (self.seconds or 0) - clock.seconds) <= 0:
                break
        if future.done():
            return future.result()
        if call.blocks_loop:
            timeout_message += " It was blocking the event loop, so other calls may time out too."
        if not call.awaited:
            thread.release()  # it may be stuck in native code
        if when_late and not call.awaited:
            future.add_done_callback(when_late)
        else:
            call.stop()
        raise Abandoned if abandoned.done() else TimedOut(timeout_message)

    def stop(self) -> None:
        """Abandon the calls on other threads, now and later, except those with `when_late`."""
        if not self._stopped.done():
            self._stopped.set_result(None)

    def close(self) -> None:
        """Abandon all calls."""
        self.stop()
        if not self._closed.done():
            self._closed.set_result(None)
        if self._deadline:
            self._deadline.close()
        self._loop.close()
