"""`eval` and `generate` with an agent."""

import json

import openai
import pytest

import rlhf
from tests.support import agents, tiny

SYSTEM = {"role": "system", "content": "Be brief."}


def summarizing(base_url, api_key, model, prompt, number):
    """Ends on a new root, which for odd rows differs between episodes."""

    def ask(*messages):
        answer = client.chat.completions.create(model=model, messages=messages, max_tokens=6)
        return {"role": "assistant", "content": answer.choices[0].message.content}

    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        first = ask({"role": "user", "content": prompt})
        summary = {"role": "user", "content": f"So far: {first if number % 2 else 'nothing'}"}
        ask(SYSTEM, summary, ask(SYSTEM, summary), {"role": "user", "content": "Sure?"})
    return float(sum(map(ord, first["content"])))


AGENT = f"env.agent={__name__}:summarizing"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    rows = tiny.write_rows(folder / "rows.jsonl", agents.rows(2))
    more = ["train.steps=1", "train.batch_size=2", "deepspeed=zero0", "numerics.exact=false"]
    more += ["kl.coef=0", "env.max_turns=10", f"data.train={rows}", f"data.eval={rows}"]
    model = agents.save_agent(folder / "model", calls=[f"w{x}" for x in range(9)])
    config = rlhf.load_config("grpo", agents.settings("grpo", model, folder / "run", *more))
    rlhf.GRPOTrainer(config, agent=summarizing).fit()
    return folder / "run"


@pytest.fixture
def as_in_the_run(run):
    return [run / "hf", "--config", run / "config.yaml", AGENT, "numerics.exact=false"]


def test_a_model_that_had_an_agent_says_so(run, rlhf_says):
    for more in ([], ["--config", run / "config.yaml"]):
        message = rlhf_says("generate", run / "hf", "--prompt", "Hi", *more, code=1)
        assert "env.agent=FILE.py:summarizing" in message


def test_eval_counts_the_tokens_of_all_branches(run, as_in_the_run, rlhf_says, tmp_path):
    out = tmp_path / "out.jsonl"
    shown = rlhf_says("eval", run.parent / "model", *as_in_the_run, "--json", "--out", out)
    trained = json.loads(shown)["models"][1]
    episodes = [row["responses"][1]["calls"] for row in tiny.read_rows(out)]
    assert [[call["parent"] for call in calls] for calls in episodes] == [[None, None, 1]] * 2
    assert trained["length"] == sum(x["completion_tokens"] for xs in episodes for x in xs) / 2
    assert trained["kl"] and trained["turns"] == 3


@pytest.mark.parametrize("samples", [1, 4])
def test_generated_rows_are_trained_in_their_true_context(
    run, as_in_the_run, rlhf_says, tmp_path, samples
):
    out = tmp_path / "out.jsonl"
    rlhf_says("generate", *as_in_the_run, "--n", samples, "--out", out)
    same_root, own_roots = tiny.read_rows(out)
    # A row whose last reply is empty is dropped.
    shown = rlhf_says("data", "sft", f"model.path={run / 'hf'}", f"data.train={out}")
    assert shown.count("Be brief.") == shown.count("Sure?") > 0 and "Question" not in shown
    if samples > 1:
        assert same_root["reward"] > same_root["rejected_reward"]
        for row in (same_root, own_roots):
            assert row["prompt"] == row["calls"][1]["messages"]
            assert row["prompt"] == row["rejected_calls"][1]["messages"]
