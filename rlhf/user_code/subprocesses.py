"""End the processes that a late call has started. No exception reaches a thread that awaits one.

Calls run at the same time, so `subprocess.Popen` is wrapped to tell which call starts a process.
"""

import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import psutil


class Subprocesses:
    """Those of one call."""

    def __init__(self) -> None:
        self.started: list[subprocess.Popen[Any]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """For this thread, and for the asyncio tasks that it starts meanwhile."""
        _wrap_popen()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def with_descendants(self) -> list[psutil.Process]:
        """Ask before the call is interrupted. Its clean-up may leave a shell's children orphans."""
        found = []
        for popen in self.started:
            with suppress(psutil.Error):
                if popen.returncode is None:  # otherwise its pid may be another process's by now
                    process = psutil.Process(popen.pid)
                    found += [process, *process.children(recursive=True)]
        return found


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


_current: ContextVar[Subprocesses | None] = ContextVar("subprocesses", default=None)


@cache
def _wrap_popen() -> None:
    original = subprocess.Popen.__init__

    @wraps(original)
    def start(popen: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        original(popen, *args, **kwargs)
        if of_call := _current.get():
            of_call.started.append(popen)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign, assignment]
