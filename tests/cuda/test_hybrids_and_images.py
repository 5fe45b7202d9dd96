"""Hybrids, attention sinks and images on the virtual device."""

import pytest
import torch

from tests.cuda.observing import observe
from tests.support import tiny
from tests.support.cuda import on_virtual_gpus
from tests.support.ranks import train_all

pytestmark = pytest.mark.slow


def test_without_fla_a_hybrid_says_so_and_keeps_the_other_fast_paths(world, tmp_path):
    """The GPU suite's part `models` runs them with it."""
    more = ["precision=bf16", "numerics.fp32_attention=false", "train.steps=1"]
    job = "grpo", world.settings("grpo", tmp_path, *more, family="qwen3_5_text")
    seen = observe(1, train_all, [job])
    assert ["pip install fla-core" in note for note in seen.fallbacks] == [True]
    assert seen.counters.flash_calls and seen.counters.triton_calls["_recur"]
    assert seen.counters.replays > seen.counters.captures


def test_two_sharded_ranks_give_the_cpus_result_though_one_has_no_image(gallery, tmp_path):
    def jobs(name, *more):
        trained = ["model.train_vision=true", "train.steps=2", *more]
        return [
            gallery.settings("sft", tmp_path / name / "sft", *trained, family="qwen3_vl"),
            gallery.settings(
                "ppo", tmp_path / name / "ppo", "train.steps=1", *more, family="qwen3_5"
            ),
        ]

    on_virtual_gpus(2, train_all, jobs("gpu", *tiny.ALL_SHARDED))
    train_all(jobs("cpu"))
    for name in ("sft", "ppo"):
        found, expected = (tiny.weights_of(tmp_path / x / name / "hf") for x in ("gpu", "cpu"))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
