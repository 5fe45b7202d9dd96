"""Faults that no CPU would notice, planted in a real PPO job. Each must fail the job's test."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_hook

from tests.cuda.observing import observe, on_tuned_path
from tests.support.cuda import kernels
from tests.support.ranks import train

pytestmark = pytest.mark.slow


def add_a_cpu_tensor(x):
    return x + torch.zeros(x.shape[-1], dtype=x.dtype)


def read_with_numpy(x):
    x.detach().float().numpy()


def reduce_a_cpu_tensor(x):
    dist.all_reduce(torch.zeros(1))


def wait_for_a_value(x):
    assert x.isfinite().all()


def wait_only_in_a_capture(x):
    if torch.cuda.is_current_stream_capturing():
        x.sum().item()


def differ_in_a_capture(x):
    """As when a graph keeps a Python value that has changed since its capture."""
    return x * 0.5 if torch.cuda.is_current_stream_capturing() else x


def _train_with(fault, settings):
    """The fault runs after each MLP of the models."""

    def hook(module, inputs, output):
        return fault(output) if "MLP" in type(module).__name__ else None

    register_module_forward_hook(hook)
    train("ppo", settings)


@pytest.fixture
def settings(world, tmp_path):
    return world.settings("ppo", tmp_path, "precision=bf16", "deepspeed=zero0", "train.steps=1")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (add_a_cpu_tensor, "Expected all tensors to be on the same device"),
        (read_with_numpy, "can't convert cuda:0 device type tensor to numpy"),
        (reduce_a_cpu_tensor, "No backend type associated with device type cpu"),
        (wait_for_a_value, "without CUDA graphs.*called a synchronizing CUDA operation"),
        (wait_only_in_a_capture, "without CUDA graphs.*not permitted when stream is capturing"),
        (differ_in_a_capture, "without CUDA graphs.*a replay gave other results"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_planted_fault_is_caught(settings, fault, message):
    with pytest.raises(AssertionError, match=message):
        on_tuned_path(1, _train_with, fault, settings, samples=True)


def _train_with_wrong_flash(settings):
    operator = torch.ops.aten._flash_attention_forward.default
    right = kernels.KERNELS[operator]
    kernels.KERNELS[operator] = lambda q, k, v, *args, **more: right(q, k, -v, *args, **more)
    train("ppo", settings)


def test_a_wrong_flash_kernel_is_not_used(settings):
    seen = observe(1, _train_with_wrong_flash, settings)
    assert [x.split(",")[0] for x in seen.fallbacks] == ["rlhf runs without flash attention"]


def test_a_hybrid_that_runs_padded_is_told_which_kernels_it_lacks(world, tmp_path):
    more = ["train.steps=1", "precision=bf16", "model.fast_paths=false"]
    seen = observe(1, train, "grpo", world.settings("grpo", tmp_path, *more, family="qwen3_5_text"))
    assert any("pip install" in note for note in seen.fallbacks)
    assert seen.result.metrics["precision/sampler_gap"] < 0.05
