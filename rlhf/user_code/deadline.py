"""A time limit for a function that runs on the calling thread.

The clock is in another process (`watchdog.py`), because a thread could not run while the function
holds the GIL, as it does in a regular expression or in arithmetic on huge integers. Python handles
a signal even in the middle of those. SIGALRM is left to the function.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from rlhf.errors import RLHFError
from rlhf.user_code import subprocesses, watchdog

_T = TypeVar("_T")
INTERRUPT = signal.SIGUSR2
GRACE_SECONDS = 5  # how long a late call gets to stop, before its process is killed


class Interrupted(BaseException):
    """Raised inside the function. It is no Exception, so `except Exception` lets it through."""


class TimedOut(RLHFError):
    """A call took longer than its limit."""


class Deadline:
    """Limits the time of calls, one at a time. The watchdog starts with the first call."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._watchdog: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[[], _T], message: str) -> _T:
        """Return `function()`, or raise `TimedOut(message)` if it takes too long.

        If the function can't be interrupted, the watchdog prints `message` and kills this process.
        """
        is_running, is_late, started = True, False, subprocesses.Started()

        def interrupt(*_: object) -> None:
            nonlocal is_late
            is_late = True
            if is_running:
                subprocesses.kill(started.with_descendants())
                raise Interrupted

        # Only the main thread can handle a signal. Signal 0 does nothing.
        is_main = threading.current_thread() is threading.main_thread()
        timed_out = TimedOut(message)  # whose text has no secrets
        order = [self._seconds, GRACE_SECONDS, INTERRUPT if is_main else 0, str(timed_out)]
        self._start_watchdog()
        # No signal is handled while `os.system` waits, so another thread has to end its command.
        seconds = self._seconds + GRACE_SECONDS / 5
        timer = threading.Timer(seconds, lambda: subprocesses.kill(started.with_descendants()))
        previous = signal.signal(INTERRUPT, interrupt) if is_main else None
        try:
            try:
                started.record()
                timer.start()
                self._send(json.dumps(order))
                return function()
            finally:
                is_running = False
        finally:
            timer.cancel()
            subprocesses.stop_recording()
            if is_late:
                self.close()
            else:
                self._send("")
            if is_main:
                signal.signal(INTERRUPT, previous)
            if is_late:  # also if the function caught the interruption and returned a score
                raise timed_out from None

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.__exit__(None, None, None)  # closes the pipes, and waits
            self._watchdog = None

    def _start_watchdog(self) -> None:
        if self._watchdog and self._watchdog.poll() is None:
            return
        self.close()
        command = [sys.executable, "-I", "-S", watchdog.__file__, str(os.getpid())]
        # In a session of its own, it does not get the terminal's Ctrl-C.
        self._watchdog = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )

    def _send(self, line: str) -> None:
        """Returns when the watchdog has read the line, so no signal follows the end of a call."""
        process = self._watchdog
        assert process and process.stdin and process.stdout
        with suppress(BrokenPipeError):  # a scheduler's SIGTERM reaches every process of a job
            process.stdin.write(f"{line}\n".encode())
            process.stdout.read(1)
