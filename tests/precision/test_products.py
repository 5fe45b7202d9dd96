import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from rlhf.precision import products

DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def cpu_without_16_bit_products(monkeypatch):
    monkeypatch.setattr(products, "cpu_has_native", lambda dtype: dtype not in DTYPES)
    products.speed_up_cpu_products(torch.bfloat16)


def attention(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        (linear, [(3, 70, 32), (48, 32)]),
        (linear, [(70, 32), (48, 32), (48,)]),
        (linear, [(5, 64), (17000, 64)]),  # few rows and a large weight, which is cast in tiles
        (torch.bmm, [(2, 9, 16), (2, 16, 7)]),
        (torch.baddbmm, [(2, 9, 7), (2, 9, 16), (2, 16, 7)]),
        (attention, [(2, 3, 20, 8)] * 3),
    ],
)
def test_results_and_gradients_are_rounded_once(operation, shapes, dtype, either_kernels):
    generator = torch.Generator().manual_seed(0)
    narrow = [torch.randn(x, generator=generator).to(dtype).requires_grad_() for x in shapes]
    wide = [x.detach().double().requires_grad_() for x in narrow]
    result, exact = operation(*narrow), operation(*wide)
    upstream = torch.randn(result.shape, generator=generator).to(dtype)
    found = [result, *torch.autograd.grad(result, narrow, upstream)]
    expected = [exact, *torch.autograd.grad(exact, wide, upstream.double())]
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == dtype
        assert (x.double() - y).norm() < torch.finfo(dtype).eps / 2 * y.norm()


def test_the_products_run_in_fp32_forward_and_backward(without_cpu_kernels):
    x, weight = (torch.ones((8, 8), dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    with torch.profiler.profile(record_shapes=True) as profile:
        linear(x, weight).sum().backward()
    dtypes = [event.input_dtypes[0] for event in profile.events() if event.name == "aten::mm"]
    assert dtypes.count("float") == 3


def test_onednn_gets_no_operand_with_gaps(monkeypatch, without_cpu_kernels):
    """Its kernel for those is a thousand times slower. GPT-2's weights are cut into such tiles."""

    def dense_only(x, weight, _):
        assert weight.is_contiguous() or weight.T.is_contiguous()
        return x @ weight.T

    monkeypatch.setattr(products, "prefers_onednn", lambda is_thin: True)
    monkeypatch.setattr(products, "onednn_linear", dense_only)
    x, weight = torch.randn(40, 768), torch.randn(768, 2304)
    torch.testing.assert_close(products.matmul_fp32(x, weight), x @ weight, atol=1e-3, rtol=0)


def test_fp16_still_overflows_forward_and_backward(either_kernels):
    x = torch.full((2, 4), 200.0, dtype=torch.float16, requires_grad=True)
    weight = torch.full((3, 4), 200.0, dtype=torch.float16)
    result = linear(x, weight)
    (gradient,) = torch.autograd.grad(result, x, torch.full_like(result, 200.0))
    assert result.isinf().all() and gradient.isinf().all()


def test_operands_of_different_dtypes_are_still_refused():
    with pytest.raises(RuntimeError, match="dtype"):
        torch.mm(torch.ones((2, 2), dtype=torch.bfloat16), torch.ones((2, 2)))
