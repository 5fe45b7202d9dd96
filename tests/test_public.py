"""What users' programs rely on. Entries may be added here, and never changed or removed."""

import inspect
import re
import runpy
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import rlhf
from rlhf.cli import COMMANDS, main
from rlhf.config.schema import SCHEMAS, flatten
from tests.support import tiny

ROOT = Path(__file__).parents[1]


def surface():
    yield from (f"command {name}" for name in COMMANDS)
    for module in (rlhf, rlhf.precision, __import__("rlhf.rewards").rewards):
        for name in module.__all__:
            thing = getattr(module, name)
            members = inspect.getmembers(thing, inspect.isroutine) if inspect.isclass(thing) else []
            calls = {f".{key}": x for key, x in members if key[0] != "_" and name != "RLHFError"}
            calls |= {} if name in ("RLHFError", "Stats", "RewardModel") else {"": thing}
            for suffix, call in calls.items():
                for place, parameter in enumerate(inspect.signature(call).parameters.values()):
                    where = "" if parameter.kind == parameter.KEYWORD_ONLY else f" {place}"
                    yield f"{module.__name__}.{name}{suffix} {parameter.name}{where}"
    shared = set(flatten(SCHEMAS["sft"]()))
    for trainer, schema in SCHEMAS.items():
        yield from (f"{'all' if key in shared else trainer} {key}" for key in flatten(schema()))
        assert shared <= set(flatten(schema()))


def test_the_public_surface_is_what_was_promised():
    promised = set((ROOT / "tests/public.txt").read_text().splitlines())
    assert set(surface()) == promised


def test_the_manuals_commands_and_snippets_run(world, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, trainer in {"sft": "sft", "pairs": "reward", "prompts": "ppo", "math": "ppo"}.items():
        tiny.write_rows(f"{name}.jsonl", world.rows[trainer][:8])
    pages = [
        "training",
        *(page.stem for page in sorted(ROOT.glob("docs/*.md")) if page.stem != "training"),
    ]
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(world.model()))
    blocks = re.findall(r"```(bash|python)\n(.*?)```", text, re.DOTALL)
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "bash" else ():
            assert main(shlex.split(line.removeprefix("rlhf "))) == 0, capsys.readouterr().err
    assert len(blocks) >= 6 and Path("my-critic/model.safetensors").exists()


def test_the_example_with_its_own_rewards(world, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", *world.settings("ppo", tmp_path, "reward.fn=null")])
    runpy.run_path(str(ROOT / "examples/math_reward.py"), run_name="__main__")
    assert "Right in the last step" in capsys.readouterr().out


@pytest.mark.parametrize("trainer", SCHEMAS)
def test_the_demos_settings_and_data_work(world, tmp_path, trainer):
    config = rlhf.load_config(trainer, ["train.steps=1", f"output_dir={tmp_path}"])
    config.model.path = world.model()
    if trainer == "ppo":
        config.reward.model = world.model(classifier=True)
    else:  # the tiny vocabulary has none of the demo's words
        model = tiny.make_model(vocab_size=300)
        config.model.path = tiny.save_model(tmp_path / "m", model, tiny.byte_tokenizer())
    kind = {"sft": rlhf.SFTTrainer, "reward": rlhf.RewardTrainer, "ppo": rlhf.PPOTrainer}[trainer]
    assert any(name.startswith("eval/") for name in kind(config).fit().metrics)


@pytest.mark.slow
def test_a_wheel_carries_the_configs_and_the_demos_data(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = "import rlhf; print(rlhf.__file__, rlhf.load_config('ppo').data.train)"
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True)
    assert shown.split() == [str(tmp_path / "site/rlhf/__init__.py"), "demo:prompts.train.jsonl"]
    assert (tmp_path / "site/rlhf/data/demo/prompts.train.jsonl").exists()
