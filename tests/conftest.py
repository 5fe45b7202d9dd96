import gc
import logging
import os
import tempfile

# Before anything imports transformers: tests never reach the network or the user's caches.
_scratch = tempfile.TemporaryDirectory()
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HOME=f"{_scratch.name}/hf",
    RLHF_CACHE=f"{_scratch.name}/rlhf",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_CACHE_DIR=f"{_scratch.name}/wandb",
    WANDB_CONFIG_DIR=f"{_scratch.name}/wandb",
    WANDB_DATA_DIR=f"{_scratch.name}/wandb",
    OMP_NUM_THREADS="1",
    # The tests expect a CPU's rounding. The virtual device takes both variables away again.
    CUDA_VISIBLE_DEVICES="",
    HIDES_REAL_GPUS="1",
)

from tests.support.launching import STARTUP

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))
gc.set_threshold(50_000)  # at the default of 700, a tenth of the tests' time goes to collecting

import pytest
from hypothesis import settings

from tests.support import preload, tiny, vision  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if hasattr(os, "SCHED_BATCH"):
    # Every process that a test starts inherits this. Linux then lets a thread finish its turn when
    # another wakes up, which halves the time of gloo's collectives where ranks share cores.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # the test modules, and all that they import


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """Tiny models and data files, shared by all tests. Don't change them."""
    return tiny.World(tmp_path_factory.mktemp("world"))


@pytest.fixture(scope="session")
def gallery(tmp_path_factory):
    return vision.Gallery(tmp_path_factory.mktemp("gallery"))


@pytest.fixture
def notes():
    """What the package logged, a message an entry."""
    messages, logger = [], logging.getLogger("rlhf")
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield messages
    logger.removeHandler(handler)
