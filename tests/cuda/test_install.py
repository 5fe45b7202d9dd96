"""Which modules a GPU backend takes over, and what happens when a kernel can't be used."""

import copy
import sys
from unittest import mock

import pytest
import torch

from rlhf.kernels.sizes import GPU_SIZES
from rlhf.models.install.options import BodyOptions
from rlhf.models.policy import Policy
from rlhf.sampler.paged import why_paging_fails
from tests.cuda.observing import observe
from tests.support import tiny
from tests.support.cuda import counters, stand_ins
from tests.support.policies import ROWS, stock_logprobs
from tests.support.ranks import train

triton_kernels = pytest.importorskip("tests.support.cuda.triton_kernels")

pytestmark = pytest.mark.slow

GPU = torch.device("cuda", 0)
ALWAYS = {"_attention", "_attention_gradients", "_summarize", "_logit_gradient", "_sample"}
NORM, GATE, ROTARY = {"RMS norm"}, {"gate"}, {"rotary embedding"}
_SIZES = {"intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "llama": ({}, NORM | GATE | ROTARY),
    "gemma2": ({}, NORM | GATE | ROTARY),  # GELU
    "phi3": (_SIZES | {"partial_rotary_factor": 0.5}, NORM | GATE | ROTARY),  # joint layers
    "mixtral": ({}, NORM | GATE | ROTARY),  # experts
    "gpt_neox": ({}, ROTARY),
    "cohere": ({}, GATE),  # it pairs a head's neighbouring components
    "qwen2": ({"hidden_act": "gelu"}, NORM | ROTARY),  # GELU's other form
    "gpt2": ({}, set()),
}


def kernels_of(model, **options):
    """Check a pass and its gradients against the stock model in fp64, and then draw tokens."""
    policy = Policy(copy.deepcopy(model).to(GPU), BodyOptions(GPU, **options), 0.7)
    with torch.no_grad():
        policy.calibrate()
    reference = copy.deepcopy(model).double()
    reference.set_attn_implementation("eager")
    reference.set_experts_implementation("eager")
    counters.reset()
    expected = stock_logprobs(reference, ROWS, 0.7).gather(1, ROWS.targets[:, None])[:, 0]
    assert not counters.triton_calls  # another model of the class is as it was

    found, weights = policy.logprobs(ROWS)[ROWS.mask], torch.linspace(-1, 2, len(expected))
    torch.testing.assert_close(found.cpu(), expected.float(), atol=2e-5, rtol=0)
    (found * weights.cuda()).sum().backward()
    (expected * weights).sum().backward()
    for name, parameter in reference.named_parameters():
        gradient = policy.module.get_parameter(name).grad.cpu()
        torch.testing.assert_close(gradient, parameter.grad.float(), atol=2e-4, rtol=1e-3)

    logits, uniforms = torch.tensor([[0.3, 0.1, 0.6]]).log().cuda(), torch.tensor([0.35]).cuda()
    drawn = policy.body.backend.sample(logits, uniforms, None, 0.8)
    assert drawn.stacked().tolist() == [[2, pytest.approx(-0.405465), 2]]
    return {*counters.triton_calls, *policy.installed.formulas}


def _families():
    return {
        family: kernels_of(
            tiny.make_model(family, num_hidden_layers=1, **changes), gradient_checkpointing=True
        )
        for family, (changes, _) in FAMILIES.items()
    }


def test_a_module_is_fused_only_if_it_computes_the_kernels_formula():
    found = observe(1, _families).result
    assert found == {family: kernels | ALWAYS for family, (_, kernels) in FAMILIES.items()}


def _with_real_kernels():
    triton_kernels.use_real_kernels()
    model = tiny.make_model(num_hidden_layers=1)
    return kernels_of(model), kernels_of(model, fast_paths=False)


def test_the_real_kernels_serve_a_model_unless_fast_paths_are_off():
    seen = observe(1, _with_real_kernels)
    assert seen.result == (ALWAYS | NORM | GATE | ROTARY, set()) and not seen.fallbacks


def _with_faulty_kernels():
    def spoil(name, result):
        right = stand_ins.STAND_INS[name]

        def wrong(*args, **options):
            right(*args, **options)
            args[result].mul_(1.001)

        stand_ins.STAND_INS[name] = wrong

    spoil("_logit_gradient", 6)
    stand_ins.STAND_INS["_sample"] = mock.Mock(side_effect=RuntimeError("no C compiler"))
    return kernels_of(tiny.make_model())


