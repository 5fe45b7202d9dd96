"""At stage 2, gradients cross ranks once per optimizer step wherever memory allows."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import rlhf
from rlhf import job
from rlhf.engine.backends import _sum_of_squares
from rlhf.engine.gradients import GradientSum
from tests.support import reference, tiny
from tests.support.ranks import on_ranks, train


def without_room_for_a_whole_gradient():
    plan_run = job.plan_run
    return mock.patch.object(
        job, "plan_run", lambda *args: replace(plan_run(*args), accumulate_locally=False)
    )


def gradient_bytes_of_a_step(world, run, rows_a_pass):
    from tests.support.cuda import counters

    sent = []

    def record(_):
        sent.append(sum(x for kind, x in counters.collective_bytes.items() if "reduce" in kind))
        counters.reset()

    more = ["deepspeed=zero2", "precision=bf16", "train.batch_size=8"]
    settings = world.settings("sft", run, *more, f"train.micro_batch_size={rows_a_pass}")
    rlhf.SFTTrainer(rlhf.load_config("sft", settings), callbacks=[record]).fit()
    return sent[-1]


def gradient_bytes_with_and_without_room(world, folder):
    sent = [gradient_bytes_of_a_step(world, folder / f"a{rows}", rows) for rows in (4, 1)]
    with without_room_for_a_whole_gradient():
        return sent, gradient_bytes_of_a_step(world, folder / "b", 1)


@pytest.mark.slow
def test_the_bytes_sent_do_not_grow_with_the_micro_batches(world, tmp_path):
    from tests.support.cuda import on_virtual_gpus

    fp32_gradient = 4 * sum(x.numel() for x in tiny.weights_of(world.model()).values())
    results = on_virtual_gpus(2, gradient_bytes_with_and_without_room, world, tmp_path)
    (one_pass, four_passes), reducing_each_pass = results[0]
    assert one_pass == four_passes == pytest.approx(fp32_gradient, rel=0.01)
    assert reducing_each_pass == pytest.approx(4 * fp32_gradient, rel=0.01)


def train_each_way(world, folder):
    more = ["deepspeed=zero2", "train.micro_batch_size=2", *reference.GENTLE, "checkpoint.every=1"]
    more += ["optimizer.max_grad_norm=0.5"]

    def run(name, *own):
        return train("sft", world.settings("sft", folder / name, *more, *own)).metrics["grad_norm"]

    norms = [run("once"), run("offloaded", "deepspeed.offload_optimizer=true")]
    with without_room_for_a_whole_gradient():
        return [
            *norms,
            run("each pass"),
            run("resumed", f"resume={folder}/once/checkpoints/step-1"),
        ]


@pytest.mark.slow
def test_it_steps_clips_and_saves_as_deepspeeds_own_stage_2(world, tmp_path):
    world.model()
    norms = on_ranks(2, train_each_way, world, tmp_path)[0]
    assert norms[0] > 0.5 and norms == pytest.approx([norms[0]] * 4, rel=1e-5)
    for name in ("once", "offloaded", "resumed"):
        weights = (tiny.weights_of(tmp_path / run / "hf") for run in (name, "each pass"))
        torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


def test_a_sum_holds_only_its_own_steps_gradients():
    """The flat weights have padding, and each step leaves some parameters without a gradient."""
    flat = torch.zeros(8, dtype=torch.float16)
    first, second, third = (torch.nn.Parameter(flat[x : x + 2]) for x in (0, 2, 5))
    total = GradientSum([first, second, third], flat)
    total.loss_scale = 2.0**30  # in fp16, the unscaled gradients would be 0
    for passes, expected in [
        ([third, first, third], [1, 1, 0, 0, 0, 2, 2, 0]),
        ([second], [0, 0, 1, 1, 0, 0, 0, 0]),
        ([], [0] * 8),
    ]:
        for parameter in passes:
            parameter.sum().backward()
        with mock.patch("torch.distributed.get_world_size", return_value=1):
            found = total.reduce()
        assert (found * 2.0**30).tolist() == expected
        found.fill_(torch.nan)


@pytest.mark.parametrize("size", [5, 2048, 3_000_001])
def test_the_gradients_norm_keeps_fp32s_digits(size):
    generator = torch.Generator().manual_seed(0)
    gradient = torch.randn(size, generator=generator) * torch.rand(size, generator=generator) ** 8
    expected = gradient.double().square().sum().item()
    assert _sum_of_squares([gradient]).item() == pytest.approx(expected, rel=3e-7)
