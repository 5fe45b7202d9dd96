import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from rlhf.kernels.choose import choose_backend
from rlhf.kernels.cpu import processor
from tests.support import tiny
from tests.support.policies import ROWS, wrap

DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def cpu_without_16_bits(monkeypatch):
    monkeypatch.setattr(processor, "has_native", lambda dtype: dtype not in DTYPES)
    # An earlier test's ZeRO-3 run leaves its own function here, with a backward pass of its own.
    monkeypatch.setattr(torch.nn.functional, "linear", torch._C._nn.linear)


def in_a_models_code(operation, *inputs):
    with choose_backend(torch.device("cpu"), inputs[0].dtype).function_mode():
        return operation(*inputs)


def our_linear(x, weight, bias=None):
    return choose_backend(x.device, x.dtype).linear(x, weight, bias, x.dtype)


def attention(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        (linear, [(3, 70, 32), (48, 32)]),
        (linear, [(70, 32), (48, 32), (48,)]),
        (our_linear, [(3, 70, 32), (48, 32), (48,)]),
        (our_linear, [(5, 64), (17000, 64)]),  # few rows and a large weight, which is cast in tiles
        (torch.bmm, [(2, 9, 16), (2, 16, 7)]),
        (torch.baddbmm, [(2, 9, 7), (2, 9, 16), (2, 16, 7)]),
        (attention, [(2, 3, 20, 8)] * 3),
    ],
)
def test_results_and_gradients_are_rounded_once(operation, shapes, dtype):
    generator = torch.Generator().manual_seed(0)
    narrow = [torch.randn(x, generator=generator).to(dtype).requires_grad_() for x in shapes]
    wide = [x.detach().double().requires_grad_() for x in narrow]
    result, exact = in_a_models_code(operation, *narrow), operation(*wide)
    upstream = torch.randn(result.shape, generator=generator).to(dtype)
    found = [result, *torch.autograd.grad(result, narrow, upstream)]
    expected = [exact, *torch.autograd.grad(exact, wide, upstream.double())]
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == dtype
        assert (x.double() - y).norm() < torch.finfo(dtype).eps / 2 * y.norm()


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("family", ["llama", "mixtral", "bloom"])
def test_no_matmul_of_a_model_runs_in_16_bits_and_the_process_keeps_torchs_own(family, fast_paths):
    def dtypes_of(function):
        with torch.profiler.profile(record_shapes=True) as profile:
            function()
        names = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "flash_attention")
        events = [x for x in profile.events() if any(name in x.name for name in names)]
        return {event.input_dtypes[0] for event in events}

    options = {"fast_paths": fast_paths, "gradient_checkpointing": True}
    policy = wrap(tiny.make_model(family), dtype=torch.bfloat16, **options)
    assert dtypes_of(lambda: policy.logprobs(ROWS)[ROWS.mask].sum().backward()) == {"float"}
    x = torch.ones((8, 8), dtype=torch.bfloat16)
    assert dtypes_of(lambda: x @ x) == {"c10::BFloat16"}


@pytest.mark.parametrize("operation", [linear, our_linear])
def test_fp16_still_overflows_forward_and_backward(operation):
    x = torch.full((2, 4), 200.0, dtype=torch.float16, requires_grad=True)
    weight = torch.full((3, 4), 200.0, dtype=torch.float16)
    result = in_a_models_code(operation, x, weight)
    (gradient,) = torch.autograd.grad(result, x, torch.full_like(result, 200.0))
    assert result.isinf().all() and gradient.isinf().all()


def test_operands_of_different_dtypes_are_still_refused():
    with pytest.raises(RuntimeError, match="dtype"):
        in_a_models_code(torch.mm, torch.ones((2, 2), dtype=torch.bfloat16), torch.ones((2, 2)))
