"""`model.quantize=nf4`: 4-bit frozen weights under LoRA."""

import copy
import json

import pytest
import torch
import transformers

import rlhf
from rlhf.config.sections import LoRAConfig, OptimizerConfig
from rlhf.libraries import import_bitsandbytes, import_peft
from rlhf.models.install.options import BodyOptions
from rlhf.models.loading.source import Source, find_model
from rlhf.models.nf4 import QuantizedLinear
from rlhf.models.policy import Policy
from rlhf.models.tuning.parts import Tuning
from rlhf.models.tuning.quantize import quantize
from rlhf.planning import advice
from rlhf.planning.choose import choose
from rlhf.planning.estimate import fits
from rlhf.planning.hardware import Hardware
from rlhf.planning.models import ModelUse
from rlhf.planning.sizes import ModelSize
from rlhf.planning.workload import Workload
from tests.cuda.observing import on_tuned_path
from tests.planning.shapes import config_folder
from tests.support import tiny
from tests.support.policies import ROWS, stock_logprobs
from tests.support.ranks import error_of, opened, train

CPU = torch.device("cpu")
NF4 = ["model.quantize=nf4", "lora.rank=2"]
SCORED = ["reward.fn=tests.support.tiny:sum_of_ids", "optimizer.lr=1e-2"]


