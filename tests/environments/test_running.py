"""Threads, time limits, closing and random numbers. Barriers show what runs at the same time."""

import asyncio
import os
import pickle
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from random import choice

import numpy as np
import psutil
import pytest

from rlhf.chat.calls.syntax import Call
from rlhf.environments.interface import Action, EnvironmentFailed
from rlhf.user_code.deadline import TimedOut
from tests.environments.episodes import PATIENCE, call, calling, say, start, task
from tests.support.kills import wait_for
from tests.support.launching import ROOT
from tests.support.processes import hanging_command, wait_until_ended


def results(futures):
    return [future.result(PATIENCE) for future in list(futures)]


@pytest.fixture
def release():
    """A hung call waits for this."""
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize("name", ["meet", "meet_on_loop", "meet_on_thread"])
def test_no_episode_waits_for_anothers_call(make_spec, name):
    barrier, async_barrier = threading.Barrier(512, timeout=PATIENCE), asyncio.Barrier(512)

    def meet():
        """Returns once all have called it."""
        return barrier.wait()

    async def meet_on_loop():
        """Works only if all share a loop."""
        return await async_barrier.wait()

    async def meet_on_thread():
        """Needs more threads than asyncio's pool has."""
        return await asyncio.to_thread(barrier.wait)

    spec = make_spec([meet, meet_on_loop, meet_on_thread])
    replies = results(start(spec)[0].step(calling(name)) for _ in range(512))
    assert {int(reply.messages[0]["content"]) for reply in replies} == set(range(512))


@pytest.mark.slow
def test_the_limit_on_calls_holds_and_the_queue_is_not_timed(make_spec):
    inside, counts = [], []

    def work():
        """Takes a small part of the timeout."""
        inside.append(None)
        counts.append(len(inside))
        time.sleep(0.1)
        inside.pop()

    spec = make_spec([work], threads=2, timeout=1)
    replies = results(start(spec)[0].step(calling("work")) for _ in range(24))
    assert max(counts) == 2 and len(counts) == 24 and not any(x.errors for x in replies)


def test_an_objects_methods_share_a_thread(make_spec, notes):
    class Database:
        def __init__(self):
            self.db = sqlite3.connect(":memory:")

        def step(self, text):
            return str(self.db.execute("select 1 + ?", [text]).fetchone()[0]), 0, False

        def close(self):
            self.db.close()

    spec = make_spec(factory=Database, threads=2)
    sessions = [start(spec)[0] for _ in range(8)]
    for turn in range(3):
        replies = results(session.step(Action(str(turn))) for session in sessions)
        assert {reply.messages[0]["content"] for reply in replies} == {str(turn + 1)}
    results(session.close() for session in sessions)
    assert not notes


@pytest.mark.parametrize("limit", [None, 1, 0])
@pytest.mark.parametrize("name", ["hang", "hang_on_loop"])
def test_a_late_call_ends_its_turn_and_nothing_else(make_spec, release, notes, limit, name):
    ran = []

    def hang():
        """Hang."""
        release.wait()

    async def hang_on_loop():
        """Hang."""
        await asyncio.Event().wait()

    def note():
        """Note."""
        ran.append("note")

    spec = make_spec([hang, hang_on_loop, note], timeout=0.3, threads=limit)
    session, _ = start(spec)
    with pytest.raises(TimedOut, match=f"{name} took longer than 0.3 s"):
        session.step(Action("", [Call(name), Call("note")])).result(PATIENCE)
    assert call(start(spec)[0], "note") == ("None", 0)
    release.set()
    spec.close()
    assert ran == ["note"] and not notes


def test_a_call_that_blocks_the_event_loop_still_times_out(make_spec, release):
    async def block():
        """Block."""
        release.wait()

    with pytest.raises(TimedOut):
        call(start(make_spec([block], timeout=0.1))[0], "block")
    release.set()


@pytest.mark.parametrize("name", ["spin", "spin_on_loop"])
def test_a_late_call_that_never_ends_is_stopped(make_spec, release, name):
    ended = threading.Event()

    def spin():
        """Compute for ever."""
        try:
            while not release.is_set():
                pass
        finally:
            ended.set()

    async def spin_on_loop():
        """The same, after it has waited once."""
        await asyncio.sleep(0)
        spin()

    async def greet():
        """Needs the event loop."""
        return await asyncio.sleep(0.001, "Hello.")

    spec = make_spec([spin, spin_on_loop, greet], timeout=0.5)
    with pytest.raises(TimedOut) as raised:
        call(start(spec)[0], name)
    assert ("blocking the event loop" in str(raised.value)) == (name == "spin_on_loop")
    assert ended.wait(PATIENCE)
    assert call(start(spec)[0], "greet") == ("Hello.", 0)


