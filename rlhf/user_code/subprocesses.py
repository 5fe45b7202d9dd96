"""End the processes that a late call has started. No exception reaches a thread that awaits one.

Calls run at the same time. Linux lists each thread's children, however they were started. Async
calls share a thread, so `subprocess.Popen` is also wrapped to tell which call starts a process.
"""

import subprocess
import threading
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from typing import Any

import psutil

# A call may be the first to need these, but they serve the whole program.
_SHARED = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")


class Started:
    """The processes of one call."""

    def __init__(self) -> None:
        self.popens: list[subprocess.Popen[Any]] = []
        self._thread = 0
        self._earlier: set[int] = set()

    def record(self) -> None:
        """From now on, those of this thread and of the asyncio tasks that it starts."""
        _wrap_popen()
        _current.set(self)
        thread = threading.get_native_id()
        self._earlier, self._thread = _children_of(thread), thread

    def with_descendants(self) -> list[psutil.Process]:
        """Ask before the call is interrupted. Its clean-up may leave a shell's children orphans."""
        # The pid of one that has been waited for may be another process's by now.
        pids = {popen.pid for popen in self.popens if popen.returncode is None}
        found = []
        for pid in pids | (_children_of(self._thread) - self._earlier):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if not any(name in " ".join(process.cmdline()) for name in _SHARED):
                    found += [process, *process.children(recursive=True)]
        return found


_current: ContextVar[Started | None] = ContextVar("subprocesses", default=None)


def stop_recording() -> None:
    _current.set(None)


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _children_of(thread: int) -> set[int]:
    try:
        return set(map(int, Path(f"/proc/self/task/{thread}/children").read_text().split()))
    except OSError:  # the thread has ended, or this is not Linux
        return set()


@cache
def _wrap_popen() -> None:
    original = subprocess.Popen.__init__

    @wraps(original)
    def start(popen: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        original(popen, *args, **kwargs)
        if (started := _current.get()) is not None:
            started.popens.append(popen)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]
