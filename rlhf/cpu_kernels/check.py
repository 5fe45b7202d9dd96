"""Compare what this machine's compiler made of the kernels with fp64, forward and backward.

The sizes are odd, so that the ends of rows and tiles are covered, and a product has several runs.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from rlhf.cpu_kernels import attention, layers, logits
from rlhf.cpu_kernels.matmul import matmul

_Function = Callable[..., Tensor]


def wrong_kernels() -> list[str]:
    """The names of those whose results are not within rounding of the reference."""
    # Gradient checkpointing must not take the check's tensors for a model's.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"), hooks:
        return sorted({name for name, is_right in _comparisons() if not is_right})


def _comparisons() -> Iterator[tuple[str, bool]]:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for rows in (3, 71):
            left, right = _random(dtype, (rows, 801), (43, 801))
            exact = left.double() @ right.double().T
            for result in {dtype, torch.float32}:
                yield "products", _is_close(matmul(left, right.T, result), exact)
            yield (
                "products",
                _is_close(matmul(left.T, left[:, :43]), left.double().T @ left.double()[:, :43]),
            )
        ours = partial(layers.rms_norm, epsilon=0.1)
        yield "the RMS norm", _agree(ours, _rms_norm, _random(dtype, (3, 19), (19,)))
        ours = partial(layers.gated, is_gelu=False)
        yield "the MLP's gate", _agree(ours, _gated, _random(dtype, (3, 19), (3, 19)))
        x, cos, sin = _random(dtype, (1, 2, 3, 21), (1, 3, 18), (1, 3, 18))
        ours = partial(layers.rotate, cos=cos, sin=sin, dtype=dtype)
        yield "the rotary embedding", _agree(ours, partial(_rotate, cos=cos, sin=sin), [x])
        lengths = torch.tensor([11])
        row = attention.PackedRows(lengths, lengths)
        ours = partial(attention.packed_attention, rows=row, scale=0.3, window=None)
        yield "attention", _agree(ours, _attend, _random(dtype, (11, 2, 19), *[(11, 1, 19)] * 2))
        yield "decoding", _decodes_as_a_whole_row(dtype)
    yield "the head's log-probs", _logits_are_right()


def _decodes_as_a_whole_row(dtype: torch.dtype) -> bool:
    (q, k, v), length = _random(dtype, (1, 2, 19), *[(3, 4, 1, 19)] * 2), torch.tensor([11])
    paged = attention.PagedRows(torch.tensor([[0, 1, 2]]), length, 4)
    decoded = attention.paged_attention(q, k, v, paged, 0.3, None)
    k, v = (x.flatten(0, 1)[:11] for x in (k, v))
    packed = attention.PackedRows(length, torch.tensor([1]))
    return torch.equal(decoded, attention.packed_attention(q, k, v, packed, 0.3, None))


def _logits_are_right() -> bool:
    (x,), each, targets = _random(torch.float32, (3, 531)), [0, 1, 2], torch.tensor([530, 0, 77])
    exact = x.double().requires_grad_()
    logprobs = exact.log_softmax(1)
    probs = logprobs.exp()
    own, entropy = logprobs[each, targets], -(probs * logprobs).sum(1)
    (gradient,) = torch.autograd.grad((own + entropy).sum(), exact)
    tokens, _ = logits.draw(x, (probs.cumsum(1) - probs / 2)[each, targets].detach(), None)
    found = logits.Distribution(x, targets, None, 1.0, None, torch.float32)
    return (
        torch.equal(tokens, targets)
        and _is_close(found.target_logprobs, own)
        and _is_close(found.entropy(), entropy)
        and _is_close(found.gradient(torch.ones(3), torch.ones(3)), gradient)
    )


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = x.split(cos.shape[-1] // 2, -1)
    turned = torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([turned, rest], -1)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = 0.3 * q.transpose(0, 1) @ k[:, 0].T
    unseen = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return (scores.masked_fill(unseen, -torch.inf).softmax(-1) @ v[:, 0]).transpose(0, 1)


def _agree(ours: _Function, reference: _Function, inputs: list[Tensor]) -> bool:
    results = []
    for function, dtype in ((ours, inputs[0].dtype), (reference, torch.float64)):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves)
        (upstream,) = _random(inputs[0].dtype, out.shape, seed=1)
        results.append([out, *torch.autograd.grad(out, leaves, upstream.to(dtype))])
    return all(map(_is_close, *results))


def _is_close(found: Tensor, expected: Tensor) -> bool:
    tolerance = max(torch.finfo(found.dtype).eps, 1e-5)
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())


def _random(dtype: torch.dtype, *shapes: tuple[int, ...], seed: int = 0) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