@pytest.mark.parametrize("name", ["run", "run_on_loop", "run_on_thread", "system", "fork"])
def test_a_late_calls_subprocesses_are_ended_and_leave_nothing(make_spec, tmp_path, threads, name):
    command = hanging_command(tmp_path / "pids")

    def run():
        """Wait for a shell in native code."""
        subprocess.run(command, shell=True, capture_output=True)

    async def run_on_loop():
        """The same in a task of its own."""
        shell = await asyncio.create_subprocess_shell(command, stdout=subprocess.PIPE)
        await asyncio.create_task(shell.communicate())

    async def run_on_thread():
        """The same on another thread."""
        await asyncio.to_thread(run)

    def system():
        """The same without the module subprocess."""
        os.system(command)

    def fork():
        """The same in a forked process, as multiprocessing makes."""
        if not (pid := os.fork()):
            os._exit(os.system(command))
        os.waitpid(pid, 0)

    before, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    spec = make_spec([run, run_on_loop, run_on_thread, system, fork], timeout=0.5, threads=threads)
    with pytest.raises(TimedOut):
        call(start(spec)[0], name)
    wait_until_ended(tmp_path / "pids")
    spec.close()
    wait_for(lambda: set(threading.enumerate()) <= before, seconds=PATIENCE)
    assert psutil.Process().num_fds() <= descriptors


def test_a_late_call_spares_the_subprocess_of_an_earlier_one(make_spec, release, threads):
    class Shell:
        def reset(self):
            self.process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)

        def step(self, text):
            release.wait()

        def get_reward(self):
            self.process.communicate()
            return self.process.returncode

    session, _ = start(make_spec(factory=Shell, timeout=0.5, threads=threads))
    assert isinstance(session.step(Action("")).exception(PATIENCE), TimedOut)
    assert session.final_reward().result(PATIENCE) == 0


def test_the_calling_thread_interrupts_a_call_that_holds_the_gil(make_spec):
    def power(exponent: int):
        """Raise 9 to a power."""
        return 9**exponent % 10

    session, _ = start(make_spec([power], timeout=0.3, threads=0))
    with pytest.raises(TimedOut):
        call(session, "power", exponent=10**8)
    assert call(session, "power", exponent=2) == ("1", 0)


def use_alarm():
    """Set a signal's handler, as math-verify does."""
    try:
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    except ValueError as error:
        raise RuntimeError("No threads, please.") from error


async def use_alarm_later():
    """The same."""
    use_alarm()


@pytest.mark.parametrize("tool", [use_alarm, use_alarm_later])
def test_a_tool_that_needs_the_main_thread_says_what_to_set(make_spec, tool):
    with pytest.raises(EnvironmentFailed, match=r"Set env\.threads=0"):
        call(start(make_spec([tool]))[0], tool.__name__)
    assert call(start(make_spec([tool], threads=0))[0], tool.__name__) == ("None", 0)


def test_async_tools_work_in_a_notebook(make_spec, threads):
    async def loop_id():
        """Tell the loop."""
        return id(asyncio.get_running_loop())

    async def cell():
        spec = make_spec([loop_id], threads=threads)
        return {call(start(spec)[0], "loop_id") for _ in range(3)}

    ((_, errors),) = asyncio.run(cell())
    assert errors == 0


def closable(release, trouble=None):
    """A class that fails or hangs where `trouble` says, and counts how often it was closed."""

    def reach(place):
        if trouble == f"{place} hangs":
            Closable.is_stuck.set()
            release.wait()
        if trouble == f"{place} raises":
            sys.exit(f"trouble in {place}")

    class Closable:
        is_stuck, was_closed, closes = threading.Event(), threading.Event(), 0

        def __init__(self):
            reach("factory")

        def reset(self):
            reach("reset")

        def step(self, text):
            reach("step")
            return "", 0, False

        def close(self):
            Closable.closes += 1
            Closable.was_closed.set()
            reach("close")

    return Closable


TROUBLES = [f"{place} {how}" for place in ("reset", "step", "close") for how in ("raises", "hangs")]


@pytest.mark.parametrize("trouble", [None, *TROUBLES])
def test_an_environment_is_closed_once_whatever_happens(make_spec, release, threads, trouble):
    factory = closable(release, trouble)
    timeout = 0.3 if trouble and "hangs" in trouble else PATIENCE
    spec = make_spec(factory=factory, timeout=timeout, threads=threads)
    session = spec.open(task())
    error = session.reset().exception(PATIENCE) or session.step(Action("")).exception(PATIENCE)
    if trouble and "close" not in trouble:
        assert isinstance(error, EnvironmentFailed if "raises" in trouble else TimedOut)
    assert results([session.close(), session.close()]) == [None, None]
    spec.close()
    assert factory.closes == 1


