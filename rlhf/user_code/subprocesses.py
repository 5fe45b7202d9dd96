"""End the processes that a late call has started. No exception reaches a thread that awaits one.

Calls run at the same time, so `subprocess.Popen` is wrapped to tell which call starts a process.
"""

import subprocess
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import psutil

Started = list[subprocess.Popen[Any]]
_current: ContextVar[Started | None] = ContextVar("subprocesses", default=None)


def record_into(started: Started | None) -> None:
    """From now on, for this thread and for the asyncio tasks that it starts."""
    _wrap_popen()
    _current.set(started)


def with_descendants(started: Started) -> list[psutil.Process]:
    """Ask before the call is interrupted. Its clean-up may leave a shell's children orphans."""
    found = []
    for popen in started:
        with suppress(psutil.Error):
            if popen.returncode is None:  # otherwise its pid may be another process's by now
                process = psutil.Process(popen.pid)
                found += [process, *process.children(recursive=True)]
    return found


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@cache
def _wrap_popen() -> None:
    original = subprocess.Popen.__init__

    @wraps(original)
    def start(popen: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        original(popen, *args, **kwargs)
        if (started := _current.get()) is not None:
            started.append(popen)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]
