"""The language-model head: fp32 logits from 16-bit weights, a chunk of tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.kernels.backend import Backend
from rlhf.kernels.logits import Candidates, cap_slope
from rlhf.models.loading.vocabulary import TOKEN_ROWS
from rlhf.precision.dtypes import to_device

_BANNED = -1e15  # a logit whose probability is 0, and whose square is finite


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: cap·tanh(scale·x / cap), or just scale·x.

    The `banned` tokens then get the probability 0.
    """

    scale: float = 1.0
    cap: float | None = None
    banned: tuple[int, ...] = ()

    def with_temperature(self, temperature: float) -> "LogitTransform":
        return replace(
            self, scale=self.scale / temperature, cap=self.cap and self.cap / temperature
        )

    def apply_(self, x: Tensor, backend: Backend) -> Tensor:
        """`x` is overwritten."""
        if self.cap is not None:
            x = backend.elementwise(torch.tanh_, x.mul_(self.scale / self.cap)).mul_(self.cap)
        elif self.scale != 1:
            x.mul_(self.scale)
        for token in self.banned:
            x[..., token : token + 1].fill_(_BANNED)
        return x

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


class Predictions(NamedTuple):
    """A model's next-token distributions at N positions, kept as what they are computed from."""

    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None
    rows: Tensor | None  # [K, H] trained in place of the rows `row_ids` [K] of a frozen weight
    row_ids: Tensor | None
    transform: LogitTransform
    backend: Backend

    def logits(self, chunk: slice, packed: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """[n, V] in fp32. `packed` multiplies by the weight, if the backend has packed that."""
        hidden = self.hidden[chunk]
        linear = partial(self.backend.linear_forward, hidden, bias=None, dtype=torch.float32)
        logits = packed(hidden) if packed else linear(self.weight)
        if self.rows is not None and self.row_ids is not None:
            logits.index_copy_(1, self.row_ids, linear(self.rows))
        if self.bias is not None:
            logits.add_(self.bias)
        return self.transform.apply_(logits, self.backend)


class Reduced(NamedTuple):
    """A chunk of logits [n, V], reduced to a few numbers for each token."""

    results: Callable[[], Tensor]  # [..., n]
    # From d loss / d results to d loss / d logits before their transform, in fp32 or in the dtype
    # that it is given. It overwrites the logits, so call it last.
    gradient: Callable[[Tensor, torch.dtype], Tensor]


class LanguageHead(nn.Module):
    """Replaces the model's output layer, and keeps its parameters under the same names.

    All chunks are handled in one call, so ZeRO-3 gathers the weight once, whatever their number.
    """

    token_rows: nn.Parameter | None
    token_ids: Tensor | None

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
        use: Callable[[Predictions], Tensor] | None = None,
    ) -> Tensor:
        """Apply the head to `hidden` [..., H].

        Returns:
            With `targets`, [2, N]: their log-probs, and the entropies at their positions. With
            `use`, its result: ZeRO-3 keeps the weights whole only during this call. With neither,
            the logits [..., V], which have no gradient.
        """
        flat, transform = hidden.flatten(0, -2).to(self.weight.dtype), transform or LogitTransform()
        rows: Tensor | None = self.token_rows
        if rows is not None and not self.is_adapted:
            rows = self.weight[self.token_ids]  # by the same matmul, so that the first KL is 0
        own = Predictions(
            flat, self.weight, self.bias, rows, self.token_ids, transform, self.backend
        )
        if use is not None:
            return use(own)
        if targets is None:
            with torch.no_grad():
                return own.logits(slice(None), self.packed).unflatten(0, hidden.shape[:-1])
        reduce = partial(_logprobs_and_entropy, targets, transform, self.backend)
        size = max(1, self.backend.sizes.logit_chunk // len(self.weight))
        return ReduceLogits.apply(*own, size, reduce, ())


class ReduceLogits(torch.autograd.Function):
    """Calls `reduce(logits, chunk, *inputs)` on chunks of `size` tokens, and joins the results.

    All of a batch's logits together would outweigh the model's activations. So the backward pass
    computes each chunk again, except the last, which is kept, and is therefore a full one.
    The arguments are the fields of a `Predictions`, and then `size`, `reduce` and `inputs`.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        own = Predictions(*arguments[:-3])
        size, reduce, inputs = arguments[-3:]
        chunks = [slice(max(end - size, 0), end) for end in range(len(own.hidden), 0, -size)]
        last, *earlier = chunks
        results = [reduce(own.logits(x), x, *inputs).results() for x in reversed(earlier)]
        ctx.kept = [reduce(own.logits(last), last, *inputs)]
        # Saved tensors are dropped after the backward pass, and what else `ctx` holds is not.
        ctx.save_for_backward(*own[:5], *inputs)
        ctx.settings, ctx.chunks, ctx.reduce = own[5:], chunks, reduce
        return torch.cat([*results, ctx.kept[0].results()], -1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        own, inputs = Predictions(*saved[:5], *ctx.settings), saved[5:]
        hidden, weight, _, rows, row_ids, _, backend = own
        trains_weight, trains_bias = ctx.needs_input_grad[1:3]
        matmul = partial(backend.matmul, dtype=backend.head_gradient_dtype(weight.dtype))
        matmul_fp32 = partial(backend.matmul, dtype=torch.float32)
        of_hidden, sums = torch.empty_like(hidden), dict[str, Tensor]()

        def add(name: str, part: Tensor) -> None:
            sums[name] = sums[name].float().add_(part) if name in sums else part

        # The bias's gradient is added up from the logits', before that is rounded.
        dtype = torch.float32 if trains_bias else weight.dtype
        for chunk in ctx.chunks:
            reduced = ctx.kept.pop() if ctx.kept else ctx.reduce(own.logits(chunk), chunk, *inputs)
            grad = reduced.gradient(upstream[..., chunk], dtype)
            del reduced
            if trains_bias:
                add("bias", grad.sum(0))
            grad = grad.to(weight.dtype)
            if rows is None or row_ids is None:
                of_hidden[chunk] = matmul(grad, weight)
            else:
                of_rows = grad.index_select(1, row_ids)
                grad.index_fill_(1, row_ids, 0)
                of_hidden[chunk] = matmul_fp32(grad, weight) + matmul_fp32(of_rows, rows)
                add("rows", matmul_fp32(of_rows.T, hidden[chunk]))
            if trains_weight:
                add("weight", matmul(grad.T, hidden[chunk]))
            del grad  # before the next chunk's logits are made
        return of_hidden, *map(sums.get, ("weight", "bias", "rows")), *[None] * 6


def _logprobs_and_entropy(
    targets: Targets, transform: LogitTransform, backend: Backend, logits: Tensor, chunk: slice
) -> Reduced:
    """Its results are [2, n]. The entropies are zeros if they are not asked for."""
    candidates = None
    if targets.num_candidates is not None:
        counts = targets.num_candidates[chunk].long()
        top = logits.topk(int(counts.max()))
        candidates = Candidates.first(to_device(counts, logits.device), *top)
    distribution = backend.log_probs(logits, targets.ids[chunk], candidates)

    def results() -> Tensor:
        logprobs = distribution.target_logprobs
        entropy = distribution.entropy() if targets.with_entropy else torch.zeros_like(logprobs)
        return torch.stack([logprobs, entropy])

    def gradient(upstream: Tensor, dtype: torch.dtype) -> Tensor:
        of_entropy = upstream[1] if targets.with_entropy and targets.entropy_has_gradient else None
        return distribution.gradient(upstream[0], of_entropy, transform.scale, transform.cap, dtype)

    return Reduced(results, gradient)
