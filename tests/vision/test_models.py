"""Rows with images give what stock transformers gives for one row at a time."""

import copy
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

from rlhf.config.sections import LoRAConfig
from rlhf.images.processor import ImageProcessor
from rlhf.models.tuning.parts import Tuning
from rlhf.models.vision.cache import FeatureCache
from rlhf.sampler.params import SamplingParams
from tests.exact.test_models import as_rows, complete, logprobs, sampler_of
from tests.rollout.test_samplers import SAMPLERS, sample
from tests.support import tiny, vision
from tests.support.policies import answered, wrap
from tests.support.ranks import error_of
from tests.support.threads import threads

WITH_VISION = Tuning(None, LoRAConfig(), 0, vision=True)
DISTINCT = ("idefics3", "qwen3_vl", "qwen3_5", "gemma3", "llava")  # the others resemble these


model_of = cache(vision.make_vlm)


def case(family):
    """A model, and prompts: one text with two images, a repeat, several images, and none.

    The images are read anew: another test may have read the same ones from files that have gone.
    """
    model = model_of(family)
    a, b, tall = vision.image_ids(model, vision.noise(0), vision.noise(1), vision.noise(2, 16, 40))
    prompts = [[9, *a, 7, 8], [9, *b, 7, 8], [9, *a, 7, 8], [9, *a, 7, *tall, 6, *a, 5], [9, 7, 8]]
    return model, prompts


def rows_of(prompts):
    return answered(prompts, [[20, 21, 22], [20, 21, 22], [20, 30], [40], [20, 21]])


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_loss_and_gradients_are_stock(family):
    model, prompts = case(family)
    rows, stock = rows_of(prompts), copy.deepcopy(model)
    expected = vision.stock_likelihoods(stock, rows)
    expected.mean().backward()
    assert (expected[:3] - expected[3:6]).abs().min() > 1e-4  # the image matters
    largest = max(x.abs().max() for x in gradients(stock).values())
    for fast in (True, False):
        policy = wrap(model, tuning=WITH_VISION, fast_paths=fast, gradient_checkpointing=fast)
        assert policy.body.is_packed == fast
        found = policy.likelihoods(rows)[rows.mask]
        found.mean().backward()
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
        for name, gradient in gradients(policy.module).items():
            wanted = gradients(stock).get(name, torch.zeros_like(gradient))
            torch.testing.assert_close(gradient, wanted, atol=1e-5 * largest, rtol=0, msg=name)
        assert gradients(policy.module).keys() >= gradients(stock).keys()


@pytest.mark.parametrize("family", DISTINCT)
def test_greedy_output_is_that_of_generate(family):
    model, prompts = case(family)
    policy, params = wrap(model), SamplingParams([], str, top_k=1)
    options = {"max_new_tokens": 5, "suppress_tokens": policy.body.vision.placeholders}
    expected = [
        model.generate(**vision.stock_inputs(model, x), eos_token_id=None, **options)[0, len(x) :]
        for x in prompts
    ]
    for name in ("padded", "few rows", "small cache", "as with graphs"):
        responses = sample(SAMPLERS[name](policy, params), prompts, 5)
        assert [x.ids for x in responses] == [x.tolist() for x in expected], name


@pytest.mark.parametrize("family", DISTINCT)
def test_the_exact_mode_has_no_gap_also_after_an_image_in_a_later_turn(family):
    model, prompts = case(family)
    policy = wrap(model, 0.7, torch.bfloat16, exact=True)
    sampler = sampler_of(policy, rows=3)
    first = complete(sampler, prompts, 3, may_continue=True)
    later = [[*x.request.prompt_ids, *x.ids, *prompts[1]] for x in first]
    rows, sampled = as_rows(first + complete(sampler, later, 3))
    trained = wrap(model, 0.7, torch.bfloat16, exact=True, tuning=WITH_VISION)
    with threads(2):
        assert torch.equal(logprobs(trained, rows, 4), sampled)


def test_a_shared_prompt_and_its_image_are_computed_once():
    model, prompts = case("qwen3_vl")
    rows = answered([prompts[0], prompts[1]] * 4, [[20 + row, 5] for row in range(8)])
    policy, computed = wrap(model), []
    layer = policy.body.module.layers[0]
    layer.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].shape[1]))
    policy.logprobs(rows)
    distinct = {tuple(row[:end]) for row in rows.tolist() for end in range(1, len(row) + 1)}
    assert computed == [len(distinct)]


def test_only_equal_encoders_share_features():
    model, prompts = case("llava")
    model, rows = copy.deepcopy(model), rows_of(prompts)
    model.model.multi_modal_projector.linear_2.bias.data[0] += 1  # unlike any other test's
    other_text, other_encoder = copy.deepcopy(model), copy.deepcopy(model)
    other_text.lm_head.weight.data *= 2
    other_encoder.model.multi_modal_projector.linear_2.bias.data[-1] += 1
    policies = [wrap(x) for x in (model, other_text, other_encoder)]
    with mock.patch.object(
        ImageProcessor, "tensors", autospec=True, side_effect=ImageProcessor.tensors
    ) as read:
        sample(SAMPLERS["paged"](policies[0], SamplingParams([], str)), prompts, 2)
        found = [(x.likelihoods(rows)[rows.mask], read.call_count) for x in policies]
    assert [count for _, count in found] == [3, 3, 6]
    torch.testing.assert_close(found[2][0], vision.stock_likelihoods(other_encoder, rows))


def test_the_cache_drops_what_was_used_longest_ago():
    features = FeatureCache(limit=8)
    for key in (1, 2, 3):
        features.add(key, torch.zeros(1))
        features.get(1)
    assert [features.get(key) is not None for key in (1, 2, 3)] == [True, False, True]


def test_a_placeholder_is_never_sampled_and_the_trainer_agrees():
    model, prompts = case("qwen3_vl")
    model, banned = copy.deepcopy(model), [model.config.image_token_id, model.config.video_token_id]
    model.lm_head.bias = torch.nn.Parameter(
        torch.zeros(320).index_fill(0, torch.tensor(banned), 20)
    )
    policy = wrap(model, 0.7)
    rows, sampled = as_rows(complete(sampler_of(policy), prompts, 4))
    assert not np.isin(rows.targets, banned).any()
    logits = (vision.stock_logits(model, rows) / 0.7).index_fill(1, torch.tensor(banned), -1e9)
    outputs = policy.outputs(rows)
    expected = torch.distributions.Categorical(logits=logits)
    for found in (sampled, outputs.logprobs[rows.mask]):
        torch.testing.assert_close(found, expected.log_prob(rows.targets), atol=1e-4, rtol=0)
    torch.testing.assert_close(outputs.entropy[rows.mask], expected.entropy(), atol=1e-4, rtol=0)
    likelihoods = policy.likelihoods(rows)[rows.mask]
    torch.testing.assert_close(likelihoods, vision.stock_likelihoods(model, rows))


def test_a_model_that_cannot_read_an_image_says_so():
    rows = rows_of(case("llava")[1])
    assert "is a llama model" in error_of(wrap(tiny.make_model()).logprobs, rows)
    assert "another family" in error_of(wrap(case("gemma3")[0]).logprobs, rows)
