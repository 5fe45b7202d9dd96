"""What each release has stored resumes here. Never make the files in releases/ again.

Each folder there is a run of four steps under ZeRO-3, with LoRA on a tiny Mixtral, made by the
release that it is named after. The checkpoint of step 4 and the exports are deleted, and
expected.safetensors is the adapter that the release ended with. 91643e1 ran SFT, and adapted no
experts. 0d0596d ran PPO with `rollout.ahead`, so its checkpoint also holds a rollout.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlhf.cli import main
from rlhf.tracking.ownership import FolderRecord
from tests.support import tiny

STORED = ["--config", "run/checkpoints/step-2/config.yaml", "resume=auto"]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    releases = Path(__file__).parent / "releases"
    return lambda name: monkeypatch.chdir(shutil.copytree(releases / name, tmp_path / name))


def assert_ends_as_the_release_did():
    found, expected = tiny.weights_of("run/adapter"), load_file("expected.safetensors")
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("release", "trainer"), [("91643e1", "sft"), ("0d0596d", "ppo")])
def test_a_releases_run_resumes_to_the_same_weights(enter, release, trainer, notes):
    enter(release)
    logged = tiny.metrics_of("run")
    run_id = json.loads(Path("run/checkpoints/step-2/state.json").read_text())["run"]["id"]
    assert main(["train", trainer, *STORED]) == 0
    assert "Resuming from run/checkpoints/step-2." in notes
    assert_ends_as_the_release_did()
    assert any("experts" in x for x in tiny.weights_of("run/adapter")) == (release != "91643e1")
    for found, expected in zip(tiny.metrics_of("run"), logged, strict=True):
        for name in expected.keys() & {"step", "loss", "kl", "kl_coef", "reward/mean"}:
            assert found[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name
    assert FolderRecord(Path("run")).run_id == run_id
    assert main(["export", "run/checkpoints/step-2", "exported", "--base", "model"]) == 0


def test_an_upgraded_run_resumes_again_from_its_new_checkpoint(enter, notes):
    enter("91643e1")
    assert main(["train", "sft", *STORED, "train.max_minutes=1e-6"]) == 0
    assert main(["train", "sft", *STORED]) == 0
    assert "Resuming from run/checkpoints/step-3." in notes
    assert_ends_as_the_release_did()
