"""Linear attention with a decay: Gated DeltaNet and Mamba-2. Its state is S [heads, Dk, Dv].

    S = exp(g) S
    S = S + k uᵀ, where u = beta (v - Sᵀ k) with the delta rule, and else v
    out = Sᵀ q

`step` is just that. `scan` takes a chunk of tokens at a time, in matmuls: see Yang, Kautz and
Hatamizadeh, "Gated Delta Networks" (2025), section 3.3.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhf.kernels.recurrent.segments import Segments, Waves
from rlhf.precision.dtypes import at_least_fp32

CHUNK = 64
_NORM_EPS = 1e-6


@dataclass(frozen=True)
class LinearAttention:
    """It takes `q` and `k` [tokens, key heads, Dk], `v` [tokens, heads, Dv] and `g` [tokens, heads].

    With `beta` [tokens, heads] after those, it follows the delta rule.
    """

    scale: float = 1.0  # of the queries
    normalizes: bool = False  # whether queries and keys are first divided by their lengths


def operands(spec: LinearAttention, *inputs: Tensor) -> list[Tensor]:
    q, k, v, *gates = (x.to(at_least_fp32(x.dtype)) for x in inputs)
    if spec.normalizes:
        q, k = (x * (x.square().sum(-1, keepdim=True) + _NORM_EPS).rsqrt() for x in (q, k))
    q = q * spec.scale
    if (repeats := v.shape[1] // k.shape[1]) > 1:
        q, k = (x.repeat_interleave(repeats, 1) for x in (q, k))
    return [q, k, v, *gates]


def step(spec: LinearAttention, inputs: tuple[Tensor, ...], state: Tensor) -> Tensor:
    q, k, u, g, *beta = operands(spec, *inputs)
    state.mul_(g.exp()[..., None, None])
    if beta:
        u = beta[0][..., None] * (u - (k[..., None, :] @ state)[..., 0, :])
    state.addcmul_(k[..., None], u[..., None, :])
    return (q[..., None, :] @ state)[..., 0, :].to(inputs[2].dtype)


def scan(
    spec: LinearAttention, inputs: tuple[Tensor, ...], segments: Segments, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    waves, wide = segments.derive(Waves, CHUNK), operands(spec, *inputs)
    if state is None:
        state = wide[0].new_zeros(len(segments.roots), *wide[0].shape[1:], wide[2].shape[2])
    wide = [torch.cat([x, torch.zeros_like(x[:1])]) for x in wide]
    out, finals = torch.zeros_like(wide[2]), []
    for (starts, lengths), sources, ends in zip(
        waves.tokens, waves.sources, waves.ends, strict=True
    ):
        offsets = np.arange(lengths.max())
        index = segments.place(np.where(offsets < lengths[:, None], starts[:, None] + offsets, -1))
        part, state = _chunk(
            state[segments.place(sources)], *(x[index].transpose(1, 2) for x in wide)
        )
        out[index] = part.transpose(1, 2)
        finals.append(state[segments.place(ends)])
    return out[:-1].to(inputs[2].dtype), torch.cat(finals)[segments.place(waves.order)]


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, u: Tensor, g: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = g.cumsum(-1)[..., None]
    decay = (total - total.mT).tril().exp().tril()
    if beta is not None:
        system = (k @ k.mT) * decay * beta[..., None]
        u = (u - (k @ state) * total.exp()) * beta[..., None]
        u = torch.linalg.solve_triangular(system, u, upper=False, unitriangular=True)
    out = (q @ state) * total.exp() + ((q @ k.mT) * decay) @ u
    return out, state * total[..., -1:, :].exp() + k.mT @ (u * decay[..., -1, :, None])
