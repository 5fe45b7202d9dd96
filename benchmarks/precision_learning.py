"""Does precision change what a run learns? GRPO on one small task, with four kinds of numerics.

    python benchmarks/precision_learning.py run PAIRS.jsonl OUT [VARIANT ...]
    python benchmarks/precision_learning.py report OUT FIGURE.svg

PAIRS has a positive sentence as "chosen" and a negative one as "rejected" in each row, such as
SST-2's. The task is to continue a film review with positive words. `run` writes one JSON file for
each run into OUT, and skips the runs that are there already. `report` needs matplotlib.
"""

import itertools
import json
import math
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

import rlhf
from rlhf.batch import Sequences
from rlhf.models.policy import Policy
from rlhf.trainers.rl import learner

MODELS = {"EleutherAI/pythia-70m": 2e-5, "HuggingFaceTB/SmolLM2-135M": 5e-5}  # learning rates
SEEDS = (0, 1, 2)
T_95 = 4.303  # Student's t for three seeds
PROMPTS = [f"Review: This movie {verb}" for verb in ("is", "was", "has", "feels")]
NEW_TOKENS, EVAL_SAMPLES = 8, 16
SETTINGS = [
    *("train.steps=10", "train.batch_size=4", "grpo.samples=8", "ppo.minibatches=2"),
    *("kl.coef=0.04", f"rollout.max_new_tokens={NEW_TOKENS}"),
    *("deepspeed=zero0", "checkpoint.every=null"),
]
VARIANTS = {
    "fp32": ["precision=fp32", "numerics.exact=false"],
    "bf16": ["precision=bf16", "numerics.exact=false"],
    "exact": ["precision=bf16", "numerics.exact=true"],
    "stock": [
        *("precision=bf16", "numerics.exact=false"),
        *("numerics.fp32_residual=false", "numerics.fp32_attention=false"),
    ],
}
LOGGED = ("reward/mean", "kl", "ppo/clip_fraction", "precision/sampler_gap")

Reward = Callable[[list[str]], list[float]]


def positive_words(pairs: Path) -> Reward:
    """The reward: the sum, over a response's distinct words, of their log odds of being praise."""

    def words(text: str) -> set[str]:
        return set(re.findall("[a-z]+", text.lower()))

    rows = [json.loads(line) for line in pairs.read_text().splitlines()]
    good, bad = (
        Counter(word for row in rows for word in words(row[side]))
        for side in ("chosen", "rejected")
    )

    def reward(responses: list[str]) -> list[float]:
        return [
            math.fsum(math.log((good[word] + 2) / (bad[word] + 2)) for word in words(response))
            for response in responses
        ]

    return reward


def bf16_advantage(rewards: Tensor) -> Tensor:
    rewards = rewards.bfloat16()
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)


def bf16_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float, log_metric: Any
) -> Tensor:
    ratio, advantages = (logprobs.bfloat16() - old_logprobs.bfloat16()).exp(), advantages.bfloat16()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    log_metric("clip_fraction", clipped > plain)
    return plain.maximum(clipped)


@contextmanager
def stock_arithmetic() -> Iterator[dict[str, Any]]:
    """Compute logits, log-probs, advantages and losses in bf16, as a plain training loop does.

    Master weights and the optimizer stay in fp32. The sampler takes the softmax of the bf16 logits
    in fp32, as transformers' `generate` does. It yields the arguments that the trainer needs.
    """

    def bf16_logits(policy: Policy, hidden: Tensor) -> Tensor:
        head = policy.module.get_output_embeddings()
        return torch.nn.functional.linear(hidden.bfloat16(), head.weight, head.bias)

    def logprobs_and_entropy(
        policy: Policy, sequences: Sequences, hidden: Tensor, *_: Any
    ) -> tuple[Tensor, Tensor]:
        logprobs = bf16_logits(policy, hidden).log_softmax(-1)
        chosen = logprobs.gather(1, sequences.targets[:, None].to(hidden.device)).squeeze(1)
        padded = sequences.pad(chosen.float())
        return padded, torch.zeros_like(padded)  # the entropy is only logged

    def kl_loss(
        new: Tensor, old: Tensor, reference: Tensor, _: Tensor, mask: Tensor, *__: Any
    ) -> Tensor:
        new, old, reference = new.bfloat16(), old.bfloat16(), reference.bfloat16()
        k3 = (reference - new).exp() - (reference - new) - 1
        return (((new - old).exp() * k3 * mask).sum() / mask.sum()).float()

    with ExitStack() as patches:
        for owner, name, replacement in (
            (Policy, "logits", lambda policy, hidden: bf16_logits(policy, hidden).float()),
            (Policy, "_logprobs_and_entropy", logprobs_and_entropy),
            (learner, "kl_loss", kl_loss),
        ):
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield {"policy_loss": bf16_policy_loss, "advantage": bf16_advantage}