def rounded(weight):
    """NF4 by its definition, in fp64: each 64 weights are scaled, and take the nearest level."""
    levels = import_bitsandbytes().functional.get_4bit_type("nf4", device="cpu").double()
    blocks = weight.double().reshape(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    nearest = ((blocks / scales)[..., None] - levels).abs().argmin(-1)
    return (levels[nearest] * scales).view(weight.shape)


def with_rounded_blocks(model):
    model = copy.deepcopy(model).double()
    for name, layer in model.named_modules():
        if isinstance(layer, transformers.pytorch_utils.Conv1D):
            layer.weight.data = rounded(layer.weight.T).T
        elif isinstance(layer, torch.nn.Linear) and name != "lm_head":
            layer.weight.data = rounded(layer.weight)
    return model


def quantized_policy(folder, dtype=torch.float32, targets=(), **options):
    options = BodyOptions(
        CPU, tuning=Tuning(None, LoRAConfig(rank=2, targets=list(targets)), seed=0), **options
    )
    source = find_model("model.path", str(folder), False)
    policy = Policy.load(source, options, dtype)
    quantize(policy.module, source, dtype, CPU)
    for parameter in policy.module.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    with torch.no_grad():
        policy.calibrate()
    return policy


@pytest.mark.parametrize(("family", "target"), [("qwen2", "v_proj"), ("gpt2", "c_attn")])
def test_logprobs_and_gradients_are_those_of_the_rounded_weights(world, family, target):
    policy = quantized_policy(world.model(family), targets=[target], exact="auto")
    assert policy.body.is_packed and not policy.body.backend.is_exact
    reference = with_rounded_blocks(tiny.make_model(family))
    found = policy.logprobs(ROWS)[ROWS.mask]
    expected = stock_logprobs(reference, ROWS).gather(1, ROWS.targets[:, None])[:, 0]
    torch.testing.assert_close(found, expected.float(), atol=2e-5, rtol=0)
    found.sum().backward()
    expected.sum().backward()

    # The first block's gradient has come through all the quantized layers above it.
    name, layer = next(x for x in policy.module.named_modules() if x[0].endswith(target))
    weight = reference.get_submodule(name).weight
    torch.testing.assert_close(layer.weight, weight.detach().float())
    by_weight = weight.grad.T if family == "gpt2" else weight.grad
    by_factor = 2 * by_weight.float() @ layer.lora_A["default"].weight.T
    torch.testing.assert_close(layer.lora_B["default"].weight.grad, by_factor, atol=1e-4, rtol=1e-4)


def test_fp32_attention_reaches_the_quantized_layers(tmp_path):
    model = tiny.with_large_keys()
    folder = tiny.save_model(tmp_path, model.bfloat16())
    expected = stock_logprobs(with_rounded_blocks(model), ROWS).gather(1, ROWS.targets[:, None])
    errors = {}
    for is_on in (False, True):
        policy = quantized_policy(folder, torch.bfloat16, ["c_fc"], fp32_attention=is_on)
        errors[is_on] = (policy.logprobs(ROWS)[ROWS.mask] - expected[:, 0]).abs().mean()
    assert errors[True] < errors[False] / 5


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_gradient_after_a_rollout_equals_one_before_it(world, tmp_path, precision):
    settings = world.settings("grpo", tmp_path, *NF4, f"precision={precision}")
    with opened("grpo", settings) as (trainer, _):
        policy = trainer.actor.policy.model
        trained = [x for x in policy.module.parameters() if x.requires_grad]
        stored = copy.deepcopy(list(policy.module.parameters()))

        def gradient():
            return torch.autograd.grad(policy.logprobs(ROWS)[ROWS.mask].sum(), trained)

        before = gradient()
        trainer.actor.rollout(trainer.data.train.prompts([0, 1, 2]), 1)
        torch.testing.assert_close(gradient(), before, atol=0, rtol=0)
        torch.testing.assert_close(list(policy.module.parameters()), stored, atol=0, rtol=0)
        assert any(x.any() for x in before)


def test_the_layers_take_under_a_third_of_their_bytes_as_the_plan_says(world, tmp_path):
    settings = world.settings("sft", tmp_path, *NF4, "precision=bf16")
    with opened("sft", settings) as (trainer, _):
        module = trainer.policy.model.module
        layers = [x for x in module.modules() if isinstance(x, QuantizedLinear)]
        held = sum(x.nbytes for layer in layers for x in (*layer.parameters(), *layer.buffers()))
        assert len(layers) == 2 * 7
        assert held < sum(2 * x.in_features * x.out_features for x in layers) / 3
        use = ModelUse(
            "policy",
            find_model("", str(world.model()), False),
            "language",
            optimizer=OptimizerConfig(),
        )
        size = ModelSize(use, rlhf.load_config("sft", settings), torch.bfloat16, 16)
        assert size.weight_bytes == sum(x.nbytes for x in module.parameters())


def test_the_plan_suggests_it_and_then_never_shards_weights(tmp_path):
    source = find_model("model.path", str(config_folder(tmp_path, "shallow-1.5b")), False)

    def workload(*settings):
        config = rlhf.load_config("sft", ["model.path=m", "lora.rank=2", *settings])
        uses = [ModelUse("policy", source, "language", optimizer=OptimizerConfig())]
        return Workload.of(config, uses, torch.bfloat16, 8, 128)

    plain, quantized = workload("deepspeed=zero2"), workload("model.quantize=nf4")
    card = Hardware.nominal(8, 3.8)
    assert not fits(plain, card, choose(plain, card))
    assert "model.quantize=nf4" in advice.remedies(plain, card)
    for gib in (3.8, 2.5, 1):
        assert choose(quantized, Hardware.nominal(8, gib)).deepspeed.stage == 2


def test_ppo_resumes_exactly_and_stores_no_frozen_weights(world, tmp_path):
    more = [*NF4, *SCORED, "checkpoint.every=1", "precision=fp16", "deepspeed=zero0"]
    train("ppo", world.settings("ppo", tmp_path / "whole", *more))
    first = tmp_path / "whole/checkpoints/step-1"
    again = world.settings("ppo", tmp_path / "resumed", *more, f"resume={first}")
    assert "model.quantize was nf4" in error_of(train, "ppo", [*again, "model.quantize=null"])
    train("ppo", again)
    for export in ("hf", "adapter", "hf_critic"):
        whole, resumed = (tiny.weights_of(tmp_path / x / export) for x in ("whole", "resumed"))
        torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    shapes = json.loads((first / "policy/blueprint/shapes.json").read_text())
    assert shapes and all(".lora_" in name for name in shapes)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_export_of_two_stages_is_the_model_that_was_trained(world, tmp_path, family):
    def logprobs(model):
        return stock_logprobs(model, ROWS).gather(1, ROWS.targets[:, None])[:, 0].detach()

    load = transformers.AutoModelForCausalLM.from_pretrained
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    start, trained = world.model(family), None
    for run in (tmp_path / "first", tmp_path / "second"):
        more = [*NF4, "optimizer.lr=3e-2", f"model.path={start}"]
        with opened("sft", world.settings("sft", run, *more)) as (sft, loop):
            if trained is not None:
                found = sft.policy.model.logprobs(ROWS)[ROWS.mask]
                torch.testing.assert_close(found, trained, atol=1e-4, rtol=0)
            loop.fit()
            trained = sft.policy.model.logprobs(ROWS)[ROWS.mask].detach()
        start = run / "adapter"
        source = find_model("model.path", str(start), False)
        models = [load(run / "hf"), source.load(source.language_model_class, torch.float32)]
        if family == "llama":
            base = load(world.model(), quantization_config=nf4, device_map="cpu")
            models.append(import_peft().PeftModel.from_pretrained(base, start).train())
        for model in models:
            torch.testing.assert_close(logprobs(model), trained, atol=1e-4, rtol=0)
    again = world.settings("sft", tmp_path / "third", *NF4, f"model.path={run}/hf")
    assert "Start from that run's adapter" in error_of(train, "sft", again)


def test_what_cannot_be_combined_is_refused_before_weights_load(world, tmp_path, monkeypatch):
    def refusal(*more, family="llama"):
        return error_of(
            train, "grpo", world.settings("grpo", tmp_path / "run", *more, family=family)
        )

    def stored_by(method):
        model = tiny.make_model()
        model.config.quantization_config = {"quant_method": method}
        return f"model.path={tiny.save_model(tmp_path / method, model)}"

    monkeypatch.delattr(Source, "load")
    assert "no effect without lora.rank" in refusal("model.quantize=nf4")
    assert "stage 3 can't shard" in refusal(*NF4, "deepspeed=zero3")
    assert "numerics.exact has no kernels" in refusal(*NF4, "numerics.exact=true")
    assert "stacked experts" in refusal(*NF4, family="mixtral")
    assert "quantized already, by gptq" in refusal(*NF4, stored_by("gptq"))
    assert "packed layers of bitsandbytes" in refusal(stored_by("bitsandbytes"))
    monkeypatch.setattr("rlhf.libraries.has_bitsandbytes", lambda: False)
    assert "pip install bitsandbytes" in refusal(*NF4)


@pytest.mark.slow
def test_grpo_keeps_its_fast_paths_on_a_gpu(world, tmp_path):
    more = [*NF4, *SCORED, "precision=bf16", "kl.coef=0.1", "train.batch_size=2"]
    on_tuned_path(1, train, "grpo", world.settings("grpo", tmp_path, *more), samples=True)
    assert all(line["grad_norm"] > 0 for line in tiny.metrics_of(tmp_path))
