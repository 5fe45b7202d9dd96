"""The language-model head: fp32 logits from 16-bit weights, a chunk of tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.kernels.backend import Backend
from rlhf.kernels.logits import Candidates, Distribution, cap_slope
from rlhf.models.loading.vocabulary import TOKEN_ROWS
from rlhf.precision.dtypes import to_device


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: cap·tanh(scale·x / cap), or just scale·x."""

    scale: float = 1.0
    cap: float | None = None

    def with_temperature(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def apply_(self, x: Tensor, backend: Backend) -> Tensor:
        """`x` is overwritten."""
        if self.cap is not None:
            return backend.elementwise(torch.tanh_, x.mul_(self.scale / self.cap)).mul_(self.cap)
        return x if self.scale == 1 else x.mul_(self.scale)

    def slope(self, y: Tensor) -> Tensor | float:
        """The derivative of the transform, at the point where its output is `y`."""
        return self.scale if self.cap is None else self.scale * cap_slope(y, self.cap)


@dataclass(frozen=True)
class Targets:
    """The tokens whose log-probs are wanted, and what else to compute at their positions."""

    ids: Tensor  # [N]
    num_candidates: Tensor | None = None  # [N] on the CPU: normalize over this many largest logits
    with_entropy: bool = False
    entropy_has_gradient: bool = True


class HeadWeights(NamedTuple):
    """`rows` [K, H] are trained in place of the rows `row_ids` [K] of a frozen `weight` [V, H]."""

    weight: Tensor
    bias: Tensor | None
    rows: Tensor | None
    row_ids: Tensor | None

    @classmethod
    def of(cls, head: Any) -> "HeadWeights":
        """Those that a `LanguageHead` uses now."""
        rows = head.token_rows if head.is_adapted else None
        return cls(head.weight, head.bias, rows, head.token_ids)


class LanguageHead(nn.Module):
    """Replaces the model's output layer, and keeps its parameters under the same names.

    All chunks are handled in one call, so ZeRO-3 gathers the weight once, whatever their number.
    """

    def __init__(self, linear: nn.Linear, backend: Backend) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.register_parameter(TOKEN_ROWS, getattr(linear, TOKEN_ROWS, None))
        self.register_buffer("token_ids", getattr(linear, "token_ids", None), persistent=False)
        self.is_adapted = True  # False leaves out the token rows
        self.backend = backend
        self.packed: Callable[[Tensor], Tensor] | None = None  # the weight's matmul, in a rollout

    def forward(
        self,
        hidden: Tensor,
        transform: LogitTransform | None = None,
        targets: Targets | None = None,
    ) -> Tensor:
        """Apply the head to `hidden` [..., H].

        Returns:
            Without `targets`, the logits [..., V], which have no gradient. With them, [2, N]: the
            targets' log-probs, and the entropies at their positions.
        """
        hidden, transform = hidden.to(self.weight.dtype), transform or LogitTransform()
        head = HeadWeights.of(self)
        if targets is not None:
            return _LogprobsAndEntropy.apply(hidden, *head, transform, targets, self.backend)
        with torch.no_grad():
            flat = hidden.flatten(0, -2)
            logits = head_logits(flat, head, transform, self.backend, self.packed)
        return logits.unflatten(0, hidden.shape[:-1])


class _LogprobsAndEntropy(torch.autograd.Function):
    """Log-probs of the targets, and entropies (zeros if not asked for).

    The backward pass computes each chunk's logits again, except the last chunk's, which are kept.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        row_ids: Tensor | None,
        transform: LogitTransform,
        targets: Targets,
        backend: Backend,
    ) -> Tensor:
        head = HeadWeights(weight, bias, rows, row_ids)
        results = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
        ctx.normalize = partial(_normalize, transform, targets, backend)
        ctx.transform, ctx.backend = transform, backend
        for chunk in _chunks(hidden, weight, backend):
            distribution = ctx.normalize(hidden, head, chunk)
            results[0, chunk] = distribution.target_logprobs
            if targets.with_entropy:
                results[1, chunk] = distribution.entropy()
        ctx.save_for_backward(hidden, *head)
        ctx.entropy_matters = targets.with_entropy and targets.entropy_has_gradient
        ctx.kept = [distribution]
        return results

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *weights = ctx.saved_tensors
        head = HeadWeights(*weights)
        gradients = HeadGradients(hidden, head, ctx.backend, *ctx.needs_input_grad[1:3])
        # The bias's gradient is added up from the logits', before that is rounded.
        dtype = torch.float32 if ctx.needs_input_grad[2] else head.weight.dtype
        scale, cap = ctx.transform.scale, ctx.transform.cap
        for chunk in reversed(_chunks(hidden, head.weight, ctx.backend)):
            distribution = ctx.kept.pop() if ctx.kept else ctx.normalize(hidden, head, chunk)
            grad_entropy = upstream[1, chunk] if ctx.entropy_matters else None
            grad = distribution.gradient(upstream[0, chunk], grad_entropy, scale, cap, dtype)
            del distribution
            gradients.add(chunk, grad)
            del grad  # before the next chunk's logits are made
        return *gradients.totals(), None, None, None, None


class HeadGradients:
    """From the logits' gradient, a chunk at a time, to those of `hidden` [N, H] and the head."""

    def __init__(
        self,
        hidden: Tensor,
        head: HeadWeights,
        backend: Backend,
        trains_weight: bool,
        trains_bias: bool,
    ) -> None:
        self._hidden, self._head, self._backend = hidden, head, backend
        self._trains_weight, self._trains_bias = trains_weight, trains_bias
        self._of_hidden = torch.empty_like(hidden)
        self._sums: dict[str, Tensor] = {}  # over the chunks, in fp32

    def add(self, chunk: slice, grad: Tensor) -> None:
        """`grad` [n, V] may be overwritten."""
        hidden, (weight, _, rows, row_ids) = self._hidden[chunk], self._head
        if self._trains_bias:
            self._add_to("bias", grad.sum(0))
        grad = grad.to(weight.dtype)
        matmul = partial(self._backend.matmul, dtype=self._backend.head_gradient_dtype(grad.dtype))
        if rows is None or row_ids is None:
            self._of_hidden[chunk] = matmul(grad, weight)
        else:
            matmul_fp32 = partial(self._backend.matmul, dtype=torch.float32)
            of_rows = grad.index_select(1, row_ids)
            grad.index_fill_(1, row_ids, 0)
            self._of_hidden[chunk] = matmul_fp32(grad, weight) + matmul_fp32(of_rows, rows)
            self._add_to("rows", matmul_fp32(of_rows.T, hidden))
        if self._trains_weight:
            self._add_to("weight", matmul(grad.T, hidden))

    def totals(self) -> tuple[Tensor | None, ...]:
        """The gradients of the hidden states, the weight, the bias and the token rows."""
        return self._of_hidden, *map(self._sums.get, ("weight", "bias", "rows"))

    def _add_to(self, name: str, part: Tensor) -> None:
        self._sums[name] = self._sums[name].float().add_(part) if name in self._sums else part


def _normalize(
    transform: LogitTransform,
    targets: Targets,
    backend: Backend,
    hidden: Tensor,
    head: HeadWeights,
    chunk: slice,
) -> Distribution:
    logits, ids = head_logits(hidden[chunk], head, transform, backend), targets.ids[chunk]
    candidates = None
    if targets.num_candidates is not None:
        counts = targets.num_candidates[chunk].long()
        candidates = Candidates.first(
            to_device(counts, logits.device), *logits.topk(int(counts.max()))
        )
    return backend.log_probs(logits, ids, candidates)


def head_logits(
    hidden: Tensor,
    head: HeadWeights,
    transform: LogitTransform,
    backend: Backend,
    packed: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """[n, V] in fp32. `packed` multiplies by the weight, if the backend has packed that."""
    linear = partial(backend.linear_forward, hidden, bias=None, dtype=torch.float32)
    logits = packed(hidden) if packed else linear(head.weight)
    if head.rows is not None and head.row_ids is not None:
        logits.index_copy_(1, head.row_ids, linear(head.rows))
    return transform.apply_(logits if head.bias is None else logits.add_(head.bias), backend)


def split_into_chunks(tokens: int, size: int) -> list[slice]:
    """The last chunk is a full one, since it is the one that isn't computed twice."""
    return [slice(max(end - size, 0), end) for end in range(tokens, 0, -size)][::-1]


def _chunks(hidden: Tensor, weight: Tensor, backend: Backend) -> list[slice]:
    """All of a batch's logits together would outweigh the model's activations."""
    return split_into_chunks(len(hidden), max(1, backend.sizes.logit_chunk // len(weight)))
