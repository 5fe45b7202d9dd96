"""Models whose positions depend on the length of a row, or on its place in the input."""

import pytest
import torch
import transformers

from rlhf.engine.recovery import MemoryBudget
from rlhf.models.positions import context_length
from rlhf.sampler.decoders import CachedDecoder
from rlhf.sampler.padded import PaddedSampler
from tests.rollout.test_samplers import sample
from tests.rollout.test_turns import ENDLESS
from tests.support.families import LONG_ROWS, tiny_model
from tests.support.policies import answered, stock_logprobs, wrap


@pytest.mark.parametrize(
    ("positions", "rope", "context"),
    [
        (64, {"rope_type": "yarn", "original_max_position_embeddings": 64}, 256),
        (256, {"rope_type": "yarn", "original_max_position_embeddings": 64}, 256),
        (64, {"rope_type": "linear"}, 256),
        (64, {"rope_type": "dynamic"}, 64),  # beyond that, the longest row would set its angles
    ],
)
def test_the_context_includes_the_rotary_scaling(positions, rope, context):
    rope = rope | {"rope_theta": 1e4, "factor": 4.0}
    config = transformers.Qwen2Config(max_position_embeddings=positions, rope_parameters=rope)
    assert context_length(config) == context


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("phi3", {}, {"gradient_checkpointing": True}),
        ("phi3", {}, {"fast_paths": False}),
        ("phimoe", {}, {}),
        ("llama4_text", {"no_rope_layers": [0] * 4}, {}),  # no chunks, which would rule packing out
    ],
)
def test_a_row_among_others_is_what_transformers_makes_of_it_alone(family, changes, options):
    model, rows = tiny_model(family, **changes), LONG_ROWS
    policy = wrap(model, **options)
    found = policy.likelihoods(rows)[rows.mask]
    expected = stock_logprobs(model, rows).gather(1, rows.targets[:, None])[:, 0]
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    gradients = [
        torch.autograd.grad(logprobs.sum(), module.get_input_embeddings().weight)
        for logprobs, module in ((found, policy.module), (expected, model))
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["phi3", "llama4_text"])
@torch.no_grad()
def test_a_token_is_sampled_and_trained_as_the_last_of_its_own_row(family):
    model = tiny_model(family)
    policy, prompts = wrap(model), [list(range(5, 5 + size)) for size in (2, 4, 9, 12, 14)]
    sampler = PaddedSampler(policy, ENDLESS, MemoryBudget(1024, None, 2**31))
    responses = sample(sampler, prompts, 5)
    assert sampler._decoding.decoder_class is CachedDecoder
    expected = [
        model(torch.tensor([prompt + x.ids[:t]])).logits[0, -1].log_softmax(-1)[token]
        for prompt, x in zip(prompts, responses, strict=True)
        for t, token in enumerate(x.ids)
    ]
    rows = answered(prompts, [x.ids for x in responses])
    sampled = torch.tensor([logprob for x in responses for logprob in x.logprobs])
    for found in (sampled, policy.logprobs(rows)[rows.mask]):
        torch.testing.assert_close(found, torch.stack(expected), atol=2e-5, rtol=0)
