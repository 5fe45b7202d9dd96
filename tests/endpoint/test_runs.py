"""Whole runs with an agent: what they log, and that kills and ranks change nothing."""

import html
import json
import os
import signal

import pytest
import torch

import rlhf
from rlhf.cli import main
from tests.support import agents, endpoint, tiny
from tests.support.endpoint import BY_ROW, Talk
from tests.support.kills import assert_same_run, logged_steps
from tests.support.ranks import Job, on_ranks, train, train_all

SCRIPT = "<script>alert(1)</script>"


def sort_calls(*runs):
    """Calls that ran at once are logged in the order of their arrival."""
    for log in (run / "samples.jsonl" for run in runs):
        lines = tiny.read_rows(log)
        tiny.write_rows(log, [x | {"calls": sorted(x["calls"], key=str)} for x in lines])


def calls_in(run):
    return [sorted(x["calls"], key=str) for x in tiny.read_rows(run / "samples.jsonl")]


def test_a_run_shows_its_calls_and_adds_up_its_rewards(model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")  # no call here uses it
    monkeypatch.setenv("no_proxy", "localhost")
    monkeypatch.setenv("NO_PROXY", "localhost")
    talks, scored = {}, []

    def agent(base_url, api_key, model, prompt, number, seed):
        assert model == "policy" and isinstance(seed, int)
        assert os.environ["no_proxy"].split(",") == ["localhost", "127.0.0.1"]
        talk = talks[number] = Talk(base_url, api_key)
        talk.go_on(talk.ask(prompt), SCRIPT)
        talk.ask("A summary.")
        return None if number == 0 else number

    def reward(responses, number):
        scored.extend(zip(number, responses, strict=True))
        return [10.0] * len(responses)

    def cost(number):
        return [1.0 + x for x in number]

    more = ["train.steps=1", "ppo.lam=1", "kl.coef=0", "numerics.exact=false"]
    config = rlhf.load_config("ppo_lag", endpoint.settings("ppo_lag", model, tmp_path, *more))
    data = {"train_data": agents.rows(4), "eval_data": agents.rows(6)[4:]}
    trainer = rlhf.PPOLagTrainer(config, reward=reward, cost=cost, agent=agent, **data)
    metrics = trainer.fit().metrics

    assert (metrics["reward/mean"], metrics["eval/reward"]) == (11.5, 14.5)
    assert (metrics["env/turns"], metrics["env/branches"]) == (3, 2)
    # Each branch ends with its episode's reward and cost, so no return is 0.
    returns = [metrics[f"{x}returns/{y}"] for x in ("", "cost_") for y in ("min", "max")]
    assert returns == pytest.approx([10, 13, 1, 4], abs=1e-4)
    for line in tiny.read_rows(tmp_path / "samples.jsonl"):
        calls = talks[line["row"]].calls
        assert [x["parent"] for x in line["calls"]] == [None, 0, None]
        assert (line["row"], line["response"]) in scored
        assert line["response"] == tokenizer.decode(calls[-1].written, skip_special_tokens=True)
        for found, call in zip(line["calls"], calls, strict=True):
            assert found["messages"] == call.messages[-1:]
            assert (found["reply"]["content"] or "") == (call.reply["content"] or "")
            assert found["finish_reason"] == call.finish_reason
            assert found["prompt_tokens"] == len(call.prompt)
            assert found["completion_tokens"] == len(call.written)
    page = (tmp_path / "report.html").read_text()
    assert html.escape(SCRIPT) in page and "<script>alert" not in page


def test_a_loop_of_your_own(model, data, tmp_path, seen):
    more = [f"data.train={data}", BY_ROW, "ppo.minibatches=2", "numerics.exact=false"]
    config = rlhf.load_config("grpo", endpoint.settings("grpo", model, tmp_path, *more))
    with rlhf.GRPOTrainer(config).drive() as run:
        rollout = run.rollout()
        scores = run.score(rollout)
        assert sorted(scores) == sorted(talk.reward for talk in seen)
        written = [sorted(x for call in talk.calls for x in call.written) for talk in seen]
        assert sorted(map(sorted, rollout.response_ids)) == sorted(written)
        assert run.update(rollout, [None, *scores[1:]])["grad_norm"] > 0

        rollout = run.rollout([{"prompt": "Mine.", "number": 0, "shape": "retried"}])
        by_token = [[index / 4] * len(ids) for index, ids in enumerate(rollout.response_ids)]
        metrics = run.update(rollout, by_token)
        assert metrics["reward/mean"] == pytest.approx(sum(map(sum, by_token)) / 3)


def test_eval_generate_and_data(model, data, tmp_path, capsys, seen):
    shared = ["--data", str(data), BY_ROW, "rollout.max_new_tokens=600", "numerics.exact=false"]
    main(["eval", str(model), str(model), "--json", "--out", f"{tmp_path}/eval.jsonl", *shared])
    first, second = json.loads(capsys.readouterr().out)["models"]
    assert first["turns"] == second["turns"] == sum(len(x.calls) for x in seen) / len(seen)
    assert second["kl"] == 0
    (rewards,) = second["rewards"].values()
    assert rewards["ties"] == 4 and rewards["mean"]["value"] == sum(x.reward for x in seen) / len(
        seen
    )

    main(["generate", str(model), "--out", f"{tmp_path}/rows.jsonl", *shared])
    capsys.readouterr()
    assert not main(["data", "sft", f"model.path={model}", f"data.train={tmp_path}/rows.jsonl"])
    assert "4 rows read" in capsys.readouterr().out

    assert not main(["data", "grpo", f"model.path={model}", f"data.train={data}", BY_ROW])
    assert "Question 1?" in capsys.readouterr().out


def train_until_killed(trainer, settings, run):
    """The process dies in an episode of its second step."""
    go_on = Talk.go_on

    def deadly(*args, **more):
        if logged_steps(run) >= 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return go_on(*args, **more)

    Talk.go_on = deadly
    train(trainer, settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "mode"),
    [("ppo", "precision=bf16"), ("grpo", "rollout.ahead=1"), ("grpo", "rollout.partial=2")],
)
def test_a_killed_run_resumes_bit_for_bit(model, tmp_path, trainer, mode):
    is_partial = "partial" in mode  # there, timing decides for calls that run at once
    shapes = ["once", "retried", "summarized", "once" if is_partial else "parallel"]
    more = [f"data.train={endpoint.write_rows(tmp_path / 'rows.jsonl', shapes)}", BY_ROW, mode]
    more += ["train.steps=3", "train.batch_size=2", "checkpoint.every=1"]
    more += ["grpo.samples=2"] * (trainer == "grpo")
    whole, killed = (endpoint.settings(trainer, model, tmp_path / x, *more) for x in "ab")
    job = Job(1, train_until_killed, trainer, killed, tmp_path / "b")
    train(trainer, whole)
    assert job.wait() == [-signal.SIGKILL], job.output()
    assert list(tmp_path.glob("b/checkpoints/step-*"))
    train(trainer, [*killed, "resume=auto"])
    sort_calls(tmp_path / "a", tmp_path / "b")
    assert_same_run(tmp_path / "b", tmp_path / "a")
    if "rollout." in mode:
        assert any(x["rollout/lag"] > 0 for x in tiny.metrics_of(tmp_path / "b")[1:])


