"""Does it learn? Real small models on a CPU.

    python benchmarks/learning.py METHOD OUT DATA [SEED ...]
    python benchmarks/learning.py pipeline OUT DATA

METHOD is ppo, ahead (PPO with rollout.ahead=1), partial (with rollout.partial=4), grpo, rloo, gspo,
cispo, ppo_lag, dpo, hacked, or adamw_8bit or muon (PPO with that optimizer).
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
from rlhf.rewards import pattern_match

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
METHODS = {
    "ppo": ["ppo"],
    "ahead": ["ppo", "rollout.ahead=1"],
    "partial": ["ppo", "rollout.partial=4"],
    "adamw_8bit": ["ppo", "optimizer.kind=adamw_8bit", "deepspeed=zero2"],
    "muon": ["ppo", "optimizer.kind=muon", "deepspeed=zero2", "optimizer.lr=4e-4"],
    "grpo": ["grpo"],
    "rloo": ["grpo", "grpo.advantage=rloo"],
    # GSPO clips most of each rollout's second update, so it needs a higher rate.
    "gspo": ["grpo", "ppo.loss=gspo", "ppo.minibatches=2", "optimizer.lr=8e-5"],
    "cispo": ["grpo", "ppo.loss=cispo", "ppo.minibatches=2"],
    "ppo_lag": ["ppo_lag"],
    "dpo": [
        *("dpo", "model.path=distilbert/distilgpt2", "deepspeed=zero0", "checkpoint.every=null"),
        *("data.train={data}/pairs.train.jsonl", "data.eval={data}/pairs.test.jsonl"),
        *("train.steps=40", "train.batch_size=16", "optimizer.lr=1e-4"),
    ],
    # A reward that is easy to hack, no KL penalty, and a metric that shows it.
    "hacked": [
        *("ppo", "model.path=distilbert/distilgpt2", "deepspeed=zero0", "checkpoint.every=null"),
        *("data.train=demo:openings.train.jsonl", "data.eval_share=0.1", "eval.every=5"),
        *(f"reward.fn={__file__}:commas", f"reward.metrics=[{{{{fn:'{__file__}:variety'}}}}]"),
        *("kl.coef=0", "train.steps=20", "train.batch_size=16", "rollout.max_new_tokens=12"),
        *("optimizer.lr=2e-4", "critic.shared=true", "ppo.value_coef=0.1"),
    ],
}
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


def commas(responses: list[str]) -> list[float]:
    return [response.count(",") / 12 for response in responses]


def variety(responses: list[str]) -> list[int]:
    return [len(set(response.split())) for response in responses]


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def seconds(run: Path) -> int:
    return round(sum(line.get("time/step", 0) for line in read(run / "metrics.jsonl")))


def method(name: str, out: str, data: str, *seeds: str) -> None:
    """The cost is measured on the evaluation's samples, so that plain PPO has one too."""
    pattern = rlhf.load_config("ppo_lag").cost.args["pattern"]
    for seed in seeds or "012":
        run = Path(out) / f"{name}-{seed}"
        settings = [x.format(data=data) for x in METHODS[name]]
        command = ["-m", "rlhf.train", *settings, f"seed={seed}", f"output_dir={run}"]
        subprocess.run([sys.executable, *command], check=True)
        first, *_, last = read(run / "metrics.jsonl")
        shown = ("eval/reward", "eval/kl", "eval/accuracy")
        figures = {key: [round(x[key], 3) for x in (first, last)] for key in shown if key in last}
        if name != "dpo":
            samples = read(run / "eval_samples.jsonl")
            ends = [
                [x["response"] for x in samples if x["step"] == y["step"]] for y in (first, last)
            ]
            figures["cost"] = [round(statistics.mean(pattern_match(x, pattern)), 3) for x in ends]
        told = (
            [x["name"] for x in read(run / "warnings.jsonl")]
            if (run / "warnings.jsonl").exists()
            else []
        )
        print(
            json.dumps({"run": run.name, **figures, "seconds": seconds(run), "warnings": told}),
            flush=True,
        )


def pipeline(out: str, data: str) -> None:
    script = Path(__file__).parents[1] / "examples" / "pipeline.py"
    files = ["--model", "distilbert/distilgpt2", "--out", out, "--sft", f"{data}/sft.jsonl"]
    for name in ("pairs", "prompts"):
        files += [f"--{name}", f"{data}/{name}.train.jsonl"]
        files += [f"--{name}-eval", f"{data}/{name}.test.jsonl"]
    subprocess.run([sys.executable, script, *files, *PIPELINE], check=True)

    judge = rlhf.RewardModel.from_pretrained(JUDGE)
    samples = read(Path(out, "ppo/eval_samples.jsonl"))
    figures = {"accuracy": read(Path(out, "reward/metrics.jsonl"))[-1]["eval/accuracy"]}
    for name, step in (("before", 0), ("after", samples[-1]["step"])):
        rows = [(row["prompt"], row["response"]) for row in samples if row["step"] == step]
        figures[f"positive {name}"] = statistics.mean(judge.score(*zip(*rows, strict=True)))
    figures["kl"] = read(Path(out, "ppo/metrics.jsonl"))[-1]["eval/kl"]
    figures |= {f"{stage} seconds": seconds(Path(out, stage)) for stage in ("sft", "reward", "ppo")}
    print(json.dumps(figures))


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in (*METHODS, "pipeline"):
        sys.exit(__doc__)
    pipeline(*sys.argv[2:]) if sys.argv[1] == "pipeline" else method(*sys.argv[1:])
