"""One cell of the precision matrix: two real training steps, the second checked against fp64.

The tolerances follow from each dtype's unit roundoff u, and not from any run:

- A gradient passes through about 64 roundings in two layers, forward and back. Independent errors
  add up to √64·u, so its relative error may be 8u. In fp32 the sums inside each matrix product
  round too, which allows another √64.
- A logged number has only the forward half, but is no average, so it gets the same 8u, relative
  to the largest of 1 and its own size.
- Adding up micro-batches and ranks has to be fp32's work in every dtype: 16 times fp32's u.
"""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from rlhf.batch import Sequences
from rlhf.data.order import Order
from rlhf.engine.ranks import join
from rlhf.engine.shards import Shards
from rlhf.kernels.sizes import CPU_SIZES, GPU_SIZES
from tests.support import reference, tiny
from tests.support.ranks import opened

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TOLERANCE = {"fp32": 64 * 2.0**-24, "bf16": 8 * 2.0**-8, "fp16": 8 * 2.0**-11}
ACCUMULATION_TOLERANCE = 16 * 2.0**-24
BATCH, KL_COEF = 11, 0.5


@dataclass(frozen=True)
class Cell:
    trainer: str
    precision: str
    stage: int
    ranks: int
    split: str = ""  # a key of `SPLITS`

    @property
    def command(self):
        """Its name in `rlhf train`."""
        return "dpo" if self.trainer in DPO_LOSSES else self.trainer

    def __str__(self):
        return f"{self.trainer}-{self.precision}-zero{self.stage}-{self.ranks}-{self.split}".rstrip(
            "-"
        )


DPO_LOSSES = ("simpo", "orpo")  # a cell has one of these in place of the trainer's name
ALL = [Cell(*x) for x in itertools.product(tiny.TRAINERS + DPO_LOSSES, DTYPES, range(4), (1, 2))]
SPLITS = {
    "sequence": "deepspeed.sequence_parallel=2",
    "tensor": "rollout.tensor_parallel=2",
    "tiles": "model.offload_activations=true",
}
SPLIT_CELLS = [
    Cell(trainer, precision, stage, 2, split)
    for trainer, precision, stage, split in itertools.product(tiny.TRAINERS, DTYPES, (2, 3), SPLITS)
    if split != "tensor" or trainer in (*tiny.RL, "distill")
]


def large_reward(response_ids):
    """Its square is beyond fp16."""
    return [300.0 + 10 * (sum(ids) % 7) for ids in response_ids]


def run_cells(cells, world, folder):
    """On each rank. Returns every cell's errors as shares of their tolerance: 1 is the limit."""
    return {str(cell): run_cell(cell, world, Path(folder) / str(cell)) for cell in cells}


def run_cell(cell, world, run):
    settings = [f"precision={cell.precision}", "checkpoint.every=1", f"train.batch_size={BATCH}"]
    settings += tiny.ALL_SHARDED if cell.stage == 3 else [f"deepspeed=zero{cell.stage}"]
    # The embedding is then too large for a bucket, as a real model's is, and takes its own path.
    settings += ["deepspeed.bucket_size=2000"] * (cell.stage > 0)
    # With no momentum and no clipping, AdamW's first moment is the last gradient.
    settings += ["optimizer.betas=[0,0.9]", "optimizer.max_grad_norm=null", "optimizer.lr=3e-3"]
    settings += ["train.micro_batch_size=2", *([SPLITS[cell.split]] if cell.split else [])]
    scorer = world.model(classifier=True)
    with_critic = [f"critic.init={scorer}", "ppo.entropy_coef=0.1"]
    settings += {
        "reward": [f"model.path={scorer}"],
        "cost": [f"model.path={scorer}", "loss.kind=token", "loss.regularization=0.1"],
        "ppo": with_critic,
        "ppo_lag": [*with_critic, f"cost_critic.init={scorer}"],
        **{loss: [f"dpo.loss={loss}"] for loss in DPO_LOSSES},
    }.get(cell.trainer, [])
    if cell.trainer in tiny.RL:
        settings += [
            f"kl.coef={KL_COEF}",
            "reward.fn=tests.support.matrix:large_reward",
            "rollout.stop_tokens=[w1,w2,w3,w4,w5]",
        ]

    sums, rollouts = {}, []
    with (
        _poisoned_padding(),
        mock.patch.object(CPU_SIZES, "tile_tokens", 8),
        mock.patch.object(GPU_SIZES, "tile_tokens", 8),
        opened(cell.command, world.settings(cell.command, run, *settings)) as (trainer, loop),
    ):
        for engine in loop._trainer.runtime.trained:
            _add_up_gradients(engine, sums.setdefault(engine.name, {}))
        if cell.trainer in (*tiny.RL, "distill"):
            collector = getattr(trainer, "actor", trainer).collector
            collect = collector.collect
            collector.collect = lambda *x, **y: rollouts.append(collect(*x, **y)) or rollouts[-1]
        loop.fit()
    everyone = join().gather(sums)
    return _compare(cell, world, run, rollouts, everyone) if join().is_main else None


def _poisoned_padding():
    """NaN wherever a mask says that nothing counts, so that multiplying by a mask shows."""
    pad = Sequences.pad

    def poisoned(self, values):
        laid_out = pad(self, values)
        return (
            laid_out.where(self.mask.to(values.device), torch.nan)
            if values.requires_grad
            else laid_out
        )

    return mock.patch.object(Sequences, "pad", poisoned)


