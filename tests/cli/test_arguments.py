"""How the commands read their arguments."""

import re
from contextlib import suppress

import pytest
from torch.distributed.run import get_args_parser

import rlhf
from rlhf.cli import doctor, main
from rlhf.cli.inference_common import make_config
from rlhf.errors import RLHFError


@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_a_rewards_setting_needs_a_reward(plus):
    with pytest.raises(RLHFError, match=r"^reward\.weight has no effect without a reward"):
        make_config([], [f"{plus}reward.weight=2"], [])


def test_the_doctor_offers_a_method_that_a_user_added(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.yaml").touch()
    monkeypatch.setattr("rlhf.config.methods.CONF_DIR", tmp_path)
    with suppress(SystemExit):
        doctor.main(["--trainer", "mine", "--help"])
    assert ",mine}" in capsys.readouterr().out


def test_the_version_is_the_changelogs_newest(capsys, request):
    newest = re.search(r"(?m)^## (\S+)", (request.config.rootpath / "CHANGELOG.md").read_text())[1]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"rlhf {newest}\n" and rlhf.__version__ == newest


@pytest.mark.parametrize("command", ["eval", "generate", "score"])
def test_every_option_has_a_spelling_that_torchrun_passes_on(command, capsys):
    with suppress(SystemExit):
        main([command, "--help"])
    options = re.findall(r"(?m)^  (--[\w-]+)", capsys.readouterr().out)
    assert "--out" in options
    for option in options:  # torchrun exits at one that is short for several of its own
        get_args_parser().parse_args(["-m", "rlhf", command, "MODEL", option, "4"])


@pytest.mark.parametrize("name", ["x.csv", "x.TSV", "x.parquet", "x.xlsx", "x.jsonl.gz", "x.txt"])
def test_jsonl_is_not_written_under_another_formats_name(name, tmp_path, capsys):
    assert main(["generate", "model", "--prompt", "Hi", "--out", str(tmp_path / name)]) == 1
    assert f"Name it {tmp_path}/x.jsonl" in capsys.readouterr().err


def test_free_form_values_are_read_as_in_other_settings():
    typed = {"False": False, "TRUE": True, "Null": None, ".5": 0.5, "1E+3": 1000.0}
    typed |= {"'False'": "False", "007": "007", "falsely": "falsely"}
    settings = [f"reward.args.a{index}={text}" for index, text in enumerate(typed)]
    settings += ["reward.fn=a.py:f", "data.template_args.thinks=False", "data.eval=NULL"]
    config = rlhf.load_config("grpo", settings)
    assert list(map(repr, config.reward.args.values())) == list(map(repr, typed.values()))
    assert config.data.template_args["thinks"] is False and config.data.eval is None
