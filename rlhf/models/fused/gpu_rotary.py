"""The rotary embedding of a layer's queries and keys, in one Triton kernel."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.models.fused.usable import passes
from rlhf.models.kernel_checks import in_fp64, random_tensors, require_close
from rlhf.models.launch import dense, launch

_NAME = "the rotary embedding"
_TILE = 1024


def is_usable(q: Tensor, k: Tensor, cos: Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernel passes its check for such arguments of `rotate`."""
    sizes = (q.shape[1], k.shape[1], q.shape[3], cos.shape[2])
    return passes(_NAME, _check, q.device, q.dtype, cos.dtype, dtype, *sizes)


def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """`q` and `k` are [B, heads, tokens, D]. `cos` and `sin` are [B or 1, tokens, at most D].

    The results are computed in fp32, and rounded once to `dtype`.
    """
    cos, sin = (dense(x.expand(len(q), -1, -1)) for x in (cos, sin))
    turned = _Rotated.apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin, dtype)
    return tuple(x.transpose(1, 2) for x in turned)


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = q.dtype
        return _turn(q, k, cos, sin, dtype, backward=False)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_turn(grad_q, grad_k, cos, sin, ctx.dtype, backward=True), None, None, None


def _turn(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool
) -> tuple[Tensor, Tensor]:
    """`q` and `k` are [B, tokens, heads, D]. They may be parts of one layer's output."""
    results = q.new_empty(q.shape, dtype=dtype), k.new_empty(k.shape, dtype=dtype)
    q, k = (x.flatten(0, 1) if x.stride(3) == 1 else dense(x).flatten(0, 1) for x in (q, k))
    half = cos.shape[-1] // 2
    columns = triton.next_power_of_2(half)
    heads = min(triton.next_power_of_2(q.shape[1]), max(_TILE // columns, 1))
    launch(
        _rotate,
        (len(q), triton.cdiv(max(q.shape[1], k.shape[1]), heads)),
        *(q, k, *results, cos, sin, *q.stride()[:2], *k.stride()[:2]),
        QUERY_HEADS=q.shape[1],
        KEY_HEADS=k.shape[1],
        SIZE=q.shape[2],
        HALF=half,
        BACKWARD=backward,
        HEADS=heads,
        COLUMNS=columns,
    )
    return results


def _check(
    device: torch.device,
    dtype: torch.dtype,
    angle_dtype: torch.dtype,
    result_dtype: torch.dtype,
    *sizes: int,
) -> None:
    query_heads, key_heads, size, turned = sizes
    cos, sin = random_tensors(device, angle_dtype, *[(1, 3, turned)] * 2, seed=1)
    shapes, half = [(1, 3, heads, size) for heads in (query_heads, key_heads)], turned // 2
    for backward, source, target in [(False, dtype, result_dtype), (True, result_dtype, dtype)]:
        q, k = random_tensors(device, source, *shapes)
        signed = in_fp64(sin)[:, :, None] * np.repeat([-1, 1], half)
        signed = np.roll(signed, half, -1) if backward else signed  # the transposed matrix
        for x, found in zip((q, k), _turn(q, k, cos, sin, target, backward), strict=True):
            expected = in_fp64(x)
            part = expected[..., :turned]
            part[:] = part * in_fp64(cos)[:, :, None] + np.roll(part, half, -1) * signed
            require_close(_NAME, found, expected)


@triton.jit
def _rotate(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # A program has one token and some of its heads. Component i is paired with i + HALF.
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    cos_1, cos_2 = _load_halves(cos + token * 2 * HALF + column, column < HALF, HALF)
    sin_1, sin_2 = _load_halves(sin + token * 2 * HALF + column, column < HALF, HALF)
    matrix = (cos_1, sin_2, -sin_1, cos_2) if BACKWARD else (cos_1, -sin_1, sin_2, cos_2)
    q += token * q_token_stride + head * q_head_stride
    k += token * k_token_stride + head * k_head_stride
    q_out += (token * QUERY_HEADS + head) * SIZE
    k_out += (token * KEY_HEADS + head) * SIZE
    _rotate_heads(q, q_out, matrix, head < QUERY_HEADS, SIZE, HALF, COLUMNS)
    _rotate_heads(k, k_out, matrix, head < KEY_HEADS, SIZE, HALF, COLUMNS)


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    out: tl.tensor,
    matrix: tl.tuple,
    is_head: tl.tensor,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    is_pair = is_head & (column < HALF)
    first, second = _load_halves(x + column, is_pair, HALF)
    tl.store(out + column, first * matrix[0] + second * matrix[1], is_pair)
    tl.store(out + HALF + column, first * matrix[2] + second * matrix[3], is_pair)
    for start in range(2 * HALF, SIZE, COLUMNS):  # the part that is not turned
        is_rest = is_head & (start + column < SIZE)
        tl.store(out + start + column, tl.load(x + start + column, is_rest).to(tl.float32), is_rest)


@triton.jit
def _load_halves(first: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return tl.load(first, mask).to(tl.float32), tl.load(first + HALF, mask).to(tl.float32)
