"""An event loop for a user's async functions."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from rlhf.user_code.threads import on_new_thread

_CLEAN_UP_SECONDS = 0.5  # for a cancelled task to run its `finally` blocks


class EventLoop:
    """It starts with the first awaitable. Its owner uses either `submit` or `run_here`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._serving: Future[None] | None = None  # the loop's own thread

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        """Await it on the loop's own thread. Cancelling the future cancels the awaitable."""
        outcome = Future[Any]()
        with self._lock:
            loop = self._loop = self._loop or _new_loop()
            self._serving = self._serving or on_new_thread(partial(self._serve, loop))
            task = asyncio.run_coroutine_threadsafe(_await_into(awaitable, outcome), loop)
        outcome.add_done_callback(lambda _: outcome.cancelled() and task.cancel())
        return outcome

    def run_here(self, awaitable: Awaitable[Any]) -> Any:
        """Await it on this thread, unless that is running a loop already, as a notebook's is."""
        if self._serving or asyncio._get_running_loop():
            future = self.submit(awaitable)
            try:
                return future.result()
            finally:
                future.cancel()
        loop = self._loop = self._loop or _new_loop()
        task = asyncio.ensure_future(awaitable, loop=loop)
        try:
            return loop.run_until_complete(task)
        finally:
            if task.cancel():
                loop.run_until_complete(asyncio.wait([task], timeout=_CLEAN_UP_SECONDS))
                loop.run_until_complete(asyncio.sleep(0.1))  # closes killed subprocesses' pipes

    def close(self) -> None:
        with self._lock:
            loop, serving, self._loop, self._serving = self._loop, self._serving, None, None
        if loop and serving:
            with suppress(RuntimeError):  # the thread has already closed it
                loop.call_soon_threadsafe(loop.stop)
            with suppress(TimeoutError):
                serving.result(2 * _CLEAN_UP_SECONDS)
        elif loop:
            _shut_down(loop)

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._loop is loop:
            # asyncio gives these to whoever awaits the task, and also lets them stop the loop.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
        _shut_down(loop)


class _ThreadPerCall(ThreadPoolExecutor):
    """For `asyncio.to_thread`. The usual pool is small, and Python waits for it at exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return on_new_thread(partial(function, *args, **kwargs))


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_ThreadPerCall())
    return loop


async def _await_into(awaitable: Awaitable[Any], outcome: Future[Any]) -> None:
    """asyncio's own future would replace a TimeoutError with one that has no traceback."""
    with suppress(InvalidStateError):  # `outcome` was cancelled
        try:
            result = await awaitable
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)


def _shut_down(loop: asyncio.AbstractEventLoop) -> None:
    if tasks := [task for task in asyncio.all_tasks(loop) if task.cancel()]:
        with suppress(RuntimeError):  # the `stop` of `close` may arrive only now
            loop.run_until_complete(asyncio.wait(tasks, timeout=_CLEAN_UP_SECONDS))
    loop.close()
