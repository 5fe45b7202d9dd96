"""Running out of memory is survived, or ends the job with one message."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from rlhf.cli import main
from rlhf.engine.recovery import MemoryBudget
from rlhf.metrics import Clock
from tests.support import reference, tiny
from tests.support.ranks import Job, error_of, on_ranks, train

PHASES = ["rollout", "reward", "experience", "update", "backward", "eval"]


@contextmanager
def running_out(phase, skip=0, times=1, rank="1"):
    """A block's MLP fails on `rank`, once it has run `skip` times in the phase. Yields failures."""
    running, calls, failures = [], [0], []
    timed = Clock.__call__

    @contextmanager
    def tracked(clock, name):
        running.append(name)
        with timed(clock, name):
            yield
        running.pop()

    def fail(*_):
        calls[0] += 1
        if calls[0] > skip and len(failures) < times:
            failures.append(phase)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def after_forward(module, inputs, output):
        if os.environ.get("RANK", rank) != rank or not type(module).__name__.endswith("MLP"):
            return
        if phase == "backward" and output.requires_grad:
            output.register_hook(fail)
        elif running[-1:] == [phase]:
            fail()

    hook = torch.nn.modules.module.register_module_forward_hook(after_forward)
    with hook, mock.patch.object(Clock, "__call__", tracked):
        yield failures


def ppo_settings(world, run, *more):
    own = [f"reward.model={world.model(classifier=True)}", "train.micro_batch_tokens=24"]
    return world.settings("ppo", run, *own, *reference.GENTLE, "train.batch_size=12", *more)


def train_with_a_failure_in_each_phase(world, folder, more):
    train("ppo", ppo_settings(world, folder / "unbroken", *more))
    failures = []
    for phase in PHASES:
        held_out = [f"data.eval={world.data['ppo']}"] * (phase == "eval")
        # The second micro-batch fails, so the first one's gradients have to be dropped.
        with running_out(phase, skip=3 if phase in ("update", "backward") else 1) as failed:
            train("ppo", ppo_settings(world, folder / phase, *more, *held_out))
        failures += failed
    return failures


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_a_failure_on_one_of_two_ranks_changes_no_weight(world, tmp_path, stage):
    world.model(), world.model(classifier=True)
    job = Job(2, train_with_a_failure_in_each_phase, world, tmp_path, [f"deepspeed=zero{stage}"])
    assert job.results() == [[], PHASES]
    assert job.output().count("Warning: Out of memory on rank 1") == len(PHASES)
    for phase in PHASES:
        for export in ("hf", "hf_critic"):
            weights = (tiny.weights_of(tmp_path / run / export) for run in (phase, "unbroken"))
            torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("stage", "precision"), [(0, "fp16"), (1, "bf16"), (1, "fp16"), (2, "bf16")]
)
def test_16_bit_gradients_of_the_dropped_attempt_are_dropped_too(world, tmp_path, stage, precision):
    more = [f"deepspeed=zero{stage}", f"precision={precision}", "train.micro_batch_size=1"]
    more += [*reference.GENTLE, "numerics.initial_loss_scale=64"][: 3 + (precision == "fp16")]
    train("sft", world.settings("sft", tmp_path / "unbroken", *more))
    with running_out("backward", skip=5) as failures:
        train("sft", world.settings("sft", tmp_path / "broken", *more))
    assert failures
    weights = (tiny.weights_of(tmp_path / run / "hf") for run in ("broken", "unbroken"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def train_under_zero3(world, folder):
    train("ppo", ppo_settings(world, folder / "unbroken", *tiny.ALL_SHARDED))
    with running_out("rollout", skip=3) as failures:
        train("ppo", ppo_settings(world, folder / "rollout", *tiny.ALL_SHARDED))
    return failures


def command_that_runs_out(phase, skip, arguments):
    with running_out(phase, skip):
        sys.exit(main(arguments))


def assert_the_job_ends(phase, skip, settings):
    job = Job(2, command_that_runs_out, phase, skip, ["train", "ppo", *settings])
    job.processes[1].join(60)
    assert job.wait(0)[1] == 1  # a launcher then ends the other rank, as `wait` does here
    (message,) = [line for line in job.output().splitlines() if line.startswith("Error")]
    named = "update" if phase == "backward" else phase
    assert f"in the {named} phase. Lower train.micro_batch_tokens" in message


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["reward", "experience", "backward"])
def test_under_zero3_a_pass_ends_the_job(world, tmp_path, phase):
    assert_the_job_ends(phase, 1, ppo_settings(world, tmp_path, *tiny.ALL_SHARDED))


@pytest.mark.slow
def test_under_zero3_a_rollout_is_repeated_and_a_job_that_ended_resumes(world, tmp_path):
    world.model(), world.model(classifier=True)
    assert on_ranks(2, train_under_zero3, world, tmp_path) == [[], ["rollout"]]
    more = [*tiny.ALL_SHARDED, "checkpoint.every=1", "resume=auto"]
    settings = ppo_settings(world, tmp_path / "update", *more)
    assert_the_job_ends("update", 13, settings)  # in the second step, so it leaves a checkpoint
    assert Path(tmp_path, "update/checkpoints/step-1").is_dir()
    on_ranks(2, train, "ppo", settings)
    for run in ("rollout", "update"):
        weights = (tiny.weights_of(tmp_path / x / "hf") for x in (run, "unbroken"))
        torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("phase", "advice"),
    [("rollout", "Lower rollout.batch_size"), ("update", "Lower train.micro_batch_tokens")],
)
def test_it_gives_up_when_the_budget_can_go_no_lower(world, tmp_path, notes, phase, advice):
    with running_out(phase, times=99) as failures:
        message = error_of(train, "ppo", world.settings("ppo", tmp_path))
    assert f"Out of memory in the {phase} phase. {advice}" in message
    assert 2 <= len(failures) <= 5


def test_the_checkpoint_keeps_the_lowered_budget(world, tmp_path):
    def saved_tokens(step):
        state = json.loads((tmp_path / f"checkpoints/step-{step}/state.json").read_text())
        return state["plan"]["micro_batch_tokens"]

    settings = world.settings("sft", tmp_path, "checkpoint.every=2", "resume=auto")
    with running_out("backward"):
        train("sft", settings)
    train("sft", [*settings, "train.steps=4"])
    assert saved_tokens(4) == saved_tokens(2) < 64


def test_the_checkpoint_keeps_a_lowered_rollout_batch_until_the_user_sets_one(world, tmp_path):
    def saved_rows(step):
        state = json.loads((tmp_path / f"checkpoints/step-{step}/state.json").read_text())
        return state["plan"]["rollout_rows"]

    more = ["checkpoint.every=2", "resume=auto", "train.batch_size=8"]
    settings = world.settings("ppo", tmp_path, *more)
    with running_out("rollout"):
        train("ppo", settings)
    train("ppo", [*settings, "train.steps=4"])
    assert saved_rows(4) == saved_rows(2) == 4
    train("ppo", [*settings, "train.steps=6", "rollout.batch_size=6"])
    assert saved_rows(6) == 6


def test_a_budget_halves_the_passes_that_really_ran_but_keeps_the_longest_row_whole():
    budget = MemoryBudget(16384, None, 0)
    lowered = [budget.halve_micro_batches([100] * 8, ranks=2) for _ in range(3)]
    assert lowered == [f"train.micro_batch_tokens={tokens}" for tokens in (200, 100, 100)]
