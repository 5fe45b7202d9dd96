"""The divergence between two models' next-token distributions, over the whole vocabulary.

Neither model's logits are ever held for a whole micro-batch: they are computed in fp32 from the
hidden states, a chunk of tokens at a time, and again in the backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf.kernels.backend import Backend
from rlhf.kernels.sizes import Sizes
from rlhf.models.head import (
    HeadGradients,
    HeadWeights,
    LanguageHead,
    LogitTransform,
    head_logits,
    split_into_chunks,
)
from rlhf.models.weights import substituted

# Takes the student's and the teacher's log-probs [n, V]. Gives the divergence at each position [n],
# and its gradient with respect to the student's logits [n, V].
Divergence = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# A divergence needs several temporary tensors of its input's size, so it gets a chunk in parts.
_PARTS = 8


@dataclass(frozen=True)
class Predictions:
    """A model's next-token distributions at N positions, kept as what they are computed from."""

    hidden: Tensor  # [N, H]
    head: HeadWeights
    transform: LogitTransform
    backend: Backend

    def logits(self, chunk: slice) -> Tensor:
        """[n, V] in fp32."""
        return head_logits(self.hidden[chunk], self.head, self.transform, self.backend)


def frozen_predictions(
    head: LanguageHead, hidden: Tensor, transform: LogitTransform
) -> Predictions:
    """A teacher's predictions from its `hidden` states [N, H]. They stay valid after its pass."""
    whole: list[Tensor | None] = []

    def keep_weights(hidden: Tensor) -> Tensor:
        # After this call ZeRO-3 points each parameter at an empty tensor. A detached tensor goes on
        # pointing at the gathered memory, which is freed once the predictions are dropped.
        whole.extend(None if x is None else x.detach() for x in HeadWeights.of(head))
        return hidden.to(head.weight.dtype)

    hidden = _as_forward_of(head, keep_weights, hidden)
    return Predictions(hidden.detach(), HeadWeights._make(whole), transform, head.backend)


def token_divergences(
    head: LanguageHead,
    hidden: Tensor,
    transform: LogitTransform,
    teacher: Predictions,
    divergence: Divergence,
) -> Tensor:
    """[N] the divergence from `teacher` of the student with this head and `hidden` states [N, H].

    If one head is padded with more unused rows than the other, those rows are left out, and both
    distributions are normalized over the rest.
    """

    def compare(hidden: Tensor) -> Tensor:
        hidden = hidden.to(head.weight.dtype)
        rest = (transform, head.backend, teacher, divergence)
        return _Divergences.apply(hidden, *HeadWeights.of(head), *rest)

    return _as_forward_of(head, compare, hidden)


def chunk_tokens(vocab_size: int, sizes: Sizes) -> int:
    """The tokens in a chunk. Two models' logits are as many as one model's in its own head."""
    return max(1, sizes.logit_chunk // (2 * vocab_size))


def _as_forward_of(
    head: LanguageHead, function: Callable[[Tensor], Tensor], hidden: Tensor
) -> Tensor:
    """`function(hidden)`, with the head's weights whole: ZeRO-3 gathers them only for its calls.

    It is one call for all chunks, since the ranks have different numbers of chunks.
    """
    with substituted(head, forward=function):
        return head(hidden)


class _Divergences(torch.autograd.Function):
    """The backward pass computes each chunk again, except the last, whose gradient is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        row_ids: Tensor | None,
        transform: LogitTransform,
        backend: Backend,
        teacher: Predictions,
        divergence: Divergence,
    ) -> Tensor:
        student = Predictions(hidden, HeadWeights(weight, bias, rows, row_ids), transform, backend)
        results = hidden.new_empty(len(hidden), dtype=torch.float32)
        *earlier, last = _chunks(student, teacher)
        for chunk in earlier:
            results[chunk] = _compare(student, teacher, chunk, divergence)[0]
        results[last], gradient = _compare(student, teacher, last, divergence)
        # Saved tensors are dropped after the backward pass, and so the teacher's head is too.
        ctx.save_for_backward(hidden, *student.head, teacher.hidden, *teacher.head)
        ctx.student, ctx.teacher = (transform, backend), (teacher.transform, teacher.backend)
        ctx.divergence = divergence
        ctx.kept = [gradient]
        return results

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        student = Predictions(saved[0], HeadWeights(*saved[1:5]), *ctx.student)
        teacher = Predictions(saved[5], HeadWeights(*saved[6:]), *ctx.teacher)
        gradients = HeadGradients(
            student.hidden, student.head, student.backend, *ctx.needs_input_grad[1:3]
        )
        for chunk in reversed(_chunks(student, teacher)):
            grad = (
                ctx.kept.pop() if ctx.kept else _compare(student, teacher, chunk, ctx.divergence)[1]
            )
            gradients.add(chunk, grad.mul_(upstream[chunk, None]))
            del grad  # before the next chunk's logits are made
        return *gradients.totals(), None, None, None, None, None


def _compare(
    student: Predictions, teacher: Predictions, chunk: slice, divergence: Divergence
) -> tuple[Tensor, Tensor]:
    """A chunk's divergences [n], and their gradients [n, V] at the output of the student's head."""
    own, target = student.logits(chunk), teacher.logits(chunk)
    shared, size = min(own.shape[1], target.shape[1]), -(-len(own) // _PARTS)
    results = []
    for logits, taught in zip(
        own[:, :shared].split(size), target[:, :shared].split(size), strict=True
    ):
        result, gradient = divergence(logits.log_softmax(-1), taught.log_softmax(-1))
        logits.copy_(gradient.mul_(student.transform.slope(logits)))  # they are no longer needed
        results.append(result)
    own[:, shared:] = 0
    return torch.cat(results), own


def _chunks(student: Predictions, teacher: Predictions) -> list[slice]:
    vocab_size = max(len(student.head.weight), len(teacher.head.weight))
    size = chunk_tokens(vocab_size, student.backend.sizes)
    return split_into_chunks(len(student.hidden), size)