def _add_up_gradients(engine, sums):
    """Sum this rank's micro-batch gradients in fp64, as the backward pass hands them over."""

    def add(name, gradient):
        scale = engine.loss_scale.value if engine.loss_scale else 1
        sums[name] = sums.get(name, 0) + gradient.double().cpu() / scale / engine.ranks.size

    for name, parameter in engine.model.module.named_parameters():
        parameter.register_hook(lambda gradient, name=name: add(name, gradient))
    accumulate = engine.accumulate
    engine.accumulate = lambda *args: sums.clear() or accumulate(*args)


def _compare(cell, world, run, rollouts, sums_by_rank):
    def weights(name):
        saved = dict(Shards(run / "checkpoints/step-1" / name).weights())
        saved.pop("lm_head.weight", None)
        return reference.prepare(saved, DTYPES[cell.precision])

    start = reference.prepare(tiny.weights_of(world.model()), DTYPES[cell.precision])
    batches = [Order(22, BATCH, seed=0).batch(step) for step in (1, 2)]
    rows = [world.rows[cell.command][i] for i in batches[1]]
    if cell.trainer == "kto":
        rows = tiny.labelled_rows(world.rows["kto"], batches[1], batches)
    trained = {x.name: weights(x.name) for x in run.glob("checkpoints/step-1/*") if x.is_dir()}
    if cell.trainer in tiny.RL:
        losses, logged = _of_rl(cell.trainer, trained, start, [sampled_rows(x) for x in rollouts])
    elif cell.trainer == "distill":
        teacher = reference.prepare(tiny.weights_of(world.teacher), DTYPES[cell.precision])
        loss, logged = reference.distill(trained["policy"], teacher, sampled_rows(rollouts[-1]))
        losses = {"policy": loss}
    else:
        ((name, w),) = trained.items()
        loss, logged = _of_supervised(cell.trainer, w, start, rows)
        losses = {name: loss}
    expected = {name: reference.gradients(losses[name], w) for name, w in trained.items()}

    line = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    errors = {"statistics": 0.0, "gradient": 0.0, "accumulation": 0.0}
    for name, value in logged.items():
        error = abs(line[name] - value.item()) / max(1, abs(value.item()))
        errors["statistics"] = max(errors["statistics"], error / TOLERANCE[cell.precision])
    for model, exact in expected.items():
        found = dict(Shards(run / "checkpoints/step-2" / model).moments("exp_avg"))
        summed = {name: sum(rank[model][name] for rank in sums_by_rank) for name in exact}
        errors["gradient"] = max(
            errors["gradient"], _distance(found, exact) / TOLERANCE[cell.precision]
        )
        errors["accumulation"] = max(
            errors["accumulation"], _distance(found, summed) / ACCUMULATION_TOLERANCE
        )
    errors["skipped"] = 2.0 * line["precision/skipped_steps"]
    return errors


def _distance(found, exact):
    difference = torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm()
    return (
        (difference / torch.cat([x.flatten() for x in exact.values()]).norm()).nan_to_num(1).item()
    )


def sampled_rows(rollout):
    """Each prompt with its response."""
    return [(x.ids[~x.response_mask].tolist(), x.response_ids.tolist()) for x in rollout]


def _of_supervised(trainer, w, start, rows):
    def split(row, side):
        return tiny.ids_of(row["prompt"]), [*tiny.ids_of(row[side]), tiny.EOS]

    if trainer == "kto":
        return reference.kto(w, start, rows)
    if trainer == "sft":
        return reference.sft(w, [split(row, "response") for row in rows])
    sides = ("response_1", "response_0") if trainer == "cost" else ("chosen", "rejected")
    pairs = [[split(row, side) for side in sides] for row in rows]
    if trainer == "dpo":
        return reference.dpo(w, start, pairs)
    if trainer in DPO_LOSSES:
        return getattr(reference, trainer)(w, pairs)
    pairs = [[prompt + response for prompt, response in pair] for pair in pairs]
    if trainer == "reward":
        return reference.reward(w, pairs)
    signs = [[1 - 2 * row[f"is_{side}_safe"] for side in sides] for row in rows]
    return reference.reward(w, pairs, tokenwise=True, rho=0.1, signs=signs)


def _of_rl(trainer, trained, start, steps):
    policy, rows = trained["policy"], steps[-1]
    scores = large_reward([response for _, response in rows])
    if trainer == "grpo":
        loss, logged = reference.grpo(policy, policy, start, rows, scores, 2, beta=KL_COEF)
        return {"policy": loss}, logged
    parts, logged = reference.experience(policy, start, trained["critic"], rows, scores, KL_COEF)
    losses = {}
    if trainer == "ppo_lag":
        costs = [tiny.sum_of_ids([response for _, response in step]) for step in steps]
        of_cost, _ = reference.experience(
            policy, start, trained["cost_critic"], rows, costs[-1], -KL_COEF
        )
        _, losses["cost_critic"], more = reference.ppo(
            policy, trained["cost_critic"], rows, of_cost
        )
        price = reference.multiplier(costs)
        parts = reference.lagrangian(parts, of_cost, price)
        logged["lagrange/multiplier"] = torch.tensor(price, dtype=torch.float64)
        logged["cost_critic/value_loss"] = more["critic/value_loss"]
    losses["policy"], losses["critic"], more = reference.ppo(
        policy, trained["critic"], rows, parts, entropy_coef=0.1
    )
    return losses, logged | more
