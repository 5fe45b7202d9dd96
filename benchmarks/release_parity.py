"""Check that a release's checkpoints resume here to the weights that the release itself reaches.

    git worktree add ../release 0d0596d
    python -m benchmarks.release_parity ../release

The release trains each job for four steps, in fp32 on a tiny model. This checkout then continues
from the checkpoint of step 2, with the config.yaml that the release stored there.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import rlhf
from rlhf.cli import main as command
from tests.support import tiny
from tests.support.ranks import on_ranks, train

TOLERANCE = 1e-5  # a step changes a weight by about 1e-3


class Case(NamedTuple):
    trainer: str
    settings: tuple[str, ...] = ()
    ranks: int = 1
    family: str = "llama"


_SAMPLING = ("rollout.stop_tokens=[w1,w2,w3,w4]", "reward.fn=tests.support.tiny:sum_of_ids")
_UPDATES = (*_SAMPLING, "ppo.epochs=2", "ppo.minibatches=2")
CASES = {
    **{name: Case(name, _SAMPLING if name in tiny.RL else ()) for name in tiny.TRAINERS},
    "ppo, ZeRO-3": Case("ppo", (*_UPDATES, *tiny.ALL_SHARDED), ranks=2),
    "ppo, LoRA": Case(
        "ppo", (*_SAMPLING, "lora.rank=4", "critic.shared=true", "rollout.top_p=0.9")
    ),
    "ppo, LoRA critic": Case("ppo", (*_SAMPLING, "lora.rank=4", "kl.target=0.1"), family="gpt2"),
    "sft, LoRA, MoE": Case("sft", ("lora.rank=4",), family="mixtral"),
    "rloo, 2 ranks": Case("grpo", (*_UPDATES, "grpo.advantage=rloo", "kl.coef=0.1"), ranks=2),
}


def record(folder: Path) -> None:
    """Runs in the release's checkout, so `CASES` has only the trainers of that release."""
    print(f"Training with {Path(rlhf.__file__).parent}", flush=True)
    world = tiny.World(folder)
    for name, case in CASES.items():
        more = ("train.steps=4", "checkpoint.every=2", *case.settings)
        run = folder / "release" / _folder_name(name)
        settings = world.settings(case.trainer, run, *more, family=case.family)
        on_ranks(case.ranks, train, case.trainer, settings)


def resume(trainer: str, checkpoint: Path, run: Path) -> None:
    stored = ["--config", str(checkpoint / "config.yaml"), f"resume={checkpoint}"]
    assert command(["train", trainer, *stored, f"output_dir={run}"]) == 0


def weight_gap(run: Path, other: Path) -> float:
    gaps = []
    for export in other.glob("hf*"):
        ours, theirs = tiny.weights_of(run / export.name), tiny.weights_of(export)
        gaps += [(ours[name] - theirs[name]).abs().max().item() for name in theirs]
    return max(gaps)


def compare(folder: Path) -> int:
    failures = 0
    for name, case in CASES.items():
        theirs, ours = (folder / side / _folder_name(name) for side in ("release", "resumed"))
        if not theirs.exists():
            print(f"{name:17} not in that release", flush=True)
            continue
        on_ranks(case.ranks, resume, case.trainer, theirs / "checkpoints/step-2", ours)
        gap = weight_gap(ours, theirs)
        failures += not gap <= TOLERANCE
        print(f"{name:17} largest difference in a weight: {gap:.1e}", flush=True)
    return int(failures > 0)


def main(release: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": str(release)}
        recording = [sys.executable, __file__, "--record", folder]
        subprocess.run(recording, check=True, cwd=release, env=environment)
        return compare(Path(folder))


def _folder_name(case: str) -> str:
    return "-".join(case.replace(",", "").split())


if __name__ == "__main__":
    if sys.argv[1:2] == ["--record"]:
        record(Path(sys.argv[2]))
    elif len(sys.argv) == 2:
        sys.exit(main(Path(sys.argv[1]).resolve()))
    else:
        sys.exit(__doc__)
