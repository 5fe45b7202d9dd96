"""A request while it is being generated."""

import math
from functools import cached_property

import numpy as np

from rlhf.models.vision.positions import position_shift
from rlhf.sampler.cache import NO_STATE, SCRATCH_SLOT, StateAt
from rlhf.sampler.interface import Completion, Request
from rlhf.sampler.params import SamplingParams

# Tokens decoded before those that can hold a stop string. A tokenizer may strip a space from the
# start of a text, or start in the middle of a character.
_DECODING_MARGIN = 4


class ActiveRequest:
    """A request in a sampler: its tokens so far, on the host, and whether it has ended."""

    def __init__(self, request: Request, params: SamplingParams) -> None:
        self.request, self._params = request, params
        self.blocks: list[int] = []  # of the paged cache, in the order of their tokens
        self.num_cached = 0  # how many of its first tokens those hold
        self.prefix_key = b""  # the ids in its first prompt's full blocks: equal keys share them
        self.slot = SCRATCH_SLOT  # of its recurrent states, if it owns one
        self.initial_state = NO_STATE  # that its prefill pass starts from
        self.snapshots: list[StateAt] = []  # that the pass keeps on the way
        self.drawn_length = 0  # its length if it got every token that is being drawn for it
        so_far = request.so_far
        self.new_ids: list[int] = so_far.ids.tolist() if so_far else []
        self._logprobs: list[float] = so_far.logprobs.tolist() if so_far else []
        self._num_candidates: list[float] = so_far.num_candidates.tolist() if so_far else []
        self._stopped, self._stop_strings = False, (*params.stop_strings, *request.stop_strings)
        self._random = np.random.default_rng(request.seed)
        self._uniforms = np.empty(0, dtype=np.float32)

    @property
    def id(self) -> int:
        return self.request.id

    @property
    def length(self) -> int:
        """The prompt's tokens plus the new ones."""
        return len(self.request.prompt_ids) + len(self.new_ids)

    @property
    def max_length(self) -> int:
        return len(self.request.prompt_ids) + self.request.max_new_tokens

    @property
    def max_total_length(self) -> int:
        """The most tokens that it can reach, in this turn or a later one."""
        return max(self.request.max_total_length or 0, self.max_length)

    @property
    def has_ended(self) -> bool:
        return self._stopped or self.length == self.max_length

    @property
    def has_overrun(self) -> bool:
        """Whether its state has taken in dropped tokens, since only the host could see its end."""
        is_plain_end = self.length == self.max_length or self.new_ids[-1] in self._params.stop_ids
        return not is_plain_end and self.drawn_length > self.length

    @cached_property
    def position_shift(self) -> int:
        """What its prompt's images add to the rotary positions of its new tokens."""
        return position_shift(self.request.prompt_ids)

    def all_ids(self) -> np.ndarray:
        return np.concatenate([self.request.prompt_ids, np.array(self.new_ids, dtype=np.int64)])

    def uniforms(self, count: int) -> np.ndarray:
        """[count] the random numbers of the next tokens. The n-th token always gets the n-th."""
        start = len(self.new_ids)
        if len(self._uniforms) < start + count:
            more = self._random.random(max(start + count, 256), dtype=np.float32)
            self._uniforms = np.concatenate([self._uniforms, more])
        return self._uniforms[start : start + count]

    def extend(self, drawn: list[list[float]]) -> None:
        """Append `drawn` [3, n]: ids, log-probs and num_candidates, as far as the response goes."""
        if self.has_ended:
            return
        before, stops = len(self.new_ids), self._params.stop_ids
        count = self.max_length - self.length
        ids, logprobs = list(map(int, drawn[0][:count])), drawn[1][:count]
        if not (set(ids).isdisjoint(stops) and math.isfinite(sum(logprobs))):
            ends = [x in stops or not math.isfinite(y) for x, y in zip(ids, logprobs, strict=True)]
            count, self._stopped = ends.index(True) + 1, True
        self.new_ids += ids[:count]
        self._logprobs += logprobs[:count]
        self._num_candidates += drawn[2][:count]
        if self._stop_strings:
            self._cut_at_stop_string(before)
        # The newest token has not been through the model yet, or was overwritten by a dropped one.
        self.num_cached = self.length - 1

    def completion(self) -> Completion:
        versions = np.full(len(self.new_ids), self.request.policy_version, dtype=np.int32)
        if so_far := self.request.so_far:
            versions[: len(so_far.ids)] = so_far.versions
        return Completion(
            self.request,
            np.array(self.new_ids, dtype=np.int64),
            np.array(self._logprobs, dtype=np.float32),
            np.array(self._num_candidates, dtype=np.int32),
            versions,
            self._stopped,
        )

    def _cut_at_stop_string(self, checked: int) -> None:
        """End at the token that completes a stop string. The first `checked` tokens hold none."""
        stops = self._stop_strings
        # A token is at least a byte, so a stop string spans at most as many tokens as it has bytes.
        span = max(len(stop.encode()) for stop in stops)
        start = max(checked - span - _DECODING_MARGIN, 0)

        def has_stop(start: int, end: int) -> bool:
            text = self._params.decode(self.new_ids[start:end])
            return any(stop in text for stop in stops)

        if not has_stop(start, len(self.new_ids)):
            return
        for end in range(checked + 1, len(self.new_ids) + 1):
            if has_stop(start, end) and has_stop(0, end):
                del self.new_ids[end:], self._logprobs[end:], self._num_candidates[end:]
                self._stopped = True
                return
