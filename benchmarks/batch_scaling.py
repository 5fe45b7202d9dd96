"""What ten times the rollout batch costs in time, and in the update's memory. On a CPU.

python -m benchmarks.batch_scaling
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.speed.workload import WORKLOADS
from tests.support import tiny
from tests.support.ranks import opened


def peak_mb(profile: torch.profiler.profile) -> float:
    """The most that live tensors added at any moment."""
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) / 1e6


def main(folder: Path) -> None:
    work = WORKLOADS["cpu"]
    work.save(folder)
    rows = [
        {"prompt": text} for text in work.tokenizer().batch_decode(work.prompts(10 * work.batch))
    ]
    settings = [f"model.path={folder}/lm", f"reward.model={folder}/rm", f"output_dir={folder}/run"]
    settings += [f"data.train={tiny.write_rows(folder / 'rows.jsonl', rows)}"]
    with opened("ppo", [*settings, f"rollout.max_new_tokens={work.new_tokens}"]) as (ppo, loop):
        loop._run.runtime.size_micro_batches()
        train, batches, seconds = ppo._train, {}, {1: [], 10: []}
        ppo._train = lambda batch: train(batches.setdefault(len(batch.sizes), batch))
        for step, factor in enumerate((1, 1, 1, 10, 1, 1)):  # the first is a warm-up
            batches.pop(factor * work.batch, None)
            start = time.perf_counter()
            ppo.step(list(range(factor * work.batch)), step)
            seconds[factor].append(time.perf_counter() - start)
        for factor, times in ((1, seconds[1][1:]), (10, seconds[10])):
            with torch.profiler.profile(profile_memory=True) as profile:
                train(batches[factor * work.batch])
            figures = f"{statistics.median(times):.1f} s, update peak {peak_mb(profile):.0f} MB"
            print(f"{factor * work.batch} prompts: {figures}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
