"""The language-model head: fp32 logits from 16-bit weights, a chunk of tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rlhf.models.candidates import Candidates, find_candidates
from rlhf.models.linear import PackedProduct
from rlhf.models.loading.vocabulary import TOKEN_ROWS
from rlhf.precision.dtypes import to_device
from rlhf.precision.products import cpu_has_native, fastest_matmul, matmul, matmul_fp32

# Logits in a chunk. All of a batch's logits together would outweigh the model's activations.
CHUNK_ELEMENTS = {"cpu": 2**26, "cuda": 2**28}


class Distribution(Protocol):
    """Over the vocabulary, at each of a chunk's n positions."""

    target_logprobs: Tensor  # [n]

    def entropy(self) -> Tensor:
        """[n]"""

    def gradient(self, grad_logprob: Tensor, grad_entropy: Tensor | None) -> Tensor:
        """[n, V] that of the logits before their transform. Nothing may be called after this."""


class FusedLogits(NamedTuple):
    """Kernels that do all the work on logits at once. One that may not be used returns None.

    Attributes:
        normalize: Takes transformed logits [n, V], their transform, the targets [n], the floors
            of `Candidates` or None, and the dtype in which the gradient is needed.
        draw: Takes logits [B, V], uniforms [B], top-k and top-p. Gives the fields of `Drawn`.
    """

    normalize: Callable[..., Distribution | None]
    draw: Callable[..., tuple[Tensor, Tensor, Tensor] | None]


