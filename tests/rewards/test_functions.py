import asyncio
import math
import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import rlhf
from rlhf import rewards
from tests.rewards.conftest import ITEMS
from tests.support import tiny
from tests.support.ranks import error_of, train


def ours(responses, answer, unused=1):
    return [a == r for r, a in zip(responses, answer, strict=True)]


async def trl(completions, completion_ids, Answer, **kwargs):
    await asyncio.sleep(0)
    assert kwargs["prompts"] == ["w1", "w2"] and completion_ids[1] == [4]
    return np.array([a == c for c, a in zip(completions, Answer, strict=True)])


def trlx(samples, prompts, outputs, tokenizer, **kwargs):
    assert samples[0] == prompts[0] + outputs[0] and tokenizer.eos_token == "<eos>"
    return torch.tensor([[float(kind == "y")] for kind in kwargs["kind"]])


def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "size": len(solution_str), "note": "text"}


def openrlhf(queries, prompts, labels):
    assert all(q.startswith(p) for q, p in zip(queries, prompts, strict=True))
    hits = torch.tensor([label == " bad" for label in labels])
    return {
        "rewards": hits.float(),
        "scores": hits.float(),
        "extra_logs": {"size": torch.tensor([10, 4])},
    }


@pytest.mark.parametrize("function", [ours, trl, trlx, verl, openrlhf])
def test_functions_of_every_framework(score, function):
    scored = score(function)
    assert scored.by_token.tolist() == [0, 0, 0, 1]
    assert scored.logged[function.__name__] == [0, 1]
    assert function not in (verl, openrlhf) or scored.logged[f"{function.__name__}/size"] == [10, 4]


def test_chat_data_reaches_a_trl_function_as_messages(score):
    items = [replace(item, prompt=[{"role": "user", "content": "hi"}]) for item in ITEMS]
    assert score(
        lambda completions: [len(c[0]["content"]) for c in completions], items=items
    ).totals.tolist() == [10, 4]


def test_an_async_function_inside_a_running_loop(score):
    async def notebook():
        return score(trl)

    assert asyncio.run(notebook()).totals.tolist() == [0, 1]


def test_weights_per_token_rewards_and_none(score):
    scored = score(
        {"dense": (lambda responses: [[1, 2], [4]], 0.5), "some": lambda responses: [10, None]}
    )
    assert scored.by_token.tolist() == [0.5, 1, 10, 2]
    assert scored.logged == {"dense": [3, 4], "some": [10]}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([1.0], "returned 1 scores for 2 responses"),
        (None, "returned None for 2 responses"),
        (
            [1, math.nan],
            "returned nan, not a finite number, for the response ' bad' to d.jsonl, line 2",
        ),
        ([1, "0.5"], "returned '0.5', not a finite number"),
        ([1, 1e40], "returned 1e+40, which is beyond the limit"),
        ([[1] * 5, 1], "5 per-token rewards for the 3 tokens"),
    ],
)
def test_a_wrong_answer_names_the_function_and_the_sample(score, answer, message):
    def judge(responses):
        return answer

    error = error_of(score, judge)
    assert "judge" in error and message in error


