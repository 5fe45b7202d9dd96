"""What a step or an evaluation has to tell, and who can listen."""

from dataclasses import dataclass, field
from typing import Protocol

from rlhf.batch import Prompt


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    response: str
    reward: float


@dataclass(frozen=True)
class Alert:
    name: str
    message: str


@dataclass(frozen=True)
class Report:
    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    eval_samples: list[Sample] = field(default_factory=list)
    warnings: list[Alert] = field(default_factory=list)

    def __or__(self, other: "Report") -> "Report":
        return Report(
            self.metrics | other.metrics,
            self.samples + other.samples,
            self.eval_samples + other.eval_samples,
            self.warnings + other.warnings,
        )


class Sink(Protocol):
    def write(self, step: int, report: Report) -> None: ...

    def close(self, failed: bool) -> None: ...
