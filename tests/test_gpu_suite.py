"""The code of `make test-gpu`, run on the virtual device."""

import json
import logging
import os
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.gpu import suite
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.inputs import Scale, Shape
from benchmarks.speed.workload import Workload
from tests.support import cuda
from tests.support.cuda import fla
from tests.support.cuda.stand_ins import STAND_INS
from tests.support.launching import ROOT, finish, start

pytestmark = pytest.mark.slow

MEMORY = 2**32
WORKLOAD = Workload("llama", 64, 1, 2, 1, 64, 256, 8, 4, 12, 3)
SHAPE, WORKLOADS = Shape(128, 2, 512), {"chat": WORKLOAD, "summarize": WORKLOAD}
TINY = Scale(SHAPE, 48, ("bf16",), 1, WORKLOADS, (SHAPE, 64))


def with_a_memory_limit(gpus, function, *args):
    """On the virtual device, a smaller card stands in for the limit of torch's allocator."""

    def limit(fraction):
        cuda.install(gpus=gpus, memory=int(fraction * MEMORY))

    torch.cuda.set_per_process_memory_fraction = limit
    fla.install()
    return function(*args)


def run(parts, folder, gpus=2, scale=TINY, time_limit=300, wrappers=()):
    def start_job(size, function, *args):
        card = {"gpus": gpus, "memory": MEMORY}
        return cuda.VirtualJob(size, with_a_memory_limit, gpus, *wrappers, function, *args, **card)

    passed = suite.run(parts, folder / "results.json", time_limit, scale, start_job)
    return passed, json.loads((folder / "results.json").read_text())["parts"]


@pytest.mark.parametrize("name", [x for x in suite.PARTS if x != "speed-summarize"])
def test_each_part_passes(tmp_path, name):
    """speed-summarize differs from speed-chat only in its sizes."""
    scale = replace(TINY, precisions=("fp16",)) if name == "main-shared-card" else TINY
    passed, results = run(suite.select([name]), tmp_path, scale=scale)
    print(json.dumps(results, indent=1))
    assert passed and results[name]["verdict"] == "passed" and results[name]["figures"]
    assert len(results["machine"]["figures"]["cards"]) == 2
    if name == "speed-chat":
        ppo = results[name]["figures"]["ppo"]
        assert ppo["estimated_phases"].keys() == ppo["phases"].keys()


def with_a_faulty_kernel(function, *args):
    """It is wrong only for more than a few rows, so the product's own checks miss it."""
    correct = STAND_INS["_logit_gradient"]

    def logit_gradient(*args, **kwargs):
        correct(*args, **kwargs)
        args[6].mul_(1.1 if len(args[6]) > 3 else 1)

    STAND_INS["_logit_gradient"] = logit_gradient
    return function(*args)


def test_a_wrong_kernel_fails_the_fast_paths(tmp_path):
    """In fp16, which the other tests of this part leave out."""
    parts, scale = suite.select(["fast-paths"]), replace(TINY, precisions=("fp16",))
    passed, results = run(parts, tmp_path, scale=scale, wrappers=[with_a_faulty_kernel])
    assert not passed and "gradient_error" in results["fast-paths"]["reason"]


def leak_and_fail():
    raise ValueError(f"cannot use {os.environ['SOME_API_KEY']}")


def fall_back():
    logging.warning("Sampling runs without CUDA graphs, which is slower: a test.")


def test_failures_are_recorded_and_the_suite_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SOME_API_KEY", "hush-hush-hush")
    parts = {
        "raises": lambda session: session.run(leak_and_fail),
        "falls-back": lambda session: session.run(fall_back),
        "has-a-typo": lambda session: session.absent,
        "main-every-card": suite.PARTS["main-every-card"],
        "is-fine": lambda session: session.figures.update(loss=float("nan")),
    }
    passed, results = run(parts, tmp_path, gpus=1)
    verdicts = [results[name]["verdict"] for name in parts]
    assert not passed and verdicts == ["failed", "failed", "failed", "skipped", "passed"]
    assert results["raises"]["output"][0][-1] == "ValueError: cannot use <SOME_API_KEY>"
    assert "fell back" in results["falls-back"]["reason"]
    assert results["is-fine"]["figures"] == {"loss": "nan"}
    assert "hush" not in json.dumps(results) + capsys.readouterr().out

    hangs = {"hangs": lambda session: session.run(time.sleep, 600)}
    assert run(hangs, tmp_path, time_limit=1)[1]["hangs"]["reason"] == "not done within 1 s"


def test_the_command_runs_one_part_in_spawned_processes(tmp_path):
    """Some hosts have a variable OUT that names a folder, and make passes it on."""
    command = ["make", "test-gpu", "PART=main-every", f"PYTHON={sys.executable}"]
    output = finish(start(*command, cwd=ROOT, OUT=str(tmp_path), **cuda.environment(gpus=1)))
    results = json.loads((tmp_path / "test-gpu.json").read_text())
    assert "1 passed, 0 failed, 1 skipped" in output
    assert results["versions"]["torch"] == torch.__version__
    assert results["parts"]["machine"]["figures"]["cards"][0].startswith("Virtual GPU")


def test_out_may_name_the_result_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu", "resume", "--out", str(tmp_path / "results.json")])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with mock.patch.object(suite, "run") as run_parts:
        assert main() == 0
    assert run_parts.call_args.args[1] == tmp_path / "results.json"


def test_without_a_gpu_it_says_so():
    command = ["make", "test-gpu", f"PYTHON={sys.executable}"]
    assert "No GPU" in finish(start(*command, cwd=ROOT, CUDA_VISIBLE_DEVICES=""), code=2)
