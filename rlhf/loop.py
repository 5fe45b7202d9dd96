"""The one training loop: steps, logging, evaluation, saving and export."""

import logging
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from rlhf.checkpoint.manifest import read_manifest
from rlhf.checkpoint.store import Stateful, Store
from rlhf.config.schema import Config
from rlhf.data.examples import Data, Examples
from rlhf.data.order import Order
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
    export_dir: Path
    """The trained model, for `from_pretrained`."""
    metrics: dict[str, float]
    """The last line of metrics.jsonl."""


def fit(run: Run, trainer: Trainer) -> RunResult:
    config, ranks = run.config, run.ranks
    seed = config.seed if config.data.shuffle else None
    order = Order(len(trainer.data.train), config.train.batch_size, seed)
    total = config.train.steps or math.ceil((config.train.epochs or 1) * order.steps_per_epoch)
    store = Store(config, run.runtime, trainer.data.chat, {**trainer.state, "run": run})
    done = 0
    if run.checkpoint:
        store.load(run.checkpoint)
        done = read_manifest(run.checkpoint).step
    run.runtime.size_micro_batches()
    run.begin()

    tracker, failed, report = Tracker(), True, Report()
    try:
        with ranks.together():
            if ranks.is_main:
                tracker.open(config, run.folder, run.id, done, total)
        if not done and trainer.data.eval:
            report = _evaluate(run, trainer)
            with ranks.together():
                tracker.write(0, report)
        for step in range(done + 1, total + 1):
            report = _step(run, trainer, order, step, total)
            if trainer.data.eval and _is_due(step, config.eval.every, total):
                report |= _evaluate(run, trainer)
            with ranks.together():
                tracker.write(step, report)
            if config.checkpoint.every and _is_due(step, config.checkpoint.every, total):
                store.save(run.folder / "checkpoints" / f"step-{step}", step)
        run.runtime.update.require_progress()
        store.export(run.folder)
        failed = False
    finally:
        tracker.close(failed)
    log.info("The trained model is in %s", run.folder / "hf")
    return RunResult(run.folder, run.folder / "hf", {"step": total, **report.metrics})


def _step(run: Run, trainer: Trainer, order: Order, step: int, total: int) -> Report:
    _seed_user_code(run, step)
    lr = run.runtime.begin_step(step, _lr_factor(run.config, step, total))
    clock = Clock()
    with clock("step"):
        report = trainer.step(order.batch(step), step)
    progress = {"lr": lr, "epoch": step / order.steps_per_epoch}
    return report | Report(progress | run.runtime.metrics() | clock.seconds)


def _evaluate(run: Run, trainer: Trainer) -> Report:
    assert trainer.data.eval is not None
    _seed_user_code(run, 0)
    clock = Clock()
    with clock("eval"):
        report = trainer.evaluate(trainer.data.eval)
    return Report(prefixed("eval", report.metrics) | clock.seconds, eval_samples=report.samples)


def _is_due(step: int, every: int | None, total: int) -> bool:
    return step == total or (every is not None and step % every == 0)


def _lr_factor(config: Config, step: int, total: int) -> float:
    settings = config.optimizer
    warmup = math.ceil(settings.warmup * total if settings.warmup < 1 else settings.warmup)
    return lr_factor(step, total, settings.schedule, warmup, settings.min_lr_ratio)


def _seed_user_code(run: Run, step: int) -> None:
    """Our own randomness is keyed by the step. This does the same for a reward function's."""
    seed = int(np.random.SeedSequence([run.config.seed, step, run.ranks.rank]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
