"""The one training loop: steps, logging, evaluation, saving, resuming and export."""

import logging
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from rlhf.checkpoint.retention import set_aside_after
from rlhf.checkpoint.store import Stateful, Store
from rlhf.config.load import to_yaml
from rlhf.data.examples import Examples
from rlhf.data.order import Order
from rlhf.data.prepare import Data
from rlhf.engine.stopping import Stop, StopRequests
from rlhf.errors import RLHFError, did_you_mean
from rlhf.metrics import Clock, prefixed
from rlhf.objectives.schedule import lr_factor
from rlhf.run import Run
from rlhf.tracking.report import Report
from rlhf.tracking.tracker import Tracker

log = logging.getLogger(__name__)


class Trainer(Protocol):
    """A method of training. Every rank makes the same calls, and gets the same results."""

    data: Data

    @property
    def state(self) -> Mapping[str, Stateful]:
        """What a checkpoint has to hold besides the engines."""

    def step(self, rows: list[int], step: int) -> Report:
        """Train on these rows of `data.train`."""

    def evaluate(self, examples: Examples) -> Report:
        """The loop puts `eval/` before the names of its metrics."""


@dataclass(frozen=True)
class RunResult:
    """What `fit()` returns."""

    output_dir: Path
    export_dir: Path | None
    """The trained model, for `from_pretrained`. None if `train.max_minutes` ended the run."""
    metrics: dict[str, float]
    """Those of the last step."""


class Interrupted(SystemExit):
    """A signal ended the run, after its checkpoint. The program should not carry on."""


class Loop:
    def __init__(self, run: Run, trainer: Trainer) -> None:
        self._run, self._trainer, self._config = run, trainer, run.config
        train, seed = run.config.train, run.config.seed if run.config.data.shuffle else None
        self._order = Order(len(trainer.data.train), train.batch_size, seed)
        self._total = train.steps or math.ceil((train.epochs or 1) * self._order.steps_per_epoch)
        state = {**trainer.state, "run": run}
        self._store = Store(run.config, run.runtime, trainer.data.chat, state, run.inputs)
        self._tracker = Tracker(run.ranks.together)
        self._step, self._metrics = 0, dict[str, float]()

    def fit(self) -> RunResult:
        run, minutes = self._run, self._config.train.max_minutes
        with (
            self._tracker,
            StopRequests(run.ranks, minutes and run.started + 60 * minutes) as stops,
        ):
            self._begin()
            while self._step < self._total:
                stop = self._advance(stops)
                if stop and self._step < self._total:
                    return self._stopped(stop)
            run.runtime.update.require_progress()
            self._store.export(run.folder)
        log.info("The trained model is in %s", run.folder / "hf")
        return RunResult(run.folder, run.folder / "hf", {"step": self._step, **self._metrics})

    def _begin(self) -> None:
        run = self._run
        run.runtime.size_micro_batches()
        if run.checkpoint:
            manifest = run.checkpoint.manifest
            if manifest.step > self._total:
                raise RLHFError(f"{run.checkpoint.folder} is past this run's {self._total} steps.")
            self._store.load(run.checkpoint)
            self._step, self._metrics = manifest.step, manifest.metrics
            log.info("Resuming from %s.", run.checkpoint.folder)
        with run.ranks.together():
            if run.ranks.is_main:
                set_aside_after(run.folder, self._step, self._total)
                (run.folder / "config.yaml").write_text(to_yaml(self._config), encoding="utf-8")
                self._tracker.open(self._config, run.folder, run.id, self._step, self._total)
        if self._step == 0 and self._trainer.data.eval:
            self._tracker.write(0, self._evaluate())

    def _advance(self, stops: StopRequests) -> Stop | None:
        """One step, with the evaluation and the checkpoint that are due after it."""
        self._step += 1
        settings, report = self._config.checkpoint, self._train()
        saves = bool(settings.every) and self._is_due(settings.every)
        ranked_by_eval = saves and ":eval/" in (settings.best or "")
        if self._trainer.data.eval and (self._is_due(self._config.eval.every) or ranked_by_eval):
            report |= self._evaluate()
        self._tracker.write(self._step, report)
        self._metrics = report.metrics
        stop = stops.agreed()
        # Or the newest checkpoint would be older than the export.
        completes_resumed = self._step == self._total and self._run.checkpoint is not None
        if saves or stop or completes_resumed:
            self._store.save(self._run.folder, self._step, report.metrics)
        best = (settings.best or "").partition(":")[2]
        if best and best not in report.metrics and (saves or not best.startswith("eval/")):
            hint = did_you_mean(best, report.metrics)
            raise RLHFError(f"checkpoint.best: this run logs no {best}.{hint}")
        return stop

    def _train(self) -> Report:
        settings, runtime, step = self._config.optimizer, self._run.runtime, self._step
        warmup = math.ceil(settings.warmup * (self._total if settings.warmup < 1 else 1))
        factor = lr_factor(step, self._total, settings.schedule, warmup, settings.min_lr_ratio)
        progress = {
            "lr": runtime.begin_step(step, self._total, factor),
            "epoch": step / self._order.steps_per_epoch,
        }
        self._seed_user_code(step)
        with (clock := Clock())("step"):
            report = self._trainer.step(self._order.batch(step), step)
        speed = {"time/tokens_per_second": report.metrics["tokens"] / clock.seconds["time/step"]}
        return report | Report(progress | runtime.metrics() | clock.seconds | speed)

    def _evaluate(self) -> Report:
        assert self._trainer.data.eval is not None
        self._seed_user_code(0)
        with (clock := Clock())("eval"):
            report = self._trainer.evaluate(self._trainer.data.eval)
        return Report(prefixed("eval", report.metrics) | clock.seconds, eval_samples=report.samples)

    def _stopped(self, stop: Stop) -> RunResult:
        log.info(
            "Stopped by %s after step %d of %d. Continue with: resume=auto output_dir=%s",
            *(stop.reason, self._step, self._total, self._run.folder),
        )
        if stop.signal is not None:
            raise Interrupted(128 + stop.signal)
        return RunResult(self._run.folder, None, {"step": self._step, **self._metrics})

    def _is_due(self, every: int | None) -> bool:
        return self._step == self._total or (every is not None and self._step % every == 0)

    def _seed_user_code(self, step: int) -> None:
        """Our own randomness is keyed by the step. This does the same for a reward function's."""
        key = [self._config.seed, step, self._run.ranks.rank]
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
