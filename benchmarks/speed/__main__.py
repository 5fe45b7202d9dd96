"""Time our trainers beside TRL's, each in a process of its own, and print a table.

    python -m benchmarks.speed cpu
    python -m benchmarks.speed chat --trainers ppo --deepspeed zero2 zero3

TRL is installed into a temporary folder, on top of the same torch and transformers. It is tried at
several micro-batch sizes, and its fastest counts. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers import trl_folder
from benchmarks.speed.workload import WORKLOADS

# 1.12 is the last release with PPO.
TRL = {"ppo": "1.12.0", "grpo": "1.20.0", "sft": "1.20.0", "reward": "1.20.0"}


def measure(module: str, *arguments: object, path: Path | None = None) -> dict[str, Any] | None:
    folders = [path, os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", f"benchmarks.speed.{module}", *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{module} {arguments} failed: {done.stderr[-600:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def machine() -> tuple[float, float]:
    """Measured FLOP/s and bytes/s."""
    on_gpu = torch.cuda.is_available()
    place = {"device": "cuda", "dtype": torch.bfloat16} if on_gpu else {}
    square, long = torch.randn((8192 if on_gpu else 1536,) * 2, **place), torch.ones(2**28, **place)

    def best(work: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(8):
            start = time.perf_counter()
            work().flatten()[0].item()
            times.append(time.perf_counter() - start)
        return min(times)

    return 2 * len(square) ** 3 / best(lambda: square @ square), long.nbytes / best(long.sum)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--trainers", nargs="+", choices=TRL, default=list(TRL))
    parser.add_argument("--deepspeed", nargs="+", default=["zero2"])
    parser.add_argument("--iterations", type=int, default=4, help="the first is a warm-up")
    parser.add_argument("--no-trl", action="store_true")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="key=value", help="for our trainers"
    )
    options = parser.parse_args()
    work, (flops, bandwidth) = WORKLOADS[options.workload], machine()
    print(f"{flops / 1e9:,.0f} GFLOP/s, {bandwidth / 1e9:,.0f} GB/s, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        work.save(Path(scratch))
        for trainer in options.trainers:
            job, tries = (trainer, options.workload, scratch, options.iterations), {}
            for size in () if options.no_trl else (work.batch, work.batch // 2, work.batch // 4):
                peer = trl_folder(TRL[trainer], Path(scratch))
                if found := measure("peer", *job, size, path=peer):
                    tries[size] = found
                    print(f"{trainer:7} TRL, {size:3} rows a pass {_figures(found)}", flush=True)
            fastest = min((found["seconds"] for found in tries.values()), default=None)
            for group in options.deepspeed:
                if found := measure("ours", *job, f"deepspeed={group}", *options.set):
                    ratio = f"{fastest / found['seconds']:.2f} x TRL, " if fastest else ""
                    floor = work.floor(trainer, flops, bandwidth) / found["seconds"]
                    about = f"{ratio}floor {floor:.0%}  {found['phases'] or ''}"
                    print(f"{trainer:7} rlhf, {group:15}{_figures(found)}  {about}", flush=True)


def _figures(found: dict[str, Any]) -> str:
    return f"{found['seconds']:7.2f} s {found['peak_gib']:6.2f} GiB"


if __name__ == "__main__":
    main()