def test_a_faulty_kernel_is_not_used_and_one_warning_says_so():
    seen = observe(1, _with_faulty_kernels)
    assert seen.result == NORM | GATE | ROTARY | {"_attention", "_attention_gradients"}
    wrong, broken = seen.fallbacks
    assert "without Triton log-probs" in wrong and "its error is 33 times" in wrong
    assert "without Triton sampling" in broken and "no C compiler" in broken


def _dtypes_of_norms():
    """In the second model, a block's norm also feeds the residual stream."""
    found = []
    for feeds_the_stream in (False, True):
        model = tiny.make_model(num_hidden_layers=1).to(GPU, torch.bfloat16)
        block = model.model.layers[0]
        if feeds_the_stream:
            block.forward = lambda x, block=block, **_: x + block.input_layernorm(x)
        with torch.no_grad():
            Policy(model, BodyOptions(GPU, fp32_attention=False)).calibrate()
        x = torch.ones((1, 2, model.config.hidden_size), device=GPU)
        found.append([block.input_layernorm(x).dtype, model.model.norm(x).dtype])
    return found


def test_a_norm_gives_16_bits_only_where_its_result_would_be_rounded_anyway():
    found = observe(1, _dtypes_of_norms).result
    assert found == [[torch.bfloat16, torch.float32], [torch.float32, torch.float32]]


def _decoding(is_faulty):
    right = stand_ins.STAND_INS["_decode"]

    def forgets_to_store(q, k, v, keys, *args, **options):
        right(q, k, v, keys.clone(), *args, **options)

    stand_ins.STAND_INS["_decode"] = forgets_to_store if is_faulty else right
    policy = Policy(
        tiny.make_model().to(GPU, torch.float16), BodyOptions(GPU, fp32_attention=False)
    )
    with torch.no_grad():
        policy.calibrate()
    assert why_paging_fails(policy) is None
    counters.reset()
    why_paging_fails(policy)
    return counters.triton_calls["_decode"], counters.flash_calls


def test_a_faulty_decoding_kernel_leaves_training_its_flash_attention():
    """There are two layers. The prefill pass and the whole pass always take flash attention."""
    sound, faulty = (observe(1, _decoding, is_faulty) for is_faulty in (False, True))
    assert sound.result == (2, 4) and not sound.fallbacks
    assert faulty.result == (0, 4) and "without Triton decoding" in faulty.fallbacks[0]


def _without_triton():
    sys.modules.pop("rlhf.kernels.cuda.decoding", None)
    with mock.patch.dict(sys.modules, triton=None):
        return kernels_of(tiny.make_model(num_hidden_layers=1))


def test_without_triton_the_model_runs_on_torchs_kernels():
    seen = observe(1, _without_triton)
    assert seen.result == NORM | GATE | ROTARY
    assert len(seen.fallbacks) == 1 and "Triton" in seen.fallbacks[0]


def _train_on(capability, compile_after, settings):
    torch.cuda.get_device_capability = lambda *_: capability
    GPU_SIZES.compile_after = compile_after
    return train("ppo", settings).metrics["precision/sampler_gap"]


def test_a_t4_trains_with_graphs_and_one_line_says_what_it_lacks(world, tmp_path):
    settings = world.settings("ppo", tmp_path, "precision=fp16")
    seen = observe(1, _train_on, (7, 5), 1e30, settings)
    assert seen.result < 0.01 and seen.counters.replays > seen.counters.captures
    assert not seen.counters.flash_calls and not seen.counters.triton_calls
    [fallback] = seen.fallbacks
    assert "flash attention, Triton decoding" in fallback and "below 8.0" in fallback


def test_a_run_names_its_kernels_and_captures_its_graphs_again_once_it_compiles(world, tmp_path):
    def run(name, compile_after):
        settings = world.settings("ppo", tmp_path / name, "precision=bf16", "train.steps=3")
        seen = observe(1, _train_on, (9, 0), compile_after, settings)
        assert seen.result < 0.05 and not seen.fallbacks
        return seen

    eager, compiled = run("eager", 1e30), run("compiled", 1)
    assert compiled.counters.compilations > eager.counters.compilations
    assert compiled.counters.captures > eager.counters.captures
    [line] = [note for note in eager.notes if "Kernels:" in note]
    assert "over NCCL, in bf16" in line and "flash attention, Triton decoding" in line


def _description_with_fp32_attention():
    policy = Policy(
        tiny.make_model().to(GPU, torch.bfloat16), BodyOptions(GPU, fp32_attention=True)
    )
    with torch.no_grad():
        policy.calibrate()
    return policy.body.installed.describe()


def test_flash_attention_is_not_named_where_attention_is_in_fp32():
    description = observe(1, _description_with_fp32_attention).result
    assert "Triton attention, Triton decoding" in description and "flash" not in description
