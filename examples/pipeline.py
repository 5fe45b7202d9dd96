"""SFT, then a reward model, then PPO, each reading the last one's export.

    python examples/pipeline.py --model distilbert/distilgpt2 --out runs/pipeline \
        --sft sft.jsonl --pairs pairs.jsonl --prompts prompts.jsonl \
        precision=bf16 sft:optimizer.lr=5e-5 ppo:train.steps=100

A setting applies to all three stages, or to the one named before its colon. For several GPUs,
start the same command with `torchrun --nproc-per-node N` or `deepspeed --num_gpus N`.
"""

import argparse
import sys

import rlhf

STAGES = ("sft", "reward", "ppo")


def settings_for(stage: str, settings: list[str]) -> list[str]:
    others = tuple(f"{name}:" for name in STAGES if name != stage)
    return [item.removeprefix(f"{stage}:") for item in settings if not item.startswith(others)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True, help="hub id or folder to start from")
    parser.add_argument("--out", required=True, help="gets a folder for each stage")
    for name in ("sft", "pairs", "prompts"):
        parser.add_argument(f"--{name}", required=True, help="training rows")
        parser.add_argument(f"--{name}-eval", help="held-out rows")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    parser.add_argument("settings", nargs="*", metavar="[stage:]key=value")
    args = parser.parse_intermixed_args(arguments)

    def config(stage: str, model: str, train: str, held_out: str | None, *more: str) -> object:
        own = [f"model.path={model}", f"data.train={train}", f"data.eval={held_out or 'null'}"]
        own += [f"output_dir={args.out}/{stage}", *more]
        return rlhf.load_config(stage, own + settings_for(stage, args.settings))

    # All three configs are checked before the first stage starts.
    tuned, judge = f"{args.out}/sft/hf", f"reward.model={args.out}/reward/hf"
    trainers = [
        rlhf.SFTTrainer(config("sft", args.model, args.sft, args.sft_eval)),
        rlhf.RewardTrainer(config("reward", tuned, args.pairs, args.pairs_eval)),
        rlhf.PPOTrainer(config("ppo", tuned, args.prompts, args.prompts_eval, judge)),
    ]
    for trainer in trainers:
        trainer.fit()


if __name__ == "__main__":
    try:
        main()
    except rlhf.RLHFError as error:
        sys.exit(f"Error: {error}")
