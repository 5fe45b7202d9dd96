"""A stand-in for flash-linear-attention, whose kernels tune themselves on a real GPU.

It has the signatures of fla-core 0.6.2, and computes by the equations, in fp64.
"""

import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType

import torch
from torch.nn import functional

from tests.support.cuda.state import counters


def install():
    for name in ("fla", "fla.ops", "fla.modules", "fla.modules.causal_conv1d"):
        sys.modules[name] = module = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
    vars(sys.modules["fla.ops"]).update(
        chunk_gated_delta_rule=chunk_gated_delta_rule, chunk_simple_gla=chunk_simple_gla
    )
    module.causal_conv1d = causal_conv1d


def causal_conv1d(x, weight, bias=None, *, activation=None):
    counters.triton_calls["fla"] += 1
    padded = functional.pad(x.double().mT, (weight.shape[1] - 1, 0))
    out = (padded.unfold(2, weight.shape[1], 1) * weight[:, None]).sum(3).mT
    out = out if bias is None else out + bias
    return (functional.silu(out) if activation else out).to(x.dtype), None


def chunk_simple_gla(q, k, v, g, **options):
    assert q.shape[2] == v.shape[2]
    return chunk_gated_delta_rule(q, k, v, g, None, **options)


def chunk_gated_delta_rule(
    q, k, v, g, beta, *, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu,
    use_qk_l2norm_in_kernel=False,
):  # fmt: skip
    counters.triton_calls["fla"] += 1
    assert len(q) == 1 and q.dtype == k.dtype == v.dtype != torch.float32
    assert output_final_state and cu_seqlens.is_cuda and cu_seqlens_cpu[-1] == q.shape[1]
    dtype = q.dtype
    q, k = (x[0].double().repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    outputs, finals = [], []
    for row, bounds in enumerate(pairwise(cu_seqlens_cpu.tolist())):
        state = q.new_zeros(*q.shape[1:], v.shape[3])
        state = state if initial_state is None else initial_state[row].double()
        for t in range(*bounds):
            state, update = state * g[0, t, :, None, None].double().exp(), v[0, t].double()
            if beta is not None:
                update = beta[0, t, :, None] * (update - (state * k[t, :, :, None]).sum(1))
            state = state + k[t, :, :, None] * update[:, None]
            outputs.append(scale * (state * q[t, :, :, None]).sum(1))
        finals.append(state)
    return torch.stack(outputs)[None].to(dtype), torch.stack(finals).float()
