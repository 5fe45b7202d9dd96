"""A CPU's replayed decode steps give what the model's own code gives."""

import numpy as np
import pytest
import torch

from rlhf.cpu_kernels.library import suits_this_machine
from rlhf.cpu_kernels.recording import Recording, record
from rlhf.engine.recovery import MemoryBudget
from rlhf.models.packed_weights import packed_weights
from rlhf.precision import products
from rlhf.sampler.graphs import Graphs
from rlhf.sampler.interface import Request
from rlhf.sampler.paged import PagedSampler
from rlhf.sampler.params import SamplingParams
from rlhf.sampler.replays import why_replays_fail
from tests.support import tiny
from tests.support.policies import wrap
from tests.support.ranks import train

needs_kernels = pytest.mark.skipif(not suits_this_machine(), reason="needs our attention")


@pytest.fixture
def replayed(monkeypatch):
    seen, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: seen.append(id(self)) or replay(self))
    return seen


def sample(policy, may_replay):
    """Rows leave at different times, and a late one makes the cache move."""
    params = SamplingParams([], tiny.word_tokenizer().decode, top_p=0.9)
    budget = MemoryBudget(1024, None, 2**28, None)
    sampler, done = PagedSampler(policy, params, budget, Graphs(None), may_replay=may_replay), []
    for row in range(11):
        sampler.add(Request(row, np.arange(5, 7 + 2 * row), (0, row), 9 + 3 * row))
    with torch.no_grad(), packed_weights(policy, ranks=1):
        for _ in range(24):
            done += sampler.step()
        sampler.add(Request(11, np.arange(100) % 50 + 5, (0, 11), 20))
        for row in range(12, 15):
            sampler.add(Request(row, np.arange(100) % row + 5, (0, row), 20))
        done += sampler.completions()
    return [(x.request.id, x.ids.tolist(), x.logprobs.tolist()) for x in done]


@needs_kernels
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", torch.float32), ("mistral", torch.bfloat16), ("gpt2", torch.float16)],
)
def test_replays_sample_the_same_bits(family, dtype, replayed, monkeypatch):
    monkeypatch.setattr(products, "_has_intels_avx512", lambda: False)
    policy = wrap(tiny.make_model(family), dtype=dtype, exact=True)
    plain = sample(policy, may_replay=False)
    assert not replayed and why_replays_fail(policy.body) is None
    assert sample(policy, may_replay=True) == plain
    assert len(replayed) > 25


@needs_kernels
def test_onednns_products_are_replayed_unless_they_have_to_be_exact(replayed, monkeypatch):
    monkeypatch.setattr(products, "_has_intels_avx512", lambda: True)
    monkeypatch.setattr(products, "SMALLEST_ONEDNN_WEIGHT", 1)
    policy = wrap(tiny.make_model())
    plain = sample(policy, may_replay=False)
    torch.testing.assert_close(sample(policy, may_replay=True), plain, atol=1e-4, rtol=0)
    assert len(replayed) > 25
    assert "number of threads" in why_replays_fail(wrap(tiny.make_model(), exact=True).body)


@needs_kernels
def test_a_step_that_would_keep_too_much_memory_runs_as_it_is(replayed, monkeypatch):
    monkeypatch.setattr("rlhf.sampler.replays._MOST_BYTES", 10_000)
    monkeypatch.setattr(products, "_has_intels_avx512", lambda: False)
    policy = wrap(tiny.make_model(), exact=True)
    assert sample(policy, may_replay=True) == sample(policy, may_replay=False)
    assert not replayed


@needs_kernels
@pytest.mark.parametrize("more", [["lora.rank=2"], ["deepspeed=zero3"]], ids=["lora", "zero3"])
def test_each_rollout_replays_the_updated_weights(world, tmp_path, replayed, more):
    own = ["optimizer.lr=1e-2", "reward.fn=tests.support.tiny:sum_of_ids", *more]
    train("grpo", world.settings("grpo", tmp_path, *own, "rollout.max_new_tokens=12"))
    gaps = [x["precision/sampler_gap_max"] for x in tiny.metrics_of(tmp_path) if "loss" in x]
    assert len(replayed) > 8 and len(gaps) == 2 and max(gaps) < 1e-5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0].item(),
        lambda x: x if x[0] > 0 else -x,
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(np.asarray(x) + 1),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.clone().unsqueeze_(0),
    ],
)
def test_code_that_looks_at_the_numbers_is_not_replayed(function):
    x = torch.tensor([1.0, -2.0])
    result, recording = record(lambda: function(x), 2**20)
    assert torch.equal(result, function(x)) and recording.problem and not recording.tensors


def test_a_replay_follows_views_copies_and_changes_in_place():
    def function():
        top, place = x.T.reshape(2, 3).max(1)
        return torch.tensor([1.0, 2.0]).add_(top)[None] * x[place].half().sum(1)

    x = torch.arange(6.0).view(3, 2)
    result, recording = record(function, 2**20)
    x.neg_().sub_(1)
    assert not torch.equal(result, function())
    recording.replay()
    assert torch.equal(result, function())


class _CountsCalls(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + 1e-6 * self.calls)


@needs_kernels
def test_a_model_with_state_in_python_is_not_replayed():
    model = tiny.make_model()
    model.model.layers[1].mlp.act_fn = _CountsCalls()
    assert why_replays_fail(wrap(model).body) == "a replay gave other results"