@pytest.mark.parametrize("workers", [0, 2])
def test_it_raises_sets_an_alarm_or_sleeps(score, workers):
    def divides(responses):
        return [1 / response.count("good") for response in responses]

    def alarms(responses):
        previous = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        with pytest.raises(ZeroDivisionError):
            time.sleep(60)
        signal.signal(signal.SIGALRM, previous)
        return [os.getpid()] * len(responses)

    def sleeps(responses):
        try:
            time.sleep(9999)
        except Exception:
            return [0] * len(responses)

    pool = f"reward.workers={workers}"
    error = error_of(score, divides, pool)
    assert "divides raised on the response ' bad' to d.jsonl, line 2:" in error
    assert (
        "1 / response.count" in error
        and "ZeroDivisionError" in error
        and "rlhf/rewards" not in error
    )
    assert (score(alarms, pool).totals[0] == os.getpid()) == (workers == 0)
    assert "sleeps timed out after 0.1 s" in error_of(score, sleeps, pool, "reward.timeout=0.1")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nofile.py:f", "no such file"),
        ("no.module:f", "no module named no"),
        ("{file}", "write path/to/file.py:name"),
        ("{file}:judg", "Did you mean judge?"),
        ("rlhf.rewards:exact_mach", "Did you mean exact_match?"),
        ("{file}:judge", "takes 'answr', which is neither built in"),
    ],
)
def test_a_function_that_cannot_be_used(score, tmp_path, spec, message):
    (tmp_path / "mine.py").write_text("def judge(responses, answr): ...")
    assert message in error_of(score, None, f"reward.fn={spec.format(file=tmp_path / 'mine.py')}")


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("It costs $1,200.00.", "So 3 + 4\n#### 1200", 1),
        ("#### 18 eggs, in 2 days", 18, 1),
        ("#### Step 3\nThe total is 72", 72, 1),
        ("#### Step 3\nThe total is 72", 3, 0),
        ("##### **3. Add them**\n\n48 + 24 = 72", 72, 1),
        ("#### Step 3: Final answer\n72", 72, 1),
        ("#### 72\nThat took 3 steps.", 72, 1),
        ("#### 72 clips\n#### Check\nThat took 3 steps.", 72, 1),
        ("#### The answer is 72\nThat took 3 steps.", 72, 1),
        ("#### Final Answer\nShe sold 72 in 2 months.", 72, 1),
        ("from 3-5", "5", 1),
        ("it is -5", "5", 0),
        ("about .5", 0.5, 1),
        ("1,2,3", "3", 1),
        ("no idea", "0", 0),
        ("**Answer:** **72** cm^2.", "72", 1),
        ("3 + 4 = 7!", "It is 3 + 4 = 7", 1),
        (r"\boxed{\frac{7}{2}}", r"\frac{1}{2}", 0),
        (r"\boxed{\frac{7}{2}}", "2", 0),
        (r"\boxed{\dfrac{7}{2}}, after 2 steps", "3.5", 1),
        (r"So $x = -\frac12$.", "-1/2", 1),
        (r"\boxed{\frac{-1}{2}}", -0.5, 1),
        (r"\boxed{3\frac{1}{2}}", "3 1/2", 1),
        ("7/2", "1/2", 0),
        ("1/0", "0", 0),
        (r"\boxed{\$10{,}000 \text{ a year}}", 10000, 1),
        (r"\boxed{x = 90^\circ}", "90", 1),
        ("1e-05", 1e-5, 1),
        (r"\boxed{\sqrt{2}}", "2", 0),
        (r"\boxed{\frac{\pi}{2}}", "2", 0),
        (r"\boxed{\frac{2}{x}}", "2", 0),
        (r"It is $\frac{\sqrt{3}}{2}$", "2", 0),
        (r"\boxed{2\pi}", "2", 0),
        (r"\boxed{(1, 2)}", "2", 0),
        (r"\boxed{2x}", "2", 0),
        ("It is 3^2", "2", 0),
        ("at 3:45", "45", 0),
    ],
)
def test_numeric_match(response, answer, expected):
    assert rewards.numeric_match([response], [answer]) == [expected]


@pytest.mark.parametrize(
    "answer", [r"2\sqrt{3}", r"\frac{\pi}{2}", "(1, 2)", "x+1", "2^{10}", "3:45", "yes", None]
)
def test_numeric_match_refuses_an_answer_that_is_not_one_number(answer):
    with pytest.raises(ValueError, match="holds no number"):
        rewards.numeric_match(["2"], [answer])


