"""The device and the communication backend that a job gets, and what it says about them."""

import os
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch

import rlhf
from rlhf.engine import devices
from rlhf.engine.ranks import join
from rlhf.job import Job
from tests.cuda.observing import observe
from tests.support.cuda import on_virtual_gpus
from tests.support.ranks import error_of, on_ranks

pytestmark = pytest.mark.slow


def describe_a_job():
    with ExitStack() as cleanup:
        return Job(rlhf.load_config("sft", []), cleanup).ranks.describe()


def seeing_only(cards, function, *args):
    os.environ["CUDA_VISIBLE_DEVICES"] = cards[int(os.environ["RANK"])]
    return function(*args)


def test_ranks_on_cpus_say_so():
    assert on_ranks(2, seeing_only, ["", ""], describe_a_job)[0] == "2 ranks on the CPU, over gloo"


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        (["0"], "1 rank on Virtual GPU, over NCCL"),
        (["0,1", "0,1"], "2 ranks on Virtual GPU, over NCCL"),
        (["0", "1"], "2 ranks on Virtual GPU, over NCCL"),
        (["1", "1"], "2 ranks on Virtual GPU, over gloo"),
        (["0,1", "1,0"], "2 ranks on Virtual GPU, over gloo"),
    ],
)
def test_only_ranks_that_share_a_card_use_gloo_and_they_warn(cards, expected):
    seen = observe(len(cards), seeing_only, cards, describe_a_job)
    assert seen.result == expected and expected.lower().endswith(seen.counters.groups[0].backend)
    assert ["over gloo" in x for x in seen.notes] == [True] * expected.endswith("gloo")


def test_a_rank_without_a_gpu_among_ranks_with_one_ends_the_job():
    first, second = on_virtual_gpus(2, seeing_only, ["0", ""], error_of, join)
    assert first == second and first.startswith("Rank 1 has no usable GPU, though rank 0 has")


def with_a_broken_driver(machine, cuda_version, variables):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(variables)
    devices._PCI_DEVICES, devices._DEVICE_FILES = machine / "pci", machine / "dev"
    torch.version.cuda = cuda_version
    too_old = "The NVIDIA driver on your system is too old (found version 12040). Please update it."
    torch.cuda.init = mock.Mock(side_effect=RuntimeError(too_old))
    return describe_a_job()


CARD = {"pci/0/vendor": "0x10de\n", "pci/0/class": "0x030200\n"}


@pytest.mark.parametrize(
    ("files", "cuda_version", "variables", "reason"),
    [
        (CARD, "13.0", {}, "driver on your system is too old (found version 12040). docs/gpu.md"),
        ({"dev/nvidia3": ""}, None, {}, "was built without CUDA"),
        (CARD, "13.0", {"CUDA_VISIBLE_DEVICES": "-1"}, None),
        (CARD | {"pci/0/vendor": "0x8086\n"}, "13.0", {}, None),
        (CARD | {"pci/0/class": "0x060400\n"}, "13.0", {}, None),
    ],
    ids=["old driver", "CPU build", "hidden", "another maker's card", "a PCI bridge"],
)
def test_a_gpu_that_torch_cannot_use_is_reported(tmp_path, files, cuda_version, variables, reason):
    for name, text in files.items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(text)
    seen = observe(1, with_a_broken_driver, tmp_path, cuda_version, variables, gpus=0)
    assert seen.result == "1 rank on the CPU, over gloo"
    assert [reason in x and "runs on the CPU" in x for x in seen.notes] == [True] * bool(reason)


def allocator_settings(variables, kernel):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        os.environ[name] = variables.get(name, "")
    real = torch._C._accelerator_setAllocatorSettings  # it refuses a setting that torch lacks
    with (
        mock.patch("platform.release", return_value=kernel),
        mock.patch.object(torch._C, real.__name__, side_effect=real) as configure,
    ):
        join()
    return [call.args[0] for call in configure.call_args_list]


@pytest.mark.parametrize(
    ("variables", "kernel", "expected"),
    [
        ({}, "6.8.0-generic", ["expandable_segments:True"]),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, "6.8.0-generic", []),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128"}, "6.8.0-generic", []),
        ({}, "6.6.87.2-microsoft-standard-WSL2", []),
    ],
)
def test_segments_expand_unless_the_user_has_configured_the_allocator(variables, kernel, expected):
    assert on_virtual_gpus(1, allocator_settings, variables, kernel) == [expected]
