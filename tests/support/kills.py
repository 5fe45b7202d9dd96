"""Kill a run again and again, and let it resume."""

import random
import time
from pathlib import Path

import torch

from tests.support import tiny
from tests.support.ranks import Job, train


def wait_for(condition, job=None, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, job and job.output()
        assert job is None or all(p.is_alive() for p in job.processes), job.output()
        time.sleep(0.002)


def logged_steps(run):
    log = Path(run) / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def assert_same_run(run, other):
    """Bit for bit."""
    assert tiny.metrics_of(run) == tiny.metrics_of(other)
    for name in [path.name for path in Path(other).glob("hf*")]:
        torch.testing.assert_close(
            *(tiny.weights_of(Path(x, name)) for x in (run, other)), atol=0, rtol=0
        )
    for name in [path.name for path in Path(other).glob("*samples.jsonl")]:
        assert tiny.read_rows(Path(run, name)) == tiny.read_rows(Path(other, name))


def kill_repeatedly(trainer, settings, run, kills, seed=0):
    """Every other SIGKILL is aimed at a save. Returns how many did leave a save half written."""
    chance, mid_save = random.Random(seed), 0

    def drafts():
        return list(Path(run).glob("checkpoints/.step-*.partial/state.json"))

    for kill in range(kills):
        config = Path(run, "config.yaml")
        config.unlink(missing_ok=True)
        job = Job(2, train, trainer, [*settings, "resume=auto"])
        if kill % 6 != 5:  # otherwise it is hit while it starts up
            wait_for(config.exists, job)
        if kill % 2 == 0:
            wait_for(drafts, job)
        time.sleep(chance.uniform(0, 1.5 if kill % 2 else 0.06))
        job.kill()
        mid_save += bool(drafts()) and config.exists()
    Job(2, train, trainer, [*settings, "resume=auto"]).results()
    return mid_save
