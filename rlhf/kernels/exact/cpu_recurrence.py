"""Linear attention on a CPU, one token at a time, so that training rounds as decoding does."""

from functools import cache, lru_cache

import torch
from torch import Tensor

from rlhf.kernels.exact.cpu_elementwise import elementwise

_CACHED_ELEMENTS = 2**17  # of the states: these stay in the processor's cache from token to token


def advance(state: Tensor, *inputs: Tensor) -> Tensor:
    """As `linear_attention.advance`."""
    out = _run(state.flatten(0, 1), *(x.flatten(0, 1)[:, None] for x in inputs))
    return out.view(*state.shape[:2], -1)


def chunk(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """As `linear_attention.chunk`, without gradients."""
    state = state.clone()
    return _run(state, *inputs), state


def _run(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None
) -> Tensor:
    """Updates `state` [n, Dk, Dv]. The others are [n, tokens, D or 1]."""
    heads = max(_CACHED_ELEMENTS * torch.get_num_threads() // state[0].numel(), 1)
    decay, out = elementwise(torch.exp, g), v.new_empty(v.shape[1], len(v), v.shape[2])
    by_token = [x.transpose(0, 1) for x in (q, k, v, decay[..., None], g if beta is None else beta)]
    add_outer = Tensor.addcmul_ if _addcmul_rounds_alike() else lambda x, a, b: x.add_(a * b)
    for start in range(0, len(state), heads):
        own = state[start : start + heads]
        table, bags = own.flatten(0, 1), _bags(*own.shape[:2])
        parts = (x[:, start : start + heads].contiguous() for x in by_token)
        for result, query, key, u, factor, rate in zip(
            out[:, start : start + heads], *parts, strict=True
        ):
            own.mul_(factor)
            if beta is not None:
                u = (u - _weighted_sums(table, bags, key)).mul_(rate)
            add_outer(own, key[..., None], u[:, None])
            result.copy_(_weighted_sums(table, bags, query))
    return out.transpose(0, 1)


def _weighted_sums(table: Tensor, bags: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
    """`embedding_bag` adds a bag's weighted rows in the order that they come."""
    return torch.embedding_bag(table, *bags, False, 0, False, weights.view(-1), True)[0]


@lru_cache(maxsize=64)
def _bags(heads: int, size: int) -> tuple[Tensor, Tensor]:
    return torch.arange(heads * size), torch.arange(heads + 1) * size


@cache
def _addcmul_rounds_alike() -> bool:
    """Whether its vector code and its scalar code both round the product, or both don't."""
    x = torch.randn((3, 64, 64), generator=torch.Generator().manual_seed(0))
    base, left, right = x[0], x[1, :, :1], x[2, :1]
    with_gaps = torch.stack([base, base], -1)[..., 0]
    return torch.equal(with_gaps.addcmul_(left, right), base.addcmul(left, right))
