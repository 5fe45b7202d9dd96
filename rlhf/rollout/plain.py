"""A sampler on transformers' own cache and masks, which fits any model."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.batch import Sequences, prefix_mask
from rlhf.models.policy import Policy
from rlhf.rollout.sampler import Response, draw


class PlainSampler:
    """It reads no generation config, so a checkpoint's sampling settings can't reach a rollout."""

    def __init__(self, policy: Policy, stop_ids: Sequence[int], batch_size: int | None) -> None:
        self._policy, self._batch_size = policy, batch_size
        self._stop_ids = torch.tensor(stop_ids, dtype=torch.long, device=policy.body.device)
        self._accepted = inspect.signature(policy.body.module.forward).parameters
        # The name depends on the model and on the release of transformers.
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next(name for name in names if name in self._accepted)

    def sample(self, prompts: Sequences, noise: Tensor) -> list[Response]:
        rows, size = range(len(prompts)), self._batch_size or len(prompts)
        batches = [rows[start : start + size] for start in rows[::size]]
        return [r for batch in batches for r in self._sample(prompts[batch], noise[list(batch)])]

    def _sample(self, prompts: Sequences, noise: Tensor) -> list[Response]:
        device = self._policy.body.device
        real = prefix_mask(prompts.lengths).flip(1)  # padded on the left, so that rows end together
        ids = torch.zeros(real.shape, dtype=torch.long).masked_scatter(real, prompts.ids)
        ids, real, noise = ids.to(device), real.to(device), noise.to(device)
        tokens, logprobs = torch.zeros_like(noise, dtype=torch.long), torch.zeros_like(noise)
        lengths = torch.zeros(len(prompts), dtype=torch.long, device=device)
        ended = torch.zeros(len(prompts), dtype=torch.bool, device=device)
        cache = None
        for step in range(noise.shape[1]):
            inputs = {"attention_mask": real.long(), self._cache_name: cache}
            if "position_ids" in self._accepted:
                inputs["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            output = self._policy.body.module(input_ids=ids, use_cache=True, **inputs)
            logits = self._policy.logits(output.last_hidden_state[:, -1])
            tokens[:, step], logprobs[:, step] = draw(logits, noise[:, step])
            lengths += ~ended
            ended |= torch.isin(tokens[:, step], self._stop_ids) | logprobs[:, step].isnan()
            if ended.all():
                break
            ids, cache = tokens[:, step, None], output[self._cache_name]
            real = torch.nn.functional.pad(real, (0, 1), value=True)
        rows = zip(tokens.tolist(), logprobs.tolist(), lengths.tolist(), ended.tolist(), strict=True)
        return [Response(row[:n], scores[:n], done) for row, scores, n, done in rows]
