import functools
import math
import statistics
import subprocess
import sys
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf import precision as p
from tests.support.strategies import DTYPES, close, masked_values


def exact(x, mask):
    """Counted values, mean and variance, in rational arithmetic."""
    values = [Fraction(value) for value in x[mask].double().tolist()]
    if not values:
        return [], 0, 0
    return values, statistics.mean(values), statistics.pvariance(values)


@given(masked_values())
def test_statistics_are_exact(case):
    x, mask = case
    values, mean, variance = exact(x, mask)
    close(p.masked_mean(x, mask), float(mean), scale=1e-8 * float(max(map(abs, values), default=0)))
    close(p.masked_var(x, mask), float(variance))
    assert p.masked_min(x, mask).item() == min(values, default=math.inf)
    assert p.masked_max(x, mask).item() == max(values, default=-math.inf)


@given(masked_values())
def test_whitening_is_exact_and_zero_outside_the_mask(case):
    x, mask = case
    values, mean, variance = exact(x, mask)
    whitened = p.masked_whiten(x, mask)
    close(whitened[mask], [float(v - mean) / (math.sqrt(variance) or 1) for v in values], scale=1)
    assert not whitened[~mask].any()


@given(masked_values(), st.integers(1, 5), st.randoms(use_true_random=False))
def test_stats_merge_over_any_split(case, ranks, chance):
    x, mask = case
    owner = torch.tensor([chance.randrange(ranks) for _ in range(x.numel())]).view(x.shape)
    parts = [p.masked_stats(x, mask & (owner == rank)) for rank in range(ranks)]
    merged = functools.reduce(p.Stats.merge, parts)
    values, mean, variance = exact(x, mask)
    size = 1e-8 * float(max(map(abs, values), default=0))
    assert merged.count == len(values)
    close(merged.mean, float(mean), size)
    close(merged.std, math.sqrt(variance), size)
    assert merged.min.item() == min(values, default=math.inf)
    assert merged.max.item() == max(values, default=-math.inf)


@given(masked_values(limit=1e4, count=3), st.sampled_from([0.2, 50.0, None]))
def test_value_loss_is_exact(case, clip):
    values, old, returns, mask = case
    v, o, r = (x[mask].double() for x in (values, old, returns))
    held = v if clip is None else o + (v - o).clamp(-clip, clip)
    errors = torch.maximum((v - r) ** 2, (held - r) ** 2)
    loss = p.value_loss(values.requires_grad_(), old, returns, mask, clip)
    size = (torch.cat([v, o, r]).abs().max() * errors.max().sqrt()).item() if len(v) else 0
    close(loss, errors.mean() / 2 if len(v) else 0, size)
    loss.backward()
    assert values.grad.isfinite().all() and not values.grad[~mask].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_million_elements_with_a_large_offset(dtype):
    x = (1000 + 8 * torch.randn(1_000_000, generator=torch.Generator().manual_seed(0))).to(dtype)
    mask = torch.arange(len(x)) % 7 > 0
    counted = x[mask].double().numpy()
    close(p.masked_mean(x, mask), counted.mean())
    close(p.masked_var(x, mask), counted.var())
    close(p.masked_whiten(x, mask)[mask], (counted - counted.mean()) / counted.std(), scale=1)


def test_min_and_max_of_fp16_whatever_the_default_dtype():
    x, mask = torch.tensor([1.5, -65504, 65504], dtype=torch.float16), torch.tensor([1, 1, 0])
    torch.set_default_dtype(torch.float64)
    try:
        low, high = p.masked_min(x, mask), p.masked_max(x, mask)
    finally:
        torch.set_default_dtype(torch.float32)
    assert (low.item(), high.item(), low.dtype) == (-65504, 1.5, torch.float32)


@pytest.mark.parametrize("shape", [(0,), (3,)])
def test_an_empty_mask(shape):
    x, mask = torch.full(shape, math.nan), torch.zeros(shape, dtype=torch.bool)
    assert p.masked_mean(x, mask) == p.masked_var(x, mask) == p.value_loss(x, x, x, mask, 0.2) == 0
    assert (p.masked_min(x, mask), p.masked_max(x, mask)) == (math.inf, -math.inf)
    assert p.masked_whiten(x, mask).equal(torch.zeros(shape))
    assert p.masked_stats(x, mask).count == 0


@pytest.mark.parametrize("function", [p.masked_mean, p.masked_var, p.masked_max, p.masked_whiten])
@pytest.mark.parametrize("mask", [[1, 0, 1], [1, 0, 0], [0, 0, 0]])
def test_nan_outside_the_mask_reaches_no_gradient(function, mask):
    x = torch.tensor([2, math.nan, 4], requires_grad=True)
    function(x, torch.tensor(mask)).sum().backward()
    assert x.grad.isfinite().all() and x.grad[1] == 0
    assert p.masked_mean(x, torch.tensor([1.0, 0.0, 1.0])) == 3


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        (torch.tensor([2, 2, 2, 2.015625]).bfloat16(), [-(3**-0.5)] * 3 + [3**0.5]),
        (torch.full((4,), 0.1).half(), [0] * 4),
        (torch.tensor([0, 0, 1, 1]), [-1, -1, 1, 1]),
    ],
)
def test_whitening_of_awkward_rewards(rewards, expected):
    close(p.masked_whiten(rewards, torch.ones(4)), expected)


def test_fp64_stays_fp64_and_constant_input_is_still_zero():
    x, mask = torch.full((3,), 0.1, dtype=torch.float64), torch.ones(3)
    assert p.masked_whiten(x, mask).equal(torch.zeros_like(x))
    results = [p.masked_mean(x, mask), p.masked_min(x, mask), p.masked_stats(x, mask).std]
    assert {r.dtype for r in [*results, p.value_loss(x, x, x, mask, 1)]} == {torch.float64}


def test_a_bf16_output_against_an_fp32_target_trains():
    layer = torch.nn.Linear(2, 1).bfloat16()
    values = layer(torch.ones(3, 2).bfloat16()).squeeze(1)
    loss = p.value_loss(values, values.detach(), torch.full((3,), 9.0), torch.ones(3), 0.2)
    loss.backward()
    assert loss.dtype == torch.float32 and (layer.weight.grad < 0).all()


def test_a_square_beyond_fp16():
    zeros = torch.zeros(2).half()
    assert p.value_loss(zeros, zeros, zeros + 300, torch.ones(2), 0.2) == 45000


@pytest.mark.slow
def test_it_imports_nothing_heavier_than_torch():
    code = "import rlhf.precision, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"transformers", "deepspeed", "datasets", "hydra", "wandb"} & set(loaded)
