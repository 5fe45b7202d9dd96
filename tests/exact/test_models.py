"""The sampler's log-probs are the trainer's, bit for bit, and both are right."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch

from rlhf.engine.recovery import MemoryBudget
from rlhf.errors import RLHFError
from rlhf.kernels.check import why_not_exact
from rlhf.kernels.exact.cpu import ExactCpuBackend
from rlhf.sampler.graphs import Graphs
from rlhf.sampler.interface import Request
from rlhf.sampler.paged import PagedSampler
from rlhf.sampler.params import SamplingParams
from rlhf.sampler.runner import ModelRunner
from tests.support import families, tiny
from tests.support.policies import ROWS, answered, stock_logprobs, wrap
from tests.support.threads import threads

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LONG = [5 + 11 * i % 53 for i in range(123)]  # its responses cross a run of 128 keys
PROMPTS = [_LONG, _LONG[:59], [12], [5, 6], [5, 6], [5, 6, 7, 8, 9, 10, 11], _LONG[3:16]]


def sampler_of(policy, rows=None, top_k=None, top_p=None):
    params = SamplingParams([5, 6, 7], tiny.word_tokenizer().decode, (), top_k, top_p)
    return PagedSampler(
        ModelRunner(policy, params, Graphs(None)), MemoryBudget(1024, None, 2**28, rows)
    )


def complete(sampler, prompts, tokens=9, **options):
    for row, prompt in enumerate(prompts):
        sampler.add(Request(row, np.array(prompt), (0, row), tokens, **options))
    return sorted(sampler.completions(), key=lambda x: x.request.id)


def as_rows(completions, truncated=False):
    """The completions as the trainer sees them, and the sampler's log-probs [N]."""
    prompts = [x.request.prompt_ids.tolist() for x in completions]
    candidates = np.concatenate([x.num_candidates for x in completions]) if truncated else None
    rows = answered(prompts, [x.ids.tolist() for x in completions], candidates)
    return rows, torch.from_numpy(np.concatenate([x.logprobs for x in completions]))


def logprobs(policy, rows, size=None):
    """[N] from micro-batches of `size` rows."""
    numbers, size = range(len(rows)), size or len(rows)
    parts = [rows[list(numbers[start : start + size])] for start in numbers[::size]]
    return torch.cat([policy.logprobs(part)[part.mask] for part in parts])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", tiny.ARCHITECTURES)
def test_there_is_no_gap(family, dtype):
    policy = wrap(tiny.make_model(family), 0.7, DTYPES[dtype], exact=True)
    rows, sampled = as_rows(complete(sampler_of(policy, rows=5), PROMPTS))
    assert torch.equal(logprobs(policy, rows), sampled)
    with torch.no_grad():
        assert torch.equal(logprobs(policy, rows, size=1), sampled)
        with threads(2):
            assert torch.equal(logprobs(policy, rows, size=3), sampled)


def test_without_the_setting_there_is_a_gap_and_nothing_of_an_exact_model_remains():
    def ordinary():
        policy = wrap(tiny.make_model())
        rows, sampled = as_rows(complete(sampler_of(policy), PROMPTS))
        return logprobs(policy, rows), sampled

    trained, sampled = ordinary()
    assert not torch.equal(trained, sampled)
    logprobs(wrap(tiny.make_model(), exact=True), ROWS).sum().backward()
    assert all(map(torch.equal, ordinary(), (trained, sampled)))


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (5, None), (None, 0.7), (9, 0.8)])
def test_a_response_depends_on_neither_its_batch_nor_the_threads(top_k, top_p):
    policy = wrap(tiny.make_model("gemma2"), 1.3, exact=True, gradient_checkpointing=True)
    truncated = bool(top_k or top_p)
    rows, sampled = as_rows(complete(sampler_of(policy, None, top_k, top_p), PROMPTS), truncated)
    with threads(2):
        others, again = as_rows(complete(sampler_of(policy, 1, top_k, top_p), PROMPTS))
    assert others.tolist() == rows.tolist() and torch.equal(again, sampled)
    assert torch.equal(logprobs(policy, rows), sampled)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_continued_request_has_no_gap(family):
    policy = wrap(tiny.make_model(family), dtype=torch.bfloat16, exact=True)
    sampler, prompts = sampler_of(policy), PROMPTS
    for turn in range(3):
        completions = complete(sampler, prompts, tokens=4, may_continue=True)
        rows, sampled = as_rows(completions)
        assert torch.equal(logprobs(policy, rows), sampled)
        prompts = [ids + _LONG[: 7 * row + turn] for row, ids in enumerate(rows.tolist())]


