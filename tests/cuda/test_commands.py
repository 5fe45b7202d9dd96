"""The commands that use a model, and `RewardModel`, on the virtual device."""

import contextlib
import importlib
import io
import json
import os
import subprocess
import sys
from unittest import mock

import pytest

import rlhf
from rlhf.cli import main
from rlhf.rewards import LLMJudge
from tests.cuda.observing import observe, on_tuned_path
from tests.rewards.test_judge import save_judge
from tests.support import tiny
from tests.support.cuda import environment

pytestmark = pytest.mark.slow

SHORT = "rollout.max_new_tokens=6"


def output_of(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(list(map(str, words))) == 0
    return output.getvalue()


def rows_of(text):
    return list(map(json.loads, text.splitlines()))


def test_generate_gives_the_responses_of_a_cpu(world):
    # Four slots for 22 prompts, so slots are refilled, and graphs of several widths are replayed.
    command = ["generate", world.model(), "--data", world.data["ppo"], "rollout.max_new_tokens=20"]
    command.append("rollout.batch_size=4")
    expected = rows_of(output_of(*command, "precision=fp32"))
    exact = observe(1, output_of, *command, "precision=fp32")
    assert exact.counters.replays > 0 and rows_of(exact.result) == expected

    rounded = rows_of(on_tuned_path(1, output_of, *command, "precision=fp16", samples=True).result)
    assert sum(a == b for a, b in zip(rounded, expected, strict=True)) >= 16  # of 22


def test_eval_compares_two_models(world):
    command = ["eval", world.model(), world.model("qwen3"), "--data", world.data["ppo"], SHORT]
    command += ["--reward", world.model(classifier=True), "--json"]
    seen = on_tuned_path(1, output_of, *command, "precision=fp16", samples=True)
    found, expected = (json.loads(x)["models"][1] for x in (seen.result, output_of(*command)))
    assert found["kl"] == pytest.approx(expected["kl"], rel=0.1)
    assert found["rewards"].keys() == expected["rewards"].keys()


def test_score_on_two_sharded_ranks_gives_the_scores_of_a_cpu(world):
    command = ["score", world.model(classifier=True), "--data", world.data["sft"]]
    seen = on_tuned_path(2, output_of, *command, "deepspeed=zero3", samples=False)
    found, expected = (
        [x["reward"] for x in rows_of(y)] for y in (seen.result, output_of(*command))
    )
    assert found == pytest.approx(expected, abs=0.1)


def test_score_with_a_function_needs_no_model_and_so_no_plan(world):
    command = ["score", "tests.support.tiny:count_good", "--data", world.data["sft"]]
    seen = observe(1, output_of, *command)
    assert rows_of(seen.result) == rows_of(output_of(*command))
    assert not any("Memory plan" in note for note in seen.notes)


def _scores(folder, precision):
    model = rlhf.RewardModel.from_pretrained(folder, precision=precision)
    return model.score(["w1 w2", "w3"], [" good w4", " bad"])


def test_a_reward_model_chooses_the_gpu(world):
    folder = world.model(classifier=True)
    seen = on_tuned_path(1, _scores, folder, "fp16", samples=False)
    assert seen.result == pytest.approx(_scores(folder, "fp32"), abs=0.02)


def _judged(folder):
    return LLMJudge("r", folder, max_new_tokens=4)(["q", "q"], ["short", "a longer response"])


def test_a_local_judge_runs_on_the_gpu(tmp_path):
    seen = observe(1, _judged, save_judge(tmp_path))
    assert seen.result == [0.7, 0.7] and seen.counters.kernels > 0


def test_an_encoder_trains_as_a_reward_model(world, tmp_path):
    encoder = f"model.path={tiny.save_encoder(tmp_path / 'encoder')}"
    settings = world.settings("reward", tmp_path / "run", encoder, "precision=bf16")
    seen = observe(1, output_of, "train", "reward", *settings)
    assert seen.counters.kernels > 0
    found = observe(1, _scores, tmp_path / "run/hf", "bf16").result
    assert found == pytest.approx(_scores(tmp_path / "run/hf", "fp32"), abs=0.05)


def _doctor(*words):
    return json.loads(output_of("doctor", *words, "--json"))


def test_doctor_finds_the_card_in_order(world, tmp_path):
    texts = tmp_path / "texts.txt"  # in the tiny vocabulary, which has no English word
    texts.write_text(" ".join(f"w{place * place % 59}" for place in range(24)))
    words = (world.model(), "--texts", texts)
    findings = observe(1, _doctor, *words, gpus=2, memory=24 * 2**30).result
    assert {name: x for name, x in findings["machine"].items() if not x["ok"]} == {}
    assert "2 x Virtual GPU, 24 GiB each" in findings["machine"]["cuda"]["detail"]
    errors = findings["logprob_error"]
    assert 0 < errors["fp16"]["fp32_residual"] < errors["bf16"]["fp32_residual"] < 0.05


def _ranks_that_the_launcher_starts():
    for name in ("GPUS", "DEFAULT_GPUS", "HOSTFILE", "CUDA_VISIBLE_DEVICES"):
        os.environ.pop(name, None)
    launcher = importlib.import_module("rlhf.launcher.__main__")
    with mock.patch.object(launcher.node, "start") as start:
        start.return_value.wait.return_value = 0
        launcher.main(["train", "sft"])
    return start.call_args.args[0]


def test_the_launcher_starts_a_rank_for_each_gpu():
    assert observe(1, _ranks_that_the_launcher_starts, gpus=3).result.ranks == [3]


def test_a_fresh_process_and_its_child_get_the_device():
    child = "import torch; print(torch.ones(1, device='cuda:2').device, torch.cuda.device_count())"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    variables = os.environ | environment(gpus=3)
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    assert subprocess.check_output([sys.executable, "-c", parent], env=variables) == b"cuda:2 3\n"
