"""The real Triton kernels: against fp64 in Triton's interpreter, and compiled for two cards."""

import pytest
import torch
from torch.nn import functional

from rlhf.kernels.backend import AttentionSpec, Backend, BlockTables, RowLengths
from rlhf.kernels.cuda.backend import KERNELS, CudaBackend
from rlhf.kernels.logits import Candidates
from rlhf.kernels.sizes import GPU_SIZES
from rlhf.models import head
from tests.cuda.observing import observe
from tests.support.candidates import LIMITS, awkward_logits, by_sorting
from tests.support.cuda import counters, on_virtual_gpus

triton_kernels = pytest.importorskip("tests.support.cuda.triton_kernels")
decoding, sampling = (
    pytest.importorskip(f"rlhf.kernels.cuda.{name}") for name in ("decoding", "sampling")
)

pytestmark = pytest.mark.slow

GPU = torch.device("cuda", 0)
BACKEND = CudaBackend(GPU, KERNELS)
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def interpreted(function):
    seen = observe(1, _with_real_kernels, function)
    assert not seen.fallbacks
    return set(seen.counters.triton_calls)


def _with_real_kernels(function):
    triton_kernels.use_real_kernels()
    torch.manual_seed(0)
    function()


def random(dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(GPU, dtype)


def _decode_steps():
    lengths, size = torch.tensor([300, 1, 16, 17, 129]), 16
    blocks = torch.randperm(5 * 19).view(5, 19)
    # Query heads of two tiles, sizes that are no power of two, and fp32 keys beside 16-bit values.
    for key_dtype, dtype, heads, key_size, value_size, params, splits in [
        (BF16, BF16, 14, 64, 64, AttentionSpec(0.2), 1),
        (FP16, FP16, 36, 24, 12, AttentionSpec(0.2, 140, sinks=random(FP16, 36, scale=3)), 2),
        (FP32, BF16, 2, 80, 80, AttentionSpec(0.2, window=1), 2),
        (FP32, FP32, 4, 256, 256, AttentionSpec(0.2, softcap=3.0), 16),
    ]:
        q, k = random(key_dtype, 5, heads + 2, key_size).split([heads, 2], 1)
        v = random(dtype, 5, 2, value_size)
        stored = [random(x.dtype, blocks.numel(), size, *x.shape[1:]) for x in (k, v)]
        wanted, expected = [x.cpu() for x in stored], []
        for row, length in enumerate(lengths.tolist()):
            slots = (blocks[row, :, None] * size + torch.arange(size)).flatten()
            for x, after, new in zip(stored, wanted, (k, v), strict=True):
                x.flatten(0, 1)[slots[length - 1 :].to(GPU)] = torch.nan  # none may be read
                after.flatten(0, 1)[slots[length:]] = torch.nan
                after.flatten(0, 1)[slots[length - 1]] = new[row].cpu()
            seen = slots[:length][-(params.window or length) :]
            keys, values = (
                x.flatten(0, 1)[seen].double().repeat_interleave(heads // 2, 1) for x in wanted
            )
            scores = (q[row].cpu() * keys).sum(2, keepdim=True) * params.scale
            scores = params.softcap * (scores / params.softcap).tanh() if params.softcap else scores
            sinks = 0 if params.sinks is None else params.sinks.cpu().double().exp()[:, None]
            expected.append((scores.exp() * values).sum(0) / (scores.exp().sum(0) + sinks))

        tables = BlockTables(blocks.to(GPU), lengths.to(GPU), size)
        found = decoding.store_and_attend(q, k, v, stored, tables, params, splits).cpu()
        error = max(torch.finfo(dtype).eps, 5e-6)
        torch.testing.assert_close(found.double(), torch.stack(expected), rtol=error, atol=error)
        torch.testing.assert_close(
            [x.cpu() for x in stored], wanted, rtol=0, atol=0, equal_nan=True
        )


def test_a_decode_steps_attention():
    assert interpreted(_decode_steps) == {"_decode", "_merge"}


def _fp32_attention():
    """Rows of several tiles, of which the last has more keys than queries."""
    lengths, queries = torch.tensor([1, 70, 75]), torch.tensor([1, 70, 9])
    for heads, size, spec, offset in [
        (3, 24, AttentionSpec(0.2), 10),  # as in Pythia, where the scores are large and alike
        (2, 80, AttentionSpec(0.2, window=20, softcap=3.0), 0),
    ]:
        inputs = [torch.randn(80, heads, size) + offset, torch.randn(146, 1, size) + offset]
        inputs.append(torch.randn(146, 1, size // 2))
        upstream, results = torch.randn(80, heads, size // 2), []
        plain = Backend(torch.device("cpu"))
        for backend, dtype in [(BACKEND, FP32), (plain, FP32), (plain, torch.float64)]:
            leaves = [x.to(backend.device, dtype, copy=True).requires_grad_() for x in inputs]
            out = backend.attention(*leaves, RowLengths(lengths, backend.device, queries), spec)
            gradients = torch.autograd.grad(out, leaves, upstream.to(out))
            results.append([x.cpu() for x in (out, *gradients)])
        for ours, in_fp32, exact in zip(*results, strict=True):
            assert (ours - exact).norm() <= 8 * (in_fp32 - exact).norm()


def test_fp32_attention_and_its_gradients_are_about_as_accurate_as_torchs():
    assert interpreted(_fp32_attention) == {"_attention", "_attention_gradients"}


def _heads():
    GPU_SIZES.logit_chunk = 2 * 4200  # so that a chunk is computed again for its gradient
    ids, sizes = torch.tensor([4199, 0, 77]).to(GPU), torch.tensor([1, 3000, 40])
    for dtype, cap, counts in [(FP32, None, None), (FP32, 9.0, sizes), (BF16, None, None)]:
        layer = torch.nn.Linear(8, 4200, bias=dtype == FP32).to(GPU, dtype)
        hidden = random(dtype, 3, 8, scale=5).requires_grad_()
        inputs, upstream = [hidden, *layer.parameters()], random(FP32, 2, 3)
        ours = head.LanguageHead(layer, BACKEND)
        found = ours(hidden, head.LogitTransform(1.5, cap), head.Targets(ids, counts, True))

        exact = [x.detach().double().requires_grad_() for x in inputs]
        logits = functional.linear(*exact) * 1.5
        logits = logits if cap is None else cap * (logits / cap).tanh()
        rows = []
        for z, target, count in zip(
            logits, ids, [4200] * 3 if counts is None else counts, strict=True
        ):
            top = z.topk(int(count)).values
            entropy = -(top.softmax(0) * top.log_softmax(0)).sum()
            rows.append(torch.stack([z[target] - top.logsumexp(0), entropy]))
        expected = torch.stack(rows, 1)
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5)
        gradients = torch.autograd.grad(found, inputs, upstream)
        wanted = torch.autograd.grad(expected, exact, upstream.double())
        for x, y in zip(gradients, wanted, strict=True):
            assert (x - y).norm() <= max(torch.finfo(dtype).eps, 1e-5) * y.norm()


def test_the_heads_logprobs_and_entropy():
    assert interpreted(_heads) == {"_summarize", "_logit_gradient"}


def draw(logits, uniforms, top_k, top_p):
    drawn = BACKEND.sample(logits.to(GPU), uniforms.to(GPU), top_k, top_p)
    return [x.cpu() for x in drawn]


def _draws():
    logits = awkward_logits(8301)
    for top_k, top_p in [(None, None), *LIMITS]:
        is_kept, counts = by_sorting(logits, top_k, top_p)
        logprobs = logits.double().where(is_kept, -torch.inf).log_softmax(1)
        uniforms = torch.rand(len(logits))
        uniforms[3], uniforms[6] = 1 - 1e-5, 0
        tokens, found, found_counts = draw(logits, uniforms, top_k, top_p)
        assert torch.equal(found_counts, counts)
        own, end = (
            x.gather(1, tokens[:, None])[:, 0] for x in (logprobs, logprobs.exp().cumsum(1))
        )
        torch.testing.assert_close(found.double(), own, rtol=0, atol=2e-6)
        assert ((end - own.exp() - 1e-6 <= uniforms) & (uniforms <= end + 1e-6)).all()


def test_sampling():
    assert interpreted(_draws) == {"_sample"}


def _edges():
    logits = awkward_logits(61)
    for top_k, top_p in LIMITS:
        on_gpu = logits.to(GPU)
        counters.waits.clear()
        found = sampling.find_candidates(on_gpu, top_k, top_p)
        assert not counters.waits
        is_kept, counts = by_sorting(logits, top_k, top_p)
        assert torch.equal(logits >= found.floors.cpu()[:, None], is_kept)
        assert torch.equal(found.counts.cpu(), counts)
        assert torch.equal(found.likeliest.cpu(), logits.argmax(1))

    # Whatever rounding does to a top_p near 1, the trainer must find the same floor by the count.
    found = sampling.find_candidates(on_gpu, None, 1 - 1e-9)
    falling = on_gpu.sort(descending=True).values
    assert torch.equal(falling.gather(1, found.counts[:, None] - 1)[:, 0], found.floors)

    # If the cumulative sum never passes the target, the likeliest token is taken.
    assert draw(logits[:1], torch.tensor([1.01]), None, None)[0] == logits[0].argmax()

    broken = logits[:3].clone()  # as from a model that overflows
    broken[0], broken[1, 5], broken[2, 5] = torch.nan, torch.nan, torch.inf
    for top_k, top_p in [(None, None), (7, 0.9)]:
        tokens, logprobs, counts = draw(broken, torch.full((3,), 0.5), top_k, top_p)
        assert logprobs.isnan().all() and 0 <= tokens.min() <= tokens.max() < 61
        assert 1 <= counts.min() <= counts.max() <= 61


def test_truncation_by_itself_and_logits_that_are_not_finite():
    assert interpreted(_edges) == {"_sample", "_candidates"}


def launch_all(rows):
    def leaf(dtype, *shape):
        return torch.zeros(shape, dtype=dtype, device=GPU, requires_grad=True)

    # The largest tiles, with and without splits.
    for dtype, size, softcap, splits in [(BF16, 64, None, 1), (FP32, 256, 50.0, 1 + rows % 15)]:
        q, k, keys = (leaf(dtype, *x, size) for x in [(rows, 14), (rows, 2), (3, 128, 2)])
        tables = BlockTables(leaf(FP32, rows, rows).long(), leaf(FP32, rows).long(), 128)
        params = AttentionSpec(0.1, rows, softcap, softcap and leaf(BF16, 14))
        decoding.store_and_attend(q, k, k, [keys, keys], tables, params, splits)

    x, weight, angles = leaf(FP32, rows, 896), leaf(BF16, 896), leaf(BF16, rows, 1, 64)
    with BACKEND.sampling():
        BACKEND.add_and_norm(x, x.bfloat16(), weight, 1e-6, BF16)
        BACKEND.rotate_both(*x.view(rows, 14, 64).split([12, 2], 1), angles, angles, BF16)
        BACKEND.gated_activation(*x.chunk(2, 1), "silu")
    q = x.view(rows, 14, 64)
    packed = RowLengths(torch.tensor([rows]), GPU)
    BACKEND.attention(q, q[:, :2], q[:, :2], packed, AttentionSpec(0.1, rows)).sum().backward()

    ids = torch.zeros(rows, dtype=torch.long, device=GPU)
    logits, numbers = torch.zeros((rows, 50257), device=GPU), torch.zeros(rows, device=GPU)
    for cap, candidates, dtype in [(None, None, BF16), (30.0, Candidates(numbers, ids, ids), FP32)]:
        BACKEND.log_probs(logits, ids, candidates).gradient(numbers, numbers, 1, cap, dtype)
    BACKEND.sample(logits, numbers, None, None)
    BACKEND.sample(logits, numbers, rows, 0.9)
    sampling.find_candidates(logits, None, 0.9)


def _compile(capability, cache):
    compiled = triton_kernels.compile_instead_of_running(capability, cache)
    launch_all(rows=5)
    first = compiled.copy()
    for kernel in first:
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 99 * 1024, kernel.name  # what sm_86 gives a program
    for rows in (1, 16):
        compiled.clear()
        launch_all(rows)
        assert [a.name for a, b in zip(compiled, first, strict=True) if a is not b] == []
    return len(first)


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles_once_for_all_batches(capability, tmp_path):
    assert on_virtual_gpus(1, _compile, capability, tmp_path) == [16]
