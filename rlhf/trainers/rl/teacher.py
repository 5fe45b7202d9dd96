"""The teacher in distillation: a frozen language model that reads the student's tokens."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.batch import Sequences
from rlhf.chat.encoder import Chat
from rlhf.chat.templates import set_template
from rlhf.config.schema import DistillConfig
from rlhf.data.prepare import Data
from rlhf.errors import RLHFError
from rlhf.images.table import is_image
from rlhf.models.head import Predictions
from rlhf.models.loading.source import Source
from rlhf.models.policy import Policy, require_policy
from rlhf.run import Run
from rlhf.runtime import ModelSpec, Runtime
from rlhf.trainers.specs import tokens_in


def find_teacher(
    run: Run, config: DistillConfig, student: Source, data: Data
) -> tuple[Source, Chat]:
    """The teacher, checked against the student without loading weights, and how it ends a turn.

    The student's tokenizer gains the teacher's names for rows that are spare in the student.
    """
    source = run.find_model("teacher.path", config.teacher.path)
    require_policy(source)
    with run.ranks.together():
        tokenizer, students = _tokenizer_of(source, config.model.tokenizer), data.chat.tokenizer
        own = _vocabulary(source, tokenizer)
        for index in range(len(students), student.vocab_size):
            if (token := tokenizer.added_tokens_decoder.get(index)) is None:
                break
            students.add_tokens([token], special_tokens=token.special)
        _require_same_vocabulary(source, own, _vocabulary(student, students), data)
        set_template(tokenizer, "auto")
        return source, Chat(tokenizer, source.generation_config().eos_token_id)


def teacher_spec(source: Source, config: DistillConfig, longest_row: int) -> ModelSpec[Policy]:
    if source.context and source.context < longest_row:
        raise RLHFError(
            f"{source} holds {source.context} tokens, and a prompt with its response may have "
            f"{longest_row}. Lower data.max_length or rollout.max_new_tokens."
        )
    build = partial(Policy.load, source, temperature=config.rollout.temperature)
    return ModelSpec("teacher", source, "language", build)


class Teacher:
    def __init__(self, spec: ModelSpec[Policy], runtime: Runtime) -> None:
        self._engine, self._vocab_size = runtime.load_frozen(spec), spec.source.vocab_size

    @property
    def is_packed(self) -> bool:
        return self._engine.splits_packed

    def readable(self, sequences: Sequences) -> Sequences:
        """`sequences`, with no loss on what follows a token that the teacher has no embedding for.

        A student whose head is padded to a larger size can draw such an id, which has no text.
        """
        is_unknown = (sequences.ids >= self._vocab_size) & ~is_image(sequences.ids)
        earlier = is_unknown.cumsum(0) - is_unknown.long()  # in all rows up to each token
        in_own_row = earlier - earlier[sequences.starts].repeat_interleave(sequences.lengths)
        return replace(
            sequences,
            ids=sequences.ids.masked_fill(is_unknown, self._vocab_size - 1),
            response_mask=sequences.response_mask & (in_own_row == 0),
            num_candidates=None,
        )

    @torch.no_grad()
    def predict(self, sequences: Sequences) -> Predictions:
        """The predictions for one micro-batch. All ranks must call this equally often."""
        found: list[Predictions] = []

        def forward() -> Tensor:
            found.append(self._engine.model.predictions(sequences))
            return found[0].hidden

        self._engine.run_pass(forward)
        return found.pop()

    def require_finite(self, sequences: Sequences) -> None:
        """If the teacher overflows on these rows, raise an error that says where. Collective."""
        self._engine.infer_tokens(sequences, Policy.logprobs)


def _tokenizer_of(teacher: Source, named: str | None) -> Any:
    """The teacher's own tokenizer. If it has none, `model.tokenizer` is taken to be its too."""
    try:
        return teacher.tokenizer()
    except RLHFError:
        if named is None:
            raise
        return teacher.tokenizer(named)


def _vocabulary(source: Source, tokenizer: Any) -> dict[str, int]:
    """The id of each token that the model has an embedding for."""
    return {token: x for token, x in tokenizer.get_vocab().items() if x < source.vocab_size}


def _require_same_vocabulary(
    source: Source, own: dict[str, int], student: dict[str, int], data: Data
) -> None:
    """The student may name rows that are spare in the teacher, if no prompt has those tokens."""
    spare = set(range(max(own.values()) + 1, source.vocab_size)) - tokens_in(data)
    differing = own.items() ^ {(token, x) for token, x in student.items() if x not in spare}
    if not differing:
        return
    _, token = min((index, token) for token, index in differing)
    in_teacher, in_student = (f"id {x[token]}" if token in x else "no id" for x in (own, student))
    raise RLHFError(
        f"{source} has another vocabulary than the student: {token!r} has {in_teacher} in the "
        f"teacher and {in_student} in the student. Distillation compares their probabilities token "
        "by token. To learn from this teacher, sample it with `rlhf generate` and use sft."
    )
