"""How tokens are drawn, and what ends a response."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.chat.encoder import Chat
from rlhf.config.rl import RolloutConfig
from rlhf.errors import RLHFError
from rlhf.models.head import STOCK_KERNELS, LogitKernels


class Drawn(NamedTuple):
    """A token for each of B rows. All are [B]."""

    tokens: Tensor
    logprobs: Tensor
    num_candidates: Tensor  # how many tokens it was drawn from

    def stacked(self) -> Tensor:
        """[B, 3] in fp32, so that one copy brings it all to the host. Ids up to 2²⁴ stay exact."""
        return torch.stack([self.tokens.float(), self.logprobs, self.num_candidates.float()], 1)


@dataclass(frozen=True)
class SamplingParams:
    """The settings for drawing tokens and for stopping.

    The temperature is not here: it is part of the policy, whose log-probs use it too. A model's
    own generation config has no say, apart from its stop tokens.
    """

    stop_ids: Sequence[int]
    decode: Callable[[Sequence[int]], str]  # for finding stop strings
    stop_strings: Sequence[str] = ()
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def from_config(cls, config: RolloutConfig, chat: Chat) -> "SamplingParams":
        stop_ids = [*chat.stop_ids, *(_id_of(token, chat) for token in config.stop_tokens)]
        decode = partial(chat.tokenizer.decode, clean_up_tokenization_spaces=False)
        return cls(stop_ids, decode, config.stop_strings, config.top_k, config.top_p)

    @property
    def truncates(self) -> bool:
        """Whether top-k or top-p rules some tokens out."""
        return self.top_k is not None or self.top_p is not None

    def draw(
        self, logits: Tensor, uniforms: Tensor, kernels: LogitKernels = STOCK_KERNELS
    ) -> Drawn:
        """Draw one token per row by inverting the cumulative distribution, with no host sync.

        Args:
            logits: [B, V] in fp32. They may be overwritten.
            uniforms: [B] random numbers in [0, 1).
            kernels: The policy's `logit_kernels`.
        """
        if kernels.fused and (
            drawn := kernels.fused.draw(logits, uniforms, self.top_k, self.top_p)
        ):
            return Drawn(*drawn)
        vocabulary, candidates = logits.shape[-1], None
        if self.truncates:
            candidates = kernels.find_candidates(logits, self.top_k, self.top_p)
            candidates.rule_out_others(logits)
            num_candidates = candidates.counts
        else:
            num_candidates = torch.full_like(uniforms, vocabulary, dtype=torch.long)
        logprobs = kernels.log_softmax_(logits)
        cumulative = kernels.cumsum_(kernels.elementwise(torch.exp, logprobs))
        # The total differs from 1 by rounding. `right=True` skips tokens of probability 0.
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        tokens = tokens.clamp_(max=vocabulary - 1)
        if candidates:
            # A GPU sums in parallel, so its sum can rise by a rounding error at a token that was
            # ruled out. If that token is hit, take the likeliest one instead.
            tokens = torch.where(
                logprobs.gather(1, tokens).exp() == 0, candidates.likeliest[:, None], tokens
            )
        return Drawn(tokens.squeeze(1), logprobs.gather(1, tokens).squeeze(1), num_candidates)


def _id_of(token: str, chat: Chat) -> int:
    vocabulary = chat.tokenizer.get_vocab()
    if token in vocabulary:
        return vocabulary[token]
    ids = chat.tokenizer(token, add_special_tokens=False)["input_ids"]
    if len(ids) != 1 or ids[0] == chat.tokenizer.unk_token_id:
        raise RLHFError(
            f"rollout.stop_tokens: {token!r} is not one token. Use rollout.stop_strings."
        )
    return ids[0]
