from contextlib import ExitStack

import numpy as np
import pytest

import rlhf
from rlhf.chat.encoder import Chat
from rlhf.chat.templates import DIALOGUE
from rlhf.config.rewards import term_configs
from rlhf.job import Job
from rlhf.models.loading.source import find_model
from rlhf.rewards.mixture import MixtureSpec
from rlhf.rewards.scores import RewardInput
from rlhf.rewards.terms import find_terms
from tests.support import tiny

ITEMS = [
    RewardInput(
        "w1", " good good", np.array([3, 3, 0]), {"Answer": " good", "kind": "x"}, "d.jsonl, line 1"
    ),
    RewardInput("w2", " bad", np.array([4]), {"Answer": " bad", "kind": "y"}, "d.jsonl, line 2"),
]


@pytest.fixture
def score():
    """Score ITEMS with a reward from a program, or from settings."""
    with ExitStack() as cleanup:

        def score(reward, *settings, items=ITEMS):
            config = rlhf.load_config("ppo", ["model.path=unused", *settings])
            parts = find_terms(
                "reward", term_configs(config.reward), reward, lambda *x: find_model(*x, False)
            )
            job, chat = Job(config, cleanup), Chat(tiny.byte_tokenizer(DIALOGUE))
            spec = MixtureSpec(job, parts, set(items[0].columns), chat)
            return spec.load(job.make_runtime(spec.models, 64))(items)

        yield score
