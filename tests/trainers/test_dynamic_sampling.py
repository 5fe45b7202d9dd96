"""`grpo.drop_flat_groups`."""

import itertools

import pytest
import torch

import rlhf
from rlhf.trainers.rl.grpo import GRPO
from tests.support import tiny
from tests.support.ranks import error_of

ROWS = [{"prompt": f"w{number}", "is_flat": number % 2 == 0} for number in range(40)]


def alternating(is_flat):
    return [{True: 0.0, False: float(i % 2), None: None}[x] for i, x in enumerate(is_flat)]


def fit(world, folder, *more, rows=ROWS):
    own = ["grpo.drop_flat_groups=true", "data.shuffle=false", *more]
    settings = world.settings("grpo", folder, *own)
    settings = [x for x in settings if not x.startswith(("reward.fn", "data.train"))]
    rlhf.GRPOTrainer(rlhf.load_config("grpo", settings), alternating, train_data=rows).fit()
    return tiny.metrics_of(folder)


@pytest.fixture
def trained(monkeypatch):
    """The episodes of each step that were trained on, and their scores."""
    seen, train_on_rollout = [], GRPO.train_on_rollout

    def noting(trainer, rollout, scores, *rest):
        seen.append((rollout.episodes, scores["reward"].tolist()))
        return train_on_rollout(trainer, rollout, scores, *rest)

    monkeypatch.setattr(GRPO, "train_on_rollout", noting)
    return seen


def test_the_batch_is_filled_with_groups_that_differ(world, tmp_path, trained):
    steps = fit(world, tmp_path, "grpo.max_rollouts=8")
    samples = tiny.read_rows(tmp_path / "samples.jsonl")
    by_step = itertools.groupby(samples, key=lambda x: x["step"])
    for (episodes, scores), step, (_, logged) in zip(trained, steps, by_step, strict=True):
        assert scores == [0, 1] * 6 and len({x.group for x in episodes}) == 6
        assert not any(x.columns["is_flat"] for x in episodes)
        logged = list(logged)
        flat = [x for x in logged if x.get("extra") == {"dropped": "flat group"}]
        assert all(int(x["prompt"][1:]) % 2 == 0 for x in flat)
        assert step["grpo/dropped_groups"] == len(flat) / 2 >= 3 and step["grpo/rollouts"] > 1
        assert step["reward/mean"] == pytest.approx(sum(x["reward"] for x in logged) / len(logged))


def test_the_limit_ends_the_search(world, tmp_path, trained, notes):
    rows = [row | {"is_flat": True} for row in ROWS]
    steps = fit(world, tmp_path, "grpo.max_rollouts=3", rows=rows)
    assert [x["grpo/rollouts"] for x in steps] == [3, 3]
    assert [len(episodes) for episodes, _ in trained] == [12, 12]
    assert sum("grpo.max_rollouts" in note for note in notes) == 1


def test_flat_groups_serve_if_the_first_rollout_has_no_score(world, tmp_path, trained):
    rows = [row | {"is_flat": None if index < 6 else True} for index, row in enumerate(ROWS)]
    fit(world, tmp_path, "grpo.max_rollouts=3", "train.steps=1", rows=rows)
    assert [scores for _, scores in trained] == [[0] * 12]


def test_a_resumed_run_is_the_same(world, tmp_path):
    whole = fit(world, tmp_path / "whole", "checkpoint.every=1")
    resume = f"resume={tmp_path}/whole/checkpoints/step-1"
    assert fit(world, tmp_path / "resumed", "checkpoint.every=1", resume) == whole[1:]
    weights = [tiny.weights_of(tmp_path / run / "hf") for run in ("whole", "resumed")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_its_limit_alone_is_refused():
    message = error_of(rlhf.load_config, "grpo", ["grpo.max_rollouts=2"])
    assert "no effect without grpo.drop_flat_groups" in message
