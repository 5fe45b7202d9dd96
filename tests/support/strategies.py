"""Tensors that are hard on floating point."""

import math

import torch
from hypothesis import strategies as st

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@st.composite
def masked_values(draw, limit=math.inf, count=1, prefix=False):
    """`count` tensors and a mask, [B, R]. Outside the mask there is NaN and infinity."""
    rows, width = draw(st.integers(1, 4)), draw(st.integers(1, 9))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    mask = torch.rand((rows, width), generator=generator) < draw(st.sampled_from([0, 0.1, 0.6, 1]))
    if prefix:
        mask = torch.arange(width) < mask.sum(1, keepdim=True).clamp(min=1)
    tensors = []
    for _ in range(count):
        dtype = draw(st.sampled_from(DTYPES))
        info = torch.finfo(dtype)
        top = min(info.max, limit)
        offset, spread = draw(
            st.sampled_from(
                [(0, 1), (0, top), (top / 2, top * info.eps), (-top, 0), (0, info.tiny)]
            )
        )
        noise = 2 * torch.rand((rows, width), generator=generator, dtype=torch.float64) - 1
        poison = draw(st.sampled_from([math.nan, math.inf, -math.inf]))
        tensors.append((offset + spread * noise).to(dtype).where(mask, poison))
    return (*tensors, mask)


def close(actual, expected, scale=None):
    """An fp32 result within a few roundings of the exact one, at the size `scale`."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    assert actual.dtype == torch.float32
    slack = 1e-6 * (scale or 0) + 1e-44
    torch.testing.assert_close(
        actual.detach().double(), expected.float().double(), rtol=1e-6, atol=slack
    )