def test_a_long_row_with_a_window_has_no_gap():
    """Its attention runs in pieces, whose keys don't begin with the row's."""
    model = tiny.make_model("mistral", sliding_window=150, max_position_embeddings=1024)
    policy = wrap(model, exact=True)
    rows, sampled = as_rows(complete(sampler_of(policy), [6 * _LONG, 4 * _LONG]))
    assert torch.equal(logprobs(policy, rows), sampled)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", tiny.ARCHITECTURES)
def test_logprobs_and_gradients_are_the_stock_models(family, checkpointing):
    model = tiny.make_model(family)
    policy = wrap(model, exact=True, gradient_checkpointing=checkpointing)
    reference = copy.deepcopy(model).double()
    reference.set_attn_implementation("eager")
    reference.set_experts_implementation("eager")
    rows = answered([_LONG, _LONG[:70], [12]], [_LONG[:20], [4], [3, 3, 0]])
    expected = stock_logprobs(reference, rows).gather(1, rows.targets[:, None])[:, 0]
    found, weights = logprobs(policy, rows), torch.linspace(-1, 2, len(expected))
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
    (found * weights).sum().backward()
    (expected * weights).sum().backward()
    for name, parameter in reference.named_parameters():
        gradient = policy.module.get_parameter(name).grad
        torch.testing.assert_close(gradient, parameter.grad.float(), atol=3e-4, rtol=1e-3)


class _AddsRunningSum(torch.nn.Module):
    def forward(self, x):
        return x + 0 * x.cumsum(-1)


class _CountsTokens(torch.nn.Module):
    def forward(self, x):
        return x * (1 + 1e-6 * x.shape[1] % 2 if x.shape[1] == 1 else 1)


def _with_activation(module):
    model = tiny.make_model()
    model.model.layers[1].mlp.act_fn = module
    return model


def _with_longrope():
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 4.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
    return tiny.make_model(rope_parameters=rope | factors)


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda: tiny.make_model("bloom"), {}, "bloom runs padded, because it has attention code"),
        (tiny.make_model, {"fast_paths": False}, "because model.fast_paths is false"),
        (_with_longrope, {}, "depends on a row's length"),
        (lambda: _with_activation(_AddsRunningSum()), {}, "_AddsRunningSum calls torch's cumsum"),
        (lambda: _with_activation(_CountsTokens()), {}, "differently by itself"),
    ],
)
def test_true_is_refused_with_the_reason_and_auto_is_the_ordinary_path(
    make, options, reason, notes
):
    model = make()
    with pytest.raises(RLHFError, match=f"numerics.exact=true cannot be kept: .*{reason}"):
        wrap(model, exact=True, **options)
    auto, ordinary = (wrap(model, exact=exact, **options) for exact in ("auto", False))
    assert not auto.body.backend.is_exact
    assert sum(x.startswith("numerics.exact=auto stays off") and reason in x for x in notes) == 1
    assert torch.equal(logprobs(auto, ROWS), logprobs(ordinary, ROWS))


def test_a_cpu_whose_attention_fails_its_test_is_refused():
    def by_width(scores, dim, out):
        return out.copy_(scores.softmax(dim) * (1 + 1e-7 * scores.shape[dim]))

    with mock.patch("torch.softmax", by_width):
        backend = ExactCpuBackend(torch.device("cpu"), torch.float32)
        assert "attention rounds" in why_not_exact(backend, torch.float32, 320)


@pytest.mark.parametrize("family", ["qwen2_moe", "gemma3_text", "deepseek_v3"])
def test_other_families_have_no_gap(family):
    # As published. This family's window would exist only as a mask, and so rule out packing.
    changes = {"use_sliding_window": False} if family == "qwen2_moe" else {}
    policy = wrap(families.tiny_model(family, **changes), exact=True)
    rows, sampled = as_rows(complete(sampler_of(policy), PROMPTS))
    assert torch.equal(logprobs(policy, rows), sampled)
