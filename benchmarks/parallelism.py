"""Sequence parallelism and tensor-parallel sampling on two and four ranks, against one rank.

    python -m benchmarks.parallelism

Each case trains a tiny Llama for two steps in fp32, with AdamW's default eps. It passes if it draws
the one-rank samples, and no weight differs by more than 1e-5.
"""

import itertools
import sys
import tempfile
from pathlib import Path

from tests.support import tiny
from tests.support.parallel import SAMPLING, Case, differences

TRAINERS = ("sft", "reward", "dpo", "ppo", "grpo")


def main() -> int:
    results = {}
    for ranks in (2, 4):
        degrees = [x for x in (2, 4) if x <= ranks]
        grid = list(itertools.product(TRAINERS, (2, 3), degrees))
        cases = [Case(trainer, stage, sequence=x) for trainer, stage, x in grid]
        cases += [Case(name, stage, tensor=x) for name, stage, x in grid if name in SAMPLING]
        with tempfile.TemporaryDirectory() as folder:
            found = differences(cases, ranks, tiny.World(folder), Path(folder))
        results |= {(ranks, case): x for case, x in found.items()}
    for (ranks, case), difference in results.items():
        split = f"sequence {case.sequence}, tensor {case.tensor}"
        print(f"{case.trainer:7} zero{case.stage}, {ranks} ranks, {split}: {difference}")
    failed = sum(x == "samples" or float(x) > 1e-5 for x in results.values())
    print(f"{len(results) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
