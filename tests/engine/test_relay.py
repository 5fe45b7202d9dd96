"""A warning or a fallback on any rank is printed once."""

import logging
import os
from contextlib import ExitStack

import pytest

import rlhf
import rlhf.job
from tests.support.ranks import Job

pytestmark = pytest.mark.slow

log = logging.getLogger("rlhf.somewhere")


def log_on_some_ranks(info):
    rank = int(os.environ["RANK"])
    if info.step == 1:
        log.warning("All ranks see this.")
    if rank > 0:
        log.warning("Two ranks see this.")
    if rank == 2:
        log.info("This model runs padded, which is slower.")
        log.info("Nobody needs this twice.")


def train_with(callback, settings):
    rlhf.SFTTrainer(rlhf.load_config("sft", settings), callbacks=[callback]).fit()


def test_each_message_is_printed_once_and_names_the_ranks_unless_rank_0_is_one(world, tmp_path):
    job = Job(3, train_with, log_on_some_ranks, world.settings("sft", tmp_path))
    job.results()
    assert [x for x in job.output().splitlines() if "this" in x.lower().strip(".").split()] == [
        "Warning: All ranks see this.",
        "Warning: On ranks 1, 2: Two ranks see this.",
        "On rank 2: This model runs padded, which is slower.",
    ]


def crash_after_a_warning():
    with ExitStack() as cleanup:
        rlhf.job.Job(rlhf.load_config("sft", []), cleanup)
        if os.environ["RANK"] == "1":
            log.warning("Last words.")
            raise ZeroDivisionError


def test_a_rank_that_crashes_shows_the_warnings_that_it_could_not_send():
    job = Job(2, crash_after_a_warning)
    assert job.wait() == [0, 1]
    assert "ZeroDivisionError\nBefore this, on rank 1: Last words." in job.output()
