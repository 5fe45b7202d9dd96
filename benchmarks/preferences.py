"""A reward model on real human preferences, beside the baseline of choosing the longer answer.

    python benchmarks/preferences.py HH_HELPFUL.jsonl.gz OUT [settings]

A fifth of the file is held out, by prompt. The intervals are Wilson's, at 95%.
"""

import math
import sys

import rlhf
from rlhf.inputs import load_data
from rlhf.models.loading.source import find_model

SETTINGS = [
    "model.path=EleutherAI/pythia-70m",
    "data.eval_share=0.2",
    "data.max_length=192",
    "data.truncate_prompt=left",
    "train.batch_size=16",
    "optimizer.lr=2e-5",
    "deepspeed=zero0",
    "checkpoint.every=null",
]


def with_interval(share: float, count: int, z: float = 1.96) -> str:
    centre = share + z * z / (2 * count)
    radius = z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    low, high = ((centre + sign * radius) / (1 + z * z / count) for sign in (-1, 1))
    return f"{share:.1%} ({low:.1%} to {high:.1%})"


def main(file: str, out: str, *settings: str) -> None:
    config = rlhf.load_config(
        "reward", [*SETTINGS, f"data.train={file}", f"output_dir={out}", *settings]
    )
    accuracy = rlhf.RewardTrainer(config).fit().metrics["eval/accuracy"]
    held_out = load_data(config, find_model("model.path", config.model.path, False), {}).eval
    pairs = held_out.pairs(range(len(held_out)))
    chosen, rejected = pairs.sides(pairs.sequences.lengths)
    longer = ((chosen > rejected) + (chosen == rejected) / 2).mean().item()
    print(f"{len(pairs)} held-out pairs")
    print(f"reward model:  {with_interval(accuracy, len(pairs))}")
    print(f"longer answer: {with_interval(longer, len(pairs))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
