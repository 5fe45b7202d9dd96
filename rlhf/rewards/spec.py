"""Reward models and stock classifiers. Each reads text, through its own template and tokenizer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from rlhf.batch import Messages, Prompt, Sequences
from rlhf.engine.engine import Engine
from rlhf.errors import RLHFError
from rlhf.models.loading.source import Source
from rlhf.models.normalizer import is_cost_model, stored_normalizer
from rlhf.models.scorer import Classifier, Scorer, load_scorer
from rlhf.objectives.scores import Moments
from rlhf.rewards.scores import RewardInput, Score
from rlhf.rewards.tokenizer import RewardTokenizer
from rlhf.runtime import ModelSpec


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
        self._label, self._moments = self._label_index(label), _normalizing(source, normalize)
        self.model = ModelSpec("reward model", source, "score", partial(load_scorer, source))

    def require_one_score(self) -> None:
        if self._label is None:
            raise RLHFError(f"{self.source}: set its label to one of {', '.join(self._names)}.")

    def encode(
        self,
        prompts: Sequence[Prompt],
        responses: Sequence[str],
        origins: Sequence[str] = (),
        histories: Sequence[Messages] = (),
    ) -> Sequences:
        """The model's input for each response. `response_mask` holds a pair's token types.

        `histories` has, for each response that ends an episode of several turns, the earlier ones.
        """
        rows = self._tokenizer.encode(prompts, responses, histories or [[]] * len(prompts))
        if not all(ids for ids, _ in rows):
            raise RLHFError(f"{self.source} cannot score an empty text.")
        return Sequences.of([ids for ids, _ in rows], [types for _, types in rows], origins)

    def score(self, engine: Engine[Any], inputs: Sequence[RewardInput]) -> list[Score]:
        """With the model in a run's engine, where it is sharded like the others. Collective."""
        rows = zip(*((x.prompt, x.response, x.origin, x.history) for x in inputs), strict=True)
        return [Score(value) for value in engine.infer(self.encode(*rows), self.read).tolist()]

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
        if label is None:
            has_default = len(names) == 1 or (len(names) == 2 and not self.gives_logits)
            return len(names) - 1 if has_default else None
        if len(names) == 1:
            raise RLHFError(f"{self.source} has one output, so its label has no effect.")
        for index, name in enumerate(names):
            if str(label).casefold() in (name.casefold(), str(index)):
                return index
        raise RLHFError(f"{self.source}: set its label to one of {', '.join(names)}.")


def _normalizing(source: Source, wanted: bool | None) -> Moments:
    """The mean and deviation that standardize scores. A cost is not shifted, to keep its sign."""
    stored = stored_normalizer(source)
    if wanted and stored is None:
        raise RLHFError(f"{source} has no normalizer to apply. It is trained with normalizer.kind.")
    if stored is None or not (stored.apply if wanted is None else wanted):
        return Moments()
    return replace(stored, mean=0) if is_cost_model(source) else stored
