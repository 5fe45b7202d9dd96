"""A reader can follow a token through the model in few files."""

import sys
from pathlib import Path

import pytest
import torch

import rlhf
from rlhf.models.install.options import BodyOptions
from rlhf.models.policy import Policy
from tests.support import tiny
from tests.support.cuda import on_virtual_gpus
from tests.support.policies import ROWS


def files_of_a_pass(device, dtype):
    policy = Policy(tiny.make_model().to(device, dtype), BodyOptions(torch.device(device)))
    with torch.no_grad():
        policy.calibrate()
    files = set()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        policy.logprobs(ROWS)
    finally:
        sys.setprofile(None)
    package = Path(rlhf.__file__).parent
    return sorted(str(x.relative_to(package)) for x in files if x.is_relative_to(package))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.slow)])
def test_a_forward_pass_touches_at_most_12_files(device):
    if device == "cpu":
        files = files_of_a_pass(device, torch.float32)
    else:
        [files] = on_virtual_gpus(1, files_of_a_pass, device, torch.bfloat16)
    assert "kernels/backend.py" in files and len(files) <= 12, files
