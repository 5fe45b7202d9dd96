"""The divergence between two models' next-token distributions, over the whole vocabulary.

Neither model's logits are ever held for a whole micro-batch: they are computed in fp32 from the
hidden states, a chunk of tokens at a time, and again in the backward pass.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from rlhf.kernels.sizes import Sizes
from rlhf.models.head import LanguageHead, LogitTransform, Predictions, Reduced, ReduceLogits

# Takes the student's and the teacher's log-probs [n, V]. Gives the divergence at each position [n],
# and its gradient with respect to the student's logits [n, V].
Divergence = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# A divergence needs several temporary tensors of its input's size, so it gets a chunk in parts.
_PARTS = 8


def frozen_predictions(
    head: LanguageHead, hidden: Tensor, transform: LogitTransform
) -> Predictions:
    """A teacher's predictions from its `hidden` states [N, H]. They stay valid after its pass."""
    found: list[Predictions] = []

    def keep_weights(own: Predictions) -> Tensor:
        # After this call ZeRO-3 points each parameter at an empty tensor. A detached tensor goes on
        # pointing at the gathered memory, which is freed once the predictions are dropped.
        found.append(Predictions._make(x.detach() if isinstance(x, Tensor) else x for x in own))
        return own.hidden

    head(hidden, transform, use=keep_weights)
    return found[0]


def token_divergences(
    head: LanguageHead,
    hidden: Tensor,
    transform: LogitTransform,
    teacher: Predictions,
    divergence: Divergence,
) -> Tensor:
    """[N] the divergence from `teacher` of the student with this head and `hidden` states [N, H].

    If one head is padded with more unused rows than the other, those rows are left out, and both
    distributions are normalized over the rest. So are the tokens that the student can't sample.
    """
    teacher = teacher._replace(transform=replace(teacher.transform, banned=transform.banned))
    # The teacher's tensors go in as inputs, so that its head is freed after the backward pass.
    tensors, settings = teacher[:5], teacher[5:]

    def reduce(logits: Tensor, chunk: slice, *tensors: Tensor | None) -> Reduced:
        target = Predictions._make((*tensors, *settings)).logits(chunk)
        return _compare(logits, target, transform, divergence)

    def compare(own: Predictions) -> Tensor:
        size = chunk_tokens(max(len(own.weight), len(teacher.weight)), own.backend.sizes)
        return ReduceLogits.apply(*own, size, reduce, tensors)

    return head(hidden, transform, use=compare)


def chunk_tokens(vocab_size: int, sizes: Sizes) -> int:
    """The tokens in a chunk. Two models' logits are as many as one model's in its own head."""
    return max(1, sizes.logit_chunk // (2 * vocab_size))


def _compare(
    own: Tensor, target: Tensor, transform: LogitTransform, divergence: Divergence
) -> Reduced:
    """The divergences' gradient overwrites the student's logits `own`."""
    shared, size = min(own.shape[1], target.shape[1]), -(-len(own) // _PARTS)
    results = []
    for logits, taught in zip(
        own[:, :shared].split(size), target[:, :shared].split(size), strict=True
    ):
        result, gradient = divergence(logits.log_softmax(-1), taught.log_softmax(-1))
        logits.copy_(gradient.mul_(transform.slope(logits)))
        results.append(result)
    own[:, shared:] = 0
    return Reduced(lambda: torch.cat(results), lambda upstream, _: own.mul_(upstream[:, None]))
