import copy

import pytest

import rlhf
from rlhf.cli import main
from rlhf.config.completeness import check_inputs, function_names
from rlhf.config.load import to_yaml

OWN = ["model.path=m", "train.steps=1"]
AGENT = "env.agent=a.py:solve"


@pytest.mark.parametrize(
    ("settings", "passed", "message"),
    [
        (f"{AGENT} env.tools=[a.py:f]", "", "Can't combine env.tools and env.agent"),
        (AGENT, "environment", "Can't combine env.agent and the argument environment"),
        ("", "agent tools", "Can't combine the argument tools and the argument agent"),
        (AGENT, "agent", "Keep one"),
        ("env.threads=0", "agent", "env.threads=0 can't run an agent"),
        (f"{AGENT} env.threads=2 rollout.partial=1", "", "env.threads or rollout.partial"),
        (f"{AGENT} env.ground_truth=x", "", "env.ground_truth has no effect with an agent"),
        ("env.max_result_tokens=5", "agent", "env.max_result_tokens has no effect with an agent"),
        ("from_python={agent:[solve]} env.max_turns=100", "", "had agent=solve from Python"),
    ],
)
def test_what_an_agent_cannot_go_with_is_refused(settings, passed, message):
    config = rlhf.load_config("grpo", [*OWN, *settings.split()])
    with pytest.raises(rlhf.RLHFError, match=message):
        check_inputs(config, dict.fromkeys(passed.split(), print))


def test_a_missing_file_is_reported_before_any_model_is_loaded(capsys):
    assert main(["train", "grpo", *OWN, AGENT]) == 1
    assert f"{AGENT}: no such file" in capsys.readouterr().err


@pytest.mark.parametrize(("typed", "calls"), [([], 100), (["env.max_turns=10"], 10)])
def test_an_agent_has_100_calls_unless_the_user_says_otherwise(typed, calls, tmp_path):
    assert rlhf.load_config("grpo", [*OWN, AGENT, *typed]).env.max_turns == calls
    config = rlhf.load_config("grpo", [*OWN, *typed])
    of_trainer = copy.copy(config)
    of_trainer.from_python = function_names({"agent": print})
    assert (of_trainer.env.max_turns, config.env.max_turns) == (calls, 10)
    config.env.agent = "b.py:solve"
    assert config.env.max_turns == calls
    for stored in (config, of_trainer):
        (tmp_path / "config.yaml").write_text(to_yaml(stored))
        again = rlhf.load_config("grpo", [AGENT], file=tmp_path / "config.yaml")
        assert again.env.max_turns == calls
