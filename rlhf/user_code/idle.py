"""The clock of a call whose time limit doesn't count the time in which it waits for us."""

import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress


class IdleClock:
    """It runs unless it is held, and starts again from 0 when the last hold is released."""

    def __init__(self) -> None:
        self._lock, self._holds, self._since = threading.Lock(), 0, time.monotonic()
        self.expired = Future[None]()

    @property
    def seconds(self) -> float:
        with self._lock:
            return 0 if self._holds else time.monotonic() - self._since

    def hold(self) -> None:
        with self._lock:
            self._holds += 1

    def release(self) -> None:
        with self._lock:
            self._holds, self._since = self._holds - 1, time.monotonic()

    def restart(self) -> None:
        with self._lock:
            self._since = time.monotonic()

    def expire(self) -> None:
        """The call is late from now on."""
        with suppress(InvalidStateError):
            self.expired.set_result(None)
