"""A LoRA adapter in place of a model."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import rlhf
from rlhf.cli import main
from rlhf.models.loading.source import Source, find_model
from tests.support import tiny
from tests.support.families import tiny_model
from tests.support.ranks import error_of, train

IDS = torch.tensor([[5, 6, 7, 3, 9]])
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def save_adapter(folder, base, cls=transformers.AutoModelForCausalLM, grow=0, **settings):
    """As peft saves one, with random weights. Returns the adapted model."""
    model = cls.from_pretrained(base)
    if grow:
        model.resize_token_embeddings(len(tiny.WORDS) + grow, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **settings)).eval()
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def load(folder):
    source = find_model("model.path", str(folder), False)
    return source.load(source.language_model_class, torch.float32)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn"], "use_rslora": True}),
        ("llama", {"target_modules": "all-linear", "rank_pattern": {"q_proj": 3}}),
        ("llama", ATTENTION | {"use_dora": True}),
        ("llama", ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]}),  # it is tied
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", ATTENTION | {"init_lora_weights": "mica"}),
        ("llama", ATTENTION | {"init_lora_weights": "nora"}),
        ("llama", ATTENTION | {"velora_config": peft.VeloraConfig()}),
        ("llama", ATTENTION | {"monteclora_config": peft.MontecloraConfig()}),
        ("llama", ATTENTION | {"use_bdlora": peft.BdLoraConfig(["q_proj"], ["v_proj"], 2)}),
        ("llama", ATTENTION | {"grow": 3}),
        ("llama", ATTENTION | {"grow": 2, "trainable_token_indices": [3, 64, 65]}),
        ("gpt_neox", {"target_modules": ["dense"], "bias": "all"}),
        ("mixtral", {"target_modules": "all-linear"}),
    ],
)
def test_someone_elses_adapter_gives_pefts_logits(world, tmp_path, family, settings):
    adapted = save_adapter(tmp_path, world.model(family), **settings)
    torch.testing.assert_close(load(tmp_path)(IDS).logits, adapted(IDS).logits, atol=2e-5, rtol=0)


def test_an_adapter_of_the_text_only_class_loads_on_the_whole_checkpoint(tmp_path):
    base = tiny.save_model(tmp_path / "base", tiny_model("qwen3_5"))
    adapted = save_adapter(tmp_path / "adapter", base, **ATTENTION)
    whole = load(tmp_path / "adapter")
    assert type(whole).__name__ == "Qwen3_5ForConditionalGeneration"
    torch.testing.assert_close(whole(IDS).logits, adapted(IDS).logits, atol=2e-5, rtol=0)


@pytest.mark.slow
def test_a_second_stage_exports_one_adapter_for_the_original_base(world, tmp_path, capsys):
    first = save_adapter(tmp_path / "first", world.model(), **ATTENTION, lora_alpha=5)
    more = [f"model.path={tmp_path / 'first'}", "lora.rank=3", "lora.targets=[v_proj,up_proj]"]
    run = tmp_path / "run"
    train("dpo", world.settings("dpo", run, *more, "optimizer.lr=1e-2", "checkpoint.every=2"))
    assert tiny.metrics_of(run)[0]["margin"] == 0  # the first adapter is part of the reference
    merged = transformers.AutoModelForCausalLM.from_pretrained(run / "hf")
    assert main(["export", str(run), str(tmp_path / "later"), "--adapter"]) == 0
    for adapter in (run / "adapter", tmp_path / "later"):
        joined = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
        torch.testing.assert_close(joined(IDS).logits, merged(IDS).logits, atol=2e-5, rtol=0)
    assert (merged(IDS).logits - first(IDS).logits).abs().max() > 0.01
    torch.testing.assert_close(
        *(x.model.layers[0].self_attn.q_proj.weight for x in (merged, first.merge_and_unload()))
    )

    def generate(model):
        out = tmp_path / f"{model}.jsonl"
        arguments = [
            "--data",
            str(world.data["ppo"]),
            "--out",
            str(out),
            "rollout.max_new_tokens=4",
        ]
        assert main(["generate", str(run / model), *arguments]) == 0, capsys.readouterr().err
        return [row["response"] for row in tiny.read_rows(out)]

    assert generate("adapter") == generate("hf")


@pytest.mark.slow
def test_a_reward_models_adapter_scores_as_its_merged_model(world, tmp_path):
    more = ["lora.rank=2", "normalizer.kind=running", "optimizer.lr=1e-2"]
    train("cost", world.settings("cost", tmp_path, *more))
    adapter, merged = (
        rlhf.RewardModel.from_pretrained(tmp_path / name).score(["w1", "w2"], [" good", " w3 bad"])
        for name in ("adapter", "hf")
    )
    assert adapter == pytest.approx(merged, abs=1e-5)


def test_someone_elses_classifier_adapter_gives_pefts_scores(world, tmp_path):
    cls = transformers.AutoModelForSequenceClassification
    adapted = save_adapter(tmp_path, world.model(), cls, task_type="SEQ_CLS", **ATTENTION)
    source = find_model("reward.model", str(tmp_path), False)
    assert source.is_classifier
    torch.testing.assert_close(source.load(cls, torch.float32)(IDS).logits, adapted(IDS).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "/moved/away"}, "its base cannot be read"),
        ({"target_modules": ["q_proj"]}, "has no place for"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "also needs"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"kasa_config": {"beta": 1e-4}}, "its kasa_config"),
        ({"use_a_later_variant": True}, "its use_a_later_variant"),
        ({"r": 5}, "cannot read its adapter"),
    ],
)
@pytest.mark.filterwarnings("ignore:Unexpected keyword")
def test_an_adapter_that_cannot_be_read_is_refused(world, tmp_path, change, message):
    save_adapter(tmp_path, world.model(), **ATTENTION)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert message in error_of(load, tmp_path)


def test_adapters_that_cannot_be_joined_are_refused_at_the_start(world, tmp_path):
    save_adapter(tmp_path / "first", world.model(), **ATTENTION, use_dora=True)
    more = [f"model.path={tmp_path / 'first'}", "lora.rank=2"]
    assert "lora.export=merged" in error_of(
        train, "sft", world.settings("sft", tmp_path / "r", *more)
    )


def test_a_runs_adapter_is_refused_on_other_weights(world, tmp_path):
    base = shutil.copytree(world.model(), tmp_path / "base")
    more = [f"model.path={base}", "lora.rank=2", "lora.export=adapter", "train.steps=1"]
    train("sft", world.settings("sft", tmp_path / "run", *more))
    load(tmp_path / "run/adapter")
    tiny.save_model(base, tiny.make_model(seed=1))
    assert "was trained on other weights" in error_of(load, tmp_path / "run/adapter")


def save_adapter_on_4_bits(world, folder):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        world.model(), quantization_config=nf4, device_map="cpu"
    )
    return save_adapter(folder / "lora", tiny.save_model(folder / "nf4", model), **ATTENTION)


def test_an_adapter_is_merged_into_a_base_that_is_stored_in_4_bits(world, tmp_path):
    adapted = save_adapter_on_4_bits(world, tmp_path)
    found = load(tmp_path / "lora")(IDS).logits
    torch.testing.assert_close(found, adapted.train()(IDS).logits, atol=1e-4, rtol=0)


def test_a_base_that_stays_packed_takes_no_adapter(world, tmp_path, monkeypatch):
    """bitsandbytes' layers stand in for those of a library that is not installed."""
    save_adapter_on_4_bits(world, tmp_path)
    monkeypatch.setattr(Source, "quantization", "gptq")
    assert "can't be merged into its base" in error_of(load, tmp_path / "lora")
    settings = world.settings("sft", tmp_path / "run", f"model.path={tmp_path}/nf4", "lora.rank=2")
    assert "packed layers of gptq" in error_of(train, "sft", settings)


def test_a_model_in_fp8_is_dequantized_also_beside_a_gpu(tmp_path, monkeypatch):
    method = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    model, weights, expected = tiny.make_model(quantization_config=method), {}, {}
    for name, x in model.model.named_parameters("model"):
        weights[name] = expected[name] = x.detach()
        if name.endswith("proj.weight"):
            weights[name] = (8 * x.detach()).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in x.shape], 1 / 8)
            expected[name] = weights[name].float() / 8
    model.config.save_pretrained(tmp_path)
    weights["mtp.fc.weight"] = torch.ones(16, 16).to(torch.float8_e4m3fn)
    save_file(weights, tmp_path / "model.safetensors")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    loaded = load(tmp_path)
    torch.testing.assert_close(dict(loaded.named_parameters()), expected, atol=0, rtol=0)
    assert not hasattr(loaded, "prediction_layers")
