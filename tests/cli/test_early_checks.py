"""What the commands do before they import torch."""

import json
import subprocess
import sys

import pytest
import yaml

from rlhf.cli import main

PROGRAM = """
import contextlib, io, json, sys
from rlhf.cli import main

errors = []
for command in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        assert main(command.split()) == 1, command
    errors.append(stream.getvalue())
    heavy = {"torch", "transformers", "datasets", "deepspeed", "scipy", "wandb"} & set(sys.modules)
    assert not heavy, (command, heavy)
print(json.dumps(errors))
"""
SFT = "train sft model.path=org/model data.train=rows.jsonl"
GRPO = "train grpo model.path=org/model data.train=rows.jsonl"
MISTAKES = {
    f"{SFT} data.train=absent.jsonl": "data.train=absent.jsonl: no such file",
    f"{SFT} data.eval=absent/*.csv": "holds no data files",
    f"{SFT} model.path=./absent": "model.path=./absent: no such folder",
    f"{SFT} output_dir=taken": "config.yaml would be overwritten",
    f"{SFT} output_dir=sweep/1": "already holds a run",
    f"{SFT} output_dir=rows.jsonl": "is a file",
    f"{SFT} resume=absent": "resume=absent: no such folder",
    f"{SFT} --multirun seed=0,1 output_dir=sweep": "sweep/1 already holds a run",
    f"{GRPO} reward.fn=absent.py:check": "no such file",
    f"{GRPO} reward.fn=mine.py": "write path/to/file.py:name",
    "eval org/model --data absent.jsonl": "--data=absent.jsonl: no such file",
    "eval org/model ./absent --data rows.jsonl": "MODEL=./absent: no such folder",
    "generate org/model --prompt hi --reward absent.py:check": "no such file",
    "score mine.py:check --data absent.jsonl": "no such file",
    "score mine.py:check --data rows.jsonl --out rows.jsonl": "exists",
    "export absent out": "absent does not exist",
    "export sweep/1 taken": "is not empty",
    "doctor ./absent": "no such folder",
}


@pytest.mark.slow
def test_mistakes_that_need_no_model_are_reported_without_torch(tmp_path, request):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "response": "b"}\n')
    (tmp_path / "mine.py").write_text("import torch\ndef check(responses): ...\n")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/config.yaml").write_text("mine: 1\n")
    (tmp_path / "sweep/1/checkpoints/step-1").mkdir(parents=True)
    (tmp_path / "sweep/1/checkpoints/step-1/manifest.json").write_text("{}")
    program = f"import sys; sys.path.insert(0, {str(request.config.rootpath)!r}){PROGRAM}"
    done = subprocess.run(
        [sys.executable, "-c", program, *MISTAKES], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for expected, found in zip(MISTAKES.values(), json.loads(done.stdout), strict=True):
        assert expected in found


def test_config_files_are_merged_in_order(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("seed: 1\noptimizer: {lr: 0.5, eps: 0.25}\n")
    (tmp_path / "b.yaml").write_text("seed: 2\noptimizer: {lr: 0.75}\n")
    files = [f"--config={tmp_path / name}" for name in ("a.yaml", "b.yaml")]
    assert main(["train", "sft", *files, "seed=3", "--print-config"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["seed"], config["optimizer"]["lr"], config["optimizer"]["eps"]) == (
        3,
        0.75,
        0.25,
    )


def test_a_second_data_file_is_not_dropped_silently(capsys):
    with pytest.raises(SystemExit):
        main(["eval", "org/model", "--data", "a.jsonl", "--data", "b.jsonl"])
    assert "--data can be given only once" in capsys.readouterr().err
