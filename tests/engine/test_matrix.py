"""A slice of the precision matrix, and proof that its checks can fail."""

import itertools
from dataclasses import astuple
from unittest import mock

import pytest

from rlhf.engine import backends
from rlhf.engine.settings import deepspeed_settings
from tests.support import matrix, tiny
from tests.support.ranks import on_ranks

SLICE = [
    matrix.Cell(trainer, [*matrix.DTYPES][(index + stage) % 3], stage, 1 + (index + stage // 2) % 2)
    for index, trainer in enumerate(tiny.TRAINERS)
    for stage in range(4)
]
DPO_CELLS = [matrix.Cell("simpo", "fp16", 2, 1), matrix.Cell("orpo", "bf16", 3, 2)]
SPLIT_CELLS = [
    matrix.Cell("reward", "fp16", 3, 2, "sequence"),
    matrix.Cell("distill", "bf16", 2, 2, "sequence"),
    matrix.Cell("grpo", "fp16", 2, 2, "tensor"),
    matrix.Cell("sft", "fp16", 2, 2, "tiles"),
]


def test_the_slice_has_every_pair_of_factors():
    def pairs(cells):
        return {p for c in cells for p in itertools.combinations(enumerate(astuple(c)), 2)}

    assert pairs(SLICE) == pairs(x for x in matrix.ALL if x.trainer in tiny.TRAINERS)


@pytest.mark.slow
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_slice(world, tmp_path, ranks, stage):
    world.model(), world.model(classifier=True)
    cells = [x for x in SLICE + DPO_CELLS + SPLIT_CELLS if (x.ranks, x.stage) == (ranks, stage)]
    results = on_ranks(ranks, matrix.run_cells, cells, world, tmp_path)[0]
    assert {cell: errors for cell, errors in results.items() if max(errors.values()) > 1} == {}


def value_loss_in_16_bits(values, old_values, returns, mask, clip):
    return (values.half() - returns.half())[mask].square().float().mean() / 2


def mean_by_multiplying(x, mask):
    return (x * mask.to(x.device)).sum() / mask.sum()


def accumulating_in_bf16(*args):
    return deepspeed_settings(*args) | {"data_types": {"grad_accum_dtype": "bf16"}}


@pytest.mark.parametrize(
    ("target", "fault", "cell"),
    [
        (
            "rlhf.trainers.rl.critic.value_loss",
            value_loss_in_16_bits,
            matrix.Cell("ppo", "fp16", 0, 1),
        ),
        (
            "rlhf.trainers.supervised.sft.masked_mean",
            mean_by_multiplying,
            matrix.Cell("sft", "fp32", 0, 1),
        ),
    ],
)
def test_it_catches_a_loss_that_is_not_safe(world, tmp_path, target, fault, cell):
    with (
        mock.patch(target, fault),
        pytest.raises(Exception, match="Every optimizer step was skipped"),
    ):
        matrix.run_cell(cell, world, tmp_path)


def test_it_catches_accumulation_in_bf16(world, tmp_path):
    with mock.patch.object(backends, "deepspeed_settings", accumulating_in_bf16):
        errors = matrix.run_cell(matrix.Cell("sft", "bf16", 3, 1), world, tmp_path)
    assert errors["accumulation"] > 100
