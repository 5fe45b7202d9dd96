import gc
import weakref

import pytest
import torch

from tests.support import tiny
from tests.support.allocations import peak_bytes
from tests.support.ranks import on_ranks, opened


def shares_held_after_loading(settings):
    """For each model as from_pretrained returns it, the share of its elements on this rank."""
    from rlhf.models.loading.source import Source

    load, shares = Source.load, []

    def measuring(*args, **kwargs):
        model = load(*args, **kwargs)
        parameters = list(model.parameters())
        shares.append(
            sum(p.numel() + p.ds_tensor.numel() for p in parameters)
            / sum(p.ds_numel for p in parameters)
        )
        return model

    Source.load = measuring
    with opened("ppo", settings) as (ppo, _):
        ppo.step([0, 1], 1)
        models = [
            engine.model.module
            for engine in (ppo.actor.policy, ppo.critic.engine, ppo.actor._reference)
        ]
        return shares, sum(p.numel() for model in models for p in model.parameters())


@pytest.mark.slow
def test_under_zero3_all_four_models_load_sharded_and_stay_so(world, tmp_path):
    more = [*tiny.ALL_SHARDED, f"reward.model={world.model(classifier=True)}", "precision=bf16"]
    assert (
        on_ranks(2, shares_held_after_loading, world.settings("ppo", tmp_path, *more))
        == [([0.5] * 4, 0)] * 2
    )


@pytest.mark.slow
@pytest.mark.parametrize("stage", range(4))
def test_a_finished_run_frees_its_models(world, tmp_path, stage):
    def run():
        settings = world.settings("ppo", tmp_path, f"deepspeed=zero{stage}", "precision=bf16")
        with opened("ppo", settings) as (ppo, _):
            ppo.step([0, 1], 1)
            engines = (ppo.actor.policy, ppo.critic.engine, ppo.actor._reference)
            return [weakref.ref(p) for engine in engines for p in engine.model.module.parameters()]

    weights = run()
    gc.collect()
    gc.collect()  # the first frees only the autograd nodes that hold the weights
    assert not any(weight() is not None for weight in weights)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it counts the CPU's allocations")
def test_an_updates_memory_follows_the_settings_and_not_the_batch(world, tmp_path):
    model = tiny.save_model(tmp_path / "m", tiny.make_model(num_hidden_layers=6))
    rows = [{"prompt": f"w{i}", "response": " w1 w2" * 60} for i in range(20)]
    own = [f"model.path={model}", f"data.train={tiny.write_rows(tmp_path / 'd.jsonl', rows)}"]

    def peak(count, *more):
        settings = world.settings(
            "sft", tmp_path / "r", *own, "train.micro_batch_tokens=250", *more
        )
        with opened("sft", settings) as (sft, _):
            sft.step([0], 1)
            return peak_bytes(lambda: sft.step(list(range(count)), 2))

    small = peak(2)
    assert peak(20) < 1.1 * small and peak(2, "model.gradient_checkpointing=true") < 0.6 * small
