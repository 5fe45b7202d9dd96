"""Each recipe as it ships, with only its model, data and sizes swapped for tiny ones."""

import json
import re
import shlex

import pytest
import transformers

from rlhf.cli import main
from rlhf.config.load import groups, load_config
from tests.support import tiny
from tests.support.launching import ROOT, finish, start
from tests.support.ranks import free_port

SIZES = ["train.steps=2", "train.batch_size=8", "data.max_length=200"]


@pytest.fixture
def swaps(world, tmp_path, monkeypatch):
    """By recipe and trainer."""
    monkeypatch.chdir(tmp_path)
    llama, gptj = (
        tiny.save_model(tmp_path / x, tiny.make_model(x, vocab_size=261), tiny.byte_tokenizer())
        for x in ("llama", "gptj")
    )
    posts = [
        {"subreddit": "a", "title": f"b{i}", "post": "long " * 99, "summary": "c"}
        for i in range(12)
    ]
    sums = [{"question": f"{i} + 1?", "answer": f"Easy.\n#### {i + 1}"} for i in range(12)]
    posts, sums = (tiny.write_rows(tmp_path / f"{i}.jsonl", x) for i, x in enumerate((posts, sums)))
    pku = [f"model.path={llama}", f"data.train={world.data['cost']}", *SIZES]
    short = "rollout.max_new_tokens=5"
    tldr = [f"model.path={gptj}", f"model.tokenizer={llama}", "model.top_layers=1", *SIZES]
    return {
        ("safe_rlhf", "reward"): [*pku, f"data.eval={world.data['cost']}"],
        ("safe_rlhf", "cost"): [*pku, f"data.eval={world.data['cost']}"],
        ("safe_rlhf", "ppo_lag"): [
            *pku,
            f"ptx.data={world.data['sft']}",
            "ptx.max_length=200",
            short,
        ],
        ("summarize", "reward"): [*tldr, f"data.train={world.data['reward']}"],
        ("summarize", "ppo"): [*tldr, f"data.train={posts}", short, "ppo.minibatches=2"],
        ("gsm8k", "grpo"): [
            f"model.path={llama}",
            f"data.train={sums}",
            f"data.eval={sums}",
            *SIZES,
            short,
        ],
    }


def test_the_recipes_have_the_settings_of_the_real_jobs():
    for trainer in ("reward", "cost", "ppo_lag"):
        config = load_config(trainer, ["recipe=safe_rlhf"])
        assert config.optimizer.betas == (0.9, 0.95)
        assert trainer == "ppo_lag" or config.loss.regularization == 0.001
    optimizer = load_config("ppo", ["recipe=summarize"]).optimizer
    assert (optimizer.lr, optimizer.betas, optimizer.schedule) == (5e-6, (0.9, 0.999), "constant")


def test_none_is_left_out(swaps):
    assert set(swaps) == {(name, x) for x in tiny.TRAINERS for name in groups(x)["recipe"]}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["safe_rlhf", "summarize", "gsm8k"])
def test_the_examples_stages(swaps, tmp_path, recipe):
    script = (
        (ROOT / f"examples/{recipe}.sh").read_text().replace("\\\n", "").replace("$out", "runs")
    )
    stages = [shlex.split(line)[:-1] for line in re.findall("(?m)^train .*", script)]
    for words in stages:
        assert main([*words, *swaps[recipe, words[1]]]) == 0
        run = tmp_path / next(x for x in words if x.startswith("output_dir=")).partition("=")[2]
        last = tiny.metrics_of(run)[-1]
        assert (
            last["step"] == 2
            and last["precision/skipped_steps"] == 0
            and tiny.weights_of(run / "hf")
        )
    assert len(stages) == sum(name == recipe for name, _ in swaps)
    if recipe == "summarize":
        assert "precision/loss_scale" in last
        assert all(x["prompt"].endswith("\nTL;DR:") for x in tiny.read_rows(run / "samples.jsonl"))


@pytest.mark.slow
def test_the_reward_job_on_four_zero3_ranks_through_the_deepspeed_launcher(swaps, tmp_path):
    settings = [x for x in swaps["safe_rlhf", "reward"] if x != "train.steps=2"]
    variables = {"PORT": str(free_port()), "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    finish(
        start(
            ROOT / "examples/reward_7b.sh",
            *settings,
            *tiny.ALL_SHARDED[1:],
            "train.batch_size=12",
            "logger=wandb",
            cwd=tmp_path,
            **variables,
        )
    )
    run = tmp_path / "runs/safe_rlhf/reward"
    assert [x["step"] for x in tiny.metrics_of(run) if "eval/accuracy" in x] == [0, 2, 4]
    layout = json.loads((run / "checkpoints/step-4/manifest.json").read_text())["layout"]
    assert layout == {"ranks": 4, "stage": 3, "offload": False, "dtype": "bf16"}
    assert list(run.glob("wandb/offline-run-*/*.wandb"))
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(run / "hf")
    assert (
        stock.config.score_normalizer["count"] == 88 and not stock.config.score_normalizer["apply"]
    )
