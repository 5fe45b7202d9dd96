"""From fp32 logits to log-probs, entropies and sampled tokens, in plain torch."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Candidates(NamedTuple):
    """The tokens that top-k and top-p leave. A token that ties with the last candidate is one too.

    Each field is [B], for logits [B, V].
    """

    floors: Tensor  # the smallest logit of a candidate
    counts: Tensor  # that logit's place among the row's, from 1 for the largest
    likeliest: Tensor  # a token with the largest logit

    @classmethod
    def first(cls, counts: Tensor, top_logits: Tensor, top_ids: Tensor) -> "Candidates":
        """`top_logits` and `top_ids` [B, K] are each row's largest logits, in falling order."""
        return cls(top_logits.gather(1, counts[:, None] - 1)[:, 0], counts, top_ids[:, 0].clone())

    def rule_out_others(self, logits: Tensor) -> None:
        """In place. Their logits stay finite, so that p·log p is 0 there and not NaN."""
        logits.masked_fill_(logits < self.floors[:, None], -1e20)


class Drawn(NamedTuple):
    """A token for each of B rows. All are [B]."""

    tokens: Tensor
    logprobs: Tensor
    num_candidates: Tensor  # how many tokens it was drawn from

    def stacked(self) -> Tensor:
        """[B, 3] in fp32, so that one copy brings it all to the host. Ids up to 2²⁴ stay exact."""
        return torch.stack([self.tokens.float(), self.logprobs, self.num_candidates.float()], 1)


class Distribution(Protocol):
    """Over the vocabulary, at each of n positions."""

    target_logprobs: Tensor  # [n]

    def entropy(self) -> Tensor:
        """[n]"""

    def gradient(
        self,
        grad_logprob: Tensor,
        grad_entropy: Tensor | None,
        scale: float,
        cap: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """Returns d loss / d x, [n, V], where the logits were cap·tanh(scale·x / cap) or scale·x.

        It overwrites the logits, so call it last.
        """


class LogSoftmax:
    """A `Distribution` whose log-probs overwrite the logits."""

    def __init__(
        self, logits: Tensor, targets: Tensor, candidates: Candidates | None, part_size: int
    ) -> None:
        """It works on about `part_size` logits at a time, so that temporaries stay small."""
        self._targets, self._logprobs = targets[:, None], logits
        size = max(part_size // logits.shape[1], 1)
        self._parts = [slice(start, start + size) for start in range(0, len(logits), size)]
        # Normalizing shifts a whole row, by as much as it shifts any one of its candidates.
        anchor = self._targets if candidates is None else candidates.likeliest[:, None]
        self._target_logits, before = logits.gather(1, self._targets), logits.gather(1, anchor)
        if candidates is not None:
            candidates.rule_out_others(logits)
        after = torch.log_softmax(logits, -1, out=logits).gather(1, anchor)
        self._shifts = before - after
        # A target may lie outside this model's candidates. Its log-prob stays finite all the same.
        self.target_logprobs = (self._target_logits - before + after)[:, 0]

    def entropy(self) -> Tensor:
        return torch.cat([_entropy(self._logprobs[part]) for part in self._parts])

    def gradient(
        self,
        grad_logprob: Tensor,
        grad_entropy: Tensor | None,
        scale: float,
        cap: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        # d log p(y) / dz = onehot(y) - p, and dH / dz = -p·(log p + H).
        whole, of_target = self._logprobs, scale * grad_logprob[:, None]
        out = whole if dtype == whole.dtype else torch.empty_like(whole, dtype=dtype)
        for part in self._parts:
            logprobs, factor, onehot = whole[part], -of_target[part], of_target[part]
            if grad_entropy is not None:
                excess = logprobs + _entropy(logprobs)[:, None]
                factor = excess.mul_(-scale * grad_entropy[part, None]).add_(factor)
            if cap is not None:  # the clamp is for the tokens that were ruled out
                factor = factor * cap_slope((logprobs + self._shifts[part]).clamp_(min=-cap), cap)
                onehot = onehot * cap_slope(self._target_logits[part], cap)
            out[part] = logprobs.exp_().mul_(factor).scatter_add_(1, self._targets[part], onehot)
        return out


def cap_slope(capped: Tensor, cap: float) -> Tensor:
    """The derivative of cap·tanh(x / cap), where its value is `capped`."""
    return 1 - (capped / cap).square()


def sample(
    logits: Tensor, uniforms: Tensor, candidates: Candidates | None, exp: Callable[[Tensor], Tensor]
) -> Drawn:
    """See `Backend.sample`."""
    vocabulary = logits.shape[-1]
    if candidates is None:
        counts = torch.full_like(uniforms, vocabulary, dtype=torch.long)
    else:
        candidates.rule_out_others(logits)
        counts = candidates.counts
    logprobs = torch.log_softmax(logits, -1, out=logits)
    cumulative = exp(logprobs).cumsum_(-1)
    # The total differs from 1 by rounding. `right=True` skips tokens of probability 0.
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens = tokens.clamp_(max=vocabulary - 1)
    if candidates:
        # A GPU sums in parallel, so its sum can rise by a rounding error at a token that was
        # ruled out. If that token is hit, take the likeliest one instead.
        is_ruled_out = logprobs.gather(1, tokens).exp() == 0
        tokens = torch.where(is_ruled_out, candidates.likeliest[:, None], tokens)
    return Drawn(tokens.squeeze(1), logprobs.gather(1, tokens).squeeze(1), counts)


def find_candidates(logits: Tensor, top_k: int | None, top_p: float | None) -> Candidates:
    """Of the `top_k` likeliest tokens, the fewest with `top_p` of those tokens' probability."""
    top_logits, top_ids = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    if top_p is None:
        counts = top_ids.new_full((len(logits),), top_ids.shape[1])
    else:
        counts = count_until(top_logits.softmax(-1), top_p)
    return Candidates.first(counts, top_logits, top_ids)


def count_until(probs: Tensor, top_p: float) -> Tensor:
    """[B] how many of the falling `probs` [B, K] it takes to reach `top_p`, or K."""
    likelier = torch.cumsum(probs, -1).sub_(probs)
    return (likelier < top_p).sum(-1).clamp(min=1)


def _entropy(logprobs: Tensor) -> Tensor:
    return -logprobs.exp().mul_(logprobs).sum(-1)
