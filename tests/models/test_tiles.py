"""Blocks that run a tile of tokens at a time, against stock transformers."""

import copy

import pytest
import torch

from rlhf.kernels.sizes import CPU_SIZES
from tests.exact.test_models import PROMPTS, as_rows, complete, logprobs, sampler_of
from tests.models.test_hybrids import TREE, stock_of_targets
from tests.support import tiny
from tests.support.policies import answered, wrap


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(CPU_SIZES, "tile_tokens", 32)  # which is also the models' hidden size


def widest_input(layer):
    seen = []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[-2]))
    return seen


@pytest.mark.parametrize(
    "family", ["llama", "gpt_neox", "gemma2", "mixtral", "qwen3_5_text", "falcon_h1", "gpt_oss"]
)
def test_loss_and_gradients_are_stock(family):
    model = tiny.make_model(family)
    stock = copy.deepcopy(model)
    stock.set_attn_implementation("eager")  # the one with a soft cap
    expected = stock_of_targets(stock, TREE)
    expected.mean().backward()
    largest = max(x.grad.abs().max() for x in stock.parameters())
    policy, arrivals = wrap(model, tiles=True), []
    tokens = widest_input(policy.body.module.layers[-1].input_layernorm)
    for parameter in policy.body.module.layers.parameters():
        parameter.register_hook(lambda _, x=parameter: arrivals.append(x))
    found = logprobs(policy, TREE, 8)
    found.mean().backward()
    assert max(tokens) == 32 and len(arrivals) == len(set(arrivals))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    for name, parameter in policy.module.named_parameters():
        wanted = stock.get_parameter(name).grad
        torch.testing.assert_close(parameter.grad, wanted, atol=1e-5 * largest, rtol=0)
    with torch.no_grad():
        assert torch.equal(logprobs(policy, TREE, 8), found)


def test_the_tiles_gradients_add_up_in_fp32(monkeypatch):
    """Every token adds the same here, so a sum in bf16 would drift by far more than a rounding."""
    model, row = tiny.make_model(num_hidden_layers=1), answered([[7]], [[7] * 200])
    gradients = []
    for size in (1, 1000):
        monkeypatch.setattr(CPU_SIZES, "tile_tokens", size)
        policy = wrap(model, dtype=torch.bfloat16, tiles=True)
        policy.logprobs(row).mean().backward()
        gradients.append(policy.body.module.layers[0].mlp.down_proj.weight.grad.float())
    assert (gradients[0] - gradients[1]).norm() < 2**-6 * gradients[1].norm()


def test_a_block_that_mixes_tokens_by_itself_is_not_tiled(notes):
    model = tiny.make_model()
    for block in model.model.layers:  # it is causal, and leaves the probe's packed rows alike
        block.mlp.register_forward_hook(lambda _, __, x: x * (1 + (8 < x.shape[1] < 15)))
    policy = wrap(model, tiles=True)
    assert policy.body.is_packed and any("a pass in tiles gave other" in x for x in notes)
    tokens = widest_input(policy.body.module.layers[0].mlp)
    logprobs(policy, TREE, 8)
    assert min(tokens) > 32


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_exact_mode_has_no_gap_with_tiles_and_a_prefill_in_chunks(family, monkeypatch):
    monkeypatch.setattr(CPU_SIZES, "prefill_tokens", 24)
    policy = wrap(tiny.make_model(family), 0.7, torch.bfloat16, exact=True, tiles=True)
    tokens = widest_input(policy.body.module.norm)
    rows, sampled = as_rows(complete(sampler_of(policy, rows=5), PROMPTS))
    assert max(tokens) <= 2 * 24 < max(map(len, PROMPTS))
    assert torch.equal(logprobs(policy, rows), sampled)
