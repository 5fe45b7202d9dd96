"""Daemon threads. Python doesn't wait for those when it exits, so a hung call can't keep it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Queue = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class SerialThread:
    """Runs functions in order on one thread, which starts with the first of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: _Queue | None = None

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._queue is None:
                queue = _Queue()
                threading.Thread(target=_serve, args=[queue], daemon=True).start()
                self._queue = queue  # only now, since the system may refuse another thread
            self._queue.put((function, future))
        return future

    def release(self) -> None:
        """The thread ends after the functions that it has. A later function starts a new one."""
        with self._lock:
            if self._queue is not None:
                self._queue.put(None)
            self._queue = None


def on_new_thread(function: Callable[[], T]) -> Future[T]:
    thread = SerialThread()
    future = thread.submit(function)
    thread.release()
    return future


def _serve(queue: _Queue) -> None:
    for function, future in iter(queue.get, None):
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
