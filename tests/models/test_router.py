"""The routers' auxiliary loss."""

import pytest
import torch

from rlhf.batch import Sequences
from rlhf.config.sections import LoRAConfig
from rlhf.models.install.options import BodyOptions
from rlhf.models.policy import Policy
from rlhf.models.tuning.parts import Tuning
from tests.support import tiny
from tests.support.ranks import error_of, train

ROWS = [[5, 6, 7, 8, 9, 10], [5, 6, 11], [12, 13]]  # the first two share a prefix


def moe():
    return tiny.make_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)


@pytest.mark.parametrize("packed", [True, False])
def test_each_row_has_the_loss_and_gradient_that_stock_gives_it_alone(packed):
    stock = moe()
    expected = torch.stack([stock(torch.tensor([row])).aux_loss for row in ROWS])
    expected.sum().backward()
    tuning = Tuning(None, LoRAConfig(), 0)
    options = BodyOptions(torch.device("cpu"), True, True, fast_paths=packed, tuning=tuning)
    policy = Policy(moe(), options)
    with torch.no_grad():
        policy.calibrate()
    sequences = Sequences.of(ROWS)
    policy.body.hidden(sequences, sequences.ends)
    losses = policy.body.take_router_losses()
    losses.sum().backward()
    assert policy.body.is_packed == packed
    torch.testing.assert_close(losses, expected)
    ours, theirs = (x.model.layers[0].mlp.gate.weight.grad for x in (policy.module, stock))
    torch.testing.assert_close(ours, theirs)
    assert ours.abs().max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "name"), [("grpo", "router_loss"), ("reward", "reward/router_loss")]
)
def test_it_counts_in_a_trainer_however_the_step_is_split(world, tmp_path, trainer, name):
    start = tiny.save_model(tmp_path / "start", moe())

    def step(folder, *more):
        more = [f"model.path={start}", "train.steps=1", *more]
        return train(trainer, world.settings(trainer, tmp_path / folder, *more)).metrics

    whole = step("whole")
    split = step("split", "train.micro_batch_size=1")
    without = step("without", "model.router_loss_coef=0")
    for metric in ("loss", "grad_norm", name):
        assert split[metric] == pytest.approx(whole[metric], rel=1e-5)
    assert whole["loss"] - without["loss"] == pytest.approx(0.5 * whole[name], rel=1e-5)
    assert whole["grad_norm"] != pytest.approx(without["grad_norm"], rel=1e-4)


def test_a_coefficient_for_a_dense_model_is_refused(world, tmp_path):
    settings = world.settings("sft", tmp_path, "model.router_loss_coef=0.1")
    assert "gives no router logits" in error_of(train, "sft", settings)