def failing_at_first(base_url, api_key, prompt, number, shape):
    assert number > 0
    return endpoint.by_row(base_url, api_key, prompt, number, shape)


@pytest.mark.slow
def test_two_sharded_ranks_with_uneven_calls_give_the_result_of_one(model, tmp_path):
    # The first rank's agents raise or call once. The second's call five or six times.
    data = endpoint.write_rows(tmp_path / "rows.jsonl", ["once", "once", "retried", "parallel"])
    more = [f"data.train={data}", "data.shuffle=false", f"env.agent={__name__}:failing_at_first"]
    more += ["optimizer.eps=1e-3", "grpo.samples=2", "train.steps=1", "env.max_turn_tokens=2"]

    def settings(name, *own):
        return endpoint.settings("grpo", model, tmp_path / name, *more, *own)

    train("grpo", settings("one"))
    runs = [settings(x, *tiny.ALL_SHARDED, way) for x, way in tiny.SHARDED_ROLLOUTS.items()]
    on_ranks(2, train_all, [("grpo", run) for run in runs])
    (metrics,) = tiny.metrics_of(tmp_path / "one")
    assert metrics["env/end/error"] == 0.25 and metrics["grad_norm"] > 0.01
    for name in tiny.SHARDED_ROLLOUTS:
        assert calls_in(tmp_path / name) == calls_in(tmp_path / "one")
        weights = [tiny.weights_of(tmp_path / x / "hf") for x in (name, "one")]
        torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
