"""A call on another thread, which can be stopped.

A loop that never ends would compete with training for the GIL until the run is over. In an async
function it would also keep the event loop from every later call.
"""

import ctypes
import inspect
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any

from rlhf.user_code import randomness, subprocesses
from rlhf.user_code.deadline import Interrupted
from rlhf.user_code.event_loop import EventLoop


class Call:
    """It gets the random generators that are in use where it is made."""

    def __init__(self, function: Callable[[], Any], loop: EventLoop) -> None:
        self._function, self._loop = function, loop
        self._generators, self._started = randomness.current.get(), subprocesses.Started()
        self._lock, self._is_stopped = threading.Lock(), False
        self._thread_id: int | None = None  # while the user's code is running
        self.awaited: Future[Any] | None = None  # an async function's result on the event loop

    @property
    def blocks_loop(self) -> bool:
        return self.awaited is not None and self._thread_id is not None

    def run(self) -> Any:
        """The thread must be one that only runs calls."""
        randomness.current.set(self._generators)
        self._started.record()
        result = self._interruptibly(self._unless_stopped)
        if not inspect.isawaitable(result):
            return result
        self.awaited = self._loop.submit(self._in_steps(result))
        if self._is_stopped:
            self.awaited.cancel()
        return self.awaited.result()

    def stop(self) -> None:
        """The call raises at its next line of Python, or is cancelled at its `await`."""
        processes = self._started.with_descendants()
        with self._lock:
            self._is_stopped = True
            if self._thread_id is not None:
                thread, error = ctypes.c_ulong(self._thread_id), ctypes.py_object(Interrupted)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
        if self.awaited:
            self.awaited.cancel()
        subprocesses.kill(processes)

    def _unless_stopped(self) -> Any:
        """Checked where the call is already interruptible, so that no `stop` is missed."""
        if self._is_stopped:
            raise Interrupted
        return self._function()

    def _interruptibly(self, function: Callable[[], Any]) -> Any:
        """`Interrupted` is raised only in here, never in the thread's or the loop's own code."""
        try:
            self._thread_id = threading.get_ident()
            return function()
        finally:
            with self._lock:
                self._thread_id = None
            _raise_if_interrupted()

    @types.coroutine
    def _in_steps(self, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """As `await awaitable`, with the code from each `await` to the next interruptible."""

        async def whole() -> Any:
            return await awaitable

        coroutine = whole()
        resume: Callable[[], Any] = partial(coroutine.send, None)
        while True:
            try:
                waiting_for = self._interruptibly(resume)
            except StopIteration as end:
                return end.value
            try:
                resume = partial(coroutine.send, (yield waiting_for))
            except BaseException as error:  # such as a cancellation
                resume = partial(coroutine.throw, error)


def _raise_if_interrupted() -> None:
    """Python raises a pending exception when it enters a function, so this needs no body."""
