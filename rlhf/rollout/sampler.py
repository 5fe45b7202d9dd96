"""The Sampler protocol, and rollouts over all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rlhf.batch import Prompts, Rollout, Sequences
from rlhf.data.chat import Chat
from rlhf.engine.engine import Engine
from rlhf.models.policy import Policy


@dataclass(frozen=True)
class Response:
    ids: list[int]
    logprobs: list[float]
    finished: bool  # False if the token limit ended it


class Sampler(Protocol):
    def sample(self, prompts: Sequences, noise: Tensor) -> list[Response]:
        """A response for each of this rank's prompts, from the policy's own distribution.

        `noise` [B, max_new_tokens] is uniform on [0, 1) and is the only source of chance. A token
        whose distribution is not finite ends its response, with a log-prob of NaN.
        """


def draw(logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs, [B], by inverting the cumulative distribution at `noise`."""
    logprobs = logits.log_softmax(-1)
    cumulative = logprobs.exp().cumsum_(-1)
    # The total is 1 only to rounding. `right` passes over tokens of probability 0.
    tokens = torch.searchsorted(cumulative, noise[:, None] * cumulative[:, -1:], right=True)
    tokens = tokens.clamp_(max=logits.shape[-1] - 1)
    return tokens.squeeze(1), logprobs.gather(1, tokens).squeeze(1)


def noise_for(key: Sequence[int], rows: Sequence[int], tokens: int) -> Tensor:
    """A stream a row that depends on `key` and the row's index, not on its rank or batch."""
    streams = [np.random.default_rng([*key, row]).random(tokens, dtype=np.float32) for row in rows]
    return torch.from_numpy(np.array(streams, dtype=np.float32).reshape(len(rows), tokens))


class Rollouts:
    """Shares prompts out among the ranks, and gives every rank all the responses."""

    def __init__(
        self, policy: Engine[Policy], sampler: Sampler, chat: Chat, max_new_tokens: int
    ) -> None:
        self._policy, self._sampler, self._chat = policy, sampler, chat
        self._max_new_tokens = max_new_tokens

    def __call__(self, prompts: Prompts, key: Sequence[int]) -> Rollout:
        ranks = self._policy.ranks
        mine = ranks.share(len(prompts.sequences))
        noise = noise_for(key, mine, self._max_new_tokens)
        with torch.no_grad(), self._policy.gathered(), ranks.together():
            responses = self._sampler.sample(prompts.sequences[mine], noise) if mine else []
        responses = ranks.concatenate(responses)

        sequences = prompts.sequences.followed_by([response.ids for response in responses])
        logprobs = sequences.by_row(torch.tensor([x for r in responses for x in r.logprobs]))
        self._policy.require_finite(logprobs, sequences, Policy.logprobs)
        texts = [self._chat.decode(response.ids) for response in responses]
        finished = torch.tensor([response.finished for response in responses])
        return Rollout(prompts, sequences, texts, finished, logprobs)
