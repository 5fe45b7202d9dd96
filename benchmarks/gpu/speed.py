"""The workloads of benchmarks/speed, without TRL. Times are recorded, and not judged."""

import gc
import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.session import Session
from benchmarks.speed import ours
from benchmarks.speed.workload import WORKLOADS, Workload

_ITERATIONS = 3  # the first is a warm-up


def measure(name: str, session: Session) -> None:
    workload = session.scale.workloads[name]
    session.figures |= session.run(_time_trainers, name, workload, session.folder)


def _time_trainers(name: str, workload: Workload, folder: Path) -> dict[str, Any]:
    save_models(name, workload, folder)
    return {x: time_trainer(x, name, folder) for x in ("sft", "reward", "ppo", "grpo")}


def save_models(name: str, workload: Workload, folder: Path) -> None:
    WORKLOADS[name] = workload  # `ours` looks it up by name
    workload.save(folder)


def time_trainer(trainer: str, name: str, folder: Path, *settings: str) -> dict[str, Any]:
    """The figures of one run on the models that `save_models` made in this process."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            ours.main(trainer, name, str(folder), str(_ITERATIONS), "export.dtype=bf16", *settings)
    finally:
        print(printed.getvalue(), file=sys.stderr, flush=True)  # for the notes in it
    return json.loads(printed.getvalue().splitlines()[-1])
