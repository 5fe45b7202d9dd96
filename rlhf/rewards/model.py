"""Reward models and stock classifiers. Each reads text, through its own template and tokenizer."""

import logging
import os
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from rlhf.batch import Prompt, Sequences, join_rows
from rlhf.data.chat import Chat, as_messages, with_response
from rlhf.engine.split import Limits, split
from rlhf.errors import RLHFError
from rlhf.models.body import BodyOptions
from rlhf.models.scorer import Classifier, Scorer
from rlhf.models.source import Source, find_model
from rlhf.precision.dtypes import DTYPES, body_dtype
from rlhf.rewards.scores import Item, Score

log = logging.getLogger(__name__)


class Judge:
    """Everything about a reward model but its weights: what it reads, and which output counts."""

    def __init__(self, source: Source, label: str | None) -> None:
        if not source.is_classifier:
            raise RLHFError(
                f"{source} has no trained score head. Train one first: rlhf train reward"
            )
        self.source, self._chat = source, Chat(source.tokenizer())
        self._label = _label_index(source, label)
        self._limit = min(source.context or 2**31, self._chat.tokenizer.model_max_length)
        self._has_warned = False

    def load(self, options: BodyOptions, dtype: torch.dtype) -> Scorer | Classifier:
        return (Scorer if self.source.is_causal else Classifier).load(self.source, options, dtype)

    def encode(
        self, prompts: Sequence[Prompt], responses: Sequence[str], origins: Sequence[str] = ()
    ) -> Sequences:
        rows = [self._ids(*row) for row in zip(prompts, responses, strict=True)]
        if not all(rows):
            raise RLHFError(f"{self.source} cannot score an empty text.")
        return Sequences.of(rows, origins=origins)

    def read(self, model: Scorer | Classifier, sequences: Sequences) -> Tensor:
        """[B] the one output, or the chosen label's probability."""
        outputs = model.outputs(sequences).float()
        if self._label is None:
            return outputs.squeeze(1)
        independent = self.source.config.problem_type == "multi_label_classification"
        return (outputs.sigmoid() if independent else outputs.softmax(1))[:, self._label]

    def _ids(self, prompt: Prompt, response: str) -> list[int]:
        tokenizer = self._chat.tokenizer
        if tokenizer.chat_template:
            ids = self._chat.whole_ids(with_response(prompt, response))
        else:
            turns = [message["content"] for message in as_messages(prompt)]
            text = prompt + response if isinstance(prompt, str) else "\n".join([*turns, response])
            ids = tokenizer(text)["input_ids"]
        if len(ids) <= self._limit:
            return ids
        if not self._has_warned:
            log.warning("%s reads only the last %d tokens of a text.", self.source, self._limit)
            self._has_warned = True
        opening = ids[:1] if ids[0] in tokenizer.all_special_ids else []  # BOS or CLS
        return opening + ids[len(opening) - self._limit :]


class ModelReward:
    """A reward model inside a run, sharded like the run's other models."""

    def __init__(self, judge: Judge, engine: Any) -> None:
        self._judge, self._engine = judge, engine

    def __call__(self, items: Sequence[Item]) -> list[Score]:
        rows = zip(*((item.prompt, item.response, item.origin) for item in items), strict=True)
        scores = self._engine.infer(self._judge.encode(*rows), self._judge.read)
        return [Score(value) for value in scores.tolist()]


class RewardModel:
    """A reward model or a classifier in this process, without DeepSpeed. It is itself a reward."""

    def __init__(self, judge: Judge, model: Scorer | Classifier) -> None:
        """Use `from_pretrained`."""
        self._judge, self._model = judge, model

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        label: str | None = None,
        precision: str = "fp32",
        device: str | torch.device | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """Load an export of `rlhf train reward`, or any stock sequence classifier.

        Args:
            label: For a classifier, the label whose probability is the score. Default: the second
                of two.
            precision: "auto", "fp32", "bf16" or "fp16", for the model's body.
            device: Default: this rank's GPU, if there is one.
        """
        if precision not in ("auto", *DTYPES):
            raise RLHFError(f"precision={precision}: choose from auto, {', '.join(DTYPES)}.")
        if device is None and torch.cuda.is_available():
            device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
        device = torch.device(device or "cpu")
        judge = Judge(find_model("reward.model", os.fspath(path), trust_remote_code), label)
        model = judge.load(BodyOptions(device), body_dtype(precision, device))
        model.module.to(device)
        model.calibrate()
        return cls(judge, model)

    @torch.no_grad()
    def score(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """A score for each response. A prompt is text, or a list of messages."""
        if isinstance(responses, str) or isinstance(prompts, str) or len(prompts) != len(responses):
            raise RLHFError("score() takes a list of prompts and a list of as many responses.")
        if not responses:
            return []
        sequences = self._judge.encode(prompts, responses)
        batches = [micro.rows for micro in split(sequences.sizes, Limits(None, 4096, 4096), 0, 1)]
        parts = [(rows, self._judge.read(self._model, sequences[rows])) for rows in batches]
        return join_rows(parts).tolist()

    def __call__(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        return self.score(prompts, responses)


def source_of(reward: object) -> Source | None:
    """Where a reward's weights came from, if it is a model."""
    judge = reward._judge if isinstance(reward, RewardModel) else reward
    return judge.source if isinstance(judge, Judge) else None


def _label_index(source: Source, label: str | None) -> int | None:
    names = [source.config.id2label[index] for index in range(source.config.num_labels)]
    if label is None and len(names) <= 2:
        return 1 if len(names) == 2 else None
    if len(names) == 1:
        raise RLHFError(f"{source} has one output, so reward.label has no effect.")
    for index, name in enumerate(names):
        if str(label).casefold() in (name.casefold(), str(index)):
            return index
    raise RLHFError(f"{source}: set reward.label to one of {', '.join(names)}.")