class LogitKernels(Protocol):
    """What takes hidden states to logits, and fp32 logits [B, V] to log-probs and tokens."""

    @property
    def fused(self) -> FusedLogits | None: ...

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """See `rlhf.models.linear.Matmul`."""

    def elementwise(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`function(x)`."""

    def find_candidates(
        self, logits: Tensor, top_k: int | None, top_p: float | None
    ) -> Candidates: ...

    def log_softmax_(self, x: Tensor) -> Tensor: ...

    def cumsum_(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class StockKernels:
    """The `LogitKernels` that are made of torch's own."""

    fused: FusedLogits | None = None

    matmul = staticmethod(fastest_matmul)
    find_candidates = staticmethod(find_candidates)

    def elementwise(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x)

    def log_softmax_(self, x: Tensor) -> Tensor:
        return torch.log_softmax(x, -1, out=x)

    def cumsum_(self, x: Tensor) -> Tensor:
        return x.cumsum_(-1)


STOCK_KERNELS: LogitKernels = StockKernels()


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: cap·tanh(scale·x / cap), or just scale·x."""

    scale: float = 1.0
    cap: float | None = None

    def with_temperature(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def apply_(self, x: Tensor, kernels: LogitKernels = STOCK_KERNELS) -> Tensor:
        """`x` is overwritten."""
        if self.cap is not None:
            return kernels.elementwise(torch.tanh_, x.mul_(self.scale / self.cap)).mul_(self.cap)
        return x if self.scale == 1 else x.mul_(self.scale)

    def slope(self, y: Tensor) -> Tensor | float:
        """The derivative of the transform, at the point where its output is `y`."""
        return self.scale if self.cap is None else self.scale * (1 - (y / self.cap).square())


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

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.register_parameter(TOKEN_ROWS, getattr(linear, TOKEN_ROWS, None))
        self.register_buffer("token_ids", getattr(linear, "token_ids", None), persistent=False)
        self.is_adapted = True  # False leaves out the token rows
        self.kernels = STOCK_KERNELS
        self.packed: PackedProduct | None = None  # while a CPU samples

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
            return _LogprobsAndEntropy.apply(hidden, *head, transform, targets, self.kernels)
        with torch.no_grad():
            flat = hidden.flatten(0, -2)
            product = self.packed(flat) if self.packed else None
            logits = head_logits(flat, head, transform, self.kernels, product)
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
        kernels: LogitKernels,
    ) -> Tensor:
        head = HeadWeights(weight, bias, rows, row_ids)
        results = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
        # The bias's gradient is added up from the logits', before that is rounded.
        grad_dtype = torch.float32 if ctx.needs_input_grad[2] else weight.dtype
        ctx.normalize = partial(_normalize, transform, targets, kernels, grad_dtype)
        for chunk in _chunks(hidden, weight):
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
        gradients = HeadGradients(hidden, head, *ctx.needs_input_grad[1:3])
        for chunk in reversed(_chunks(hidden, head.weight)):
            distribution = ctx.kept.pop() if ctx.kept else ctx.normalize(hidden, head, chunk)
            grad_entropy = upstream[1, chunk] if ctx.entropy_matters else None
            gradients.add(chunk, distribution.gradient(upstream[0, chunk], grad_entropy))
        return *gradients.totals(), None, None, None, None


class HeadGradients:
    """From the logits' gradient, a chunk at a time, to those of `hidden` [N, H] and the head."""

    def __init__(
        self, hidden: Tensor, head: HeadWeights, trains_weight: bool, trains_bias: bool
    ) -> None:
        self._hidden, self._head = hidden, head
        self._trains_weight, self._trains_bias = trains_weight, trains_bias
        self._of_hidden = torch.empty_like(hidden)
        self._sums: dict[str, Tensor] = {}  # over the chunks, in fp32

    def add(self, chunk: slice, grad: Tensor) -> None:
        """`grad` [n, V] may be overwritten."""
        hidden, (weight, _, rows, row_ids) = self._hidden[chunk], self._head
        if self._trains_bias:
            self._add_to("bias", grad.sum(0))
        grad = grad.to(weight.dtype)
        if rows is None or row_ids is None:
            self._of_hidden[chunk] = _gradient_product(grad, weight)
        else:
            of_rows = grad.index_select(1, row_ids)
            grad.index_fill_(1, row_ids, 0)
            self._of_hidden[chunk] = matmul_fp32(grad, weight) + matmul_fp32(of_rows, rows)
            self._add_to("rows", matmul_fp32(of_rows.T, hidden))
        if self._trains_weight:
            self._add_to("weight", _gradient_product(grad.T, hidden))

    def totals(self) -> tuple[Tensor | None, ...]:
        """The gradients of the hidden states, the weight, the bias and the token rows."""
        return self._of_hidden, *map(self._sums.get, ("weight", "bias", "rows"))

    def _add_to(self, name: str, part: Tensor) -> None:
        self._sums[name] = self._sums[name].float().add_(part) if name in self._sums else part


def _normalize(
    transform: LogitTransform,
    targets: Targets,
    kernels: LogitKernels,
    grad_dtype: torch.dtype,
    hidden: Tensor,
    head: HeadWeights,
    chunk: slice,
) -> Distribution:
    logits, ids = head_logits(hidden[chunk], head, transform, kernels), targets.ids[chunk]
    candidates = floors = None
    if targets.num_candidates is not None:
        counts = targets.num_candidates[chunk].long()
        candidates = Candidates.first(
            to_device(counts, logits.device), *logits.topk(int(counts.max()))
        )
        floors = candidates.floors
    fused = kernels.fused and kernels.fused.normalize(logits, transform, ids, floors, grad_dtype)
    return fused or _StepByStep(logits, transform, ids, candidates, kernels)


class _StepByStep:
    """A `Distribution` whose log-probs overwrite the logits, as their gradient then does."""

    def __init__(
        self,
        logits: Tensor,
        transform: LogitTransform,
        ids: Tensor,
        candidates: Candidates | None,
        kernels: LogitKernels,
    ) -> None:
        self._ids, self._slope = ids[:, None], transform.slope(logits)
        if candidates is None:
            self._logprobs = kernels.log_softmax_(logits)
            self.target_logprobs = self._logprobs.gather(1, self._ids)[:, 0]
            return
        # A target may lie outside this model's top logits. Its log-prob stays finite all the same.
        likeliest = candidates.likeliest[:, None]
        below_top = logits.gather(1, self._ids) - logits.gather(1, likeliest)
        candidates.rule_out_others(logits)
        self._logprobs = kernels.log_softmax_(logits)
        self.target_logprobs = (below_top + self._logprobs.gather(1, likeliest))[:, 0]

    def entropy(self) -> Tensor:
        logprobs = self._logprobs
        rows = 8 if logprobs.is_cpu else len(logprobs)  # few enough for the processor's cache
        return torch.cat([-part.exp().mul_(part).sum(-1) for part in logprobs.split(rows)])

    def gradient(self, grad_logprob: Tensor, grad_entropy: Tensor | None) -> Tensor:
        # d log p(y) / dz = onehot(y) - p, and dH / dz = -p·(log p + H).
        factor = -grad_logprob[:, None]
        if grad_entropy is not None:
            factor = factor - grad_entropy[:, None] * (self._logprobs + self.entropy()[:, None])
        grad = self._logprobs.exp_().mul_(factor).scatter_add_(1, self._ids, grad_logprob[:, None])
        is_scaled = isinstance(self._slope, Tensor) or self._slope != 1
        return grad.mul_(self._slope) if is_scaled else grad


def head_logits(
    hidden: Tensor,
    head: HeadWeights,
    transform: LogitTransform,
    kernels: LogitKernels,
    product: Tensor | None = None,
) -> Tensor:
    """[n, V] in fp32. `product` is that of `hidden` with the weight, if it is known already."""
    logits = (
        kernels.matmul(hidden, head.weight, None, torch.float32) if product is None else product
    )
    if head.rows is not None and head.row_ids is not None:
        logits.index_copy_(1, head.row_ids, kernels.matmul(hidden, head.rows, None, torch.float32))
    return transform.apply_(logits if head.bias is None else logits.add_(head.bias), kernels)


def split_into_chunks(tokens: int, size: int) -> list[slice]:
    """The last chunk is a full one, since it is the one that isn't computed twice."""
    return [slice(max(end - size, 0), end) for end in range(tokens, 0, -size)][::-1]


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(1, CHUNK_ELEMENTS[hidden.device.type] // len(weight))
    return split_into_chunks(len(hidden), size)


def _gradient_product(left: Tensor, right: Tensor) -> Tensor:
    """A gradient ends up in 16 bits, so a CPU may use its faster 16-bit product."""
    if left.is_cpu and left.dtype != torch.float32 and cpu_has_native(left.dtype):
        return matmul(left, right)
    return matmul_fp32(left, right)
