"""A causal language model that gives fp32 log-probs."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rlhf.batch import Sequences
from rlhf.errors import RLHFError
from rlhf.models.body import Body, BodyOptions
from rlhf.models.head import LanguageHead, Squash, Targets
from rlhf.models.source import Source


class Policy:
    """One distribution: the temperature is part of the model, for sampling and scoring alike."""

    def __init__(self, module: Any, options: BodyOptions, temperature: float = 1.0) -> None:
        if not isinstance(module.get_output_embeddings(), nn.Linear):
            raise _unsupported(module)
        self.module, self.body = module, Body(module.base_model, options)
        self._head = LanguageHead(module.get_output_embeddings())
        module.set_output_embeddings(self._head)
        self._temperature, self._squash = temperature, Squash()

    @property
    def is_packed(self) -> bool:
        return self.body.is_packed

    @classmethod
    def load(
        cls, source: Source, options: BodyOptions, dtype: torch.dtype, temperature: float = 1.0
    ) -> "Policy":
        return cls(source.load(transformers.AutoModelForCausalLM, dtype), options, temperature)

    def logprobs(self, sequences: Sequences) -> Tensor:
        """[B, R] of the response tokens."""
        return self._scores(sequences, with_entropy=False)[0]

    def logprobs_and_entropy(self, sequences: Sequences) -> tuple[Tensor, Tensor]:
        return self._scores(sequences, with_entropy=True)

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., H] -> [..., V], at the policy's temperature."""
        return self._head(hidden, self._squash)

    def calibrate(self) -> None:
        self._squash = self._measure_squash().at(self._temperature)
        self.body.calibrate()

    def _scores(self, sequences: Sequences, with_entropy: bool) -> tuple[Tensor, Tensor]:
        hidden = self.body.hidden(sequences, sequences.predictors)
        support = None if sequences.support is None else sequences.support[sequences.response]
        targets = Targets(sequences.targets.to(hidden.device), support, with_entropy)
        logprobs, entropy = self._head(hidden, self._squash, targets)
        return sequences.by_row(logprobs), sequences.by_row(entropy)

    def _measure_squash(self) -> Squash:
        """Find out what the stock model does around its head, by feeding it known logits.

        Each family spells its scale and soft cap differently in its config; this reads none.
        """
        ids = torch.ones((1, 1), dtype=torch.long, device=self.body.device)
        tiny, huge, seen = 2.0**-20, 2.0**60, dict[str, Tensor]()

        def substitute(_: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
            probe = torch.linspace(-100, 100, logits.shape[-1], dtype=torch.float64)
            probe[0], probe[1] = tiny, huge
            seen.update(hidden=inputs[0], probe=probe)
            return probe.to(logits.device, copy=True).view_as(logits)

        with self._head.register_forward_hook(substitute):
            result = self.module(input_ids=ids, use_cache=False).logits.flatten().double().cpu()
        hidden = self.body.module(input_ids=ids, use_cache=False).last_hidden_state
        scale, top = result[0].item() / tiny, result[1].item()
        squash = Squash(round(scale, 12), top if top < scale * huge / 2 else None)
        fits = (
            seen
            and result.shape == seen["probe"].shape
            and torch.allclose(squash.apply_(seen["probe"]), result, rtol=1e-5)
            and torch.allclose(seen["hidden"].float(), hidden.float(), 1e-2, 1e-2, equal_nan=True)
        )
        if not fits:
            raise _unsupported(self.module)
        return squash


def require_policy(source: Source) -> None:
    source.require_causal()
    if source.is_classifier:
        raise RLHFError(f"{source} is a reward model or a classifier, not a language model.")


def _unsupported(module: Any) -> RLHFError:
    return RLHFError(
        f"{type(module).__name__} is not supported: its logits are not a linear layer on the last "
        "hidden state, with at most a scale and a soft cap."
    )
