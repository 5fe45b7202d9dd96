"""Run the parts one after another, and keep the result file up to date."""

import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks.gpu import (
    exact,
    fast_paths,
    main_job,
    memory,
    models,
    precision,
    resume,
    scaling,
    speed,
)
from benchmarks.gpu.inputs import FULL, Scale
from benchmarks.gpu.session import Failed, Session, Skipped
from tests.support.jobs import Job

Part = Callable[[Session], None]

PARTS: dict[str, Part] = {
    "main-one-rank": main_job.on_one_rank,
    "main-shared-card": main_job.on_a_shared_card,
    "main-every-card": main_job.on_every_card,
    "fast-paths": fast_paths.check,
    "precision": precision.check,
    "exact": exact.check,
    "models": models.check,
    "resume": resume.check,
    "out-of-memory": memory.check_running_out,
    "plan": memory.check_plan,
    "long-rows": scaling.check_long_rows,
    "256k": scaling.check_longest_row,
    "parallel": scaling.check_parallel,
    "optimizers": scaling.check_optimizers,
    "speed-chat": partial(speed.measure, "chat"),
    "speed-summarize": partial(speed.measure, "summarize"),
}
_PACKAGES = ("torch", "triton", "transformers", "deepspeed", "peft", "accelerate", "datasets")
_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_TAIL = 6000  # characters of each rank's output that a failure keeps


def select(prefixes: list[str]) -> dict[str, Part]:
    """The parts whose names start with any of `prefixes`, or all if there are none."""
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in PARTS):
            raise ValueError(f"no part is called {prefix}. Choose from {', '.join(PARTS)}")
    return {name: x for name, x in PARTS.items() if name.startswith(tuple(prefixes) or "")}


def run(
    parts: dict[str, Part],
    out: Path,
    time_limit: float,
    scale: Scale = FULL,
    start: Callable[..., Job] = Job,
) -> bool:
    """Run `parts`, and write the results to `out`. Returns whether none failed.

    Args:
        parts: By name.
        out: The result file.
        time_limit: Seconds for each part.
        scale: The sizes of the larger models and workloads.
        start: Starts a function on some ranks, with the arguments of `Job`.
    """
    results: dict[str, Any] = {"versions": _versions(), "parts": {}}
    _write(results, out)  # a path that can't be written should fail before the work
    transformers.logging.disable_progress_bar()
    gpus = 1
    for name, part in ({"machine": _describe_machine} | parts).items():
        print(f"{name:18}", end="", flush=True)
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, _offline(folder)):
            session = Session(Path(folder), scale, gpus, time_limit, start)
            result = results["parts"][name] = _run_part(part, session)
        gpus = len(result["figures"].get("cards", ())) or gpus
        reason = _without_secrets(result.get("reason", ""))
        print(f"{result['verdict']:8}{result['seconds']:5.0f} s  {reason}", flush=True)
        _write(results, out)
    verdicts = [result["verdict"] for result in results["parts"].values()]
    counts = ", ".join(f"{verdicts.count(x)} {x}" for x in ("passed", "failed", "skipped"))
    print(f"{counts}. The figures are in {out}.")
    return "failed" not in verdicts


def _run_part(part: Part, session: Session) -> dict[str, Any]:
    began, outcome = time.monotonic(), dict[str, Any](verdict="passed")
    try:
        part(session)
    except Skipped as reason:
        outcome = {"verdict": "skipped", "reason": str(reason)}
    except Exception as error:
        outputs = [_without_secrets(text) for text in session.outputs]  # before they are cut
        if not isinstance(error, Failed):
            outputs.append(traceback.format_exc())
        tails = [text[-_TAIL:].splitlines() for text in outputs]
        outcome = {"verdict": "failed", "reason": str(error) or repr(error), "output": tails}
    return outcome | {"seconds": round(time.monotonic() - began, 1), "figures": session.figures}


def _offline(folder: str) -> dict[str, str]:
    """Variables that keep a part off the network and out of the user's caches."""
    caches = {"HF_HOME": f"{folder}/hf", "RLHF_CACHE": f"{folder}/cache"}
    return caches | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}


def _describe_machine(session: Session) -> None:
    session.figures |= session.run(_machine, cards=None)
    session.figures["driver"] = _output_of(
        "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"
    )


def _machine() -> dict[str, Any]:
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "cards": [
            f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.1f} GiB"
            for card in cards
        ],
        "free_gib": round(torch.cuda.mem_get_info()[0] / 2**30, 1),
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        "cpus": os.cpu_count(),
    }


def _versions() -> dict[str, str | None]:
    versions = {
        "rlhf": _output_of(
            "git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"
        ),
        "python": platform.python_version(),
        "system": platform.platform(),
    }
    for name in _PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    return versions


def _output_of(*command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def _write(results: dict[str, Any], out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(_shareable(results), indent=2) + "\n")


def _shareable(value: Any) -> Any:
    """Without secrets, and with NaN and infinity as text, since JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: _shareable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shareable(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if abs(value) < float("inf") else str(value)
    return _without_secrets(value) if isinstance(value, str) else value


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, f"<{name}>")
    return text.replace(f"{Path.home()}/", "~/")
