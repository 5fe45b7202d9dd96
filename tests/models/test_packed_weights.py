"""Where our product is not used: oneDNN's for training, and packed weights for sampling."""

import copy

import pytest
import torch

from rlhf.models import packed_weights as packing
from rlhf.models.body import BodyOptions
from rlhf.models.exact import cpu_products
from rlhf.models.policy import Policy
from rlhf.precision import products
from tests.support import tiny
from tests.support.policies import ROWS, stock_logprobs
from tests.support.ranks import train

pytestmark = pytest.mark.skipif(not products.has_onednn(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch, without_cpu_kernels):
    """Tiny layers count as large. Lists whether each of oneDNN's products had a packed weight."""
    seen, multiply = [], products.onednn_linear
    monkeypatch.setattr(products, "SMALLEST_ONEDNN_WEIGHT", 1)
    monkeypatch.setattr(products, "_TILE_ELEMENTS", 64)
    monkeypatch.setattr(products, "prefers_onednn", lambda is_thin: True)
    monkeypatch.setattr(
        products, "onednn_linear", lambda x, w, b: seen.append(w.is_mkldnn) or multiply(x, w, b)
    )
    return seen


def policy_of(model, **options):
    policy = Policy(copy.deepcopy(model), BodyOptions(torch.device("cpu"), **options))
    with torch.no_grad():
        policy.calibrate()
    return policy


@pytest.mark.parametrize("rows", [1, 9, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_match_fp64_in_every_layout(rows, dtype):
    left, right = torch.randn(rows, 24).to(dtype), torch.randn(24, 200).to(dtype)
    for a in (left, left.T.contiguous().T):
        for b in (right, right.T.contiguous().T):
            expected = (a.double() @ b.double()).float()
            torch.testing.assert_close(products.matmul_fp32(a, b), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_gradients_through_onednn_are_the_stock_models(family, calls):
    model = tiny.make_model(family)
    policy, reference = policy_of(model), model.double()
    calls.clear()
    policy.logprobs(ROWS)[ROWS.mask].sum().backward()
    stock_logprobs(reference, ROWS).gather(1, ROWS.targets[:, None]).sum().backward()
    assert calls
    for name, parameter in reference.named_parameters():
        found = policy.module.get_parameter(name).grad
        torch.testing.assert_close(found, parameter.grad.float(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("family", "dtype", "products_of_a_layer"),
    [("qwen2", torch.float32, 4), ("qwen3", torch.bfloat16, 4), ("gpt2", torch.float16, 4)],
)
@torch.no_grad()
def test_packed_weights_give_the_same_logits(family, dtype, products_of_a_layer, exact, calls):
    policy = policy_of(tiny.make_model(family, num_hidden_layers=1).to(dtype), exact=exact)

    def logits():
        return policy.logits(policy.body.hidden(ROWS, ROWS.ends))

    plain = logits()
    with packing.packed_weights(policy, ranks=1):
        logits()  # an exact policy tests the packed products at their first use
        calls.clear()
        packed = logits()
    if exact:
        assert torch.equal(packed, plain)
    else:
        assert sum(calls) == products_of_a_layer + 1
        torch.testing.assert_close(packed, plain, atol=16 * torch.finfo(dtype).eps, rtol=0)
    calls.clear()
    assert torch.equal(logits(), plain) and not any(calls)


@torch.no_grad()
def test_an_exact_policy_leaves_out_packed_products_that_round_differently(monkeypatch):
    policy, multiply = policy_of(tiny.make_model(), exact=True), packing._Joined.multiply
    plain = policy.logits(policy.body.hidden(ROWS, ROWS.ends))
    monkeypatch.setattr(packing._Joined, "multiply", lambda *x: multiply(*x) * (1 + 2**-22))
    monkeypatch.setattr(packing, "_is_exact", packing._is_exact.__wrapped__)
    with packing.packed_weights(policy, ranks=1):
        assert torch.equal(policy.logits(policy.body.hidden(ROWS, ROWS.ends)), plain)


@pytest.mark.parametrize("more", [["lora.rank=2"], tiny.ALL_SHARDED], ids=["lora", "zero3"])
def test_each_rollout_packs_the_updated_weights(world, tmp_path, calls, more):
    own = ["optimizer.lr=1e-2", "reward.fn=tests.support.tiny:sum_of_ids", *more]
    train("grpo", world.settings("grpo", tmp_path, *own))
    assert any(calls)
    gaps = [x["precision/sampler_gap_max"] for x in tiny.metrics_of(tmp_path) if "loss" in x]
    assert len(gaps) == 2 and max(gaps) < 1e-5


def test_no_operand_with_gaps_reaches_onednn(monkeypatch):
    def multiply(x, weight, bias):
        assert weight.is_contiguous() or weight.T.is_contiguous()
        return stock(x, weight, bias)

    stock = products.onednn_linear
    for module in (products, cpu_products):
        monkeypatch.setattr(module, "onednn_linear", multiply)
    monkeypatch.setattr(cpu_products, "_WEIGHT_TILE_ELEMENTS", 64)
    x, by_columns = torch.randn(70, 40), torch.randn(40, 600)
    exact = cpu_products.matmul(x, by_columns.T, None, torch.float32)
    for found in (exact, products.matmul_fp32(x, by_columns)):
        torch.testing.assert_close(found, x @ by_columns, atol=1e-4, rtol=0)
