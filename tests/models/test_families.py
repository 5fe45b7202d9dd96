"""A slice of benchmarks/families.py, and what a family that cannot be trained is told."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from rlhf.cli import main
from rlhf.models.install.options import BodyOptions
from rlhf.models.loading.source import find_model
from rlhf.models.policy import Policy
from rlhf.models.tuning.lora import choose_targets
from rlhf.sampler.decoders import CachedDecoder, UncachedDecoder, find_decoding
from rlhf.sampler.interface import run_directly
from rlhf.sampler.paged import why_paging_fails
from tests.support import tiny
from tests.support.families import Family, tiny_model
from tests.support.policies import ROWS, wrap
from tests.support.ranks import error_of, train

CPU = BodyOptions(torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stage"),
    [
        ("qwen3_moe", "lora"),  # stacked experts, and the router's loss
        ("gpt_oss", "lora"),  # transposed experts
        ("mamba", "lora"),  # a state-space model
        ("qwen3_5", "lora"),  # multimodal, with linear attention
        ("rwkv", "grpo"),  # its cache would take in the padding
        ("gpt_oss", "bf16"),  # attention sinks
        ("phi3", "fp32"),  # LongRoPE
    ],
)
def test_a_family_matches_stock_transformers(tmp_path, family, stage):
    adapters_without_gradient = getattr(Family(family, tmp_path), f"check_{stage}")()
    assert not adapters_without_gradient
    if stage == "lora" and family in ("qwen3_moe", "gpt_oss"):
        assert any("experts" in name for name in tiny.weights_of(tmp_path / "lora/adapter"))


@pytest.mark.slow
def test_a_multimodal_checkpoint_trains_its_text_model_and_exports_whole(world, tmp_path):
    start = tiny.save_model(tmp_path / "start", tiny_model("gemma3"))
    published = {  # as transformers 4 names the image encoder
        name.replace("vision_tower.", "vision_tower.vision_model."): x.clone()
        for name, x in tiny.weights_of(start).items()
    }
    save_file(published, start / "model.safetensors", metadata={"format": "pt"})
    (start / "preprocessor_config.json").write_text('{"do_resize": true}')
    more = [f"model.path={start}", f"model.tokenizer={world.model()}", "optimizer.weight_decay=0.5"]
    run = tmp_path / "run"
    train("sft", world.settings("sft", run, *more, "checkpoint.every=2"))
    before, after = tiny.weights_of(start), tiny.weights_of(run / "hf")
    assert before.keys() == after.keys()
    assert all(x.equal(before[name]) == ("language_model" not in name) for name, x in after.items())
    config = json.loads((run / "hf/config.json").read_text())
    assert config["architectures"] == ["Gemma3ForConditionalGeneration"]
    assert main(["export", str(run), str(tmp_path / "later")]) == 0
    torch.testing.assert_close(tiny.weights_of(tmp_path / "later"), after, atol=0, rtol=0)
    assert (tmp_path / "later/preprocessor_config.json").read_text() == '{"do_resize": true}'


def calibrate(folder):
    with torch.no_grad():
        Policy.load(find_model("model.path", str(folder), False), CPU, torch.float32).calibrate()


def test_a_model_that_reads_no_text_is_refused(tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path)
    assert "no vocabulary size" in error_of(calibrate, tmp_path)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    tiny_model("bert-generation").save_pretrained(tmp_path)
    assert "is not causal" in error_of(calibrate, tmp_path)


def test_a_head_that_is_more_than_a_linear_layer_is_refused(world, monkeypatch):
    class Normalized(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x / x.norm(dim=-1, keepdim=True))

    head = Normalized(32, len(tiny.WORDS))
    monkeypatch.setattr(transformers.LlamaForCausalLM, "get_output_embeddings", lambda _: head)
    assert "logits are not a linear layer" in error_of(calibrate, world.model())


def test_a_failure_of_the_models_own_code_is_one_message(world, monkeypatch):
    monkeypatch.setattr(transformers.LlamaModel, "forward", lambda *_, **__: {}["oops"])
    message = error_of(calibrate, world.model())
    assert "llama model is not supported" in message and "KeyError: 'oops'" in message


def logprobs_in(dtype, family, **options):
    model = tiny_model(family).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    policy = Policy(model, replace(CPU, **options))
    with torch.no_grad():
        policy.calibrate()
        return policy.logprobs(ROWS)


@pytest.mark.parametrize(
    "family",
    [
        "nemotron",  # a subclass of LayerNorm
        "dbrx",  # its norms lie in a wrapper, with attention
        "longcat_flash",  # a block's sublayers lie in lists
    ],
)
def test_the_fp32_residual_stream_reaches_unusual_blocks(family):
    found, expected = (logprobs_in(x, family) for x in (torch.bfloat16, torch.float32))
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


def test_a_failure_in_16_bits_names_a_setting_that_helps():
    assert "numerics.fp32_residual=false" in error_of(logprobs_in, torch.bfloat16, "gemma3n_text")
    assert logprobs_in(torch.bfloat16, "gemma3n_text", fp32_residual=False).isfinite().all()


def test_a_lora_target_that_kernels_read_directly_is_refused():
    config = transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)
    model = transformers.MambaForCausalLM(config)
    assert len(choose_targets(model, model.backbone.layers, ["in_proj"])) == 1
    message = error_of(choose_targets, model, model.backbone.layers, ["dt_proj"])
    assert "pass over an adapter on dt_proj" in message


@pytest.mark.parametrize(
    ("family", "decoder"),
    [("git", UncachedDecoder), ("whisper", UncachedDecoder), ("bloom", CachedDecoder)],
)
def test_a_faulty_cache_is_noticed_in_16_bits_too(family, decoder):
    body = wrap(tiny_model(family), dtype=torch.bfloat16).body
    assert find_decoding(body, run_directly).decoder_class is decoder


def test_a_stored_run_keeps_lora_targets_that_a_new_one_is_refused(world, tmp_path, monkeypatch):
    more = ["lora.rank=2", "lora.targets=[o_proj,experts.down_proj]", "checkpoint.every=1"]
    more += ["lora.export=adapter", "resume=auto"]
    settings = world.settings("sft", tmp_path, *more, family="mixtral")
    train("sft", [*settings, "train.steps=1"])
    monkeypatch.setattr("rlhf.models.tuning.lora._is_unsafe_to_adapt", lambda *_: True)
    train("sft", settings)
    assert len(tiny.metrics_of(tmp_path)) == 2


@torch.no_grad()
def test_a_model_that_loops_over_its_layers_is_not_paged():
    policy = wrap(tiny_model("hrm_text"), dtype=torch.bfloat16)
    assert "several times" in why_paging_fails(policy)
