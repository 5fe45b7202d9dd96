"""The plain backend against the formulas, written again here, in fp64."""

from functools import partial

import pytest
import torch

from rlhf.kernels.backend import AttentionSpec, Backend, RowLengths
from rlhf.kernels.logits import Candidates

PLAIN = Backend(torch.device("cpu"))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def random(dtype, *shapes, scale=1):
    generator = torch.Generator().manual_seed(0)
    return [(scale * torch.randn(shape, generator=generator)).to(dtype) for shape in shapes]


def assert_rounded(found, expected, times=1):
    rtol = times * torch.finfo(found.dtype).eps / 2
    atol = 3e-6 * max(expected.abs().max().item(), 1)
    torch.testing.assert_close(found.double(), expected.double(), rtol=rtol, atol=atol)


def assert_as_in_fp64(ours, reference, *inputs, times=1):
    """The result and the gradients, each rounded at most `times` times."""

    def results(function, leaves):
        out = function(*(x.requires_grad_() for x in leaves))
        upstream = torch.arange(out.numel()).square().sin().mul(8).round().view(out.shape) / 8
        return [out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]

    found = results(ours, [x.detach() for x in inputs])
    for pair in zip(found, results(reference, [x.detach().double() for x in inputs]), strict=True):
        assert_rounded(*pair, times)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_linear_layer(is_transposed):
    def reference(x, weight, bias):
        return torch.einsum("btk,kn->btn", x, weight if is_transposed else weight.T) + bias

    inputs = random(torch.float32, (2, 5, 7), (7, 9) if is_transposed else (9, 7), (9,))
    ours = partial(PLAIN.linear, dtype=torch.float32, is_transposed=is_transposed)
    assert_as_in_fp64(ours, reference, *inputs)


@pytest.mark.parametrize("shape", [(1, 5), (2, 100, 203)])
@pytest.mark.parametrize(("dtype", "weight_dtype"), [*zip(DTYPES, DTYPES, strict=True), DTYPES[:2]])
def test_rms_norm(shape, dtype, weight_dtype):
    def reference(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-2).sqrt() * weight

    inputs = *random(dtype, shape, scale=300), *random(weight_dtype, shape[-1:])
    assert_as_in_fp64(partial(PLAIN.rms_norm, eps=1e-2, dtype=dtype), reference, *inputs)


@pytest.mark.parametrize("is_gelu", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gate_of_two_layers_and_of_a_joint_one(dtype, is_gelu):
    def reference(gate, up):
        inner = 2 * (2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3) if is_gelu else gate
        return gate * inner.sigmoid() * up

    gate, up = random(dtype, (2, 50, 203), (2, 50, 203), scale=3)
    gate[0, 0, :4] = torch.tensor([-200, -88, 88, 200]) / (20 if is_gelu else 1)
    ours = partial(PLAIN.gated_activation, kind="gelu_tanh" if is_gelu else "silu")
    assert_as_in_fp64(ours, reference, gate, up, times=2)
    halves = torch.cat([gate, up], -1).chunk(2, -1)
    assert_as_in_fp64(ours, reference, *halves, times=2)


@pytest.mark.parametrize("size", [64, 18, 2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_rotary_embedding(dtype, size):
    def reference(x):
        first, second, rest = x.split([size // 2, size // 2, 64 - size], -1)
        whole, swapped = torch.cat([first, second], -1), torch.cat([-second, first], -1)
        return torch.cat([whole * cos + swapped * sin, rest], -1)

    cos, sin = random(torch.float32, *[(200, 1, size)] * 2)
    ours = partial(PLAIN.rotate, cos=cos, sin=sin, dtype=dtype)
    assert_as_in_fp64(ours, reference, *random(dtype, (200, 3, 64)))


def test_an_overflow_reaches_the_result():
    lengths = torch.tensor([3])
    for place in range(3):
        inputs = torch.ones(3, 3, 1, 8)
        inputs[place, 2, 0, 5] = torch.inf
        out = PLAIN.attention(*inputs, RowLengths(lengths, PLAIN.device), AttentionSpec(1.0))
        assert not out[2].isfinite().all()
    for bad in (torch.nan, torch.inf):
        x, targets = torch.tensor([[0.0, bad, 1.0]]), torch.tensor([0])
        assert PLAIN.log_probs(x.clone(), targets).target_logprobs.isnan()
        token, logprob, _ = PLAIN.sample(x.clone(), torch.tensor([0.5]), None, None)
        assert logprob.isnan() and 0 <= token < 3
        assert not PLAIN.gated_activation(x, x, "silu").isfinite().all()
        assert not PLAIN.rms_norm(x, torch.ones(3), 0.1, x.dtype).isfinite().all()


@pytest.mark.parametrize("width", [3, 531, 50257])
@pytest.mark.parametrize("cap", [None, 6.0])
@pytest.mark.parametrize("has_floors", [False, True])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_logprobs_entropies_and_their_gradient(width, cap, has_floors, dtype):
    raw, upstream = random(torch.float64, (4, width), (2, 4), scale=4)
    x = (
        0.7 * raw.requires_grad_()
        if cap is None
        else cap * (0.7 * raw.requires_grad_() / cap).tanh()
    )
    rounded, targets = x.detach().float(), torch.tensor([0, 1, 2, width - 1])
    floors = rounded.median(1).values if has_floors else None
    kept = x.masked_fill(rounded < floors[:, None], -1e9) if has_floors else x
    logprobs = x[range(4), targets] - kept.logsumexp(1)
    entropy = -(kept.softmax(1) * kept.log_softmax(1)).sum(1)
    (gradient,) = torch.autograd.grad([logprobs, entropy], raw, list(upstream))

    candidates = Candidates(floors, None, rounded.argmax(1)) if has_floors else None
    found = PLAIN.log_probs(rounded, targets, candidates)
    assert_rounded(found.target_logprobs, logprobs)
    assert_rounded(found.entropy(), entropy)
    assert_rounded(found.gradient(*upstream.float(), 0.7, cap, dtype), gradient)


def test_each_token_is_drawn_for_its_share_of_the_uniforms():
    (x,), count = random(torch.float32, (700,), scale=2), 20000
    x[[0, 350, -1]] = -torch.inf
    uniforms = (torch.arange(count) + 0.5) / count
    uniforms[[0, -1]] = torch.tensor([0, 1 - 2**-24])
    top_k = int((x >= -1).sum())
    tokens, logprobs, counts = PLAIN.sample(x.repeat(count, 1), uniforms, top_k, None)
    probs = x.double().masked_fill(x < -1, -torch.inf).softmax(0)
    assert (probs[tokens] > 0).all() and (tokens.diff() >= 0).all()
    assert (tokens.bincount(minlength=700) - count * probs).abs().max() < 2
    rows = x.repeat(count, 1)
    trained = PLAIN.log_probs(rows, tokens, Candidates.first(counts, *rows.topk(top_k)))
    assert torch.equal(logprobs, trained.target_logprobs)
