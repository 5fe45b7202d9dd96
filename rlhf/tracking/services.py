"""W&B and TensorBoard. Each is imported only when it is asked for."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlhf.config.schema import Config
from rlhf.config.sections import WandbConfig
from rlhf.errors import RLHFError, first_line
from rlhf.redaction import redact
from rlhf.reporting.runs import prompt_text
from rlhf.results import Sample
from rlhf.tracking.entries import LogEntry

_TABLE_ROWS = 32
_STEPS_BETWEEN_TABLES = 10


class Wandb:
    """Logs to the W&B run that the program has open, or else to a run that it starts and ends."""

    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        import wandb

        self._table, self._sends_text = wandb.Table, config.wandb.samples
        self._run: Any = wandb.run
        self._is_callers = self._run is not None
        self._defined = {"step"}  # in the caller's run, the metrics whose x axis has been set
        settings = {"trainer": config.trainer, **asdict(config)}
        if self._run is not None:
            for key, value in _chosen(config.wandb).items():
                mode = "offline" if self._run.offline else "online"
                if value != (mode if key == "mode" else getattr(self._run, key)):
                    raise RLHFError(f"wandb.{key} can't change the W&B run that is already open.")
            self._run.config.setdefaults(settings)  # the caller's own values stay
            return
        # W&B stores the command line, in which the user may have typed a secret.
        command_line = sys.argv
        sys.argv = list(map(redact, command_line))
        try:
            self._run = wandb.init(
                **_init_arguments(config.wandb, folder),
                id=run_id,
                config=settings,
                settings=wandb.Settings(console=os.environ.get("WANDB_CONSOLE") or "off"),
            )
        except (wandb.Error, ValueError) as error:  # a bad WANDB_ variable gives a ValueError
            raise RLHFError(
                f"W&B could not start: {first_line(error)} Check the WANDB_ variables, run "
                "`wandb login`, or set wandb.mode=offline."
            ) from None
        finally:
            sys.argv = command_line
        # W&B's own step can't go back, but a resumed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, entry: LogEntry) -> None:
        record: dict[str, object] = {"step": step, **entry.metrics}
        if self._is_callers:  # one by one, since "*" would change the caller's own charts too
            for name in entry.metrics.keys() - self._defined:
                self._run.define_metric(name, step_metric="step")
                self._defined.add(name)
        if self._sends_text and entry.samples and step % _STEPS_BETWEEN_TABLES == 1:
            record["samples"] = self._tabulate(step, entry.samples)
        if self._sends_text and entry.eval_samples:
            record["eval/samples"] = self._tabulate(step, entry.eval_samples)
        self._run.log(record)

    def close(self, failed: bool) -> None:
        if not self._is_callers:
            self._run.finish(exit_code=int(failed))

    def _tabulate(self, step: int, samples: list[Sample]) -> object:
        rows = [
            [step, prompt_text(s.prompt), prompt_text(s.messages or s.response), s.reward]
            for s in samples[:_TABLE_ROWS]
        ]
        return self._table(columns=["step", "prompt", "response", "reward"], data=rows)


def _chosen(config: WandbConfig) -> dict[str, Any]:
    """The `wandb.*` settings for `wandb.init` that differ from their defaults."""
    defaults = asdict(WandbConfig(samples=config.samples))
    return {key: value for key, value in asdict(config).items() if value != defaults[key]}


def _init_arguments(config: WandbConfig, folder: Path) -> dict[str, Any]:
    """Arguments for `wandb.init`. A setting wins over W&B's variable, and that over our default.

    W&B reads its other variables itself. It would let an argument override these.
    """
    arguments = {"project": config.project, "name": folder.resolve().name, "dir": str(folder)}
    if not os.environ.keys() & {"WANDB_FORK_FROM", "WANDB_RESUME_FROM"}:  # they exclude `resume`
        arguments["resume"] = "allow"
    for key in ("project", "entity", "name", "dir", "resume"):
        if value := os.environ.get(f"WANDB_{key.upper()}"):
            arguments[key] = value
    # W&B's service may run in another directory.
    arguments["dir"] = str(Path(arguments["dir"]).resolve())
    return arguments | _chosen(config)


class TensorBoard:
    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step)

    def write(self, step: int, entry: LogEntry) -> None:
        for name, value in entry.metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self._writer.close()


def require_installed(loggers: Sequence[str]) -> None:
    if "tensorboard" in loggers and not importlib.util.find_spec("tensorboard"):
        raise RLHFError("logger=tensorboard needs one more package: pip install tensorboard")