def test_built_in_rewards_and_a_model_in_one_mix(score, world):
    entries = [
        "{fn:rlhf.rewards:exact_match}",
        "{fn:rlhf.rewards:pattern_match,args:{pattern:'(good.*){2}'}}",
    ]
    entries += ["{fn:rlhf.rewards:length_penalty,args:{free:1},weight:0.25}"]
    entries += [f"{{model:{world.model(classifier=True)},name:rm,relative_to:answer}}"]
    scored = score(None, f"reward.mix=[{','.join(entries)}]")
    mine, reference = rlhf.RewardModel.from_pretrained(world.model(classifier=True))(
        ["w1"] * 2, [" good good", " good"]
    )
    assert scored.logged.pop("rm") == pytest.approx([mine - reference, 0], abs=1e-5)
    assert scored.logged == {
        "exact_match": [0, 1],
        "pattern_match": [1, 0],
        "length_penalty": [-2, 0],
    }
    assert scored.totals.tolist() == pytest.approx([0.5 + mine - reference, 1], abs=1e-5)


def test_in_ppo_columns_arrive_and_metrics_run_only_at_evaluation(world, tmp_path):
    calls = []

    def dense(response_ids, prompts, answer):
        assert prompts == [world.rows["ppo"][int(index)]["prompt"] for index in answer]
        return [[1.0] * len(ids) for ids in response_ids]

    more = ["reward.fn=null", "data.eval_share=0.2", "kl.coef=0", "ppo.lam=1"]
    config = rlhf.load_config("ppo", world.settings("ppo", tmp_path, *more))
    result = rlhf.PPOTrainer(
        config, dense, metrics={"seen": lambda responses: calls.append(1) or [2] * len(responses)}
    ).fit()
    logged = result.metrics
    assert (
        logged["reward/dense"] == logged["reward/mean"] == pytest.approx(logged["response/length"])
    )
    assert (logged["returns/min"], logged["returns/max"]) == pytest.approx((1, 6))
    assert logged["eval/metric/seen"] == 2 and len(calls) == 2


def not_a_number(responses):
    return [math.nan] * len(responses)


def test_a_bad_reward_ends_ppo_before_any_update_and_the_folder_can_be_used_again(world, tmp_path):
    settings = world.settings("ppo", tmp_path)
    assert "not_a_number returned nan" in error_of(
        train, "ppo", [*settings, f"reward.fn={__name__}:not_a_number"]
    )
    assert not (tmp_path / "metrics.jsonl").exists()
    assert len(tiny.metrics_of(train("ppo", settings).output_dir)) == 2


def test_an_argument_from_the_environment_is_never_stored(world, tmp_path, monkeypatch):
    def judge(responses, api_key, trainer_state):
        assert api_key == "hunter2" and trainer_state.max_steps == 2
        return [trainer_state.global_step] * len(responses)

    monkeypatch.setenv("KEY", "hunter2")
    settings = world.settings(
        "ppo", tmp_path, "reward.fn=null", "reward.args.api_key=${oc.env:KEY}"
    )
    config = rlhf.load_config("ppo", settings)
    assert rlhf.PPOTrainer(config, judge).fit().metrics["reward/mean"] == 1
    assert "hunter2" not in (tmp_path / "config.yaml").read_text()
    stored = rlhf.load_config("ppo", file=tmp_path / "config.yaml")
    assert stored == replace(config, from_python={"reward": ["judge"]})


def test_verls_own_columns_and_defaults_and_trlxs_metrics(score):
    def gsm8k(solution_str, ground_truth, score=1.0):
        return score * (ground_truth == "72")

    columns = {"answer": "work #### 72", "reward_model": {"ground_truth": "72"}, "score": 9}
    rewards = {"verl": gsm8k, "trlx": lambda samples: {"size": [len(samples)]}}
    logged = score(rewards, items=[replace(ITEMS[0], columns=columns)]).logged
    assert logged == {"verl": [1], "trlx/size": [1]}


def test_a_reference_answer_can_be_a_template(score):
    scored = score(lambda responses: list(map(len, responses)), "reward.relative_to=12{answer}")
    assert scored.totals.tolist() == [3, -2]
