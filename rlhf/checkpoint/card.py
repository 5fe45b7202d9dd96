"""The model card of an export: method, data, results and settings."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import yaml

from rlhf.checkpoint.upgrade import metrics_show_turns
from rlhf.config.completeness import ANSWERING, tools_as_settings
from rlhf.config.data import list_sources
from rlhf.config.load import to_yaml
from rlhf.config.rewards import source_name, term_configs
from rlhf.config.schema import Config, DistillConfig, ExtensibleConfig, RLConfig

_RESULTS = ("accuracy", "reward/mean", "cost/mean", "kl", "precision/skipped_steps")


def model_card(config: Config, model: str, step: int, metrics: Mapping[str, float]) -> str:
    """The README.md of the run's `model`, such as "critic". Users' text is only in code blocks."""
    about: dict[str, object] = {"library_name": "transformers", "tags": ["rlhf", config.trainer]}
    is_hub_id = not Path(config.model.path or "").expanduser().exists()
    if is_hub_id and not model.endswith("critic"):
        about["base_model"] = config.model.path
    inputs: dict[str, object] = {
        "started from": config.model.path,
        "trained on": [source.path for source in list_sources(config.data.train)]
        or "a program's rows",
        "evaluated on": [source.path for source in list_sources(config.data.eval)]
        or config.data.eval_share,
    }
    if isinstance(config, DistillConfig):
        inputs["teacher"] = config.teacher.path
    if isinstance(config, RLConfig):
        for name, signal in config.signals.items():
            inputs[name] = [source_name(x) or "from a program" for x in term_configs(signal)]
    if isinstance(config, ExtensibleConfig):
        inputs["from Python"] = config.from_python
    shown = _RESULTS if isinstance(config, RLConfig) else ("loss", *_RESULTS)
    results = {
        k: float(f"{x:.4g}") for k, x in metrics.items() if k in shown or k.startswith("eval/")
    }
    summary = f"Trained with `rlhf` for {step} steps. The method was {config.method.description}."
    if config.model.quantize:
        summary += (
            " The adapters were trained on the starting model's weights in 4 bits (NF4). A merged "
            "export holds those rounded weights plus the adapters' update."
        )
    return "\n\n".join(
        [
            f"---\n{_yaml(about)}---",
            f"# The {model.replace('_', ' ')} model of a {config.trainer} run",
            summary,
            f"## Data\n\n{_block(_yaml({k: x for k, x in inputs.items() if x}))}",
            f"## Results at step {step}\n\n{_block(_yaml(results))}",
            "## Settings",
            f"Saved as a file, these repeat the run: `rlhf train {config.trainer} --config FILE`.",
            f"{_block(to_yaml(config))}\n",
        ]
    )


def model_on_card(export: Path) -> str | None:
    """Which of a run's models an export holds. None if its card is gone or has another title."""
    title = _on_card(export, r"^# The ([\w ]+) model of a \S+ run$")
    return title and title.replace(" ", "_")


def step_on_card(export: Path) -> int:
    """The step whose weights an export holds. 0 if its card doesn't say."""
    return int(_on_card(export, r"^## Results at step (\d+)$") or 0)


def tools_on_card(card: Path, model: Path) -> list[str]:
    """The tools, environment or agent of the run that made `model`, as settings of a command.

    They are for messages only: a card may be anyone's, so nothing that it names may be imported.
    """
    stored = _on_card(card.parent, r"^## Settings\n(?s:.*?)^`{3,}yaml\n((?s:.*?))^`{3,}$")
    with suppress(yaml.YAMLError, LookupError, TypeError, AttributeError):  # no card of an RL run
        settings = yaml.safe_load(stored or "")
        named = {key: settings["env"].get(key.removeprefix("env.")) for key in ANSWERING.values()}
        if tools := named["env.tools"]:
            named["env.tools"] = f"[{','.join(tools)}]"
        named |= tools_as_settings(settings.get("from_python") or {})
        if found := [f"{key}={value}" for key, value in named.items() if value]:
            return found
        if "from_python" not in settings and metrics_show_turns(card, model):
            return ["env.tools=[FILE.py:NAME] or env.factory=FILE.py:NAME"]
    return []


def _on_card(export: Path, pattern: str) -> str | None:
    card = export / "README.md"
    text = card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
    found = re.search(pattern, text, re.MULTILINE)
    return found[1] if found else None


def _yaml(content: Mapping[str, object]) -> str:
    return yaml.safe_dump(dict(content), sort_keys=False, allow_unicode=True)


def _block(text: str) -> str:
    """A fenced code block. The fence is longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"
