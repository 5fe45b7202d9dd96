"""peft imports bitsandbytes, which would fetch a kernel from the hub."""

import os
import sys
from unittest import mock

import pytest

from rlhf.models.tuning.lora import add_adapters
from tests.support import tiny
from tests.support.ranks import on_ranks


def _kernels_fetched_by_lora(switch):
    assert "bitsandbytes" not in sys.modules
    os.environ["USE_HUB_KERNELS"] = switch
    with mock.patch("kernels.get_kernel") as get_kernel:
        add_adapters(tiny.make_model(), ["model.layers.0.mlp.up_proj.weight"], 2, 4, seed=0)
        assert sys.modules["kernels"].get_kernel is get_kernel
    return get_kernel.call_count, sys.modules["bitsandbytes"].functional.has_avx512bf16()


@pytest.mark.slow
def test_lora_fetches_a_kernel_only_if_asked():
    [(fetched, has_kernel_for_this_cpu)] = on_ranks(1, _kernels_fetched_by_lora, "1")
    if not has_kernel_for_this_cpu:
        pytest.skip("bitsandbytes fetches a kernel only on a CPU with avx512_bf16")
    assert fetched == 1
    assert on_ranks(1, _kernels_fetched_by_lora, "")[0][0] == 0
