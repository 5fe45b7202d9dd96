"""SFT, a reward model and PPO under ZeRO-3, each from the last one's export."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from benchmarks.gpu import inputs
from benchmarks.gpu.session import Session, Skipped, require
from tests.support import tiny


def on_one_rank(session: Session) -> None:
    _check(session, ranks=1, cards=1, backend="nccl")


def on_a_shared_card(session: Session) -> None:
    _check(session, ranks=2, cards=1, backend="gloo")


def on_every_card(session: Session) -> None:
    if session.gpus == 1:
        raise Skipped("there is only one card")
    _check(session, ranks=session.gpus, cards=session.gpus, backend="nccl")


def _check(session: Session, ranks: int, cards: int, backend: str) -> None:
    model = inputs.save_model(session.folder / "model", inputs.SMALL)
    runs = {precision: session.folder / precision for precision in session.scale.precisions}
    used = session.run(_train, model, runs, ranks=ranks, cards=cards)
    session.figures |= {"ranks": ranks, "backend": used}
    require(used == backend, f"the ranks used {used}, not {backend}")
    for precision, run in runs.items():
        found = session.figures[precision] = _figures(run)
        first, last = found["sft_loss"]
        require(last < first - 0.5, f"{precision}: SFT did not learn")
        require(found["exported_reward_accuracy"] >= 0.9, f"{precision}: the reward model is poor")
        require(found["ppo_grad_norm"] > 0, f"{precision}: PPO has no gradient")
        require(found["skipped_steps"] == 0, f"{precision}: optimizer steps were skipped")
        for name in ("sft/hf", "ppo/hf"):
            _stock_outputs(run / name, transformers.AutoModelForCausalLM, ["w1 w2"])
        _scores(run / "ppo/hf_critic", ["w1 w2"])


def _train(model: Path, runs: dict[str, Path]) -> str:
    rows = inputs.mixed_rows()
    for precision, run in runs.items():
        shared, tuned = [*tiny.ALL_SHARDED, f"precision={precision}"], run / "sft/hf"
        learn = [*shared, "optimizer.lr=2e-3", "train.steps=4"]
        inputs.trainer("sft", model, run / "sft", rows, *learn).fit()
        inputs.trainer("reward", tuned, run / "reward", rows, *learn).fit()
        ppo = [f"reward.model='{run / 'reward/hf'}'", "rollout.max_new_tokens=8", "train.steps=2"]
        inputs.trainer("ppo", tuned, run / "ppo", rows, *shared, *ppo).fit()
    return str(dist.get_backend())


def _figures(run: Path) -> dict[str, Any]:
    chosen, rejected = (
        _scores(
            run / "reward/hf", [row["prompt"] + row[side] + " <eos>" for row in inputs.mixed_rows()]
        )
        for side in ("chosen", "rejected")
    )
    loss = inputs.column(run / "sft", "loss")
    return {
        "sft_loss": [loss[0], loss[-1]],
        "exported_reward_accuracy": (chosen > rejected).float().mean().item(),
        "ppo_grad_norm": inputs.column(run / "ppo", "grad_norm")[-1],
        "ppo_sampler_gap": inputs.column(run / "ppo", "precision/sampler_gap")[-1],
        "skipped_steps": sum(
            inputs.column(run / stage, "precision/skipped_steps")[-1]
            for stage in ("sft", "reward", "ppo")
        ),
    }


def _scores(export: Path, texts: list[str]) -> torch.Tensor:
    return torch.cat(_stock_outputs(export, transformers.AutoModelForSequenceClassification, texts))


@torch.no_grad()
def _stock_outputs(export: Path, auto_class: Any, texts: list[str]) -> list[torch.Tensor]:
    """Each text's logits, from the export as stock transformers loads it on the CPU."""
    model, problems = auto_class.from_pretrained(export, output_loading_info=True)
    require(not any(problems.values()), f"{export.name} did not load whole: {problems}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    logits = [model(tokenizer(text, return_tensors="pt").input_ids).logits for text in texts]
    require(all(x.isfinite().all() for x in logits), f"{export.name} gives non-finite outputs")
    return logits
