"""Linear attention, one token at a time. A program keeps some columns of one head's state.

It serves a decode step, which then reads and writes each state once, in place. The exact mode also
scans with it, so that training rounds as decoding does.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.cuda.launch import dense, launch
from rlhf.kernels.recurrent.linear_attention import NORM_EPS, LinearAttention, zero_states
from rlhf.kernels.recurrent.segments import Segments

_COLUMNS = 32


def step(spec: LinearAttention, inputs: Sequence[Tensor], state: Tensor, slots: Tensor) -> Tensor:
    """As `Backend.step`. Line 0 is not written, since its rows would race."""
    out = inputs[2].new_empty(inputs[2].shape)
    bounds = torch.arange(1, 2 * len(slots) + 1, device=slots.device) // 2
    _launch(spec, inputs, out, state, dense(slots), bounds, first_written=1)
    return out


def scan(
    spec: LinearAttention, inputs: Sequence[Tensor], segments: Segments, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `Backend.scan`, with no backward pass."""
    out, states = inputs[2].new_empty(inputs[2].shape), zero_states(inputs, len(segments.lengths))
    inputs = list(map(dense, inputs))
    for own, parents, bounds in segments.derive(_levels):
        if parents is not None:
            states[own] = states[parents]
        elif state is not None:
            states[own] = state
        _launch(spec, inputs, out, states, own, bounds, first_written=0)
    return out, states


def _levels(segments: Segments) -> list[tuple[Tensor, Tensor | None, Tensor]]:
    """Each level's segments [n], their parents [n], and their starts and ends [2 n]."""
    place = segments.place
    return [
        (
            place(level),
            place([segments.parents[x] for x in level]) if depth else None,
            place([segments.starts[x + end] for x in level for end in (0, 1)]),
        )
        for depth, level in enumerate(segments.levels)
    ]


def _launch(
    spec: LinearAttention,
    inputs: Sequence[Tensor],
    out: Tensor,
    states: Tensor,
    slots: Tensor,
    bounds: Tensor,
    first_written: int,
) -> None:
    """`bounds` has the start and the end of each row's tokens."""
    q, k, v, g, *beta = map(dense, inputs)
    heads, key_size, value_size = states.shape[1:]
    launch(
        _recur,
        (len(slots), heads, triton.cdiv(value_size, _COLUMNS)),
        *(q, k, v, g, beta[0] if beta else None, out, states, slots, bounds),
        *(first_written, float(spec.scale)),
        EPS=NORM_EPS if spec.normalizes else None,
        HEADS=heads,
        KEY_HEADS=k.shape[1],
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        ROWS=triton.next_power_of_2(key_size),
        COLUMNS=_COLUMNS,
    )


@triton.jit(do_not_specialize=["first_written"])
def _recur(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    bounds: tl.tensor,
    first_written: tl.tensor,
    scale: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    number, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, column = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = row < KEY_SIZE, column < VALUE_SIZE
    slot = tl.load(slots + number)
    first_row = (slot * HEADS + head) * KEY_SIZE
    places = states + (first_row + row[:, None]) * VALUE_SIZE + column[None, :]
    state = tl.load(places, is_row[:, None] & is_column[None, :], 0.0)
    for token in range(tl.load(bounds + 2 * number), tl.load(bounds + 2 * number + 1)):
        own = token * HEADS + head
        keys = (own // (HEADS // KEY_HEADS)).to(tl.int64) * KEY_SIZE + row
        values = own.to(tl.int64) * VALUE_SIZE + column
        query = tl.load(q + keys, is_row, 0.0).to(tl.float32)
        key = tl.load(k + keys, is_row, 0.0).to(tl.float32)
        update = tl.load(v + values, is_column, 0.0).to(tl.float32)
        if EPS is not None:
            query *= tl.rsqrt(tl.sum(query * query) + EPS)
            key *= tl.rsqrt(tl.sum(key * key) + EPS)
        state *= tl.exp(tl.load(g + own).to(tl.float32))
        if beta is not None:
            rate = tl.load(beta + own).to(tl.float32)
            update = rate * (update - tl.sum(state * key[:, None], 0))
        state += key[:, None] * update[None, :]
        tl.store(out + values, tl.sum(state * query[:, None], 0) * scale, is_column)
    tl.store(places, state, is_row[:, None] & is_column[None, :] & (slot >= first_written))
