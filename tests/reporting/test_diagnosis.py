"""The rules, on simulated metrics. benchmarks/diagnosis.py tries them on real runs."""

import re
from dataclasses import asdict

import numpy as np
import pytest

from rlhf.config.schema import SCHEMAS
from rlhf.reporting.diagnosis import Diagnosis, diagnose, is_due
from rlhf.reporting.history import History
from rlhf.reporting.runs import RunLog, flat_settings
from tests.support import tiny
from tests.support.ranks import train

HEALTHY = {"success": (0.3, 0.7), "kl": (0, 5), "entropy": (2, 1), "grad_norm": 1, "lr": 1e-6}
HEALTHY |= {"response/length": 20, "response/finished": 0.9, "response/repetition": 0.1}
STALLED = {"success": 0.3}
NO_KL = {"kl": None}


def simulated(changes, trainer="grpo", steps=40, seed=0, is_base_model=False, settings=None):
    """Yields the diagnosis after each step. A metric goes through its values at an even pace.

    A step has 8 groups of 4, which are right with the chance `success`. Prompts differ in that.
    """
    config = flat_settings(asdict(SCHEMAS[trainer]())) | {"train.steps": steps, "kl.coef": 0}
    config |= {"train.batch_size": 32} if trainer == "ppo" else {}
    config |= {"train.batch_size": 8, "grpo.samples": 4} if trainer == "grpo" else {}
    run, chance = History(config | (settings or {}), [], is_base_model), np.random.default_rng(seed)
    run.held_out = 100
    paths = {k: np.atleast_1d(x) for k, x in (HEALTHY | changes).items() if x is not None}
    for progress in np.linspace(0, 1, steps):
        line = {k: np.interp(progress, np.linspace(0, 1, len(x)), x) for k, x in paths.items()}
        success = line.pop("success")
        chances = success + min(success, 1 - success) * chance.uniform(-1, 1, (8, 1))
        scores = 1.0 * (chance.random((8, 4)) < chances)
        line |= {f"reward/{x}": getattr(scores, x)() for x in ("mean", "std", "min", "max")}
        line["entropy"] *= chance.uniform(0.9, 1.1)
        if trainer == "grpo":
            line["grpo/flat_groups"] = (scores.std(1) == 0).mean()
        run.add(line)
        yield run


def findings(changes, **options):
    *_, run = simulated(changes, **options)
    return Diagnosis(run).findings()


def ever_found(changes, **options):
    return {x.name for run in simulated(changes, **options) for x in Diagnosis(run).findings()}


CUT_OFF = {"success": 0.03, "response/finished": 0.1, "response/cut_off_reward": 0}
FAULTS = [
    ("constant_reward", {"success": 0}),
    ("constant_reward", {"success": 1, "response/finished": 0}),
    ("cut_off", {"success": 0, "response/finished": 0}),
    ("cut_off", {"success": 0, "response/finished": 0.2, "reward/numeric_match": 0}),
    ("cut_off", CUT_OFF),
    ("rate_too_low", STALLED | {"kl": (0, 0.001)}),
    ("rate_too_low", STALLED | NO_KL | {"entropy": 2}),
    ("rate_too_high", {"success": (0.3, 1, 1, 1), "kl": [0] + [60] * 39}),
    ("rate_too_high", NO_KL | {"success": 0.02, "entropy": [2] + [0.4] * 9}),
    ("rate_too_high", NO_KL | {"success": (0.3, 0.8, 0.8, 0, 0), "entropy": (2, 2, 2, 4, 4)}),
    ("reward_hacking", {"success": (0.1, 0.9), "eval/metric/judge": (0.6, 0.1), "kl": (0, 40)}),
    ("reward_hacking", {"success": (0.1, 0.9), "response/repetition": (0.1, 0.9)}),
    ("entropy_collapse", {"success": (0.1, 0.5, 0.45, 0.4), "entropy": (2, 1.2, 0.1, 0.1)}),
    ("kl_runaway", {"kl": (0, 30)}),
    ("kl_negative", {"kl": -0.5}),
    ("kl_penalty", STALLED | {"kl": 0.01, "kl_coef": 5}),
    ("length_explosion", STALLED | {"response/length": (20, 90)}),
    ("first_ratio", {"precision/first_log_ratio": 0.01}),
    ("sampler_gap", {"precision/sampler_gap": 0.15}),
    ("no_progress", STALLED),
]


