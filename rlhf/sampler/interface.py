"""What a sampler is: it takes requests, and gives back completions as they end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

# Runs one forward pass of the model. Whoever makes a sampler can wrap each pass in this way.
RunPass = Callable[[Callable[[], Tensor]], Tensor]
# The arrays of a `Completion`, with their dtypes.
PER_TOKEN = {
    "ids": np.int64,
    "logprobs": np.float32,
    "num_candidates": np.int32,
    "versions": np.int32,
}


@dataclass(frozen=True)
class Request:
    """One prompt for the sampler to continue.

    Attributes:
        id: Any number that the caller will know the completion by.
        branch: Tells apart requests with one id. Each branch has a cache of its own.
        stop_strings: Texts that end it, besides the sampler's.
        prompt_ids: [T] the tokens to continue.
        seed: Seeds its random numbers, which so depend neither on its rank nor on its batch.
        max_new_tokens: At least 1.
        may_continue: Keep its cache when it ends. If the next request with this id starts with
            this one's prompt and completion, only the tokens after those are prefilled.
        max_total_length: The most tokens that it and all its continuations will reach, prompt
            included. It only sizes the cache, and ends nothing.
        policy_version: What the new tokens get as their `Completion.versions`.
        so_far: An unfinished completion, which goes on as if it had never paused. Its tokens count
            towards `max_new_tokens`, and are part of the result.
    """

    id: int
    prompt_ids: np.ndarray
    seed: tuple[int, ...]
    max_new_tokens: int
    may_continue: bool = False
    max_total_length: int | None = None
    policy_version: int = 0
    so_far: "Completion | None" = None
    branch: int = 0
    stop_strings: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[int, int]:
        return self.id, self.branch


@dataclass(frozen=True)
class Completion:
    """The tokens that the sampler drew for one request.

    If a token's distribution is not finite, the completion ends there, with a log-prob of NaN.

    Attributes:
        ids: [N] the new tokens, with the stop token if there was one.
        logprobs: [N] under the distribution that they were drawn from.
        num_candidates: [N] how many tokens each was drawn from, after top-k and top-p.
        versions: [N] the version of the policy that wrote each.
        stopped: False if `max_new_tokens` ended it.
    """

    request: Request
    ids: np.ndarray
    logprobs: np.ndarray
    num_candidates: np.ndarray
    versions: np.ndarray
    stopped: bool

    @property
    def is_whole(self) -> bool:
        return self.stopped or len(self.ids) == self.request.max_new_tokens


class Sampler(ABC):
    """Generates completions. One sampler serves one rollout, during which no weight changes.

    Attributes:
        prefilled_tokens: How many tokens the prefill passes have computed so far.
        decode_steps: How many forward passes have decoded.
        decoded_tokens: How many of the tokens that those drew are part of a completion.
        most_running: The most requests that have run at once.
    """

    prefilled_tokens = decode_steps = decoded_tokens = most_running = 0

    @abstractmethod
    def add(self, request: Request) -> None:
        """Queue a request. That is allowed at any time, also while others are running."""

    @abstractmethod
    def release(self, request_id: int) -> None:
        """Give up the caches that were kept under this id, if there are any."""

    @property
    @abstractmethod
    def has_requests(self) -> bool:
        """Whether any request is waiting or running. One whose cache is only kept is neither."""

    @abstractmethod
    def capacity(self) -> float | None:
        """How many requests can run at once. None if it has none to judge their size by."""

    @abstractmethod
    def step(self) -> list[Completion]:
        """Generate a few tokens. Returns the completions that have ended, which may be none."""

    @abstractmethod
    def close(self) -> None:
        """Give the cache's memory back."""

    def completions(self) -> Iterator[Completion]:
        """Yield each completion as it ends, until no request is left."""
        while self.has_requests:
            yield from self.step()


def run_directly(forward: Callable[[], Tensor]) -> Tensor:
    """The `RunPass` that adds nothing."""
    return forward()
