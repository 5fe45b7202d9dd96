"""Each kernel against fp64, at sizes on both sides of its tiles, on one thread and on three."""

import itertools
from functools import cache, partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from rlhf.cpu_kernels import attention, layers, library, logits
from rlhf.cpu_kernels.matmul import matmul
from tests.support.threads import threads

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
dtypes = st.sampled_from(DTYPES)


@pytest.fixture(scope="module", autouse=True, params=["all instructions", "AVX2 alone"])
def build(request):
    """A processor with AVX-512 also tests what the others run."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "AVX2 alone":
            if not torch.cpu.get_capabilities().get("avx512_f"):
                pytest.skip("the processor has no wider instructions")
            patch.setattr(library, "_WIDER_INSTRUCTIONS", {})
            patch.setattr(library, "_load", cache(library._load.__wrapped__))
        yield


def random(dtype, *shapes, scale=1):
    generator = torch.Generator().manual_seed(0)
    return [(scale * torch.randn(shape, generator=generator)).to(dtype) for shape in shapes]


def assert_rounded_once(found, expected):
    rtol = torch.finfo(found.dtype).eps / 2
    atol = 3e-6 * max(expected.abs().max().item(), 1)
    torch.testing.assert_close(found.double(), expected.double(), rtol=rtol, atol=atol)


def assert_as_in_fp64(ours, reference, *inputs):
    """The result and the gradients, which must also be the same bits on three threads."""

    def results(function, leaves):
        out = function(*(x.requires_grad_() for x in leaves))
        upstream = torch.arange(out.numel()).square().sin().mul(8).round().view(out.shape) / 8
        return [out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]

    found = results(ours, [x.detach() for x in inputs])
    for pair in zip(found, results(reference, [x.detach().double() for x in inputs]), strict=True):
        assert_rounded_once(*pair)
    with threads(3):
        assert all(map(torch.equal, found, results(ours, [x.detach() for x in inputs])))


def laid_out(x, layout):
    if layout == "by columns":
        return x.T.contiguous().T
    if layout == "part of a wider one":
        return functional.pad(x, (3, 2), value=torch.nan)[:, 3:-2]
    if layout == "with gaps":
        return torch.stack([x, x * torch.nan], -1)[..., 0]
    return x


layouts = st.sampled_from(["by rows", "by columns", "part of a wider one", "with gaps"])


@pytest.mark.parametrize("rows", [1, 8, 17, 64, 65, 131])
@given(
    st.sampled_from([1, 7, 288, 289, 700, 801]), st.sampled_from([1, 9, 16, 32, 50, 801]), st.data()
)
def test_a_product_is_right_and_the_same_bits_in_any_layout_and_batch(rows, terms, columns, data):
    left, right = random(torch.float32, (rows, terms), (terms, columns))
    dtype = data.draw(dtypes)
    left, right = left.to(dtype), right.to(data.draw(st.just(dtype) | dtypes))
    found = matmul(left, right)
    assert_rounded_once(found, left.double() @ right.double())
    left, right = laid_out(left, data.draw(layouts)), laid_out(right, data.draw(layouts))
    with threads(3):
        assert torch.equal(matmul(left, right), found)
        assert torch.equal(matmul(left, right, dtype), found.to(dtype))
    assert torch.equal(matmul(left[-1:], right), found[-1:])


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_product_reads_nothing_past_its_operands(rows, dtype):
    """NaNs surround them. An odd number of terms leaves half a pair."""
    for terms, turn_left, turn_right in itertools.product([33, 1600], *[[False, True]] * 2):
        left, right = (
            functional.pad(x.T if turn else x, (2, 2, 2, 2), value=torch.nan)[2:-2, 2:-2]
            for x, turn in [
                (torch.ones(rows, terms, dtype=dtype), turn_left),
                (torch.ones(terms, 1570, dtype=dtype), turn_right),
            ]
        )
        found = matmul(left.T if turn_left else left, right.T if turn_right else right, dtype)
        assert (found == terms).all()


def test_products_of_empty_repeated_and_unfit_operands():
    assert torch.equal(matmul(torch.ones(2, 0), torch.ones(0, 3)), torch.zeros(2, 3))
    assert matmul(torch.ones(0, 2), torch.ones(2, 3)).shape == (0, 3)
    for shape in [(1, 1), (1, 9), (70, 1)]:
        assert (matmul(torch.ones(shape).expand(70, 9), torch.ones(9, 3)) == 9).all()
    with pytest.raises(RuntimeError, match=r"cannot multiply \(2, 3\) by \(4, 5\)"):
        matmul(torch.ones(2, 3), torch.ones(4, 5))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_16_bit_results_are_rounded_as_torch_rounds(dtype):
    """Turning by an angle of 0 only copies."""
    ties = 1 + torch.arange(64) * torch.finfo(dtype).eps / 2
    special = torch.tensor([torch.inf, -torch.inf, torch.nan, 3.4e38, 65520, 65519, 1e-7, -0.0])
    all_ones = torch.tensor([-1, 2**31 - 1], dtype=torch.int32).view(torch.float32)  # also NaNs
    x = torch.cat([torch.zeros(2), ties, -ties, special, all_ones]).view(1, 1, 1, -1)
    found = layers.rotate(x, torch.ones(1, 1, 2), torch.zeros(1, 1, 2), dtype)
    torch.testing.assert_close(found, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 5), (2, 100, 203)])
@pytest.mark.parametrize(("dtype", "weight_dtype"), [*zip(DTYPES, DTYPES, strict=True), DTYPES[:2]])
def test_rms_norm(shape, dtype, weight_dtype):
    def reference(x, weight):
        return functional.rms_norm(x, shape[-1:], weight, 1e-2)

    inputs = *random(dtype, shape, scale=300), *random(weight_dtype, shape[-1:])
    assert_as_in_fp64(partial(layers.rms_norm, epsilon=1e-2), reference, *inputs)


@pytest.mark.parametrize("is_gelu", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gate_of_two_layers_and_of_a_joint_one(dtype, is_gelu):
    def reference(gate, up):
        return (
            functional.gelu(gate, approximate="tanh") if is_gelu else functional.silu(gate)
        ) * up

    gate, up = random(dtype, (2, 50, 203), (2, 50, 203), scale=3)
    gate[0, 0, :4] = torch.tensor([-200, -88, 88, 200]) / (20 if is_gelu else 1)
    ours = partial(layers.gated, is_gelu=is_gelu)
    assert_as_in_fp64(ours, reference, gate, up)
    assert torch.equal(ours(*torch.cat([gate, up], -1).chunk(2, -1)), ours(gate, up))


@pytest.mark.parametrize(("rows", "angle_rows", "turned"), [(1, 1, 64), (2, 1, 18), (2, 2, 2)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_rotary_embedding(dtype, rows, angle_rows, turned):
    def reference(x):
        first, second, rest = x.split([turned // 2, turned // 2, 64 - turned], -1)
        whole, swapped = torch.cat([first, second], -1), torch.cat([-second, first], -1)
        return torch.cat([whole * cos[:, None] + swapped * sin[:, None], rest], -1)

    cos, sin = random(torch.float32, *[(angle_rows, 200, turned)] * 2)
    ours = partial(layers.rotate, cos=cos, sin=sin, dtype=dtype)
    (by_head,), (joint,) = random(dtype, (rows, 3, 200, 64)), random(dtype, (rows, 200, 3, 192))
    for x in (by_head, joint.transpose(1, 2)[..., 64:128]):
        assert_as_in_fp64(ours, reference, x)


def attend_row_by_row(q, k, v, keys, queries, window):
    results = []
    for x, y, z in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
        behind = torch.arange(len(y))[-len(x) :, None] - torch.arange(len(y))
        is_seen = (behind >= 0) & (behind < (window or len(y)))
        by_head = (part.transpose(0, 1) for part in (x, y, z))
        out = functional.scaled_dot_product_attention(*by_head, is_seen, scale=0.3, enable_gqa=True)
        results.append(out.transpose(0, 1))
    return torch.cat(results)


@given(
    st.lists(st.sampled_from([(1, 1), (17, 17), (40, 3), (290, 270)]), min_size=1, max_size=3),
    st.sampled_from([(1, 1), (9, 3), (18, 2), (19, 1), (35, 1)]),
    st.sampled_from([(8, 8), (24, 16), (24, 48), (5, 19)]),
    st.sampled_from([None, 1, 21]),
    st.sampled_from([*zip(DTYPES, DTYPES, strict=True), DTYPES[:2]]),
)
def test_attention_is_right_and_decoding_gives_its_bits(rows, heads, sizes, window, dtypes):
    keys, queries = map(list, zip(*rows, strict=True))
    q, k = random(dtypes[0], (sum(queries), heads[0], sizes[0]), (sum(keys), heads[1], sizes[0]))
    (v,) = random(dtypes[1], (sum(keys), heads[1], sizes[1]))
    packed = attention.PackedRows(torch.tensor(keys), torch.tensor(queries))
    ours = partial(attention.packed_attention, rows=packed, scale=0.3, window=window)
    reference = partial(attend_row_by_row, keys=keys, queries=queries, window=window)
    assert_as_in_fp64(ours, reference, q, k, v)

    blocks = torch.randperm(len(keys) * 19, generator=torch.Generator().manual_seed(0)).view(-1, 19)
    slots = (blocks[..., None] * 16 + torch.arange(16)).flatten(1)
    slots = torch.cat([own[:length] for own, length in zip(slots, keys, strict=True)])
    cache = [x.new_full((blocks.numel(), 16, *x.shape[1:]), torch.nan) for x in (k, v)]
    for stored, x in zip(cache, (k, v), strict=True):
        stored.flatten(0, 1)[slots] = x
    last = torch.tensor(queries).cumsum(0) - 1
    paged = attention.PagedRows(blocks, torch.tensor(keys), 16)
    for count in (1, 4):  # with fewer rows than threads, a row's heads are shared out
        with threads(count):
            decoded = attention.paged_attention(q[last], *cache, paged, 0.3, window)
        assert torch.equal(decoded, ours(q, k, v)[last])


@pytest.mark.parametrize(("block", "length"), [(2, 5), (-1, 5), (1, 9), (1, 0)])
def test_decoding_refuses_a_row_outside_the_cache(block, length):
    rows = attention.PagedRows(torch.tensor([[0, block]]), torch.tensor([length]), 4)
    with pytest.raises(IndexError, match="outside"):
        attention.paged_attention(torch.ones(1, 1, 8), *torch.ones(2, 2, 4, 1, 8), rows, 1.0, None)


def test_an_overflow_reaches_the_result():
    lengths = torch.tensor([3])
    for place in range(3):
        inputs = torch.ones(3, 3, 1, 8)
        inputs[place, 2, 0, 5] = torch.inf
        out = attention.packed_attention(*inputs, attention.PackedRows(lengths, lengths), 1.0, None)
        assert not out[2].isfinite().all()
    for bad in (torch.nan, torch.inf):
        x, targets = torch.tensor([[0.0, bad, 1.0]]), torch.tensor([0])
        assert logits.Distribution(x, targets, None, 1, None, x.dtype).target_logprobs.isnan()
        token, logprob = logits.draw(x, torch.tensor([0.5]), None)
        assert logprob.isnan() and 0 <= token < 3
        assert not layers.gated(x, x, False).isfinite().all()
        assert not layers.rms_norm(x, torch.ones(3), 0.1).isfinite().all()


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

    found = logits.Distribution(rounded, targets, floors, 0.7, cap, dtype)
    assert_rounded_once(found.target_logprobs, logprobs)
    assert_rounded_once(found.entropy(), entropy)
    assert_rounded_once(found.gradient(*upstream.float()), gradient)


def test_each_token_is_drawn_for_its_share_of_the_uniforms():
    (x,), count = random(torch.float32, (700,), scale=2), 20000
    x[[0, 350, -1]] = -torch.inf
    uniforms = (torch.arange(count) + 0.5) / count
    uniforms[[0, -1]] = torch.tensor([0, 1 - 2**-24])
    rows, floors = x.expand(count, -1), torch.full((count,), -1.0)
    tokens, logprobs = logits.draw(rows, uniforms, floors)
    probs = x.double().masked_fill(x < -1, -torch.inf).softmax(0)
    assert (probs[tokens] > 0).all() and (tokens.diff() >= 0).all()
    assert (tokens.bincount(minlength=700) - count * probs).abs().max() < 2
    trained = logits.Distribution(rows, tokens, floors, 1, None, x.dtype).target_logprobs
    assert torch.equal(logprobs, trained)
