"""Compiling the kernels, and running without them."""

import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

from rlhf import cpu_kernels
from rlhf.cpu_kernels import layers, library
from rlhf.cpu_kernels.matmul import matmul
from tests.support import tiny
from tests.support.policies import ROWS, wrap


@pytest.fixture
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(library, "_load", cache(library._load.__wrapped__))
    return cpu_kernels.are_usable.__wrapped__


def test_they_are_compiled_only_once(as_in_a_new_process, monkeypatch, notes):
    monkeypatch.setenv("PATH", "")
    assert as_in_a_new_process() and not notes


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-cc", "no-such-cc"), ("cc --no-such-flag", "--no-such-flag")]
)
def test_a_failed_build_gets_one_note_and_leaves_no_file(
    compiler, cause, as_in_a_new_process, monkeypatch, tmp_path, notes
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("RLHF_CACHE", str(tmp_path))
    assert not as_in_a_new_process()
    (note,) = notes
    assert "slower" in note and "C compiler" in note and cause in note
    assert not list(tmp_path.iterdir())


def test_a_flag_that_the_compiler_lacks_is_left_out(as_in_a_new_process, monkeypatch, notes):
    wider = library._WIDER_INSTRUCTIONS | {"avx2": "-mno-such-instructions"}
    monkeypatch.setattr(library, "_WIDER_INSTRUCTIONS", wider)
    assert as_in_a_new_process() and not notes


@pytest.mark.slow
def test_a_damaged_file_is_compiled_again(as_in_a_new_process, monkeypatch, tmp_path, notes):
    for path in library.cache_folder().glob("kernels-*.so"):
        (tmp_path / path.name).touch()
    monkeypatch.setenv("RLHF_CACHE", str(tmp_path))
    assert any(tmp_path.iterdir()) and as_in_a_new_process() and not notes


def test_torchs_default_device_does_not_reach_them(as_in_a_new_process):
    x = torch.ones(1, 1, 2, 2, requires_grad=True)
    with torch.device("meta"):
        out = layers.rms_norm(layers.rotate(x, x[0], x[0], x.dtype), x[0, 0, 0], 0.1)
        out.sum().backward()
        assert matmul(x[0, 0], x[0, 0]).sum() == 8 and x.grad.is_cpu and as_in_a_new_process()


@pytest.mark.slow
def test_a_miscompiled_kernel_is_not_used(as_in_a_new_process, monkeypatch, tmp_path, notes):
    source = shutil.copytree(Path(library.__file__).parent, tmp_path / "source")
    layers = source / "layers.c"
    layers.write_text(layers.read_text().replace("+ epsilon", "+ 1.01f * epsilon"))
    monkeypatch.setattr(library, "__file__", str(source / "library.py"))
    assert not as_in_a_new_process()
    assert len(notes) == 1 and "they get the RMS norm wrong" in notes[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_uses_them_unless_fast_paths_are_off(dtype):
    def kernels_used(**options):
        policy, calls = wrap(tiny.make_model(), dtype=dtype, **options), []
        with library.listening(calls.append):
            policy.logprobs(ROWS).sum().backward()
        return {call.func.__name__ for call in calls}

    assert not kernels_used(fast_paths=False)
    for_sampling = {"decode", "draw"}
    assert kernels_used() | {"matmul"} == library._ARGUMENTS.keys() - for_sampling
