"""Does it learn? Real small models on a CPU.

    python benchmarks/learning.py demo OUT [SEED ...]
    python benchmarks/learning.py pipeline OUT DATA

DATA is a folder with sft.jsonl, pairs.{train,test}.jsonl and prompts.{train,test}.jsonl, made from
SST-2: a pair is a positive sentence against a negative one.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import rlhf

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PIPELINE = [
    "deepspeed=zero0",
    "checkpoint.every=null",
    "optimizer.lr=5e-5",
    "sft:train.epochs=0.5",
    "reward:train.batch_size=16",
    "ppo:train.steps=20",
    "ppo:train.batch_size=32",
    "ppo:rollout.max_new_tokens=24",
    "ppo:rollout.temperature=0.8",
    "ppo:kl.coef=0.1",
    "ppo:critic.optimizer.lr=1e-5",
]


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def seconds(run: Path) -> int:
    return round(sum(line.get("time/step", 0) for line in read(run / "metrics.jsonl")))


def demo(out: str, *seeds: str) -> None:
    for seed in seeds or "012":
        run = Path(out) / f"seed-{seed}"
        command = ["-m", "rlhf.train", "ppo", f"seed={seed}", f"output_dir={run}"]
        subprocess.run([sys.executable, *command], check=True)
        first, *_, last = read(run / "metrics.jsonl")
        figures = {"before": first["eval/reward"], "after": last["eval/reward"]}
        print(json.dumps({"seed": seed, **figures, "kl": last["eval/kl"], "seconds": seconds(run)}))


def pipeline(out: str, data: str) -> None:
    script = Path(__file__).parents[1] / "examples" / "pipeline.py"
    files = ["--model", "distilbert/distilgpt2", "--out", out, "--sft", f"{data}/sft.jsonl"]
    for name in ("pairs", "prompts"):
        files += [f"--{name}", f"{data}/{name}.train.jsonl"]
        files += [f"--{name}-eval", f"{data}/{name}.test.jsonl"]
    subprocess.run([sys.executable, script, *files, *PIPELINE], check=True)

    judge, samples = (
        rlhf.RewardModel.from_pretrained(JUDGE),
        read(Path(out, "ppo/eval_samples.jsonl")),
    )
    figures = {"accuracy": read(Path(out, "reward/metrics.jsonl"))[-1]["eval/accuracy"]}
    for name, step in (("before", 0), ("after", samples[-1]["step"])):
        rows = [(row["prompt"], row["response"]) for row in samples if row["step"] == step]
        figures[f"positive {name}"] = statistics.mean(judge.score(*zip(*rows, strict=True)))
    figures["kl"] = read(Path(out, "ppo/metrics.jsonl"))[-1]["eval/kl"]
    figures |= {f"{stage} seconds": seconds(Path(out, stage)) for stage in ("sft", "reward", "ppo")}
    print(json.dumps(figures))


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("demo", "pipeline"):
        sys.exit(__doc__)
    {"demo": demo, "pipeline": pipeline}[sys.argv[1]](*sys.argv[2:])
