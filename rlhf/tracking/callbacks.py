"""Let a program watch a run, add to its logs, and end it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from rlhf.errors import RLHFError


@dataclass
class StepInfo:
    """What a callback is given."""

    step: int
    total_steps: int
    metrics: dict[str, float]
    """Numbers that `on_step` or `on_evaluate` puts here are logged."""
    samples: list[dict[str, Any]]
    """In RL, the `prompt`, `response` and `reward` of each sample of the step or the evaluation."""
    output_dir: Path
    is_main: bool
    """Whether this is rank 0. Callbacks run on every rank."""
    _stop_requested: bool = field(default=False, init=False, repr=False)

    def stop(self) -> None:
        """Make this step the last: the run evaluates, saves and exports. Any rank may ask."""
        self._stop_requested = True


class Callback:
    """Override any of these. A plain function of a `StepInfo` serves as `on_step`."""

    def on_step(self, info: StepInfo) -> None:
        """Called after each step, before it is logged."""

    def on_evaluate(self, info: StepInfo) -> None:
        """Called after each evaluation. The evaluation before training has step 0."""

    def on_checkpoint(self, info: StepInfo, folder: Path) -> None:
        """Called when the checkpoint in `folder` is complete, after any evaluation of that step."""


Listener = Callback | Callable[[StepInfo], object]


def check_listeners(listeners: object) -> None:
    if not isinstance(listeners, list | tuple) or not all(map(_is_listener, listeners)):
        raise RLHFError("callbacks takes a list of functions, or of rlhf.Callback instances.")


def notify(listeners: Sequence[Listener], event: str, info: StepInfo, *more: Path) -> bool:
    """Call the method named `event` on each callback. Returns whether any asked to stop."""
    for listener in listeners:
        if isinstance(listener, Callback):
            getattr(listener, event)(info, *more)
        elif event == "on_step":
            listener(info)
    for name, value in info.metrics.items():
        number = value.item() if getattr(value, "ndim", None) == 0 else value  # type: ignore[attr-defined]
        if not isinstance(name, str) or name == "step" or not isinstance(number, Real):
            raise RLHFError(
                f"A callback set the metric {name!r} to {value!r:.60}: it can't be logged."
            )
        info.metrics[name] = number  # type: ignore[assignment]
    return info._stop_requested


def _is_listener(thing: object) -> bool:
    return isinstance(thing, Callback) or (callable(thing) and not isinstance(thing, type))
