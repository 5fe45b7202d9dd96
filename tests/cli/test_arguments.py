"""How the commands read their arguments."""

import re
from contextlib import suppress

import pytest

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
