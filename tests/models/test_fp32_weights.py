"""Weights that transformers keeps in fp32 are not rounded in a 16-bit run, or in its export."""

import pytest
import torch

import rlhf
from rlhf.cli import main
from rlhf.models.loading.source import find_model
from tests.support import tiny
from tests.support.families import tiny_model
from tests.support.policies import ROWS
from tests.support.ranks import on_ranks, opened, train

ROUTER, BIAS = (f"model.layers.1.mlp.gate.{x}" for x in ("weight", "e_score_correction_bias"))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Stored in bf16, but for its router, as DeepSeek's and GLM's are."""
    model = tiny_model("glm4_moe", num_hidden_layers=2)
    router = model.model.layers[1].mlp.gate
    weight = router.weight.data
    model.bfloat16()
    router.weight.data, router.e_score_correction_bias = weight, 7 + torch.rand(4) / 100
    return tiny.save_model(tmp_path_factory.mktemp("glm"), model)


def test_they_are_those_that_a_family_lists_or_makes_in_fp32(tmp_path):
    def kept(family, dtype):
        tiny_model(family).config.save_pretrained(tmp_path)
        return find_model("", str(tmp_path), False).fp32_weights(dtype)

    assert kept("afmoe", torch.bfloat16) == {"mlp.expert_bias"}
    assert "input_layernorm.weight" in kept("afmoe", torch.float16)
    assert not kept("llama", torch.bfloat16)


def routers_seen(settings):
    """The router's weight and bias as its code reads them, before and after training."""
    seen = []
    with opened("sft", settings) as (sft, loop):
        policy = sft.policy
        router = policy.model.module.model.layers[1].mlp.gate
        router.register_forward_hook(
            lambda x, *_: seen.append((x.weight.detach().clone(), x.e_score_correction_bias))
        )
        loop.fit()
        policy.infer_tokens(ROWS, type(policy.model).logprobs)
    return seen[0], seen[-1]


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (1, ["deepspeed=zero0", "lora.rank=2"]),
        (1, ["deepspeed=zero2", "model.gradient_checkpointing=true"]),
        pytest.param(2, tiny.ALL_SHARDED, marks=pytest.mark.slow),
    ],
)
def test_the_model_computes_with_their_stored_and_then_their_exported_values(
    world, start, tmp_path, ranks, more
):
    more = [f"model.path={start}", "precision=bf16", "export.dtype=bf16", *more]
    settings = world.settings("sft", tmp_path, *more)
    seen = routers_seen(settings) if ranks == 1 else on_ranks(ranks, routers_seen, settings)[1]
    stored, exported = tiny.weights_of(start), tiny.weights_of(tmp_path / "hf")
    for found, weights in zip(seen, (stored, exported), strict=True):
        torch.testing.assert_close(found, (weights[ROUTER], weights[BIAS]), atol=0, rtol=0)
    assert exported[ROUTER].equal(stored[ROUTER]) == ("lora.rank=2" in more)
    assert exported["lm_head.weight"].dtype == torch.bfloat16


def test_they_survive_a_resume_and_a_conversion(world, start, tmp_path):
    more = [f"model.path={start}", "precision=bf16", "checkpoint.every=1"]
    train("sft", world.settings("sft", tmp_path / "whole", *more))
    more += [f"resume={tmp_path}/whole/checkpoints/step-1"]
    train("sft", world.settings("sft", tmp_path / "resumed", *more))
    whole = tiny.weights_of(tmp_path / "whole/hf")
    torch.testing.assert_close(tiny.weights_of(tmp_path / "resumed/hf"), whole, atol=0, rtol=0)
    (tmp_path / "whole/checkpoints").rename(tmp_path / "elsewhere")
    assert main(["export", str(tmp_path / "whole"), str(tmp_path / "small"), "--dtype=bf16"]) == 0
    small = tiny.weights_of(tmp_path / "small")
    assert {name for name, x in small.items() if x.dtype == torch.float32} == {ROUTER, BIAS}


def test_a_reward_model_without_a_stock_class_keeps_them_too(world, start, tmp_path):
    more = [f"model.path={start}", "export.dtype=bf16", "train.steps=1"]
    train("reward", world.settings("reward", tmp_path, *more))
    assert tiny.weights_of(tmp_path / "hf")[BIAS].equal(tiny.weights_of(start)[BIAS])
    assert len(rlhf.RewardModel.from_pretrained(tmp_path / "hf").score(["w1"], [" w2"])) == 1


def test_a_model_with_its_own_code_keeps_them_and_its_export_runs_none(world, tmp_path):
    names = {"AutoModelForCausalLM": "own.Own"}
    folder = tiny.save_model(tmp_path / "m", tiny.make_model(auto_map=names))
    (folder / "own.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        "class Own(LlamaForCausalLM):\n    _keep_in_fp32_modules_strict = ['model.norm']\n"
    )
    more = [f"model.path={folder}", "model.trust_remote_code=true", "checkpoint.every=2"]
    run = train("sft", world.settings("sft", tmp_path / "run", *more)).output_dir
    (run / "checkpoints").rename(tmp_path / "saved")
    for index, source in enumerate((run, tmp_path / "saved/step-2")):
        assert main(["export", str(source), str(tmp_path / str(index)), "--dtype=bf16"]) == 0
        weights = tiny.weights_of(tmp_path / str(index)).items()
        assert [name for name, x in weights if x.dtype == torch.float32] == ["model.norm.weight"]
