"""A causal language model that gives fp32 log-probs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.batch import Sequences
from rlhf.engine.recovery import MemoryBudget
from rlhf.errors import RLHFError
from rlhf.kernels.logits import Drawn
from rlhf.models.body import Body, States
from rlhf.models.classes import refusing_on_failure
from rlhf.models.divergence import Divergence, frozen_predictions, token_divergences
from rlhf.models.head import LanguageHead, LogitTransform, Predictions, Targets
from rlhf.models.install.changes import Changes
from rlhf.models.install.fused_residual import adding_in_norms
from rlhf.models.install.merged_lora import KeptCopies, Merger
from rlhf.models.install.options import BodyOptions
from rlhf.models.install.packed_weights import FrozenPacking, packed_weights
from rlhf.models.install.setup import Installed
from rlhf.models.loading.source import Source
from rlhf.models.score_head import NewHead
from rlhf.models.tuning.parts import keep_reference_blocks, original_weights, top_blocks, tune
from rlhf.precision.dtypes import to_device


class Outputs(NamedTuple):
    """Each is [B, R]."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None  # if the policy has a value head


class Policy:
    """A language model with its temperature, so that sampling and log-probs always agree on it.

    At temperature 0 it draws the likeliest token. All others would then have the probability 0, so
    its log-probs are the model's own: at temperature 1, and over the whole vocabulary.
    """

    def __init__(self, module: Any, options: BodyOptions, temperature: float = 1.0) -> None:
        _require_linear_head(module)
        self.module, self.body = module, Body(module, options)
        self._head = LanguageHead(module.get_output_embeddings(), self.body.backend)
        module.set_output_embeddings(self._head)
        self.temperature = temperature
        self._transform = LogitTransform()  # the model's own, which `calibrate` measures
        self._merged: KeptCopies = {}  # for the CUDA graphs that are kept between rollouts
        self._frozen: FrozenPacking | None = None

    @property
    def installed(self) -> Installed:
        return self.body.installed

    @classmethod
    def load(
        cls,
        source: Source,
        options: BodyOptions,
        dtype: torch.dtype,
        temperature: float = 1.0,
        is_own_reference: bool = False,
        value_head: NewHead | None = None,
    ) -> "Policy":
        """Load a language model, and freeze what `options.tuning` doesn't train.

        Args:
            is_own_reference: Prepare a partly trained policy for `reference_logprobs`.
            value_head: Add this head, for a critic that shares the policy's body.
        """
        load = partial(source.load, source.language_model_class, dtype)
        count = options.tuning.top_layers if is_own_reference and options.tuning else None
        # Sharded weights can't be copied, so they are loaded twice, one model at a time.
        copies = top_blocks(load(), count) if count else []
        if copies:
            gc.collect()
        module = load()
        with refusing_on_failure(source.config, "being prepared"):
            _require_linear_head(module)
            tune(module, source, options.tuning)
            if copies:
                keep_reference_blocks(module, copies)
            if value_head:
                module.value_head = value_head.make(module.get_output_embeddings().in_features)
            return cls(module, options, temperature)

    def logprobs(self, sequences: Sequences) -> Tensor:
        """[B, R] log-probs of the response tokens, at the policy's temperature."""
        return self._logprobs_and_entropy(sequences, self._states(sequences), self._tempered)[0]

    def likelihoods(self, sequences: Sequences) -> Tensor:
        """[B, R] log-probs at temperature 1, for text that was not sampled."""
        states = self.body.states(sequences, sequences.predictors)
        return self._logprobs_and_entropy(sequences, states, self._transform)[0]

    def reference_logprobs(self, sequences: Sequences) -> Tensor:
        """[B, R] the `logprobs` of a partly trained policy, as they were before training."""
        with original_weights(self.module):
            return self.logprobs(sequences)

    def values(self, sequences: Sequences) -> Tensor:
        """[B, R] the value head's estimates."""
        return self._values(sequences, self._states(sequences))

    def outputs(self, sequences: Sequences, entropy_has_gradient: bool = True) -> Outputs:
        """From one forward pass. Where the entropy is only logged, its gradient wastes time."""
        states = self._states(sequences)
        logprobs, entropy = self._logprobs_and_entropy(
            sequences, states, self._tempered, True, entropy_has_gradient
        )
        has_values = hasattr(self.module, "value_head")
        return Outputs(logprobs, entropy, self._values(sequences, states) if has_values else None)

    def predictions(self, sequences: Sequences) -> Predictions:
        """The distribution before each response token, at the temperature, for a student."""
        return frozen_predictions(self._head, self._states(sequences).hidden, self._tempered)

    def divergences(
        self, sequences: Sequences, teacher: Predictions, divergence: Divergence
    ) -> Tensor:
        """[B, R] from a teacher's `predictions` for the same rows, at the policy's temperature."""
        states = self._states(sequences)
        own = token_divergences(self._head, states.hidden, self._tempered, teacher, divergence)
        return sequences.pad(states.joined(own))

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., H] -> [..., V], at the policy's temperature."""
        return self._head(hidden, self._tempered)

    def draw(
        self, logits: Tensor, uniforms: Tensor, top_k: int | None, top_p: float | None
    ) -> Drawn:
        """A token from each row of `logits` [B, V], as in `Backend.sample`."""
        backend = self.body.backend
        if self.temperature:
            return backend.sample(logits, uniforms, top_k, top_p)
        tokens = logits.argmax(-1)  # of equals the first, as transformers takes it
        logprobs = backend.log_probs(logits, tokens, None).target_logprobs
        return Drawn(tokens, logprobs, torch.full_like(tokens, logits.shape[-1]))

    @contextmanager
    def at_temperature(self, temperature: float) -> Iterator[None]:
        """A context with another temperature. No sampler may be open as it begins or ends."""
        with Changes() as changes:
            changes.set(self, "temperature", temperature)
            yield

    def calibrate(self) -> None:
        with refusing_on_failure(self.module.config, "running on a few tokens", self.body.dtype):
            self._transform = self._measure_logit_transform()
            self.body.calibrate()
        self._head.backend = self.body.backend

    @contextmanager
    def frozen(self, decode_steps: int) -> Iterator[None]:
        """A context for rollouts with the same weights, of at most `decode_steps` in all."""
        with Changes() as changes:
            changes.set(self, "_frozen", FrozenPacking(decode_steps))
            yield

    @contextmanager
    def sampling(self, ranks: int, budget: MemoryBudget | None = None) -> Iterator[None]:
        """A context for a rollout, in which the weights are whole and don't change."""
        body, backend, merger = self.body.module, self.body.backend, None
        if budget and budget.merge_adapters:
            merger = Merger(self._merged if budget.kept_cache_tokens else None)
            budget.releases.add(self._merged.clear)
        joins = self.installed.joins
        with (
            backend.sampling(),
            packed_weights(body, self._head, backend, ranks, joins, merger, self._frozen),
            adding_in_norms(body) if backend.fuses_add_and_norm else nullcontext(),
        ):
            yield

    @property
    def _tempered(self) -> LogitTransform:
        """For sampling, and for the log-probs of what was sampled."""
        banned = self.body.vision.placeholders if self.body.vision else ()
        return replace(self._transform, banned=banned).with_temperature(self.temperature or 1.0)

    def _states(self, sequences: Sequences) -> States:
        return self.body.states(sequences, sequences.predictors, as_sampled=True)

    def _values(self, sequences: Sequences, states: States) -> Tensor:
        return sequences.pad(states.joined(self.module.value_head(states.hidden)).squeeze(1))

    def _logprobs_and_entropy(
        self,
        sequences: Sequences,
        states: States,
        transform: LogitTransform,
        with_entropy: bool = False,
        entropy_has_gradient: bool = False,
    ) -> tuple[Tensor, Tensor]:
        ids = to_device(states.own(sequences.targets), states.hidden.device)
        candidates = sequences.num_candidates if self.temperature else None
        candidates = None if candidates is None else states.own(candidates)
        targets = Targets(ids, candidates, with_entropy, entropy_has_gradient)
        logprobs, entropy = states.joined(self._head(states.hidden, transform, targets).T).T
        entropy = entropy if entropy_has_gradient else entropy.detach()
        return sequences.pad(logprobs), sequences.pad(entropy)

    def _measure_logit_transform(self) -> LogitTransform:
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
        transform = LogitTransform(round(scale, 12), top if top < scale * huge / 2 else None)
        fits = (
            seen
            and result.shape == seen["probe"].shape
            and torch.allclose(
                transform.apply_(seen["probe"], self.body.backend), result, rtol=1e-5
            )
            and torch.allclose(seen["hidden"].float(), hidden.float(), 1e-2, 1e-2, equal_nan=True)
        )
        if not fits:
            raise _unsupported(self.module)
        return transform


def require_policy(source: Source) -> None:
    source.require_causal()
    if source.is_classifier:
        raise RLHFError(f"{source} is a reward model or a classifier, not a language model.")


def _require_linear_head(module: Any) -> None:
    """`LanguageHead` replaces the head, so a subclass that computes more would lose that."""
    head = module.get_output_embeddings()
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        raise _unsupported(module)


def _unsupported(module: Any) -> RLHFError:
    return RLHFError(
        f"{type(module).__name__} is not supported: its logits are not a linear layer on the last "
        "hidden state, with at most a scale and a soft cap."
    )
