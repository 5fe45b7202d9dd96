"""Linear attention with a decay: Gated DeltaNet and Mamba-2. Its state is S [heads, Dk, Dv].

    S = exp(g) S
    S = S + k uᵀ, where u = beta (v - Sᵀ k) with the delta rule, and else v
    out = Sᵀ q

`advance` does that for one token. `chunk` takes many at a time, in matmuls: see Yang, Kautz and
Hatamizadeh, "Gated Delta Networks" (2025), section 3.3.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.kernels.recurrent.segments import Segments, Waves
from rlhf.precision.dtypes import at_least_fp32

NORM_EPS = 1e-6
Matmul = Callable[[Tensor, Tensor], Tensor]
_WIDTH_MULTIPLE = 8  # oneDNN compiles a kernel for each shape


@dataclass(frozen=True)
class LinearAttention:
    """It takes `q` and `k` [tokens, key heads, Dk], `v` [tokens, heads, Dv], `g` [tokens, heads].

    With `beta` [tokens, heads] after those, it follows the delta rule.
    """

    scale: float = 1.0  # of the queries
    normalizes: bool = False  # whether queries and keys are first divided by their lengths


def operands(spec: LinearAttention, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs of the equations, each with three dimensions and at least fp32."""
    q, k, v, *gates = (x.to(at_least_fp32(x.dtype)) for x in inputs)
    if spec.normalizes:
        q, k = q * (_inverse_length(q) * spec.scale), k * _inverse_length(k)
    elif spec.scale != 1:
        q = q * spec.scale
    return [q, k, v, *(x[..., None] for x in gates)]


def zero_states(inputs: Sequence[Tensor], rows: int) -> Tensor:
    _, k, v, *_ = inputs
    return v.new_zeros((rows, v.shape[1], k.shape[2], v.shape[2]), dtype=at_least_fp32(v.dtype))


def step(spec: LinearAttention, inputs: Sequence[Tensor], advance: Callable[..., Tensor]) -> Tensor:
    q, k, v, *gates = operands(spec, inputs)
    if (repeats := v.shape[1] // k.shape[1]) > 1:
        q, k = (x.repeat_interleave(repeats, 1) for x in (q, k))
    return advance(q, k, v, *gates).to(inputs[2].dtype)


def advance(
    state: Tensor, q: Tensor, k: Tensor, u: Tensor, g: Tensor, beta: Tensor | None = None
) -> Tensor:
    """One token. It updates `state` [B, heads, Dk, Dv]. The others are [B, heads, D or 1].

    One matmul reads the old state for both the query and the key.
    """
    decay = g.exp()[..., None]
    by_query, by_key = (torch.stack([q, k], 2) @ state).mul_(decay).unbind(2)
    if beta is not None:
        u = beta * (u - by_key)
    state.mul_(decay).addcmul_(k[..., None], u[:, :, None])
    return by_query.addcmul((q * k).sum(2, keepdim=True), u)


def scan(
    spec: LinearAttention,
    inputs: Sequence[Tensor],
    segments: Segments,
    state: Tensor | None,
    size: int,
    chunk: Callable[..., tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    """Runs `chunk` on each wave of chunks, which have up to `size` tokens."""
    q, k, v, *gates = operands(spec, inputs)
    waves = segments.derive(Waves, size, v.shape[1], _WIDTH_MULTIPLE)
    state = zero_states(inputs, len(segments.roots)) if state is None else state
    shape = state.shape[1:]
    # Padding leaves the state as it is: it has no decay, and a key or a beta of 0.
    split = [waves.split(q), waves.split(k, zeros=len(gates) == 1), waves.split(v)]
    split += [waves.split(x, zeros=True) for x in gates]
    outputs, finals = [], []
    for sources, ends, *parts in zip(waves.sources, waves.ends, *split, strict=True):
        state = state if sources is None else state.index_select(0, sources)
        out, state = chunk(state.flatten(0, 1), *parts)
        state = state.view(-1, *shape)
        outputs.append(out.flatten(0, 1))
        finals.append(state.index_select(0, ends))
    out = torch.cat(outputs).index_select(0, waves.places).view(v.shape)
    return out.to(inputs[2].dtype), torch.cat(finals).index_select(0, waves.order)


def chunk(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    u: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    matmul: Matmul = torch.bmm,
) -> tuple[Tensor, Tensor]:
    """Results and the next state, from `state` [n, Dk, Dv] and inputs [n, tokens, D or 1]."""
    total = g.double().cumsum(1)  # in fp32, a large decay would blur the small ones after it
    since_start = _decay(total.to(g.dtype))
    decay = _decay((total - total.mT).to(g.dtype).tril()).tril()
    if beta is not None:
        # The inverse is taken without the decay, which only scales its entries.
        identity = torch.eye(k.shape[1], dtype=k.dtype, device=k.device)
        inverse = torch.linalg.solve_triangular(
            matmul(k, k.mT) * beta, identity, upper=False, unitriangular=True
        )
        u = matmul(decay * beta.mT * inverse, u.addcmul(matmul(k, state), since_start, value=-1))
    out = matmul(matmul(q, k.mT) * decay, u).addcmul(matmul(q, state), since_start)
    return out, matmul(k.mT, u * decay[:, -1, :, None]).addcmul(state, since_start[:, -1:])


def _decay(log: Tensor) -> Tensor:
    """Far below rounding it is 0, since a CPU is very slow with subnormal numbers."""
    return log.masked_fill(log < math.log(torch.finfo(log.dtype).tiny) / 3, -math.inf).exp()


def _inverse_length(x: Tensor) -> Tensor:
    return ((x * x).contiguous().sum(-1, keepdim=True) + NORM_EPS).rsqrt()
