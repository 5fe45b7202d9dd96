"""The padded sampler on a hybrid model: its memory, its finished rows, and its host waits."""

from unittest import mock

import pytest
import torch
import transformers

from rlhf.engine.recovery import MemoryBudget
from rlhf.kernels.sizes import CPU_SIZES
from rlhf.models.install.options import BodyOptions
from rlhf.models.policy import Policy
from rlhf.sampler.decoders import CachedDecoder
from rlhf.sampler.padded import PaddedSampler
from tests.cuda.observing import observe
from tests.rollout.test_samplers import MANY, STOPS, sample
from tests.rollout.test_turns import ENDLESS, Played, assert_logprobs_of_a_whole_pass
from tests.support import tiny
from tests.support.cuda import counters
from tests.support.policies import wrap


def hybrid_model():
    layers = {"layer_types": ["linear_attention", "full_attention"], "intermediate_size": 48}
    sizes = {"head_dim": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    heads = {"num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return tiny.make_model("qwen3_5_text", **layers, **sizes, **heads)


def assert_right(prompts, responses):
    played = [
        Played(prompt + x.ids, range(len(prompt), len(prompt) + len(x.ids)), x.logprobs)
        for prompt, x in zip(prompts, responses, strict=True)
    ]
    assert_logprobs_of_a_whole_pass(hybrid_model(), played, atol=1e-4)


def watch(params, prompts, tokens, cache_bytes=2**31):
    """Sample, and check the log-probs. Returns the responses, and each pass's shape and cache."""
    sampler = PaddedSampler(wrap(hybrid_model()), params, MemoryBudget(1024, None, cache_bytes))
    passes, last_hidden = [], CachedDecoder.last_hidden

    def noting(decoder):
        hidden = last_hidden(decoder)
        (cache,) = decoder._cache.values()
        keys = cache.layers[1].keys
        passes.append((*decoder._ids.shape, 2 * keys.nbytes))
        return hidden

    with mock.patch.object(CachedDecoder, "last_hidden", noting):
        responses = sample(sampler, prompts, tokens)
    assert_right(prompts, responses)
    return responses, passes


def test_finished_rows_leave_the_batch():
    responses, passes = watch(STOPS, MANY, 20)
    needed = sum(len(x.ids) for x in responses)
    assert sum(rows for rows, _, _ in passes) <= needed * 8 / 7 < 0.7 * len(MANY) * len(passes)


def test_they_stay_if_the_models_cache_gets_that_wrong(monkeypatch):
    reorder = transformers.Cache.reorder_cache
    monkeypatch.setattr(transformers.Cache, "reorder_cache", lambda x, at: reorder(x, at.flip(0)))
    assert {rows for rows, _, _ in watch(STOPS, MANY, 20)[1]} == {len(MANY)}


def test_the_cache_and_the_logits_keep_to_the_budget():
    budget, logits = 2**15, 16 * len(tiny.WORDS)
    states = 4 * (4 * 8 * 8 + (2 + 2 + 4) * 8 * 4)  # the recurrent one, and the convolution's
    _, passes = watch(ENDLESS, [*MANY[:8], [5, 6] * 30, *MANY[8:]], 6, budget)
    held = [rows * (states + logits) + keys_and_values for rows, _, keys_and_values in passes]
    assert 0.8 * budget < max(held) <= budget
    assert {rows for rows, _, _ in watch(ENDLESS, MANY[:2], 2, cache_bytes=1)[1]} == {1}


def test_a_long_prompt_does_not_pad_all_the_short_ones(monkeypatch):
    monkeypatch.setattr(CPU_SIZES, "padded_prefill_tokens", 130)
    _, passes = watch(ENDLESS, [[5, 6] * 30, *MANY], 2)
    assert [(rows, width) for rows, width, _ in passes if width > 1] == [(2, 60), (12, 6)]


def test_several_steps_at_a_time_draw_the_same_tokens(monkeypatch):
    expected, _ = watch(STOPS, MANY, 12)
    monkeypatch.setattr(CPU_SIZES, "decode_steps", 5)
    assert [x.ids for x in watch(STOPS, MANY, 12)[0]] == [x.ids for x in expected]


def _waits_on_a_gpu(lengths):
    policy = Policy(hybrid_model().to("cuda"), BodyOptions(torch.device("cuda", 0)), 1.0)
    with torch.no_grad():
        policy.calibrate()
    waits = []
    for length in lengths:
        sampler = PaddedSampler(policy, ENDLESS, MemoryBudget(1024, None, 2**24))
        counters.reset()
        responses = sample(sampler, MANY[:2], length)
        waits.append(counters.waits.copy())
    return responses, waits


@pytest.mark.slow
def test_on_a_gpu_the_host_waits_once_in_16_tokens():
    responses, (short, long) = observe(1, _waits_on_a_gpu, (2, 18)).result
    assert (long - short).total() == 1, long - short
    assert_right(MANY[:2], responses)
