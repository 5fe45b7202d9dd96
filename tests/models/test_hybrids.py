"""Recurrent layers and attention sinks, packed and paged, against stock transformers."""

import copy
import random
from unittest import mock

import pytest
import torch

from rlhf.models.install import recurrent
from rlhf.sampler.paged import why_paging_fails
from rlhf.sampler.params import SamplingParams
from tests.exact.test_models import DTYPES, PROMPTS, as_rows, complete, logprobs, sampler_of
from tests.rollout.test_samplers import SAMPLERS, sample
from tests.support import tiny
from tests.support.policies import answered, stock_logprobs, wrap
from tests.support.ranks import on_ranks, train, train_all
from tests.support.threads import threads

LONG = PROMPTS[0]
# Forks inside a chunk and at its end, a fork of a fork, a repeat, and rows shorter than a kernel.
TREE = answered(
    [LONG[:70], LONG[:70], LONG[:70], LONG[:32], LONG[:1], [12], [12], LONG[40:45]],
    [[9, 8, 7], [9, 8, 6, 5], [4], [3] * 40, [7, 7], [6], [6], [9, 9]],
)


def stock_of_targets(model, rows, temperature=1.0):
    return stock_logprobs(model, rows, temperature).gather(1, rows.targets[:, None])[:, 0]


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_loss_and_gradients_are_stock_whatever_the_packing(family):
    model = tiny.make_model(family)
    stock = copy.deepcopy(model)
    expected = stock_of_targets(stock, TREE)
    expected.mean().backward()
    largest = max(x.grad.abs().max() for x in stock.parameters())
    for size, options in [(8, {}), (3, {"gradient_checkpointing": True})]:
        policy = wrap(model, **options)
        assert policy.body.is_packed
        found = logprobs(policy, TREE, size)
        found.mean().backward()
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
        for name, parameter in policy.module.named_parameters():
            wanted = stock.get_parameter(name).grad
            torch.testing.assert_close(parameter.grad, wanted, atol=1e-5 * largest, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "bamba", "gpt_oss"])
def test_a_shared_prompt_is_computed_once(family):
    policy, computed = wrap(tiny.make_model(family)), []
    embedding = policy.module.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].numel()))
    policy.logprobs(answered([LONG] * 8, [[row + 5] * 4 for row in range(8)]))
    assert computed == [len(LONG) + 32]
    complete(sampler_of(policy), [LONG] * 8, tokens=1)
    assert computed[1:] == [len(LONG)]


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_greedy_output_is_that_of_generate(family):
    model, prompts = tiny.make_model(family), [LONG[:37], *PROMPTS[2:], LONG[:37], LONG[:21]]
    options = {"do_sample": False, "max_new_tokens": 7, "pad_token_id": 0}
    expected = [model.generate(torch.tensor([x]), **options)[0, len(x) :] for x in prompts]
    policy, params = wrap(model), SamplingParams([tiny.EOS], str, top_k=1)
    assert why_paging_fails(policy) is None
    for name, make in SAMPLERS.items():
        responses = sample(make(policy, params), prompts, 7)
        assert [x.ids for x in responses] == [x.tolist() for x in expected], name


@pytest.mark.parametrize("name", ["paged", "few rows", "small cache", "as with graphs"])
def test_no_state_reaches_another_row_over_several_turns(name):
    """Later turns continue a row, or go back into it, while slots are reused and preempted."""
    policy, chance = wrap(tiny.make_model("qwen3_5_text")), random.Random(0)
    sampler = SAMPLERS[name](policy, SamplingParams(list(range(5, 15)), str))
    prompts = [LONG[: chance.choice([1, 9, 9, 16, 22])] for _ in range(9)]
    for _ in range(4):
        rows, sampled = as_rows(complete(sampler, prompts, 7, may_continue=True))
        torch.testing.assert_close(logprobs(policy, rows), sampled, atol=1e-4, rtol=0)
        prompts = [
            ids[: chance.choice([None, None, -1, -3, 5])] + LONG[: chance.randint(1, 6)]
            for ids in rows.tolist()
        ]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_the_exact_mode_has_no_gap(family, dtype):
    policy = wrap(tiny.make_model(family), 0.7, DTYPES[dtype], exact=True)
    rows, sampled = as_rows(complete(sampler_of(policy, rows=5), PROMPTS))
    assert torch.equal(logprobs(policy, rows), sampled)
    with torch.no_grad(), threads(2):
        assert torch.equal(logprobs(policy, rows, size=3), sampled)
    if dtype == "fp32":
        expected = stock_of_targets(tiny.make_model(family), rows, 0.7)
        torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)


def test_a_recurrence_that_is_not_replaced_keeps_the_model_padded():
    """Even if it forgets so fast that what leaks is below any tolerance."""
    model = tiny.make_model("qwen3_5_text")
    model.model.layers[0].linear_attn.out_proj.weight.data *= 1e-6
    with mock.patch.dict(recurrent._FUNCTIONS):
        del recurrent._FUNCTIONS["torch_chunk_gated_delta_rule"]
        assert "can't keep apart by row" in wrap(model).installed.why_padded


@pytest.mark.slow
def test_two_sharded_ranks_give_the_one_rank_result(world, tmp_path):
    def job(family, ranks, *more):
        folder, common = tmp_path / f"{family}{ranks}", ["kl.coef=0.1", "optimizer.eps=1e-3"]
        reward = "reward.fn=tests.support.tiny:sum_of_ids"
        return "grpo", world.settings("grpo", folder, reward, *common, *more, family=family)

    families = ["qwen3_5_text", "lfm2", "bamba", "gpt_oss"]
    on_ranks(2, train_all, [job(x, 2, *tiny.ALL_SHARDED) for x in families])
    for family in families:
        train(*job(family, 1))
        found, expected = (tiny.weights_of(tmp_path / f"{family}{x}" / "hf") for x in (2, 1))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
