"""The Triton kernels of `numerics.exact`, interpreted on the virtual device."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional

from rlhf.errors import RLHFError
from rlhf.kernels import choose
from rlhf.kernels.backend import AttentionSpec, BlockTables, RowLengths
from tests.support.cuda import counters, on_virtual_gpus

triton_kernels = pytest.importorskip("tests.support.cuda.triton_kernels")
cuda, cuda_attention, cuda_matmul, cuda_sums = (
    pytest.importorskip(f"rlhf.kernels.{name}")
    for name in ("exact.cuda", "cuda.attention", "exact.cuda_matmul", "exact.cuda_sums")
)

pytestmark = pytest.mark.slow

GPU = torch.device("cuda", 0)
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
every_dtype = pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)


def backend():
    return cuda.ExactCudaBackend(GPU, {"attention"})


def on_gpu(function, *args):
    return on_virtual_gpus(1, _seeded, function, *args)[0]


def _seeded(function, *args):
    triton_kernels.use_real_kernels("_attention")
    torch.manual_seed(0)
    return function(*args)


def random(dtype, *shape):
    return torch.randn(shape).to(GPU, dtype)


def assert_rounded(found, expected):
    """`found` is the fp64 result, rounded once to its dtype, but for fp32's error in the sums."""
    slack = 2e-6 * expected.abs().max().item()
    rounding = torch.finfo(found.dtype).eps / 2
    torch.testing.assert_close(found.double(), expected, rtol=rounding, atol=slack)


