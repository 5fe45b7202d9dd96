import json

import pytest

from rlhf.cli import main
from rlhf.doctor.numerics import Activations, Errors, recommend
from tests.support import tiny

LAYER = "model.layers.1.mlp.down_proj"


def test_it_foresees_an_overflow(tmp_path, capsys):
    model = tiny.make_model()
    model.get_submodule(LAYER).weight.data *= 5e4
    (tmp_path / "texts.txt").write_text("w1 w2 w3 good\nw4 w5 bad\n")
    command = [
        "doctor",
        str(tiny.save_model(tmp_path, model)),
        "--texts",
        str(tmp_path / "texts.txt"),
    ]
    assert main(command) == 0
    table = capsys.readouterr().out
    assert f"fp16 will overflow, first in {LAYER}" in table and "precision=bf16" in table

    assert main([*command, "--json", "--trainer", "sft", "--gpus", "8"]) == 0
    findings = json.loads(capsys.readouterr().out)
    assert findings["activations"]["largest"] > 65504 and findings["activations"]["layer"] == LAYER
    assert findings["logprob_error"]["fp16"]["stock"] is None
    assert 0 < findings["logprob_error"]["bf16"]["fp32_residual"] < 0.05
    assert all(findings["machine"][name]["ok"] for name in ("torch", "deepspeed", "bf16", "fp16"))


@pytest.mark.parametrize(
    ("bf16", "fp16", "largest", "expected"),
    [
        (0.01, 0.001, 100, "bf16"),
        (0.3, 0.04, 100, "fp16"),
        (0.3, 0.04, 3e4, "fp32"),
        (2, 0.3, 100, "fp32"),
    ],
)
def test_the_recommendation(bf16, fp16, largest, expected):
    errors = {"bf16": Errors(9, 9, bf16), "fp16": Errors(9, 9, fp16)}
    assert recommend(errors, Activations(largest, "layer", None))[0] == expected
