"""The responses that are being written, as tensors that a decode step updates in place."""

import torch
from torch import Tensor

from rlhf.rollout.sampler import Response, Rules


class Progress:
    """A slot holds one response. Nothing in `extend` waits for the device."""

    def __init__(self, slots: int, max_new_tokens: int, rules: Rules, device: torch.device) -> None:
        self._rules = rules
        self._stop_ids = torch.tensor(rules.stop_ids, dtype=torch.long, device=device)
        self.noise = torch.zeros((slots, max_new_tokens), device=device)
        self.logprobs = torch.zeros_like(self.noise)
        self.ids = torch.zeros_like(self.noise, dtype=torch.long)
        self.support = torch.zeros_like(self.ids)
        self.last = torch.zeros(slots, dtype=torch.long, device=device)  # the newest token
        self.lengths = torch.zeros_like(self.last)
        self.prompt_lengths = torch.ones_like(self.last)
        self.stopped = torch.ones(slots, dtype=torch.bool, device=device)  # or empty

    def tensors(self) -> list[Tensor]:
        counters = [self.last, self.lengths, self.prompt_lengths, self.stopped]
        return [self.noise, self.logprobs, self.ids, self.support, *counters]

    def start(self, slots: slice, prompt_lengths: Tensor, noise: Tensor) -> None:
        self.prompt_lengths[slots], self.noise[slots] = prompt_lengths, noise
        self.lengths[slots], self.stopped[slots] = 0, False

    def done(self, slots: slice) -> Tensor:
        return self.stopped[slots] | (self.lengths[slots] == self.noise.shape[1])

    def extend(self, slots: slice, logits: Tensor) -> None:
        """Draw a token for each slot that isn't done."""
        live = ~self.done(slots)
        column = self.lengths[slots, None].clamp(max=self.noise.shape[1] - 1)
        drawn = self._rules.draw(logits, self.noise[slots].gather(1, column).squeeze(1))
        for record, new in zip((self.ids, self.logprobs, self.support), drawn, strict=True):
            kept = record[slots].gather(1, column)
            record[slots].scatter_(1, column, torch.where(live[:, None], new[:, None], kept))
        self.last[slots] = torch.where(live, drawn.tokens, self.last[slots])
        self.lengths[slots] += live
        ends = (drawn.tokens[:, None] == self._stop_ids).any(1) | ~drawn.logprobs.isfinite()
        self.stopped[slots] |= live & ends

    def collect(self, count: int) -> dict[int, Response]:
        """The complete responses among the first `count` slots. This waits for the device."""
        done = self.done(slice(count)).tolist()
        slots = [slot for slot in range(count) if done[slot] or self._rules.stop_strings]
        parts = (self.ids, self.logprobs, self.support, self.lengths, self.stopped)
        rows = zip(slots, *(x[slots].tolist() for x in parts), strict=True) if slots else ()
        responses = {
            slot: self._rules.at_stop_string(Response(ids[:n], scores[:n], support[:n], stopped))
            for slot, ids, scores, support, n, stopped in rows
        }
        return {slot: r for slot, r in responses.items() if done[slot] or r.finished}