def assert_right_in_any_batch(kernel, x, expected):
    whole = kernel(x)
    assert_rounded(whole, expected)
    order = torch.randperm(len(x))[: len(x) // 2 + 1].to(GPU)
    assert torch.equal(kernel(x[order]), whole[order])
    assert torch.equal(kernel(x[-1:]), whole[-1:])
    assert kernel(x[:0]).shape == whole[:0].shape


def _matmuls(dtype):
    # Several tiles each way, LoRA's rank on either side, and more than one band of row tiles.
    for rows, depth, columns in [(67, 150, 131), (5, 4, 33), (1100, 9, 130)]:
        x, weight = random(dtype, rows, depth + 1)[:, 1:], random(dtype, columns, depth)
        bias, exact = random(FP32, columns), x.double() @ weight.double().T
        kernel = partial(cuda_matmul.matmul, weight=weight, bias=bias, dtype=dtype)
        assert_right_in_any_batch(kernel, x, exact + bias)
        assert_rounded(cuda_matmul.matmul(x, weight.T.contiguous().T, None, FP32), exact)


@every_dtype
def test_matmuls(dtype):
    on_gpu(_matmuls, dtype)


def _experts():
    for dtype, sizes in [(BF16, [0, 130, 1, 0, 64]), (FP32, [1, 0, 1]), (FP16, [65])]:
        x, stack = random(dtype, sum(sizes) + 2, 70), random(dtype, len(sizes), 140, 70)
        ends = torch.tensor(sizes).cumsum(0).int().to(GPU)
        parts = list(zip(x[:-2].split(sizes), stack, strict=True))  # no expert has the last rows
        for weights in (stack, stack.mT.contiguous().mT):
            found = cuda_matmul.grouped_matmul(x, weights, ends)[:-2]
            assert_rounded(found, torch.cat([a.double() @ b.double().T for a, b in parts]))
        assert torch.equal(found, torch.cat([cuda_matmul.matmul(*x, None, dtype) for x in parts]))


def test_each_expert_multiplies_its_own_rows():
    on_gpu(_experts)


def _norms(dtype):
    for rows, width in [(300, 6), (9, 576), (2, 4100)]:
        x, weight, bias = random(dtype, rows, width) + 2, *random(dtype, 2, width)
        exact = x.double(), [width], weight.double()
        assert_right_in_any_batch(cuda_sums.row_sum, x, x.double().sum(1))
        rms = partial(cuda_sums.rms_norm, weight=weight, eps=0.1)
        assert_right_in_any_batch(rms, x, functional.rms_norm(*exact, 0.1))
        layer = partial(cuda_sums.layer_norm, weight=weight, bias=bias, eps=0.1)
        assert_right_in_any_batch(layer, x, functional.layer_norm(*exact, bias.double(), 0.1))
    plain = functional.layer_norm(x.double(), [width], eps=0)
    assert_rounded(cuda_sums.layer_norm(x, None, None, 0), plain)


@every_dtype
def test_sums_and_norms(dtype):
    on_gpu(_norms, dtype)


def _distributions():
    for rows, width in [(300, 4), (3, 8195)]:
        x = 5 * random(FP32, rows, width) + 100
        assert_right_in_any_batch(cuda_sums.softmax, x, x.double().softmax(1))

    logits = [[3, -1e20, 3], [3, -torch.inf, 3], [1, torch.nan, 2], [1, torch.inf, 2]]
    logits = torch.tensor(logits).to(GPU)
    expected = logits.softmax(1)
    torch.testing.assert_close(cuda_sums.softmax(logits), expected, equal_nan=True)


def test_softmax():
    on_gpu(_distributions)


def reference_attention(q, k, v, params):
    """One whole row in fp64."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * params.scale
    if params.softcap:
        scores = (scores / params.softcap).tanh() * params.softcap
    is_seen = torch.ones(len(q), len(q), dtype=torch.bool, device=GPU).tril()
    scores = scores.where(is_seen.triu(1 - (params.window or len(q))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1)


def paged(tensors, lengths, block_size):
    """The rows in shuffled blocks, and their tables. Every slot that no row owns holds NaN."""
    width = max(lengths) // block_size + 2
    blocks = torch.randperm(len(lengths) * width).view(-1, width).to(GPU)
    slots = (blocks[:, :, None] * block_size + torch.arange(block_size, device=GPU)).flatten(1)
    owned = torch.cat([row[:length] for row, length in zip(slots, lengths, strict=True)])
    caches = [x.new_full((slots.numel(), *x.shape[1:]), torch.nan) for x in tensors]
    caches = [x.index_copy(0, owned, new) for x, new in zip(caches, tensors, strict=True)]
    return [x.unflatten(0, (-1, block_size)) for x in caches], blocks


def _attention(key_dtype, value_dtype, heads, key_heads, key_size, value_size, window, softcap):
    lengths, params = [1, 133, 20], AttentionSpec(0.3, window, softcap)
    sizes = torch.tensor(lengths)
    q = random(key_dtype, heads, 154, key_size).transpose(0, 1)
    k, v = (
        random(key_dtype, 154, key_heads, key_size),
        random(value_dtype, 154, key_heads, value_size),
    )
    whole, logsumexp = cuda_attention.attend(
        q, k, v, cuda_attention.Rows.packed(RowLengths(sizes, GPU)), params
    )
    rows = zip(*(x.split(lengths) for x in (q, k, v)), strict=True)
    outputs, logsumexps = zip(*(reference_attention(*row, params) for row in rows), strict=True)
    # As in flash attention, the softmax's weights are rounded to the values' dtype.
    tolerance = max(2 * torch.finfo(value_dtype).eps, 1e-5)
    assert whole.dtype == value_dtype
    torch.testing.assert_close(whole.double(), torch.cat(outputs), rtol=0, atol=tolerance)
    torch.testing.assert_close(logsumexp.double(), torch.cat(logsumexps, 1), rtol=0, atol=1e-5)

    last = torch.tensor([0, *range(99, 134), 152, 153]).to(GPU)
    tails = RowLengths(sizes, GPU, query_lengths=torch.tensor([1, 35, 2]))
    assert torch.equal(backend().attention(q[last], k, v, tails, params), whole[last])

    for block_size, positions in [(16, [0, 132, 19]), (5, [0, 63, 0]), (256, [0, 64, 7])]:
        caches, blocks = paged((k, v), lengths, block_size)
        tables = BlockTables(blocks, torch.tensor(positions).to(GPU) + 1, block_size)
        tokens = (sizes.cumsum(0) - sizes + torch.tensor(positions)).to(GPU)
        decoded = backend()._attend_to_cache(q[tokens], *caches, tables, params)
        assert torch.equal(decoded, whole[tokens])


@pytest.mark.parametrize(
    "case",
    [
        (BF16, BF16, 6, 2, 80, 80, None, None),
        (FP16, FP16, 2, 1, 256, 256, 40, 2.0),
        (FP32, BF16, 2, 1, 24, 8, 1, None),
        (FP32, FP32, 2, 2, 8, 8, 70, 5.0),
    ],
    ids=["grouped", "wide-windowed-capped", "fp32-keys", "fp32"],
)
def test_attention_gives_a_token_the_same_bits_packed_and_paged(case):
    on_gpu(_attention, *case)


def _replay():
    x, weight = random(BF16, 3, 32), random(BF16, 32, 32)
    ends, lengths = torch.tensor([1, 3]).int().to(GPU), torch.tensor([1, 2, 3]).to(GPU)
    blocks, cache = torch.arange(3, device=GPU)[:, None], random(BF16, 3, 8, 1, 16)

    def step():
        q = cuda_matmul.grouped_matmul(
            cuda_sums.rms_norm(x, None, 0.1), weight.expand(2, -1, -1), ends
        )
        tables, params = BlockTables(blocks, lengths, 8), AttentionSpec(0.1)
        out = backend()._attend_to_cache(q.view(3, 2, 16), cache, cache, tables, params)
        return cuda_sums.row_sum(
            cuda_sums.softmax(cuda_matmul.matmul(out.flatten(1), weight, None, FP32))
        )

    before, graph = step(), torch.cuda.CUDAGraph()
    graph.capture_begin()
    replayed = step()
    graph.capture_end()
    lengths += 4
    counters.reset()
    graph.replay()
    assert counters.kernels == 0
    assert torch.equal(replayed, step()) and not torch.equal(replayed, before)


def test_a_graph_replays_the_kernels_on_new_lengths():
    on_gpu(_replay)


def _reasons():
    def reason(dtype=FP32):
        choose._why_no_exact_backend.cache_clear()
        with pytest.raises(RLHFError, match=r"numerics\.exact=true cannot be kept") as refusal:
            choose.choose_backend(GPU, dtype, exact=True)
        return str(refusal.value)

    def with_matmul(function):
        return mock.patch.object(cuda.ExactCudaBackend, "linear_forward", staticmethod(function))

    assert choose.choose_backend(GPU, FP16, exact=True).is_exact
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=(7, 5)):
        assert "compute capability is below 8.0" in reason()

    def in_tf32(x, *rest):
        return cuda_matmul.matmul((x.view(torch.int32) & -(2**13)).view(FP32), *rest)

    def with_split_sums(x, weight, *rest):
        if len(x) == 1:
            x, weight = x.flip(1), weight.flip(1)
        return cuda_matmul.matmul(x, weight, *rest)

    with with_matmul(in_tf32):
        assert "kernel for linear can't be used, since its error is" in reason()
    with with_matmul(with_split_sums):
        assert "matmul rounds a row differently in another batch" in reason()
    with with_matmul(mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))):
        assert "Failed to find C compiler" in reason()
    full = torch.OutOfMemoryError("CUDA out of memory")
    with with_matmul(mock.Mock(side_effect=full)), pytest.raises(type(full)):
        reason()

    def without_window(q, k, v, rows, spec):
        return cuda_attention.attend(q, k, v, rows, AttentionSpec(spec.scale))

    def with_logsumexp_in_bits(*args):  # which makes only the gradients wrong
        out, logsumexp = cuda_attention.attend(*args)
        return out, logsumexp * 1.4427

    for wrong in (without_window, with_logsumexp_in_bits):
        with mock.patch("rlhf.kernels.cuda.attention_gradients.attend", wrong):
            assert "kernel for attention can't be used, since its error is" in reason(FP16)

    del sys.modules["rlhf.kernels.cuda.decoding"]
    with mock.patch.dict(sys.modules, triton=None):
        assert "Triton 3.6 or later is not installed" in reason(BF16)


def test_a_faulty_kernel_an_old_card_or_a_missing_triton_is_refused_with_the_reason():
    on_gpu(_reasons)


def _misuse():
    x = random(FP32, 2, 16)
    with pytest.raises(ValueError, match="cpu tensor"):
        cuda_sums.rms_norm(x, torch.ones(16), 0.1)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        cuda_sums.rms_norm(x, x[0, :15].clone(), 0.1)


def test_the_virtual_device_refuses_a_kernel_that_a_gpu_would():
    on_gpu(_misuse)
