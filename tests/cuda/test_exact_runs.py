"""Models and whole runs with `numerics.exact` on the virtual device."""

import copy
import math

import pytest
import torch

from rlhf.errors import RLHFError
from rlhf.models.install.options import BodyOptions
from rlhf.models.policy import Policy
from tests.cuda.observing import observe
from tests.support import tiny
from tests.support.cuda import counters, on_virtual_gpus
from tests.support.policies import ROWS, stock_logprobs
from tests.support.ranks import train

triton_kernels = pytest.importorskip("tests.support.cuda.triton_kernels")

pytestmark = pytest.mark.slow

EXACT = ["numerics.exact=true", "rollout.temperature=0.8", "kl.coef=0.04", "optimizer.lr=1e-2"]
EXACT += [f"reward.fn={__name__}:differs_for_each", "train.batch_size=2"]
EXACT += ["rollout.max_new_tokens=4", "train.micro_batch_size=3"]


def differs_for_each(response_ids):
    """With few values, a reward may tie in both groups, and the step then has no gradient."""
    return [
        math.sin(sum(token * 0.7**place for place, token in enumerate(ids))) for ids in response_ids
    ]


def _train_with_real_attention(settings):
    triton_kernels.use_real_kernels("_attention")
    train("grpo", settings)


@pytest.mark.parametrize(
    ("family", "ranks", "more"),
    [
        ("mistral", 2, ["precision=bf16", *tiny.ALL_SHARDED]),
        # In fp16, torch's own matmul for experts makes the host wait, so no graph could hold it.
        ("mixtral", 1, ["precision=fp16", "lora.rank=2", "rollout.top_p=0.9"]),
        ("gpt_neox", 1, ["precision=bf16", "numerics.fp32_attention=true"]),
    ],
    ids=["mistral-zero3", "mixtral-lora", "gpt_neox-fp32-attention"],
)
def test_grpo_has_no_gap_with_graphs(world, tmp_path, family, ranks, more):
    settings = world.settings("grpo", tmp_path, *EXACT, *more, family=family)
    seen = observe(ranks, _train_with_real_attention, settings)
    assert not seen.fallbacks
    assert seen.counters.replays > seen.counters.captures > 0
    steps = [line for line in tiny.metrics_of(tmp_path) if "loss" in line]
    assert [line["precision/sampler_gap_max"] for line in steps] == [0, 0]
    assert steps[0]["grad_norm"] > 0
    assert steps[0]["kl"] == 0 and steps[1]["kl"] != 0


def exact_policy(model):
    gpu = torch.device("cuda", 0)
    policy = Policy(copy.deepcopy(model).to(gpu), BodyOptions(gpu, exact=True), 1.0)
    with torch.no_grad():
        policy.calibrate()
    return policy


def _compare_with_stock(family):
    model = tiny.make_model(family, num_hidden_layers=1)
    policy, reference = exact_policy(model), model.double()
    reference.set_attn_implementation("eager")
    reference.set_experts_implementation("eager")
    expected = stock_logprobs(reference, ROWS).gather(1, ROWS.targets[:, None])[:, 0]
    counters.reset()
    found, weights = policy.logprobs(ROWS)[ROWS.mask], torch.linspace(-1, 2, len(expected))
    calls = dict(counters.triton_calls)
    torch.testing.assert_close(found.cpu(), expected.float(), atol=1e-5, rtol=0)
    (found * weights.cuda()).sum().backward()
    (expected * weights).sum().backward()
    for name, parameter in reference.named_parameters():
        gradient = policy.module.get_parameter(name).grad.cpu()
        torch.testing.assert_close(gradient, parameter.grad.float(), atol=1e-4, rtol=1e-3)
    return calls


@pytest.mark.parametrize(
    ("family", "calls"),
    [
        ("gpt2", {"_matmul": 5, "_norm": 3}),
        (
            "gemma2",
            {"_matmul": 8, "_norm": 5},
        ),  # its norms take a mean
        (
            "mixtral",
            {"_matmul": 8, "_norm": 3, "_softmax": 1, "_sum": 1},
        ),
    ],
)
def test_every_sum_is_a_kernels_and_the_gradients_are_the_stock_models(family, calls):
    """The device's own sums are a CPU's, so one that was left to torch would open no gap here."""
    assert on_virtual_gpus(1, _compare_with_stock, family) == [
        calls | {"_attention": 1, "_summarize": 1}
    ]


class _Activation(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def _with_unusual_calls():
    def make(function):
        model = tiny.make_model(num_hidden_layers=1)
        model.model.layers[0].mlp.act_fn = _Activation(function)
        return exact_policy(model)

    make(lambda x: (x[..., None] @ x.new_ones(1, 1, 1, 1)).squeeze(-1))
    with pytest.raises(RLHFError, match="_Activation calls torch's mean"):
        make(lambda x: x - x.mean(-1, keepdims=True))


def test_a_sum_that_no_kernel_replaces_is_refused():
    on_virtual_gpus(1, _with_unusual_calls)
