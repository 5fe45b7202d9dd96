"""Models and data that are made on the spot, and short runs on them through the public API."""

import gc
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import rlhf
from benchmarks.speed.workload import WORKLOADS, Workload
from tests.support import tiny

TRAINERS = {
    "sft": rlhf.SFTTrainer,
    "reward": rlhf.RewardTrainer,
    "ppo": rlhf.PPOTrainer,
    "grpo": rlhf.GRPOTrainer,
}
UNIT_ROUNDOFF = {"bf16": 2.0**-8, "fp16": 2.0**-11}
# With these, an update is the gradient, a little flattened. Comparing weights compares gradients.
LINEAR_UPDATE = ["optimizer.betas=[0,0]", "optimizer.eps=1", "optimizer.max_grad_norm=null"]


@dataclass(frozen=True)
class Shape:
    """A decoder whose attention heads have 64 dimensions, and share keys in pairs."""

    width: int
    layers: int
    vocabulary: int


@dataclass(frozen=True)
class Scale:
    """What is sized down where the suite's own code is tested. Other sizes are always the same."""

    large: Shape  # for the memory checks: its tensors must outweigh the libraries' workspaces
    row: int  # tokens in each of its rows
    precisions: tuple[str, ...]
    matrix_cells: int  # on each number of ranks
    workloads: dict[str, Workload]
    longest: tuple[Shape, int] = (Shape(4096, 36, 151936), 2**18)  # Qwen3-8B, and a row's tokens


SMALL = Shape(width=128, layers=2, vocabulary=512)
FULL = Scale(Shape(1024, 6, 16384), 512, ("bf16", "fp16"), len(tiny.TRAINERS), WORKLOADS)


def save_model(folder: Path, shape: Shape, family: str = "llama", **changes: Any) -> Path:
    """Random weights, large enough for attention to matter, stored in bf16."""
    settings = {
        "hidden_size": shape.width,
        "intermediate_size": 3 * shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.width // 64,
        "num_key_value_heads": shape.width // 128,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 2048,
        "initializer_range": shape.width**-0.5,
    }
    model = tiny.make_model(family, **settings | changes)
    words = tiny.WORDS[:5] + [f"w{index}" for index in range(shape.vocabulary - 5)]
    return tiny.save_model(folder, model.to(torch.bfloat16), tiny.word_tokenizer(words))


def text(tokens: int, seed: int) -> str:
    """Few of the vocabulary's words occur, so a model soon learns something."""
    chance = random.Random(seed)
    return "".join(f" w{chance.randrange(20)}" for _ in range(tokens))


def mixed_rows() -> list[dict[str, str]]:
    """Pairs, which also serve for SFT and as prompts. Some exceed a flash kernel's 128 tokens."""
    return [
        {
            "prompt": text((3, 140, 17, 40)[index % 4], index),
            "chosen": text(2 + index % 7, 100 + index) + " good",
            "rejected": text(2 + index % 5, 200 + index) + " bad",
        }
        for index in range(16)
    ]


def trainer(name: str, model: Path, out: Path, rows: Any, *settings: str, **arguments: Any) -> Any:
    """A trainer for a short run. Later settings win."""
    gc.collect()  # an earlier run's GPU memory
    own = [f"model.path='{model}'", f"output_dir='{out}'", "checkpoint.every=null"]
    own += ["train.batch_size=8", "optimizer.schedule=constant", "optimizer.warmup=0"]
    config = rlhf.load_config(name, [*own, *settings])
    return TRAINERS[name](config, train_data=rows, **arguments)


def update_error(export: Path, expected: Path, start: Path) -> float:
    """The distance between two trained models, as a share of how far training moved the second."""
    found, wanted, before = map(tiny.weights_of, (export, expected, start))

    def distance(a: dict[str, torch.Tensor], b: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.stack([(a[name].float() - b[name].float()).norm() for name in b]).norm()

    return (distance(found, wanted) / distance(wanted, before)).item()


def column(run: Path, metric: str) -> Sequence[float]:
    """A metric's value at each step that logged it."""
    return [line[metric] for line in tiny.metrics_of(run) if metric in line]
