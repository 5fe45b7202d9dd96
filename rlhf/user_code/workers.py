"""Call a function in forked processes, with a time limit for each call."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.context import ForkContext, ForkProcess
from multiprocessing.util import Finalize
from typing import Any

import pebble
import psutil

from rlhf.parent_watch import exit_with_parent
from rlhf.user_code.deadline import INTERRUPT, Interrupted
from rlhf.user_code.subprocesses import kill


class WorkerFailed(Exception):
    """The call for `item` took too long, or else its process died."""

    def __init__(self, item: Any, timed_out: bool = False) -> None:
        self.item, self.timed_out = item, timed_out


class Workers:
    """pebble keeps the time in this process, so a call that holds the GIL is stopped too."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        """Forks now, which is best while no model is loaded. `function` is not pickled."""
        self._count, self._closed = count, Future[Any]()
        # A daemon may have no children, lest they outlive it. These exit with their parent.
        multiprocessing.current_process().daemon = False
        self._pool = pebble.ProcessPool(
            count, initializer=_start, initargs=[function], context=_Context()
        )
        self._pool.schedule(int).result()  # the first task starts the processes
        # Unlike atexit, this also runs when a process of `multiprocessing` exits.
        self.close = Finalize(None, self._close, exitpriority=0)

    def map(self, items: Sequence[Any], seconds: float) -> list[Any]:
        """The function's results. Raises `WorkerFailed`, or what the function raised."""
        futures: list[Future[Any]] = []
        running: dict[Future[Any], Any] = {}
        for item in items:
            if len(running) == self._count:  # so that a failure leaves no queue behind
                self._wait_for_one(running)
            if not self._pool.active:
                raise WorkerFailed(item)
            futures.append(self._pool.schedule(_call, [item], timeout=seconds))
            running[futures[-1]] = item
        while running:
            self._wait_for_one(running)
        return [future.result() for future in futures]

    def _close(self) -> None:
        """Calls that are still running are interrupted."""
        self._closed.set_exception(CancelledError())
        self._pool.stop()
        self._pool.join()

    def _wait_for_one(self, running: dict[Future[Any], Any]) -> None:
        futures = [*running, self._closed]
        wait(futures, return_when=FIRST_COMPLETED)
        future = next(filter(Future.done, futures))
        item = running.pop(future, None)
        try:
            future.result()
        except (TimeoutError, pebble.ProcessExpired, BrokenProcessPool) as error:
            raise WorkerFailed(item, isinstance(error, TimeoutError)) from None


class _Process(ForkProcess):
    def terminate(self) -> None:
        """How pebble stops a worker, before it kills it. SIGTERM would be ignored: see `_start`."""
        if self.is_alive():
            with suppress(psutil.NoSuchProcess):
                worker = psutil.Process(self.pid)
                descendants = worker.children(recursive=True)
                worker.send_signal(INTERRUPT)
                kill(descendants)


class _Context(ForkContext):
    Process = _Process


_function: Callable[[Any], Any]  # in a worker, the one that it calls


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    # A launcher or scheduler signals all processes of a job, and the rank has a step to finish.
    # The worker's own children must still end on SIGTERM, so they must not inherit SIG_IGN.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.signal(INTERRUPT, signal.SIG_DFL)
    exit_with_parent()


def _call(item: Any) -> Any:
    """After an interruption, the worker exits as soon as the function has cleaned up."""
    was_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise Interrupted

    signal.signal(INTERRUPT, interrupt)
    try:
        return _function(item)
    finally:
        signal.signal(INTERRUPT, signal.SIG_DFL)
        sys.stdout.flush()
        if was_interrupted:
            os._exit(1)