def test_an_error_in_close_is_logged(make_spec, notes):
    class Leaky:
        def step(self, text): ...

        async def close(self):
            raise OSError("the container is still up")

    start(make_spec(factory=Leaky))[0].close().result(PATIENCE)
    assert "Leaky.close raised" in notes[0] and "still up" in notes[0]


def test_an_object_that_is_made_too_late_is_closed(make_spec, release):
    factory = closable(release, "factory hangs")
    session = make_spec(factory=factory, timeout=0.1).open(task())
    assert isinstance(session.reset().exception(PATIENCE), TimedOut)
    session.close().result(PATIENCE)
    release.set()
    assert factory.was_closed.wait(PATIENCE) and factory.closes == 1


def test_closing_the_spec_closes_what_is_open_and_leaves_no_thread(make_spec, release, monkeypatch):
    monkeypatch.setattr("rlhf.environments.spec._GRACE_SECONDS", 0.01)
    factory, before = closable(release, "step hangs"), set(threading.enumerate())
    spec = make_spec([use_alarm_later], factory, timeout=1e12)
    idle, stuck = start(spec)[0], start(spec)[0]
    idle.step(calling("use_alarm_later")).exception(PATIENCE)
    step = stuck.step(Action(""))
    factory.is_stuck.wait(PATIENCE)
    spec.close()
    assert factory.closes == 2 and isinstance(step.exception(0), EnvironmentFailed)
    release.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(PATIENCE)
        assert not thread.is_alive()


HUNG = """
import asyncio, threading, time
from rlhf.user_code.runner import Runner
from rlhf.user_code.threads import SerialThread, on_new_thread

stuck = threading.Barrier(4)
def hang():
    stuck.wait()
    time.sleep(1000)
async def block():
    hang()

runner = Runner(1000)
def start(function):
    on_new_thread(lambda: runner.call_on(SerialThread(), function, ""))
async def both():
    await asyncio.gather(asyncio.to_thread(hang), block())
start(hang)
start(both)
stuck.wait()
"""


@pytest.mark.slow
def test_hung_calls_dont_keep_the_process_alive():
    subprocess.run([sys.executable, "-c", HUNG], cwd=ROOT, check=True, timeout=2 * PATIENCE)


def draw():
    early = choice(range(10**9))  # imported by name before any episode
    return f"{random.random()} {random.gauss()} {np.random.randint(10**9)} {early}"


@pytest.mark.parametrize("is_async", [False, True])
def test_episodes_that_seed_the_global_generators_dont_race(make_spec, is_async):
    barrier, async_barrier = threading.Barrier(8, timeout=PATIENCE), asyncio.Barrier(8)

    def seed_all(seed):
        random.seed(seed)
        np.random.seed(seed)

    class Seeded:
        def reset(self, seed):
            seed_all(seed)
            barrier.wait()  # all have seeded before any draws
            return draw()

        def step(self, text):
            return draw(), 0, False

    class AsyncSeeded(Seeded):
        async def reset(self, seed):
            seed_all(seed)
            await async_barrier.wait()
            return draw()

    expected = []
    for seed in range(8):
        seed_all(seed)
        expected.append((draw(), draw()))
    seed_all(99)
    ours = draw()

    seed_all(99)
    spec = make_spec(factory=AsyncSeeded if is_async else Seeded)
    sessions = [spec.open(task("", seed)) for seed in range(8)]
    openings = results(session.reset() for session in sessions)
    later = [say(session, "").messages[0]["content"] for session in reversed(sessions)]
    assert list(zip([x.prompt for x in openings], reversed(later), strict=True)) == expected
    assert draw() == ours


def test_unseeded_draws_depend_only_on_the_episode(make_spec):
    def roll():
        """Roll."""
        return draw()

    def rolls(threads):
        spec = make_spec([roll], threads=threads)
        keys = [(1, 0), (1, 1), (2, 0)]
        return [call(start(spec, "", seed, sample)[0], "roll")[0] for seed, sample in keys]

    state = random.getstate()
    assert rolls(None) == rolls(0) and len(set(rolls(None))) == 3
    assert random.getstate() == state
    for function in (random.random, random.randint, np.random.rand):
        assert pickle.loads(pickle.dumps(function)) is function
