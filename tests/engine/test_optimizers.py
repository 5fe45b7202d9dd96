"""Each kind of optimizer under ZeRO, against its library's own steps in plain torch."""

from contextlib import nullcontext

import pytest
import torch

import rlhf
from rlhf.config.sections import DeepSpeedConfig, OptimizerConfig
from rlhf.engine import backends, patches
from rlhf.engine.ranks import join
from rlhf.engine.shards import Shards
from rlhf.kernels.choose import choose_backend
from rlhf.libraries import import_bitsandbytes
from tests.support import tiny
from tests.support.ranks import error_of, on_ranks, train, train_all

SETTINGS = {"lr": 1e-2, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}
# Large enough for 8-bit moments, also in half of a tensor. Each has whole blocks of 256.
WIDE = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1, "vocab_size": 128}
BACKENDS = {
    "0": (backends.Replicated, 0),
    "1": (backends.Zero, 1),
    "2": (backends.Zero, 2),
    "2, once": (backends.ZeroReducingOnce, 2),
    "3": (backends.Zero, 3),
}


def model():
    return tiny.make_model("mixtral", **WIDE, num_local_experts=3, tie_word_embeddings=False)


def gradients(step):
    generator = torch.Generator().manual_seed(step)
    return {x: torch.randn(p.shape, generator=generator) for x, p in model().named_parameters()}


def by_the_library(kind, steps):
    weights = {name: p.detach() for name, p in model().named_parameters()}

    def leaves(tensors):
        """For Muon, each expert is a matrix."""
        stacks = [name for name, x in tensors.items() if x.dim() == 3 and kind == "muon"]
        experts = {f"{x}.{i}": matrix for x in stacks for i, matrix in enumerate(tensors[x])}
        return {name: x for name, x in tensors.items() if name not in stacks} | experts

    own, optimizers = leaves(weights), []
    for name, weight in own.items():
        settings = SETTINGS | ({"weight_decay": 0.0} if weight.dim() == 1 else {})
        if kind == "adamw_8bit":
            bits = 32 if "embed" in name else 8
            optimizers.append(
                import_bitsandbytes().optim.AdamW([weight], **settings, optim_bits=bits)
            )
        elif weight.dim() == 2 and "layers" in name:
            optimizers.append(torch.optim.Muon([weight], 1e-2, 0.1, adjust_lr_fn="match_rms_adamw"))
        else:
            optimizers.append(torch.optim.AdamW([weight], **settings))
    # Muon's bf16 matmuls must add up in one order, since its iteration magnifies a last bit.
    same_matmuls = choose_backend(torch.device("cpu"), torch.bfloat16, fast=False).function_mode()
    for step in steps:
        for name, gradient in leaves(gradients(step)).items():
            own[name].grad = gradient
        with same_matmuls or nullcontext():
            for optimizer in optimizers:
                optimizer.step()
    return weights


def under_zero(kind, name):
    """Four steps, of which the second is skipped."""
    cls, stage = BACKENDS[name]
    device, module = join().device, model()
    patches.start(verbose=False)
    config = OptimizerConfig(kind=kind, **SETTINGS, max_grad_norm=None)
    zero = DeepSpeedConfig(stage=stage, persistence_threshold=10**6)
    backend, given = cls(module, config, zero, torch.float32, device), {}
    for key, parameter in module.named_parameters():
        parameter.register_hook(lambda _, key=key: given[key])
    for step in range(4):
        given.update(gradients(step))
        backend.backward(backend.run_pass(lambda: module(torch.tensor([[1]])).logits.sum()), 1.0)
        backend.step(apply=step != 1)
    weights = {key: backend.master(key).clone() for key in given}
    backend.close()
    return weights


CASES = [
    (kind, x) for kind in ("adamw_8bit", "muon") for x in BACKENDS if (kind, x) != ("muon", "3")
]


def _all_cases():
    return [under_zero(*case) for case in CASES]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_it_takes_the_librarys_steps_and_can_skip_one(ranks):
    expected = {kind: by_the_library(kind, (0, 2, 3)) for kind in ("adamw_8bit", "muon")}
    found = _all_cases() if ranks == 1 else on_ranks(ranks, _all_cases)[0]
    for (kind, stage), weights in zip(CASES, found, strict=True):
        errors = {x: (weights[x] - w).abs().max().item() for x, w in expected[kind].items()}
        differing = {x: e for x, e in errors.items() if e > 1e-6}
        # Where a flat shard ends inside a block of 256, that tensor's later blocks are shifted.
        cut_blocks = ranks - 1 if kind == "adamw_8bit" and stage[0] in "12" else 0
        assert len(differing) <= cut_blocks, (kind, stage, differing)
        assert max(errors.values()) < SETTINGS["lr"] / 4


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "stage"), [("adamw_8bit", 3), ("muon", 1)])
def test_it_resumes_exactly_and_on_other_ranks(world, tmp_path, kind, stage):
    wide = tiny.save_model(tmp_path / "model", model())

    def job(name, stage, *more):
        common = [f"model.path={wide}", f"optimizer.kind={kind}", f"deepspeed=zero{stage}"]
        common += ["train.steps=3", "checkpoint.every=1"]
        return "sft", world.settings("sft", tmp_path / name, *common, *more)

    resume = f"resume={tmp_path / 'whole/checkpoints/step-2'}"
    on_ranks(2, train_all, [job("whole", stage), job("same", stage, resume)])
    train(*job("other", 2, resume))
    whole, same, other = (tiny.weights_of(tmp_path / x / "hf") for x in ("whole", "same", "other"))
    assert all(torch.equal(same[name], weight) for name, weight in whole.items())
    # A step moves a weight by lr or a fifth of that. Muon computes it in bf16.
    assert all((other[x] - y).square().mean().sqrt() < 1e-5 for x, y in whole.items())
    for key in ("exp_avg", "exp_avg_sq"):
        found, expected = (
            dict(Shards(tmp_path / x / "checkpoints/step-3/policy").moments(key))
            for x in ("other", "whole")
        )
        assert expected and found.keys() == expected.keys()
        assert all((found[x] - y).norm() <= 0.01 * y.norm() for x, y in expected.items())
    refusal = error_of(train, *job("adamw", 2, resume, "optimizer.kind=adamw"))
    assert f"optimizer.kind was {kind}" in refusal


@pytest.mark.parametrize("setting", ["deepspeed=zero3", "deepspeed.offload_optimizer=true"])
def test_muon_is_refused_where_it_cannot_run(world, setting):
    settings = world.settings("sft", "unused", "optimizer.kind=muon", setting)
    assert "optimizer.kind=muon" in error_of(rlhf.load_config, "sft", settings)
