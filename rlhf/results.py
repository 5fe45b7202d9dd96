"""What a trainer gives the loop after a step, and after an evaluation."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # it imports torch, and a run's folder is checked before that
    from rlhf.batch import Messages, Prompt


@dataclass(frozen=True)
class Sample:
    """A response, as it is logged.

    Attributes:
        response: Of several turns, the last.
        reward: None if no reward could score it.
        extra: What reward functions logged with it, through `log_extra`.
        messages: The whole conversation, if there were tools or an environment.
        end_reason: A value of `EndReason`: "stop", or the limit that cut it off.
        length: The tokens that the policy wrote.
        group: The responses of a step that have the same number answer the same prompt.
        row: See `Episode.row`.
        source: The name of that row's source.
        terms: By name, each reward's score before its weight. A cost's name starts with "cost/".
        advantage: The mean over its tokens, if it was trained on.
        calls: An agent's calls of the model.
    """

    prompt: Prompt
    response: str
    reward: float | None
    extra: dict[str, Any] | None = None
    messages: Messages | None = None
    end_reason: str | None = None
    length: int | None = None
    group: int | None = None
    row: int | None = None
    source: str | None = None
    terms: dict[str, float] | None = None
    advantage: float | None = None
    calls: list[dict[str, Any]] | None = None

    def to_dict(self) -> dict[str, Any]:
        """A copy of the fields, without the optional ones that it lacks."""
        return {key: x for key, x in asdict(self).items() if x is not None or key == "reward"}


@dataclass(frozen=True)
class WrongPair:
    """A held-out pair whose chosen response a reward model did not score higher."""

    prompt: Prompt
    chosen: str | Messages
    rejected: str | Messages
    chosen_score: float
    rejected_score: float
    origin: str
    data_source: str
    subset: str | None


@dataclass(frozen=True)
class StepResult:
    """The loop acts on the typed fields. `metrics` and `samples` are only logged.

    Attributes:
        tokens: How many the step's rows had, prompts included.
        loss: The sum of the step's weighted losses.
        kl: The KL from the reference model in nats per response, in an RL run that has one.
    """

    tokens: int
    loss: float
    kl: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)

    def all_metrics(self) -> dict[str, float]:
        kl = {} if self.kl is None else {"kl": self.kl}
        return {"loss": self.loss, **kl, **self.metrics, "tokens": self.tokens}


@dataclass(frozen=True)
class EvalResult:
    """The loop logs these metrics with `eval/` before their names."""

    metrics: dict[str, float]
    samples: list[Sample] = field(default_factory=list)
    wrong_pairs: list[WrongPair] | None = None  # of a model that ranks pairs
