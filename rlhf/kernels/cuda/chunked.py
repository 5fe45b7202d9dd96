"""Linear attention and convolutions by flash-linear-attention, which is optional.

Its kernels take rows end to end, with their initial states. So each level of a tree of segments is
one call, which starts from the final states of the level before.
"""

import importlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.errors import first_line
from rlhf.kernels.recurrent.convolution import Convolution
from rlhf.kernels.recurrent.linear_attention import LinearAttention
from rlhf.kernels.recurrent.segments import Segments


def why_no_fla() -> str | None:
    try:
        importlib.import_module("fla.ops")
    except ImportError as error:
        return f"{first_line(error)} (pip install fla-core)"
    return None


def convolve_row(spec: Convolution, x: Tensor) -> Tensor:
    convolve = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
    return convolve(x[None], spec.weight[:, 0], spec.bias, activation=spec.activation)[0][0]


def scan(
    spec: LinearAttention, inputs: Sequence[Tensor], segments: Segments, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `Backend.scan`. The matmuls have the dtype of the queries."""
    fla, order = importlib.import_module("fla.ops"), segments.derive(_ByLevel)
    q, k, v, *gates = (x.index_select(0, order.tokens) for x in inputs)
    kernel, options = fla.chunk_gated_delta_rule, {"use_qk_l2norm_in_kernel": spec.normalizes}
    if len(gates) == 1:
        kernel, options = fla.chunk_simple_gla, {}
        q, k = (x.repeat_interleave(v.shape[1] // k.shape[1], 1) for x in (q, k))
    parts = (x[None].split(order.sizes, 1) for x in (q, k, v.to(q.dtype), *gates))
    outputs, finals = list[Tensor](), list[Tensor]()
    for level, *own in zip(order.levels, *parts, strict=True):
        out, state = kernel(
            *own,
            scale=spec.scale,
            initial_state=finals[-1].index_select(0, level.parents) if finals else state,
            output_final_state=True,
            cu_seqlens=level.bounds,
            cu_seqlens_cpu=level.bounds_on_host,
            **options,
        )
        outputs.append(out[0])
        finals.append(state)
    out = torch.cat(outputs).index_select(0, order.token_places).to(v.dtype)
    return out, torch.cat(finals).index_select(0, order.segment_places)


class _Level(NamedTuple):
    parents: Tensor  # [n] their places in the level before
    bounds: Tensor  # [n + 1] among the level's tokens
    bounds_on_host: Tensor


class _ByLevel:
    """The segments and their tokens in the order of the levels, and the ways back."""

    def __init__(self, segments: Segments) -> None:
        place, starts = segments.place, segments.starts
        in_level = {x: index for level in segments.levels for index, x in enumerate(level)}
        tokens = np.concatenate([np.arange(starts[x], starts[x + 1]) for x in in_level])
        self.tokens, self.token_places = place(tokens), place(np.argsort(tokens))
        self.segment_places = place(np.argsort(list(in_level)))
        self.levels, self.sizes = list[_Level](), list[int]()
        for level in segments.levels:
            bounds = np.cumsum([0, *(segments.lengths[x] for x in level)])
            parents = [in_level.get(segments.parents[x], 0) for x in level]
            self.levels.append(_Level(place(parents), place(bounds), torch.from_numpy(bounds)))
            self.sizes.append(int(bounds[-1]))
