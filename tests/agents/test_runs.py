"""Whole runs with tools and environments: what they log, and that timing and ranks don't matter."""

import html
import json
import re
import shutil

import pytest
import torch

import rlhf
from rlhf.cli import main
from tests.cuda.observing import on_tuned_path
from tests.support import agents, tiny
from tests.support.kills import assert_same_run, logged_steps, wait_for
from tests.support.ranks import Job, on_ranks, train, train_all

HERE = "tests.support.agents"
TOOL = [f"env.tools=[{HERE}:add]", "data.template=tools"]
COUNTING, JITTERY = f"env.factory={HERE}:Counting", f"env.factory={HERE}:Jittery"


def conversations(run):
    return [line["messages"] for line in tiny.read_rows(run / "samples.jsonl")]


@pytest.mark.slow
def test_a_run_shows_its_conversations(agent, tmp_path):
    class Marked(agents.Counting):
        def step(self, text):
            return "<script>alert(1)</script>", *super().step(text)[1:]

    completions = []

    def cost(**kwargs):
        kwargs["log_extra"]("number", kwargs["number"])
        completions.extend(kwargs["completions"])
        return [float(x.turns_left) for x in kwargs["environments"]]

    config = rlhf.load_config("ppo_lag", agents.settings("ppo_lag", agent, tmp_path))
    data = {"train_data": agents.rows(), "eval_data": agents.rows(6)}
    trainer = rlhf.PPOLagTrainer(config, cost=cost, tools=[agents.add], environment=Marked, **data)
    metrics = trainer.fit().metrics

    last = tiny.read_rows(tmp_path / "samples.jsonl")[-4:]
    turns = [[x for x in line["messages"] if x["role"] == "assistant"] for line in last]
    assert metrics["env/turns"] == sum(map(len, turns)) / 4
    assert metrics["env/calls"] == sum(len(x.get("tool_calls", ())) for y in turns for x in y) / 4
    assert metrics["env/end/stop"] == sum(line["end_reason"] == "stop" for line in last) / 4
    assert metrics["reward/mean"] == pytest.approx(metrics["reward/environment"])
    assert metrics["eval/env/turns"] > 1
    assert all("You have" in line["messages"][0]["content"] for line in last)
    assert all(x[0]["role"] == x[-1]["role"] == "assistant" for x in completions)
    page = (tmp_path / "report.html").read_text()
    assert html.escape("<script>alert(1)</script>") in page and "<script>alert" not in page
    assert "add({&#34;a&#34;: " in page


def test_a_loop_of_your_own_needs_no_data(agent, tmp_path):
    class Seeded(agents.Counting):
        def reset(self, seed):
            return f"Task {seed}. {super().reset(seed)}"

    config = rlhf.load_config("grpo", agents.settings("grpo", agent, tmp_path))
    tasks = []
    with rlhf.GRPOTrainer(config, environment=Seeded).drive() as driver:
        while not driver.done:
            rollout = driver.rollout()
            tasks += zip(rollout.groups, (x[0]["content"] for x in rollout.messages), strict=True)
            said = [[x["content"] for x in y if x["role"] == "assistant"] for y in rollout.messages]
            assert driver.score(rollout) == ["".join(texts).count("a") / 4 for texts in said]
            driver.update(rollout)
    # A group shares its task, and no other group has it.
    assert len(set(tasks)) == len({task for _, task in tasks}) == 8


@pytest.mark.slow
def test_eval_and_generate_play_episodes_and_their_rows_can_be_trained_on(
    agent, data, tmp_path, capsys
):
    shared = ["--data", str(data), *TOOL, COUNTING, "rollout.max_new_tokens=900", "env.max_turns=3"]
    main(["eval", str(agent), str(agent), "--json", "--out", f"{tmp_path}/eval.jsonl", *shared])
    first, second = json.loads(capsys.readouterr().out)["models"]
    assert first["turns"] == second["turns"] > 1 and second["kl"] == 0
    assert second["rewards"]["environment"]["ties"] == 8
    assert all(x["responses"][0]["messages"] for x in tiny.read_rows(tmp_path / "eval.jsonl"))

    for name, trainer, count in (("single", "sft", "1"), ("pairs", "dpo", "4")):
        rows = tmp_path / f"{name}.jsonl"
        main(["generate", str(agent), "--n", count, "--out", str(rows), *shared])
        capsys.readouterr()
        settings = [f"model.path={agent}", f"data.train={rows}", "data.template=tools"]
        main(["data", trainer, "--rows", "8", *settings])
        shown = capsys.readouterr().out
        assert "8 rows read" in shown and "Tool: 3" in shown and "Tools:" in shown
        assert "⟦Tool: " not in shown and "<tool_call>" in shown


