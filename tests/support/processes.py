"""A command that hangs, and a check that its processes have ended."""

from contextlib import suppress

import psutil

from tests.support.kills import wait_for


def hanging_command(pid_file):
    """A shell that waits for a child. It writes both pids to the file."""
    return f"sleep 9999 & echo $$ $! > {pid_file}; wait"


def wait_until_ended(pid_file):
    def is_running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    shell, child = map(int, pid_file.read_text().split())
    wait_for(lambda: not is_running(shell) and not is_running(child), seconds=30)
