"""Decide what `numerics.exact` and `numerics.fp32_attention` mean for each model of a job."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from rlhf.config.sections import NumericsConfig
from rlhf.engine.ranks import Ranks
from rlhf.errors import RLHFError
from rlhf.models.install.fp32_attention import Decision, is_needed
from rlhf.planning.models import ModelUse
from rlhf.precision.dtypes import NAMES

log = logging.getLogger(__name__)


class NumericsChoices:
    """What `auto` has chosen so far. A checkpoint stores it, so a resumed run chooses the same.

    Attributes:
        is_exact: Whether the model that samples is exact on every rank. False until it is loaded.
        tokens: How many the job has run on. From some number on, the formulas are compiled.
    """

    def __init__(
        self,
        config: NumericsConfig,
        dtype: torch.dtype,
        models: Sequence[ModelUse],
        ranks: Ranks,
        saved: dict[str, Any] | None = None,
    ) -> None:
        """
        Args:
            dtype: That of the models' bodies.
            saved: `to_json()` of the run that is resumed, or None. If its dtype is None, its
                choices hold for any dtype.
        """
        if config.exact is True and not any(model.samples for model in models):
            raise RLHFError(
                "numerics.exact makes the sampler's log-probs equal the trainer's, so it has no "
                "effect in a job that samples nothing."
            )
        self._config, self._dtype, self._models, self._ranks = config, dtype, models, ranks
        self.is_exact = False
        self.tokens: int = saved["tokens"] if saved else 0
        # Over several turns, timing decides the batches, so only an exact run can be repeated.
        self._wants_exact = any(model.has_turns for model in models)
        if saved is not None:
            self._wants_exact = saved["exact"]
        self._keys: list[tuple[str, str]] = []
        self._fp32_attention: dict[str, bool] = {}
        keys = [self._key(model) for model in models]
        if config.fp32_attention != "auto":
            self._fp32_attention = dict.fromkeys(keys, config.fp32_attention)
        elif saved and saved["dtype"] in (None, NAMES[dtype]):  # another dtype is measured anew
            self._fp32_attention = dict(saved["fp32_attention"])

    def exact(self, model: ModelUse) -> bool | Literal["auto"]:
        """For the policy and its reference. "auto" leaves it to what the model and device allow."""
        if model.head != "language":
            return False
        if self._config.exact == "auto":
            return "auto" if self._wants_exact else False
        return self._config.exact

    def record_exact(self, is_exact: bool) -> None:
        """Note whether the model that samples has turned out exact on this rank. Collective."""
        self.is_exact = all(self._ranks.gather(is_exact))

    def fp32_attention(self, model: ModelUse) -> bool | Decision:
        """The choice, or a collective function that makes it from a measurement of the model.

        Models that start from the same weights share one choice, as a policy and its reference do.
        """
        if self._config.fp32_attention != "auto":
            return self._config.fp32_attention
        return self._fp32_attention.get(self._key(model), partial(self._decide, model))

    @property
    def models(self) -> list[ModelUse]:
        """The job's models, with fp32 attention where that has been chosen so far."""
        return [replace(x, fp32_attention=self.fp32_attention(x) is True) for x in self._models]

    def to_json(self) -> dict[str, Any]:
        return {
            "exact": self.is_exact,
            "tokens": self.tokens,
            "dtype": NAMES[self._dtype],
            "fp32_attention": dict(self._fp32_attention),
        }

    def _decide(self, model: ModelUse, own_error: float) -> bool:
        error = max(self._ranks.gather(own_error))
        is_on = self._fp32_attention[self._key(model)] = is_needed(error)
        if is_on:
            log.info(
                "Rounding attention to %s changes the hidden states of %s by %.0f%%. So "
                "numerics.fp32_attention=auto keeps it in fp32, which is slower.",
                *(NAMES[self._dtype], model.source, 100 * error),
            )
        return is_on

    def _key(self, model: ModelUse) -> str:
        """Names the weights by their setting, since a folder may move before a run is resumed."""
        setting, path = model.source.setting, model.source.path
        if (setting, path) not in self._keys:
            self._keys.append((setting, path))
        number = [x for x in self._keys if x[0] == setting].index((setting, path))
        return f"{setting} (number {number + 1})" if number else setting