class Maze:
    closed = 0

    def reset(self, seed):
        return f"Maze {seed}."

    def look(self) -> str:
        """Look around."""

    def close(self):
        Maze.closed += 1


class Fragile(agents.Counting):
    def reset(self, number):
        assert number != 1
        return super().reset(number)


def test_rlhf_data_shows_what_an_environment_adds(agent, data, capsys):
    command = ["data", "grpo", f"model.path={agent}"]
    main([*command, f"data.train={data}", COUNTING])
    assert "Question 1?You have 2 turns." in capsys.readouterr().out

    main([*command, "train.steps=1", f"env.factory={__name__}:Maze"])
    shown = capsys.readouterr().out
    assert len(set(re.findall(r"Maze \d+", shown))) == shown.count("Look around.") == 3
    assert Maze.closed == 3

    assert main([*command, f"data.train={data}", f"env.factory={__name__}:Fragile"]) != 0
    assert "line 2:\nFragile.reset raised" in capsys.readouterr().err


def test_eval_says_how_many_episodes_it_left_out(agent, data, notes):
    main(["eval", str(agent), "--data", str(data), f"env.factory={__name__}:Fragile"])
    assert "leave out 1 of 8 episodes" in "".join(notes)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["ppo", "grpo"])
def test_the_order_in_which_calls_finish_changes_no_bit(agent, data, tmp_path, trainer):
    more = [f"data.train={data}", *TOOL, "precision=bf16", "kl.coef=0.1"]
    train(
        trainer, agents.settings(trainer, agent, tmp_path / "a", *more, COUNTING, "env.threads=0")
    )
    train(trainer, agents.settings(trainer, agent, tmp_path / "b", *more, JITTERY))
    assert_same_run(tmp_path / "b", tmp_path / "a")


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(agent, data, tmp_path):
    more = [f"data.train={data}", *TOOL, JITTERY, "train.steps=5", "checkpoint.every=1"]
    whole, killed = (agents.settings("ppo", agent, tmp_path / x, *more) for x in "ab")
    job = Job(1, train, "ppo", killed)
    wait_for(lambda: logged_steps(tmp_path / "b") >= 3, job)
    job.kill()
    assert not (tmp_path / "b/hf").exists()
    on_ranks(1, train_all, [("ppo", [*killed, "resume=auto"]), ("ppo", whole)])
    assert_same_run(tmp_path / "b", tmp_path / "a")


def turns_left(environments):
    return [float(environment.turns_left) for environment in environments]


@pytest.mark.slow
def test_two_sharded_ranks_with_uneven_turns_give_the_result_of_one(agent, tmp_path):
    # The first rank's episodes have one turn for the environment, and the second's three.
    rows = [{"prompt": f"Question {i}?", "number": number} for i, number in enumerate([0, 0, 2, 2])]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    more = [f"data.train={data}", "data.shuffle=false", *TOOL, JITTERY, "optimizer.eps=1e-3"]
    more += [f"reward.fn={__name__}:turns_left"]

    def settings(name, *own):
        return agents.settings("grpo", agent, tmp_path / name, *more, *own)

    train("grpo", settings("one"))
    runs = [settings(x, *tiny.ALL_SHARDED, way) for x, way in tiny.SHARDED_ROLLOUTS.items()]
    on_ranks(2, train_all, [("grpo", run) for run in runs])
    for name in tiny.SHARDED_ROLLOUTS:
        assert conversations(tmp_path / name) == conversations(tmp_path / "one")
        weights = [tiny.weights_of(tmp_path / x / "hf") for x in (name, "one")]
        torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def train_and_resume(settings, run, copy):
    train("ppo", [*settings, f"output_dir={run}"])
    if torch.distributed.get_rank() == 0:
        shutil.copytree(run / "checkpoints/step-1", copy / "checkpoints/step-1")
    torch.distributed.barrier()
    train("ppo", [*settings, f"output_dir={copy}", "resume=auto"])


@pytest.mark.slow
def test_on_the_virtual_device(agent, data, tmp_path):
    more = [f"data.train={data}", *TOOL, COUNTING, "precision=bf16", "deepspeed=zero3"]
    more += ["checkpoint.every=1", "numerics.exact=false", "env.threads=0"]
    settings = agents.settings("ppo", agent, tmp_path, *more)
    on_tuned_path(2, train_and_resume, settings, tmp_path / "a", tmp_path / "b", samples=True)
    last = tiny.metrics_of(tmp_path / "a")[-1]
    assert last["env/turns"] > 1 and last["precision/sampler_gap"] < 0.1
    assert conversations(tmp_path / "b") == conversations(tmp_path / "a")[4:]
    weights = [tiny.weights_of(tmp_path / x / "hf") for x in "ab"]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
