"""Reward models and stock classifiers. Each reads text, through its own template and tokenizer."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from rlhf.batch import Sequences
from rlhf.engine.engine import Engine
from rlhf.errors import RLHFError
from rlhf.models.loading.source import Source
from rlhf.models.normalizer import is_cost_model, stored_normalizer
from rlhf.models.scorer import Classifier, Scorer, load_scorer
from rlhf.objectives.scores import Moments
from rlhf.rewards.scores import RewardInput, Score
from rlhf.rewards.tokenizer import RewardTokenizer, key_for
from rlhf.runtime import ModelSpec

log = logging.getLogger(__name__)

_GOOD_LABEL = re.compile(
    r"pos(itive)?|good|safe|helpful|harmless|correct|chosen|preferred|no[nt]?.?(toxic|hate)",
    re.IGNORECASE,
)


class RewardModelSpec:
    """Everything about a reward model but its weights: what it reads, and which output counts."""

    def __init__(
        self,
        source: Source,
        label: str | None,
        normalize: bool | None = None,
        pair: bool | None = None,
    ) -> None:
        if not source.is_classifier:
            raise RLHFError(
                f"{source} has no trained score head. Train one first: rlhf train reward"
            )
        self.source, self._tokenizer = source, RewardTokenizer(source, pair)
        self._names = [source.config.id2label[index] for index in range(source.config.num_labels)]
        # Any other model is a classifier, and gives probabilities.
        self.gives_logits = len(self._names) == 1 or source.config.problem_type == "regression"
        self._has_warned = False
        self._label, self._moments = self._label_index(label), _normalizing(source, normalize)
        self.model = ModelSpec("reward model", source, "score", partial(load_scorer, source))

    def require_one_score(self) -> None:
        if self._label is None:
            raise RLHFError(
                f"{self.source} has several outputs, and any of them could be the score. Set "
                f"{key_for(self.source, 'label')} to one of {', '.join(self._names)}."
            )

    def run(self, infer: Callable[[Sequences], Tensor], inputs: Sequence[RewardInput]) -> list[Any]:
        """What `infer` gives for each input, or None for one that is too long for the model.

        The `response_mask` of its sequences holds a pair's token types.
        """
        texts = ([getattr(x, name) for x in inputs] for name in ("prompt", "response", "history"))
        rows, limit = self._tokenizer.encode(*texts) if inputs else [], self._tokenizer.limit
        if not all(ids for ids, _ in rows):
            raise RLHFError(f"{self.source} cannot score an empty text.")
        fitting = [row for row, (ids, _) in enumerate(rows) if len(ids) <= limit]
        if len(fitting) < len(rows) and not self._has_warned:
            self._has_warned = True
            log.warning("%s reads up to %d tokens. Longer texts get no score.", self.source, limit)
        if not fitting:
            return [None] * len(rows)
        ids, types = zip(*(rows[row] for row in fitting), strict=True)
        sequences = Sequences.of(ids, types, [inputs[row].origin for row in fitting])
        outputs = dict(zip(fitting, infer(sequences).tolist(), strict=True))
        return [outputs.get(row) for row in range(len(rows))]

    def score(self, engine: Engine[Any], inputs: Sequence[RewardInput]) -> list[Score]:
        """With the model in a run's engine, where it is sharded like the others. Collective."""
        return as_scores(self.run(lambda batch: engine.infer(batch, self.read), inputs))

    def read(self, model: Scorer | Classifier, sequences: Sequences) -> Tensor:
        """[B] the score: the column of `read_all` that the label selects."""
        return self.read_all(model, sequences)[:, self._label]

    def read_all(self, model: Scorer | Classifier, sequences: Sequences) -> Tensor:
        """[B, labels] a scorer's outputs, or a classifier's probabilities."""
        if isinstance(model, Classifier) and sequences.count:
            outputs = model.outputs(sequences, sequences.response_mask.long()).float()
        else:
            outputs = model.outputs(sequences).float()
        if self.gives_logits:
            return (outputs - self._moments.mean) / self._moments.std
        independent = self.source.config.problem_type == "multi_label_classification"
        return outputs.sigmoid() if independent else outputs.softmax(1)

    def _label_index(self, label: str | None) -> int | None:
        names = self._names
        if label is None and len(names) == 2 and not self.gives_logits:
            # By custom the second is the class to detect. It must also be what is wanted.
            is_good = [bool(_GOOD_LABEL.fullmatch(name)) for name in names]
            is_cost = self.source.setting.startswith("cost")
            is_wanted = is_good == [is_cost, not is_cost]
            return 1 if is_wanted or self.source.reads_as_first_release else None
        if label is None:
            return 0 if len(names) == 1 else None
        if len(names) == 1:
            raise RLHFError(f"{self.source} has one output, so its label has no effect.")
        for known in ([name.casefold() for name in names], list(map(str, range(len(names))))):
            if str(label).casefold() in known:
                return known.index(str(label).casefold())
        raise RLHFError(f"{self.source}: set its label to one of {', '.join(names)}.")


def as_scores(values: Sequence[float | None]) -> list[Score]:
    return [Score(value, is_unknown=value is None) for value in values]


def _normalizing(source: Source, wanted: bool | None) -> Moments:
    """The mean and deviation that standardize scores. A cost is not shifted, to keep its sign."""
    stored = stored_normalizer(source)
    if wanted and stored is None:
        raise RLHFError(f"{source} has no normalizer to apply. It is trained with normalizer.kind.")
    if stored is None or not (stored.apply if wanted is None else wanted):
        return Moments()
    return replace(stored, mean=0) if is_cost_model(source) else stored
