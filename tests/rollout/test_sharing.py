"""Requests that start alike share the blocks of that prefix."""

import random
from collections import Counter

import numpy as np
import pytest

from rlhf.kernels.sizes import CPU_SIZES
from rlhf.sampler.interface import Request
from tests.rollout.test_samplers import STOPS, paged_sampler, sample
from tests.rollout.test_turns import (
    ENDLESS,
    Played,
    all_blocks,
    assert_logprobs_of_a_whole_pass,
    finish,
    free_blocks,
    play,
)
from tests.support import tiny
from tests.support.policies import wrap

FIRST, SECOND = list(range(12, 30)), list(range(30, 48))  # 4 blocks of 4 tokens, and 2 more


def test_a_group_computes_and_stores_its_prompt_once(monkeypatch):
    monkeypatch.setattr(CPU_SIZES, "prefill_tokens", 10)  # so each prompt fills a pass
    policy, prompts = wrap(tiny.make_model()), [FIRST] * 8 + [SECOND] * 8
    sampler = paged_sampler(policy, ENDLESS)
    together = sample(sampler, prompts, 6)
    assert sampler.prefilled_tokens == 2 * 18
    assert free_blocks(sampler) == all_blocks(sampler) == 2 * (4 + 8 * 2)
    for row in (0, 7, 15):
        (alone,) = sample(paged_sampler(policy, ENDLESS), [prompts[row]], 6, [row])
        assert together[row].ids == alone.ids


def test_more_requests_run_at_once_in_the_same_memory_if_they_start_alike():
    policy, running = wrap(tiny.make_model()), []
    for at in (17, 15, 0):
        prompts = [[*FIRST[:at], row, *FIRST[at + 1 :]] for row in range(8)]
        sampler = paged_sampler(policy, ENDLESS, cache_bytes=2**15)
        for row, prompt in enumerate(prompts):
            sampler.add(Request(row, np.array(prompt), (row,), 6))
        sampler.step()
        running.append(len(sampler._scheduler.running))
    assert running == [8, 7, 4]


def test_a_system_prompt_is_computed_once_for_groups_that_come_one_after_another():
    model = tiny.make_model()
    sampler, played = paged_sampler(wrap(model), ENDLESS), []
    for group in range(6):
        prompt = [*FIRST[:16], *[30 + group] * 5]
        for x in sample(sampler, [prompt] * 3, 6):
            played.append(Played(prompt + x.ids, range(21, 27), x.logprobs))
    assert sampler.prefilled_tokens == 16 + 6 * 5
    assert all_blocks(sampler) == 4 + 1 + 3 * 2  # so the groups' own blocks were used again
    assert_logprobs_of_a_whole_pass(model, played)


def test_a_later_request_computes_only_what_follows_the_shared_blocks():
    policy = wrap(tiny.make_model())
    sampler = paged_sampler(policy, ENDLESS)
    finish(sampler, 0, FIRST, 3, may_continue=True)
    # The last token is computed even if a block holds it, since its logits are needed.
    for prompt, computed in [(FIRST, 2), (FIRST[:16], 4), ([*FIRST[:9], 5], 2), (FIRST[4:], 14)]:
        before = sampler.prefilled_tokens
        assert finish(sampler, 1, prompt, 5) == finish(paged_sampler(policy, ENDLESS), 1, prompt, 5)
        assert sampler.prefilled_tokens - before == computed


@pytest.mark.parametrize("cache_bytes", [1, 2**15, 2**31])
def test_a_groups_turns_go_on_unchanged_through_eviction_and_preemption(cache_bytes):
    model, prompts = tiny.make_model(), [FIRST] * 4 + [[*FIRST[:10], 7]] * 3
    policy = wrap(model)
    sampler = paged_sampler(policy, STOPS, cache_bytes=cache_bytes, decode_steps=3)
    episodes = play(sampler, prompts, turns=3)
    assert_logprobs_of_a_whole_pass(model, episodes)
    assert free_blocks(sampler) == all_blocks(sampler)


@pytest.mark.parametrize(
    ("seed", "family", "prefill_tokens"),
    [(0, "llama", 20), (1, "llama", 1000), (2, "llama", 5), (3, "llama", 3), (4, "lfm2", 5)],
)
def test_random_arrivals_and_rewritten_turns_never_read_the_wrong_keys(
    seed, family, prefill_tokens, monkeypatch
):
    """Few different tokens make many common prefixes, and a small cache reuses its blocks."""
    chance, model = random.Random(seed), tiny.make_model(family)
    monkeypatch.setattr(CPU_SIZES, "prefill_tokens", prefill_tokens)
    capture = (lambda step: step) if seed % 2 else None  # so that steps stay in flight
    sampler = paged_sampler(wrap(model), ENDLESS, None, capture, 2 ** (14 + seed % 3), 2)
    idle, played = dict.fromkeys(range(8), FIRST), []
    while len(played) < 60:
        for row in chance.sample(sorted(idle), chance.randint(0, len(idle))):
            ids = chance.choice([idle[row], idle[row], FIRST])[: chance.randint(1, 26)]
            ids += chance.choices([5, 6], k=chance.randint(0, 5))
            del idle[row]
            sampler.add(Request(row, np.array(ids), (row,), chance.randint(1, 9), row > 1))
        for x in sampler.step() if sampler.has_requests else []:
            idle[x.request.id] = ids = [*x.request.prompt_ids.tolist(), *x.ids.tolist()]
            played.append(Played(ids, range(len(ids) - len(x.ids), len(ids)), x.logprobs.tolist()))
        owned = Counter(block for x in sampler._scheduler.all_requests() for block in x.blocks)
        assert owned == +sampler._allocator.owners
        assert len(owned) + free_blocks(sampler) == all_blocks(sampler)
    assert_logprobs_of_a_whole_pass(model, played)