@pytest.mark.parametrize(
    ("trainer", "cause", "changes"),
    [
        *((trainer, *fault) for trainer in ("grpo", "ppo") for fault in FAULTS),
        ("grpo", "flat_groups", {"success": 0.02, "kl": 0}),
        ("ppo", "rare_reward", {"success": 0.02, "kl": 0}),
        ("ppo", "useless_critic", STALLED | {"critic/explained_variance": -0.1}),
    ],
)
def test_the_cause_comes_first_and_its_advice_is_a_change(trainer, cause, changes):
    *_, run = simulated(changes, trainer)
    first = Diagnosis(run).findings()[0]
    assert first.name == cause and "nan" not in first.message
    for key, value in re.findall(r"([\w.]+)=([\w.-]*\w)", first.advice):
        assert str(run.settings[key]).lower() != value


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {"trainer": "ppo"}),
        ({"success": [0.3] + [0.6] * 20, "entropy": 1}, {"steps": 210}),  # it learned early on
        ({"success": (0.5, 1, 1, 1), "entropy": (2, 1, 0.01, 0.01)}, {}),  # solved, and so flat
        ({"success": 0.97, "kl": 0}, {}),
        (STALLED | {"eval/reward": (0.2, 0.6)}, {}),  # a curriculum
        (STALLED | {"eval/reward": 0.3, "eval/metric/judge": (0.6, 0.3), "success": 0.97}, {}),
        ({"eval/metric/accuracy": (0.08, 0.04)}, {}),  # four prompts of a hundred
        (
            {"response/finished": 0.03, "response/cut_off_reward": (0.3, 0.7)},
            {"is_base_model": True},
        ),
        (  # as in examples/multiply.py
            NO_KL
            | {"success": (0, 0.1, 0.5, 1), "entropy": (2.6, 0.4, 0.1, 0.02)}
            | {"response/length": (6, 40), "env/turns": (1, 2)},
            {"steps": 10},
        ),
    ],
)
def test_a_healthy_run_has_no_finding_at_any_step(changes, options):
    assert ever_found(changes, **options) == set()


def test_what_is_set_already_is_not_advised():
    settings = {"grpo.drop_flat_groups": True, "ppo.importance_cap": 2, "precision": "fp32"}
    changes = {"success": 0.3, "grpo/rollouts": 4, "grpo/dropped_groups": 29}
    flat, gap = findings(changes | {"precision/sampler_gap": 0.2}, settings=settings)
    assert "91% of the prompts" in flat.evidence and "grpo.max_rollouts=8" in flat.advice
    assert not re.search("drop_flat|importance_cap|fp32", flat.advice + gap.advice)


def test_the_limit_that_cuts_episodes_off_is_named():
    ends = {"env/end/length": 0.2, "env/end/max_turns": 0.7}
    assert "env.max_turns=40" in findings(CUT_OFF | ends, is_base_model=True)[0].advice
    ends, settings = {"env/end/truncated": 0.9, "env/end/error": 0}, {"env.agent": "a.py:f"}
    assert "agent's own max_tokens" in findings(CUT_OFF | ends, settings=settings)[0].advice


def test_a_long_run_reads_no_more_for_each_step_than_a_short_one():
    run, due = History({"train.steps": 10_001}, [], False), []
    for step in range(1, 10_002):
        run.add({"reward/mean": 0})
        due += [step] * is_due(run)
    assert due[:999] == list(range(1, 1000)) and due[-1] == 10_001
    assert sum(due) < 600 * run.steps and max(np.diff(due)) <= 20  # each reads all steps so far


def variety(responses):
    return [len(set(response.split())) for response in responses]


@pytest.mark.slow
def test_a_hacked_run_warns_once_and_its_report_says_why(world, tmp_path, notes):
    more = ["train.batch_size=22", "optimizer.lr=1e-2", "kl.coef=0", "deepspeed=zero0"]
    more += [f"data.eval={world.data['ppo']}", f"reward.metrics=[{{fn:{__name__}:variety}}]"]
    more += ["checkpoint.every=50", "resume=auto"]
    for steps in (20, 22):
        train("ppo", world.settings("ppo", tmp_path, *more, f"train.steps={steps}"))
    told = tiny.read_rows(tmp_path / "warnings.jsonl")
    names = [warning["name"] for warning in told]
    assert "reward_hacking" in names and len(names) == len(set(names))
    assert all(notes.count(x["message"]) == 1 for x in told)
    first = diagnose(RunLog(tmp_path)).findings()[0]
    assert first.name == "reward_hacking" and "eval/metric/variety fell" in first.evidence
    assert f'"finding"><b>{first.cause}' in (tmp_path / "report.html").read_text()


def odd_rows(responses, answer):
    return [len(x) if int(row) % 2 else None for x, row in zip(responses, answer, strict=True)]


def test_samples_say_how_each_response_was_scored_and_trained_on(world, tmp_path, capsys):
    mix = f"reward.mix=[{{fn:{tiny.__name__}:sum_of_ids,weight:2}},{{fn:{__name__}:odd_rows}}]"
    more = [mix, "train.steps=1", "grpo.advantage=dr_grpo", "rollout.stop_tokens=[w1,w2,w3,w4]"]
    logged = train("grpo", world.settings("grpo", tmp_path, *more)).metrics
    samples = tiny.read_rows(tmp_path / "samples.jsonl")
    for x in samples:
        group = [other["reward"] for other in samples if other["group"] == x["group"]]
        assert len(group) == 2 and x["advantage"] == pytest.approx(x["reward"] - np.mean(group))
        assert x["prompt"] == world.rows["ppo"][x["row"]]["prompt"] and x["source"] == "grpo"
        assert x["terms"].get("odd_rows") == (len(x["response"]) if x["row"] % 2 else None)
        assert x["reward"] == 2 * x["terms"]["sum_of_ids"] + x["terms"].get("odd_rows", 0)
    cut_off = [x for x in samples if x["end_reason"] == "length"]
    assert 0 < len(cut_off) < len(samples) and {x["length"] for x in cut_off} == {6}
    assert logged["response/cut_off_reward"] == np.mean([x["reward"] for x in cut_off])
    shares = f"cut off {len(cut_off) / 12:.0%}, flat groups {logged['grpo/flat_groups']:.0%}"
    assert shares in capsys.readouterr().out
