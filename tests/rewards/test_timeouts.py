"""`reward.timeout` ends a function whatever it does."""

import asyncio
import re
import signal
import subprocess
import sys
import time

import pebble
import psutil
import pytest

from tests.support.processes import hanging_command, wait_until_ended
from tests.support.ranks import error_of


def backtracks(responses):
    return [bool(re.match(r"^(\w+\s?)+$", "a" * 80 + "!"))]


def multiplies(responses):
    return [eval("9**9**9")]


async def backtracks_in_a_task(responses):
    return await asyncio.gather(asyncio.sleep(9999), asyncio.create_task(_backtrack()))


async def _backtrack():
    return backtracks([])


def swallows_everything(responses):
    try:
        time.sleep(9999)
    except BaseException:
        return [0] * len(responses)


def handles_no_signal(responses):
    return [sum(range(10**15))]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "function", [backtracks, multiplies, backtracks_in_a_task, swallows_everything]
)
def test_a_function_that_holds_the_gil_or_hides_the_interruption(score, function, workers):
    handler = signal.getsignal(signal.SIGUSR2)
    error = error_of(score, function, "reward.timeout=0.1", f"reward.workers={workers}")
    assert f"{function.__name__} timed out after 0.1 s (reward.timeout)" in error
    assert signal.getsignal(signal.SIGUSR2) == handler


@pytest.mark.parametrize("workers", [0, 1])
def test_a_late_functions_subprocesses_are_ended(score, tmp_path, workers):
    def runs(responses):
        subprocess.run(hanging_command(tmp_path / "pids"), shell=True, capture_output=True)

    assert "timed out" in error_of(score, runs, "reward.timeout=0.5", f"reward.workers={workers}")
    wait_until_ended(tmp_path / "pids")


def test_a_function_keeps_its_state_and_its_event_loop(score):
    loops = []

    async def counts(solution_str):
        loops.append(asyncio.get_running_loop())
        return len(loops)

    assert score(counts).tolist() == [1, 2] and loops[0] is loops[1]


@pytest.fixture
def no_process_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_a_worker_that_cannot_be_interrupted_is_killed(no_process_is_left, score, monkeypatch):
    monkeypatch.setattr(pebble.CONSTS, "term_timeout", 0.1)
    error = error_of(score, handles_no_signal, "reward.timeout=0.1", "reward.workers=1")
    assert "timed out after 0.1 s" in error and "' good good'" in error


@pytest.mark.slow
def test_a_process_that_cannot_be_interrupted_is_killed_after_the_message():
    program = """
import signal, time
from rlhf.user_code import deadline

def stuck():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    time.sleep(9999)

deadline.GRACE_SECONDS = 1
deadline.Deadline(0.1).call(stuck, "It timed out.")
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert ended.returncode == -signal.SIGKILL and ended.stderr == b"Error: It timed out.\n"
