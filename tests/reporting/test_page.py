import itertools
import json
import os
import re
import shutil
import subprocess

import pytest

from rlhf.cli import main
from rlhf.config.sweep import run_names
from tests.support import tiny
from tests.support.ranks import error_of, train

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
HOSTILE = "</script><img src=x onerror=\"document.title='hacked'\"> {{ 7*7 }}"


@pytest.fixture(scope="module")
def run(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "run"
    more = ["precision=fp16", "train.steps=3", f"data.eval={world.data['ppo']}"]
    return train("ppo", world.settings("ppo", folder, *more)).output_dir


@pytest.fixture
def live(run, tmp_path):
    """A run in mid-line, with markup wherever text can come from a model or a user."""
    folder = shutil.copytree(
        run, tmp_path / "<b>live", ignore=shutil.ignore_patterns("hf*", "*.html")
    )
    with (folder / "metrics.jsonl").open("a") as log:
        log.write(
            json.dumps({"step": 4, "loss": None, f"eval/metric/{HOSTILE}": 1}) + '\n{"step": 5, "lo'
        )
    sample = {"step": 0, "prompt": HOSTILE, "response": HOSTILE, "reward": 1}
    said = {"role": HOSTILE, "content": HOSTILE}
    call = {"messages": [said], "reply": said, "prompt_tokens": 9, "completion_tokens": 2}
    calls = [call | {"parent": x, "finish_reason": "stop"} for x in (None, 0, 0, None)]
    tiny.write_rows(folder / "eval_samples.jsonl", [sample, sample | {"step": 1, "calls": calls}])
    tiny.write_rows(folder / "warnings.jsonl", [{"step": 1, "name": "x", "message": HOSTILE}])
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("seed: 0", f"seed: {json.dumps(HOSTILE)}"))
    return folder


def test_every_run_has_one_with_the_first_and_last_responses(run):
    page = (run / "report.html").read_text()
    for title in (
        "Reward against KL",
        "Loss scale",
        "Skipped and",
        "Sampler gap",
        "Seconds by phase",
    ):
        assert f"<figcaption>{title}" in page
    samples = tiny.read_rows(run / "eval_samples.jsonl")
    assert all(f">{x['response']}</div>" in page for x in (samples[0], samples[22]))


def test_a_run_that_fails_has_one_too(world, tmp_path):
    more = ["checkpoint.every=1", "checkpoint.keep=1", "checkpoint.best=min:nothing"]
    error_of(train, "sft", world.settings("sft", tmp_path, *more))
    assert "1 steps, not finished" in (tmp_path / "report.html").read_text()


def test_a_live_run_and_text_that_stays_text(live):
    assert main(["report", str(live)]) == 0
    page = (live / "report.html").read_text()
    assert "<img src=x" not in page and "<b>live" not in page and "4 steps, not finished" in page
    assert page.count("&lt;/script&gt;&lt;img src=x") >= 4 and "{{ 7*7 }}" in page
    calls = re.findall(r"<summary><b>(\d)</b> <span[^>]*>(.*?):", page)
    assert calls == list(zip("1234", ["new root", *["continues 1"] * 2, "new root"], strict=True))


def test_no_other_file_is_overwritten(run, tmp_path, capsys):
    assert main(["report", str(run), "--out", str(run / "config.yaml")]) == 1
    assert main(["report", str(tmp_path)]) == 1
    assert re.search("is not a report(?s:.*)has no metrics.jsonl", capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_draws_every_chart_of_a_comparison(run, live, tmp_path):
    run = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("hf*"))
    # On this range, the width of the tick labels depends on how many lines the legend takes.
    seconds = itertools.cycle(["0.0002", "0.0301"])
    for log in (run / "metrics.jsonl", live / "metrics.jsonl"):
        timed = r'("time/(?:rollout|reward|experience|update)": )[^,}]+'
        log.write_text(re.sub(timed, lambda found: found[1] + next(seconds), log.read_text()))
    assert main(["report", str(run), str(live), "--out", str(tmp_path / "both.html")]) == 0
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + ["--enable-logging=stderr", "--dump-dom"]
    shown = subprocess.run(
        [BROWSER, *flags, (tmp_path / "both.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    page = re.sub(r"(?s)<script.*?</script>", "", shown.stdout)
    figures = re.findall(r"(?s)<figure>.*?</figure>", page)
    assert len(figures) > 12 and all('class="trace scatter' in figure for figure in figures)
    assert "<title>hacked" not in page and "<img" not in re.sub(r'="[^"]*"', "", page)
    assert "CONSOLE" not in shown.stderr and "Settings that differ" in page


def test_runs_are_named_by_what_differs(run, tmp_path):
    differing = {"optimizer.lr": ["1e-5", "1e-4"], "critic.optimizer.lr": ["0", "0"]}
    assert run_names(differing)[0] == "optimizer.lr-1e-5_critic.optimizer.lr-0"
    assert run_names({"model.path": ["runs/a/hf", "runs/b/hf"]}) == ["path-a-hf", "path-b-hf"]
    assert run_names({"data.system": ["'Hi!'", "hi"]}) == ["0_system-Hi", "1_system-hi"]
    for number in "01":  # as an earlier release's sweep left them
        old = shutil.copytree(
            run, tmp_path / number, ignore=shutil.ignore_patterns("hf*", "*.html")
        )
        config = old / "config.yaml"
        config.write_text(config.read_text().replace("seed: 0", f"seed: 7{number}"))
    out = tmp_path / "report.html"
    assert main(["report", str(tmp_path / "0"), str(tmp_path / "1"), "--out", str(out)]) == 0
    assert '"seed-71: reward/mean"' in out.read_text()
