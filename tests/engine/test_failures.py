"""However a run goes wrong, every rank ends, and the cause is shown once."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import rlhf
from rlhf.cli import main
from tests.support import tiny
from tests.support.kills import assert_same_run, logged_steps, wait_for
from tests.support.ranks import Job, error_of, on_ranks, train, train_all


def command(*arguments):
    sys.exit(main(list(arguments)))


def on_rank_1(action, responses):
    if os.environ["RANK"] == "1":
        action()
    return [0.0] * len(responses)


def sleeps(responses):
    return on_rank_1(lambda: time.sleep(9999), responses)


def dies(responses):
    return on_rank_1(lambda: os.kill(os.getpid(), signal.SIGKILL), responses)


def freezes(responses):
    return on_rank_1(lambda: os.kill(os.getpid(), signal.SIGSTOP), responses)


@pytest.mark.slow
def test_a_reward_that_sleeps_on_rank_1_times_out_on_all(world, tmp_path):
    settings = world.settings("ppo", tmp_path, f"reward.fn={__name__}:sleeps", "reward.timeout=0.5")
    first, second = on_ranks(2, error_of, train, "ppo", settings)
    assert first == second and "sleeps timed out after 0.5 s (reward.timeout) on rank 1" in first


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["dies", "freezes"])
def test_a_rank_that_is_lost_ends_the_others(world, tmp_path, fate):
    settings = world.settings("ppo", tmp_path, f"reward.fn={__name__}:{fate}", "train.timeout=8")
    job = Job(2, command, "train", "ppo", *settings)
    job.processes[0].join(90)
    assert job.wait(0)[0] == 1
    assert "Rank 0 lost another rank" in job.output() and "Traceback" not in job.output()


def save_to_a_full_disk(settings):
    if os.environ["RANK"] == "1":
        save = torch.save
        torch.save = lambda x, to, **more: save(
            x, "/dev/full" if isinstance(to, str) else to, **more
        )
    return error_of(train, "sft", settings)


@pytest.mark.slow
def test_a_save_that_fails_on_one_rank_fails_on_all(world, tmp_path):
    settings = world.settings("sft", tmp_path / "full", "checkpoint.every=1", *tiny.ALL_SHARDED)
    first, second = on_ranks(2, save_to_a_full_disk, settings)
    assert first == second and "Cannot write" in first
    assert not list((tmp_path / "full/checkpoints").iterdir())

    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/checkpoints").write_text("a file, where a folder should go")
    first, second = on_ranks(
        2, error_of, train, "sft", [*settings, f"output_dir={tmp_path}/blocked"]
    )
    assert first == second and "checkpoints" in first and "Not a directory" in first


def train_in_own_folder(folder, settings):
    own = Path(folder, os.environ["RANK"])
    own.mkdir()
    os.chdir(own)
    return error_of(train, "sft", settings)


@pytest.mark.slow
def test_storage_that_is_not_shared_is_found_at_start_up(world, tmp_path):
    first, second = on_ranks(2, train_in_own_folder, tmp_path, world.settings("sft", "run"))
    assert first == second and "Rank 1 cannot see run" in first


@pytest.mark.slow
def test_a_signal_to_one_rank_makes_all_save_and_stop(world, tmp_path):
    settings = world.settings(
        "sft", tmp_path / "a", "deepspeed=zero3", "train.steps=99999", "resume=auto"
    )
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        before, job = logged_steps(tmp_path / "a"), Job(2, command, "train", "sft", *settings)
        wait_for(lambda before=before: logged_steps(tmp_path / "a") > before, job)
        os.kill(job.processes[1].pid, number)
        assert job.wait() == [128 + number] * 2 and f"Stopped by {number.name}" in job.output()
        assert (tmp_path / f"a/checkpoints/step-{logged_steps(tmp_path / 'a')}").is_dir()
    settings.append(f"train.steps={logged_steps(tmp_path / 'a') + 2}")
    on_ranks(2, train_all, [("sft", [*settings, f"output_dir={tmp_path / x}"]) for x in "ab"])
    assert_same_run(tmp_path / "a", tmp_path / "b")


def train_on_own_rows(world, settings):
    rows = world.rows["sft"][int(os.environ["RANK"]) :: 2]
    return error_of(rlhf.SFTTrainer(rlhf.load_config("sft", settings), train_data=rows).fit)


@pytest.mark.slow
def test_ranks_with_different_data_are_refused(world, tmp_path):
    settings = world.settings("sft", tmp_path, "data.train=null")
    assert all(
        "different training rows" in x for x in on_ranks(2, train_on_own_rows, world, settings)
    )