@torch.no_grad()
def evaluate(trained: str | Path, start: str, reward: Reward) -> dict[str, Any]:
    """The mean reward, and the KL from the start in nats a response, by transformers in fp32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    policy, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        for path in (trained, start)
    )
    prompts = torch.tensor(tokenizer(PROMPTS)["input_ids"])  # they are equally long
    torch.manual_seed(0)
    ids = prompts
    caches = [transformers.DynamicCache(config=model.config) for model in (policy, reference)]
    tokens, kl, is_running = [], torch.zeros(()), torch.ones((), dtype=torch.bool)
    for position in range(NEW_TOKENS):
        own, other = (
            model(ids, past_key_values=cache, logits_to_keep=1).logits[:, -1].log_softmax(-1)
            for model, cache in zip((policy, reference), caches, strict=True)
        )
        if position == 0:
            own, other = (x.repeat_interleave(EVAL_SAMPLES, 0) for x in (own, other))
            for cache in caches:
                cache.batch_repeat_interleave(EVAL_SAMPLES)
        kl = kl + (own.exp() * (own - other)).sum(1).where(is_running, 0)
        token = torch.multinomial(own.exp(), 1)[:, 0].where(is_running, tokenizer.eos_token_id)
        tokens.append(token)
        ids, is_running = token[:, None], token != tokenizer.eos_token_id
    responses = tokenizer.batch_decode(torch.stack(tokens, 1), skip_special_tokens=True)
    mean_reward = math.fsum(reward(responses)) / len(responses)
    return {"reward": mean_reward, "kl": kl.mean().item(), "responses": responses}


def train(model: str, variant: str, seed: int, reward: Reward) -> dict[str, Any]:
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        functions = stack.enter_context(stock_arithmetic()) if variant == "stock" else {}
        own = [f"model.path={model}", f"optimizer.lr={MODELS[model]}", f"seed={seed}"]
        config = rlhf.load_config("grpo", [*SETTINGS, *VARIANTS[variant], *own])
        config.output_dir = f"{folder}/run"
        rows = [{"prompt": prompt} for prompt in PROMPTS]
        result = rlhf.GRPOTrainer(config, train_data=rows, reward=reward, **functions).fit()
        lines = (result.output_dir / "metrics.jsonl").read_text().splitlines()
        steps = [json.loads(line) for line in lines]
        return {
            "model": model,
            "variant": variant,
            "seed": seed,
            "steps": {name: [step[name] for step in steps] for name in LOGGED},
            "final": evaluate(result.export_dir, model, reward),
            "cpu_seconds": time.process_time() - started,
        }


def run(pairs: str, out: str, *variants: str) -> None:
    reward = positive_words(Path(pairs))
    Path(out).mkdir(parents=True, exist_ok=True)
    for seed, model, variant in itertools.product(SEEDS, MODELS, variants or VARIANTS):
        file = Path(out, f"{model.partition('/')[2]}-{variant}-{seed}.json")
        if not file.exists():
            file.write_text(json.dumps(train(model, variant, seed, reward)))


def interval(values: list[float]) -> str:
    """The mean over the seeds, with its 95% confidence interval by Student's t."""
    half_width = T_95 * statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.mean(values):.2f} ± {half_width:.2f}"


def report(out: str, figure: str) -> None:
    runs = defaultdict[tuple[str, str], list[Any]](list)
    for file in sorted(Path(out).glob("*.json")):
        result = json.loads(file.read_text())
        runs[result["model"], result["variant"]].append(result)
    print("| Model | Numerics | Reward | Less fp32's | KL | Clipped | Sampler gap |")
    print("|---|---|---|---|---|---|---|")
    for model, variant in itertools.product(MODELS, VARIANTS):
        own, plain = ([x["final"] for x in runs[model, name]] for name in (variant, "fp32"))
        differences = [x["reward"] - y["reward"] for x, y in zip(own, plain, strict=True)]
        clipped, gap = (
            statistics.mean(value for x in runs[model, variant] for value in x["steps"][name])
            for name in ("ppo/clip_fraction", "precision/sampler_gap")
        )
        reward, kl = (interval([x[name] for x in own]) for name in ("reward", "kl"))
        difference = "" if variant == "fp32" else interval(differences)
        figures = f"{reward} | {difference} | {kl} | {clipped:.1%} | {gap:.2g}"
        print(f"| {model.partition('/')[2]} | {variant} | {figures} |")
    draw(runs, figure)


def draw(runs: dict[tuple[str, str], list[Any]], file: str) -> None:
    """Each step's mean reward: a line for the mean over the seeds, and a band for their range."""
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, figsize=(7, 2.6), sharey=True, layout="constrained")
    for panel, model in zip(panels, MODELS, strict=True):
        for variant in VARIANTS:
            rewards = torch.tensor([x["steps"]["reward/mean"] for x in runs[model, variant]])
            steps = range(1, rewards.shape[1] + 1)
            panel.plot(steps, rewards.mean(0), label=variant)
            panel.fill_between(steps, *rewards.aminmax(dim=0), alpha=0.15, linewidth=0)
        panel.set(title=model.partition("/")[2], xlabel="Step")
    panels[0].set(ylabel="Reward")
    panels[0].legend(frameon=False)
    figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in ("run", "report"):
        sys.exit(__doc__)
    (run if sys.argv[1] == "run" else report)(*sys.argv[2:])
