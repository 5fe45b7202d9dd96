"""The example and the snippets of docs/environments.md run, with a tiny model."""

import re
import runpy
import sys

import pytest

import rlhf
from tests.support import agents, tiny
from tests.support.launching import ROOT

pytestmark = pytest.mark.slow


def test_the_example(tmp_path, monkeypatch):
    model = agents.save_agent(tmp_path / "model", calls=[" 1 ", " 2 ", " 3 "])
    example, run = str(ROOT / "examples/guess_number.py"), tmp_path / "run"
    settings = [f"model.path={model}", "train.steps=1", "rollout.max_new_tokens=200"]
    settings += ["train.batch_size=4", "precision=fp32"]
    monkeypatch.setattr(sys, "argv", [example, str(run), *settings])
    runpy.run_path(example, run_name="__main__")
    (metrics,) = tiny.metrics_of(run)
    assert metrics["env/turns"] > 1 and metrics["env/end/stop"] > 0


@pytest.mark.parametrize("index", [0, 1], ids=["tools", "environment"])
def test_the_snippets(tmp_path, index):
    call = '<tool_call>{"name":"multiply","arguments":{"a":2,"b":3}}</tool_call>'
    model = agents.save_agent(tmp_path / "model", calls=[call])
    data = tiny.write_rows(tmp_path / "rows.jsonl", agents.rows())
    more = [f"data.train={data}", "data.template=tools", "train.steps=1"]
    config = rlhf.load_config("grpo", agents.settings("grpo", model, tmp_path / "run", *more))
    snippets = re.findall(r"(?s)```py\n(.*?)```", (ROOT / "docs/environments.md").read_text())
    exec(snippets[index], {"rlhf": rlhf, "config": config, "correct": agents.last_turn_length})
    (metrics,) = tiny.metrics_of(tmp_path / "run")
    assert metrics["env/turns"] > 1 and metrics["env/errors"] == 0
