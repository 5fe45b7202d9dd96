import pytest
import torch

import rlhf
from rlhf.precision.scaling import GROWTH_INTERVAL, LossScale
from tests.support import tiny
from tests.support.ranks import error_of, on_ranks, opened, train

LAYER = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    model = tiny.make_model()
    model.get_submodule(LAYER).weight.data *= 5e4
    return tiny.save_model(tmp_path_factory.mktemp("overflowing"), model)


def spoil_gradients(engine, when=lambda: True):
    """The backward pass of LAYER gives NaN."""

    def spoil(_, inputs):
        spoiled = inputs[0].clone()
        if spoiled.requires_grad and when():
            spoiled.register_hook(lambda gradient: gradient * torch.nan)
        return (spoiled,)

    engine.model.module.get_submodule(LAYER).register_forward_pre_hook(spoil)


def masters(engine):
    return torch.cat([weight.flatten() for _, weight in engine.saver.weights()])


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["sft", "reward", "ppo"])
def test_the_layer_is_named_and_the_model_trains_in_bf16(world, overflowing, tmp_path, trainer):
    settings = [f"model.path={overflowing}", "train.steps=3", "numerics.max_skipped_steps=2"]
    message = error_of(
        train, trainer, world.settings(trainer, tmp_path / "a", *settings, "precision=fp16")
    )
    assert f"first on rank 0 in the forward pass of {LAYER}." in message
    assert f"{trainer}.jsonl, line " in message and "precision=bf16" in message
    assert not (tmp_path / "a" / "hf").exists()
    result = train(trainer, world.settings(trainer, tmp_path / "b", *settings, "precision=bf16"))
    assert result.metrics["precision/skipped_steps"] == 0 and result.metrics["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["sft", "ppo"])
def test_a_nan_on_one_rank_is_a_clear_error_on_all(world, tmp_path, trainer):
    model = tiny.make_model(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[tiny.BOS] = torch.nan
    rows = [{"prompt": " w1 w2 w3", "response": " w4"}, {"prompt": "<bos>", "response": " w4"}]
    settings = [f"model.path={tiny.save_model(tmp_path / 'm', model)}", *tiny.ALL_SHARDED]
    settings += [f"data.train={tiny.write_rows(tmp_path / 'd.jsonl', rows)}", "data.shuffle=false"]
    settings += ["rollout.max_new_tokens=1"] * (trainer == "ppo")
    first, second = on_ranks(
        2, error_of, train, trainer, world.settings(trainer, tmp_path / "r", *settings)
    )
    assert first == second and "forward pass of model.embed_tokens" in first
    assert (
        "line 2." in first and "line 1" not in first and (trainer == "ppo" or "on rank 1" in first)
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("stage", range(4))
def test_non_finite_gradients_stop_the_run_with_the_weights_intact(
    world, tmp_path, stage, precision
):
    settings = [f"deepspeed=zero{stage}", f"precision={precision}", "train.steps=10"]
    settings += ["train.batch_size=2", "numerics.max_skipped_steps=3", "optimizer.weight_decay=0.1"]
    settings += ["numerics.initial_loss_scale=0.01"] * (precision == "fp16")
    with opened("sft", world.settings("sft", tmp_path, *settings)) as (trainer, loop):
        before = masters(trainer.policy)
        spoil_gradients(trainer.policy)
        message = error_of(loop.fit)
        assert masters(trainer.policy).equal(before)
    assert "3 skipped optimizer steps in a row" in message
    assert "At step 3 the policy" in message and f"backward pass of {LAYER}" in message
    assert [line["precision/skipped_steps"] for line in tiny.metrics_of(tmp_path)] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("stage", range(4))
def test_policy_and_critic_skip_together_and_then_go_on(world, tmp_path, stage):
    settings = world.settings("ppo", tmp_path, f"deepspeed=zero{stage}", "precision=bf16")
    with opened("ppo", settings) as (ppo, _):
        before, spoiled = [masters(ppo.actor.policy), masters(ppo.critic.engine)], [True]
        spoil_gradients(ppo.critic.engine, lambda: spoiled[0])
        ppo.step([0, 1, 2], 1)
        assert masters(ppo.actor.policy).equal(before[0]) and masters(ppo.critic.engine).equal(
            before[1]
        )
        spoiled[0] = False
        ppo.step([0, 1, 2], 2)
        for engine, old in zip((ppo.actor.policy, ppo.critic.engine), before, strict=True):
            assert 0 < (masters(engine) - old).abs().max() < 2e-3


def test_a_skipped_step_blames_the_model_whose_loss_is_not_finite(world, tmp_path, notes):
    """Not the policy's gradient, which a lower loss scale might mend, nor the scaled scores."""
    more = [f"reward.fn={__name__}:large", "reward.scale=first"]
    with opened("ppo", world.settings("ppo", tmp_path, *more)) as (ppo, _):
        spoil_gradients(ppo.actor.policy)
        loss = ppo.critic.loss
        ppo.critic.loss = lambda values, batch: loss(values * torch.nan, batch)
        ppo.step([0, 1, 2], 1)
    assert any("the critic produced non-finite numbers" in note for note in notes)


def large(responses):
    return [1e7 * (row % 2) for row in range(len(responses))]


@pytest.mark.slow
@pytest.mark.parametrize("group", ["zero0", "zero1", "zero2", "zero3", "zero3_offload"])
def test_finding_a_loss_scale_wastes_no_data(world, tmp_path, group):
    def run(name, scale):
        more = ["precision=fp16", f"deepspeed={group}", f"numerics.initial_loss_scale={scale}"]
        return train("sft", world.settings("sft", tmp_path / name, *more, "train.steps=1"))

    searched = run("searched", 2**30)
    assert searched.metrics["precision/retried_steps"] > 3
    assert searched.metrics["precision/skipped_steps"] == 0
    direct = run("direct", searched.metrics["precision/loss_scale"])
    assert direct.metrics["precision/retried_steps"] == 0
    torch.testing.assert_close(
        *(tiny.weights_of(r.export_dir) for r in (searched, direct)), atol=0, rtol=0
    )


def test_a_run_without_any_update_is_no_success(world, overflowing, tmp_path, notes):
    settings = world.settings("sft", tmp_path, f"model.path={overflowing}", "precision=fp16")
    with pytest.raises(rlhf.RLHFError, match="Every optimizer step was skipped"):
        train("sft", settings)
    assert [line["loss"] for line in tiny.metrics_of(tmp_path)] == [None, None]
    assert any("fp16 on a CPU overflows" in note for note in notes) or torch.cuda.is_available()


def test_the_loss_scale_recovers():
    scale = LossScale(16.0)
    scale.lower()
    for _ in range(GROWTH_INTERVAL):
        scale.count_clean_step()
    assert scale.value == 8


@pytest.mark.parametrize("stage", range(4))
def test_small_updates_survive_bf16_and_so_do_the_loaded_weights(world, tmp_path, stage):
    more = [f"deepspeed=zero{stage}", "precision=bf16", "optimizer.lr=3e-6", "train.steps=1"]
    after = tiny.weights_of(train("sft", world.settings("sft", tmp_path, *more)).export_dir)
    before = tiny.weights_of(world.model())
    change = torch.cat([(after[name] - before[name]).abs().flatten() for name in before])
    assert (change > 0).float().mean() > 0.99 and change.max() < 3.2e-6


@pytest.mark.parametrize("stage", range(4))
def test_non_finite_weights_are_neither_saved_nor_exported(world, tmp_path, stage):
    with opened("sft", world.settings("sft", tmp_path, f"deepspeed=zero{stage}")) as (sft, loop):
        with torch.no_grad():
            sft.policy._backend.set_master("model.norm.weight", torch.full((32,), torch.inf))
        step = tmp_path / "checkpoints/step-1"
        assert "non-finite" in error_of(loop._store.save, step, 1, {}, loop._store.state())
        assert "model.norm.weight is not finite" in error_of(loop._store.export, tmp_path, 1, {})
    assert not [*tmp_path.glob("*hf*"), *tmp_path.glob("checkpoints/*")]


def test_a_reference_logprob_of_dpo_that_is_not_finite_is_an_error(world, overflowing, tmp_path):
    settings = world.settings("dpo", tmp_path, f"model.path={overflowing}", "precision=fp16")
    with pytest.raises(rlhf.RLHFError, match="At step 0 the policy produced non-finite numbers"):
        train("dpo", settings)
