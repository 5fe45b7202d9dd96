"""What runs make of `numerics.fp32_attention`, `numerics.exact` and the sampler correction."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from rlhf.cli import main
from rlhf.models.install import fp32_attention
from rlhf.models.install.layers import has_fp32_result
from tests.support import tiny
from tests.support.ranks import error_of, on_ranks, opened, train

SEVERAL_UPDATES = ["ppo.minibatches=2", "optimizer.lr=1e-2"]


@pytest.fixture(scope="module")
def large_keys(tmp_path_factory):
    model = tiny.save_model(tmp_path_factory.mktemp("large-keys"), tiny.with_large_keys())
    return [f"model.path={model}", "precision=bf16"]


def in_fp32(runtime):
    """The names of the models whose attention is in fp32."""
    return [
        engine.name
        for engine in runtime.engines
        if any(has_fp32_result(x) for x in engine.model.module.modules())
    ]


def test_auto_chooses_for_each_model_and_says_so_once(world, large_keys, tmp_path, notes):
    more = [f"reward.model={world.model(classifier=True)}", "critic.init=policy"]
    with opened("ppo", world.settings("ppo", tmp_path, *large_keys, *more)) as (ppo, _):
        assert in_fp32(ppo.runtime) == ["reference", "policy", "critic"]
        assert ppo.step([0, 1, 2], 1).kl == 0
    assert sum("numerics.fp32_attention=auto keeps it in fp32" in note for note in notes) == 1


def test_it_applies_to_an_encoder_on_request(world, tmp_path):
    more = [f"model.path={tiny.save_encoder(tmp_path / 'bert')}", "precision=bf16"]
    settings = world.settings("reward", tmp_path / "run", *more, "numerics.fp32_attention=true")
    with opened("reward", settings) as (trainer, _):
        assert in_fp32(trainer.runtime) == ["reward"]
        assert trainer.step([0, 1, 2], 1).metrics["grad_norm"] > 0


def with_an_error_on_rank_1_only(settings):
    measure = fp32_attention._rounding_error
    with (
        mock.patch.object(
            fp32_attention, "_rounding_error", lambda *x: measure(*x) * torch.distributed.get_rank()
        ),
        opened("grpo", settings) as (grpo, loop),
    ):
        return in_fp32(grpo.runtime), loop.fit().metrics


@pytest.mark.slow
def test_sharded_ranks_decide_alike_and_train_lora(world, large_keys, tmp_path):
    more = [*large_keys, *tiny.ALL_SHARDED, "lora.rank=4", "model.gradient_checkpointing=true"]
    more += ["reward.fn=tests.support.tiny:sum_of_ids", "kl.coef=0.1"]
    settings = world.settings("grpo", tmp_path, *more)
    for names, metrics in on_ranks(2, with_an_error_on_rank_1_only, settings):
        assert names == ["policy"]
        assert metrics["grad_norm"] > 0 and metrics["precision/sampler_gap_max"] < 0.05


def test_a_resumed_run_keeps_what_auto_chose(world, large_keys, tmp_path):
    def run(*more, error):
        settings = world.settings("sft", tmp_path, *large_keys, "checkpoint.every=1", *more)
        with (
            mock.patch.object(fp32_attention, "_rounding_error", return_value=error),
            opened("sft", [*settings, "resume=auto"]) as (sft, loop),
        ):
            loop.fit()
            return in_fp32(sft.runtime)

    assert run("train.steps=1", error=1) == ["policy"]
    assert run("train.steps=2", error=0) == ["policy"]
    assert run("train.steps=3", "precision=fp16", error=0) == []
    assert run("train.steps=4", "precision=fp16", error=1) == []
    assert run("train.steps=5", "numerics.fp32_attention=true", error=0) == ["policy"]


def test_a_run_of_the_first_release_keeps_its_numerics(tmp_path, monkeypatch, notes):
    old = Path(__file__).parents[1] / "checkpoint/format-1"
    monkeypatch.chdir(shutil.copytree(old, tmp_path / "old"))
    saved = ["--config", "run/checkpoints/step-2/config.yaml", "resume=auto", "precision=bf16"]
    with mock.patch.object(fp32_attention, "_rounding_error", return_value=1):
        assert main(["train", "ppo", *saved]) == 0
    state = json.loads(max(Path("run/checkpoints").glob("step-*/state.json")).read_text())
    assert not state["numerics"]["exact"] and set(state["numerics"]["fp32_attention"].values()) == {
        False
    }
    assert not any("numerics." in note for note in notes)


def test_exact_is_refused_where_nothing_is_sampled(world, tmp_path):
    settings = world.settings("dpo", tmp_path, "numerics.exact=true")
    assert "numerics.exact" in error_of(train, "dpo", settings)


def step_with_shifted_sampler(settings, shifts):
    """A step's metrics and passes for old log-probs, with the sampler's log-probs shifted."""
    with opened("grpo", [*settings, "reward.fn=tests.support.tiny:sum_of_ids"]) as (grpo, _):
        rollout = grpo.actor.rollout(grpo.data.train.prompts(range(6)), 1)
        rollout.logprobs.add_(shifts(rollout))
        grpo.actor.rollout = lambda *_: rollout
        with mock.patch.object(grpo.actor, "logprobs", wraps=grpo.actor.logprobs) as passes:
            return grpo.step(list(range(6)), 1).metrics, passes.call_count


@pytest.mark.parametrize(
    ("more", "passes"),
    [
        (["numerics.exact=false"], 0),
        (["numerics.exact=false", *SEVERAL_UPDATES], 1),
        (["numerics.exact=true"], 0),
        (["numerics.exact=true", *SEVERAL_UPDATES], 0),
    ],
)
def test_the_gap_is_measured_against_the_trainer(world, tmp_path, more, passes):
    def at_first_tokens(rollout):
        return 0.25 * (torch.arange(len(rollout.logprobs)) % 6 == 0)

    settings = world.settings("grpo", tmp_path, *more)
    metrics, found_passes = step_with_shifted_sampler(settings, at_first_tokens)
    assert metrics["precision/sampler_gap_max"] == pytest.approx(0.25, abs=1e-4)
    assert found_passes == passes


@pytest.mark.parametrize(
    ("level", "mode", "weight", "capped"),
    [
        ("token", "truncate", 1.5, 0),
        ("token", "mask", 1.5, 0),
        ("sequence", "truncate", 2, 1),
        ("sequence", "mask", 0, 1),
    ],
)
def test_the_sampler_correction_weighs_the_gradient(world, tmp_path, level, mode, weight, capped):
    def metrics(name, *more):
        def shifts(rollout):
            assert rollout.response_lengths.min() >= 2
            return -torch.tensor(1.5).log()

        settings = world.settings("grpo", tmp_path / name, "rollout.max_new_tokens=2", *more)
        return step_with_shifted_sampler(settings, shifts)[0]

    correction = [f"ppo.importance_level={level}", f"ppo.importance_mode={mode}"]
    corrected = metrics("corrected", "ppo.importance_cap=2", *correction)
    assert corrected["grad_norm"] == pytest.approx(weight * metrics("plain")["grad_norm"], rel=1e-4)
    assert corrected["ppo/capped_fraction"] == capped
