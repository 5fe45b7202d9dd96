"""Which modules get fused kernels, and what happens when a kernel can't be used."""

import copy
import sys
from unittest import mock

import pytest
import torch

from rlhf.models.body import BodyOptions
from rlhf.models.fused import usable
from rlhf.models.policy import Policy
from rlhf.sampler.paged import why_paging_fails
from rlhf.sampler.params import SamplingParams
from tests.cuda.observing import observe
from tests.support import tiny
from tests.support.cuda import counters, fused_kernels
from tests.support.policies import ROWS, stock_logprobs

triton_kernels = pytest.importorskip("tests.support.cuda.triton_kernels")

pytestmark = pytest.mark.slow

GPU = torch.device("cuda", 0)
HEAD = {"_summarize", "_logit_gradient", "_sample"}
GATE, ROTARY = {"_gate", "_gate_backward"}, {"_rotate"}
NORM = {"_rms_norm", "_rms_norm_backward"}
_SIZES = {"intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "llama": ({}, NORM | GATE | ROTARY),
    "gemma2": ({}, GATE | ROTARY),  # GELU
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
    drawn = SamplingParams([], str, top_p=0.8).draw(logits, uniforms, policy.logit_kernels)
    assert drawn.stacked().tolist() == [[2, pytest.approx(-0.405465), 2]]
    return set(counters.triton_calls)


def _families():
    return {
        family: kernels_of(
            tiny.make_model(family, num_hidden_layers=1, **changes), gradient_checkpointing=True
        )
        for family, (changes, _) in FAMILIES.items()
    }


def test_a_module_is_fused_only_if_it_computes_the_kernels_formula():
    found = observe(1, _families).result
    assert found == {family: kernels | HEAD for family, (_, kernels) in FAMILIES.items()}


def _with_real_kernels():
    triton_kernels.use_real_fused_kernels()
    model = tiny.make_model(num_hidden_layers=1)
    return kernels_of(model), kernels_of(model, fast_paths=False)


def test_the_real_kernels_serve_a_model_unless_fast_paths_are_off():
    seen = observe(1, _with_real_kernels)
    assert seen.result == (HEAD | NORM | GATE | ROTARY, set()) and not seen.fallbacks


def _with_faulty_kernels():
    def spoil(name, result):
        right = fused_kernels.STAND_INS[name]

        def wrong(*args, **options):
            right(*args, **options)
            args[result].mul_(1.001)

        fused_kernels.STAND_INS[name] = wrong

    results = {"_rms_norm": 2, "_gate_backward": 3, "_rotate": 3, "_logit_gradient": 6}
    for name, result in results.items():
        spoil(name, result)
    fused_kernels.STAND_INS["_sample"] = mock.Mock(side_effect=RuntimeError("no C compiler"))
    kernels_of(tiny.make_model())


def test_a_faulty_kernel_is_not_used_and_one_note_says_so():
    notes = observe(1, _with_faulty_kernels).fallbacks
    names = [
        "RMS norm",
        "the rotary embedding",
        "the MLP's gate",
        "the head's log-probs",
        "sampling",
    ]
    assert [note.split(" step by")[0] for note in notes] == [f"rlhf computes {x}" for x in names]
    assert "relative error of 0.001" in notes[1] and "no C compiler" in notes[-1]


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
    right = fused_kernels.STAND_INS["_decode"]

    def forgets_to_store(q, k, v, keys, *args, **options):
        right(q, k, v, keys.clone(), *args, **options)

    fused_kernels.STAND_INS["_decode"] = forgets_to_store if is_faulty else right
    policy = Policy(
        tiny.make_model().to(GPU, torch.float16), BodyOptions(GPU, fp32_attention=False)
    )
    with torch.no_grad():
        policy.calibrate()
    assert why_paging_fails(policy) is None
    counters.reset()
    why_paging_fails(policy)
    return counters.triton_calls["_decode"], counters.flash_calls


def test_a_decode_step_has_our_attention_kernel_or_else_flash_attention():
    """There are two layers. The prefill pass and the whole pass always take flash attention."""
    sound, faulty = (observe(1, _decoding, is_faulty) for is_faulty in (False, True))
    assert sound.result == (2, 4) and not sound.fallbacks
    assert faulty.result == (0, 6) and "attention over the cache" in faulty.fallbacks[0]


def _without_triton():
    for name in ("rows", *usable._NEED_TRITON):
        sys.modules.pop(f"rlhf.models.fused.{name}", None)
    with mock.patch.dict(sys.modules, triton=None):
        return kernels_of(tiny.make_model(num_hidden_layers=1))


def test_without_triton_the_model_runs_as_it_is():
    seen = observe(1, _without_triton)
    assert seen.result == set() and len(seen.fallbacks) == 1 and "Triton" in seen.fallbacks[0]


def _first_used_in_a_capture():
    check = mock.Mock()
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        assert not usable.passes("it", check, GPU) and not check.called
        assert usable.passes("it", check, torch.device("meta"))
    assert usable.passes("it", check, GPU) and usable.passes("it", check, GPU)
    return check.call_count


def test_a_check_runs_once_and_never_in_a_capture():
    assert observe(1, _first_used_in_a_capture).result == 1
