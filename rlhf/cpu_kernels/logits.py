"""The kernels of logits.c, for fp32 logits [n, V].

`floors` [n] rule out the tokens whose logits are below them.
"""

import math

import torch
from torch import Tensor

from rlhf.cpu_kernels.library import DTYPES, library


class Distribution:
    """A `rlhf.models.head.Distribution`, of logits that are cap·tanh(scale·x / cap) or scale·x."""

    def __init__(
        self,
        logits: Tensor,
        targets: Tensor,
        floors: Tensor | None,
        scale: float,
        cap: float | None,
        gradient_dtype: torch.dtype,
    ) -> None:
        rows = logits.shape[0]
        self._logits, self._floors = _checked(logits, floors)
        self._targets = _one_a_row(targets, rows, torch.long)
        self._transform, self._gradient_dtype = (scale, cap or math.inf), gradient_dtype
        self._summary = logits.new_empty((rows, 4))
        library().summarize(*self._addresses(), *logits.shape)
        self.target_logprobs = self._summary[:, 0]

    def entropy(self) -> Tensor:
        return self._summary[:, 1]

    def gradient(self, grad_logprob: Tensor, grad_entropy: Tensor | None) -> Tensor:
        logits, dtype = self._logits, self._gradient_dtype
        out = logits if dtype == torch.float32 else torch.empty_like(logits, dtype=dtype)
        grad_entropy = torch.zeros_like(grad_logprob) if grad_entropy is None else grad_entropy
        upstream = [_one_a_row(x, len(logits), torch.float32) for x in (grad_logprob, grad_entropy)]
        library().logit_gradient(
            *self._addresses(),
            *map(_address, (*upstream, out)),
            *(DTYPES[dtype], *logits.shape, *self._transform),
        )
        return out

    def _addresses(self) -> list[int]:
        return list(map(_address, (self._logits, self._floors, self._targets, self._summary)))


def draw(logits: Tensor, uniforms: Tensor, floors: Tensor | None) -> tuple[Tensor, Tensor]:
    """A token [n] for each of `uniforms` [n], and its log-prob, as `Distribution` gives it."""
    rows, inputs = logits.shape[0], _checked(logits, floors)
    uniforms = _one_a_row(uniforms, rows, torch.float32)
    results = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows)
    library().draw(*map(_address, (*inputs, uniforms, *results)), *logits.shape)
    return results


def _checked(logits: Tensor, floors: Tensor | None) -> tuple[Tensor, Tensor | None]:
    assert logits.dtype == torch.float32 and logits.dim() == 2
    floors = None if floors is None else _one_a_row(floors, logits.shape[0], torch.float32)
    return logits.contiguous(), floors


def _one_a_row(x: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    assert x.shape == (rows,)
    return x.to(dtype).contiguous()


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
