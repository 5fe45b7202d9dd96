"""Read a run's config and logs. The run may still be writing them."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rlhf.errors import RLHFError
from rlhf.images.marks import MARK, SHOWN, with_parts

PROMPTS_SHOWN, STEPS_SHOWN = 6, 4


_SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # the first is ten times as fast


class Shown(NamedTuple):
    """A message or a whole prompt, for display."""

    role: str
    text: str
    images: tuple[str, ...]  # their paths


Histories = dict[Shown, list[dict[str, Any]]]  # by prompt, its logged samples at a few steps


class RunLog:
    def __init__(self, folder: Path) -> None:
        if not (folder / "metrics.jsonl").is_file():
            problem = "has no metrics.jsonl yet" if folder.is_dir() else "is not a folder"
            raise RLHFError(f"{folder} {problem}. Name a run's output_dir.")
        self.name = folder.resolve().name if folder.name in ("", "..") else str(folder)
        try:
            config = yaml.load((folder / "config.yaml").read_bytes(), _SAFE_LOADER)
            self.settings = flat_settings(config)
        except (OSError, yaml.YAMLError, AttributeError):
            self.settings = {}
        self.metrics = list(read_log(folder / "metrics.jsonl"))
        for line, prefix in itertools.product(self.metrics, ("", "eval/")):
            if (finished := line.get(f"{prefix}response/finished")) is not None:
                line[f"{prefix}response/cut_off"] = 1 - finished
        self.names = list(dict.fromkeys(name for line in self.metrics for name in line))
        self.warnings = list(read_log(folder / "warnings.jsonl"))
        by_step = itertools.groupby(x["step"] for x in read_log(folder / "eval_samples.jsonl"))
        self.held_out = next((len(list(lines)) for _, lines in by_step), 0)
        evaluated = _histories(folder / "eval_samples.jsonl")
        self.histories = evaluated or _histories(folder / "samples.jsonl")
        self.is_exported = (folder / "hf").is_dir() or (folder / "adapter").is_dir()

    def series(self, name: str, against: str = "step") -> tuple[list[float], list[float | None]]:
        """The x and y values for a plot of the metric `name`. A y that wasn't finite is None."""
        lines = [line for line in self.metrics if name in line and line.get(against) is not None]
        return [line[against] for line in lines], [line[name] for line in lines]


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a JSONL log, skipping any line that is half written or damaged."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record


def prompt_text(prompt: str | list[dict[str, Any]]) -> str:
    """A prompt as text for display, with a `role: content` line for each message."""
    if isinstance(prompt, str):
        return MARK.sub(SHOWN, prompt)
    return "".join(f"{message['role']}: {message_text(message)}\n" for message in prompt)


def message_text(message: Mapping[str, Any]) -> str:
    """All that a message says, for display: its reasoning, its content and its tool calls."""
    content = with_parts(message).get("content")
    if isinstance(content, list):
        content = "".join(part.get("text", SHOWN) for part in content)
    said = (message.get("reasoning_content"), message.get("thinking"), content)
    parts = [text for text in said if text and isinstance(text, str)]
    for call in message.get("tool_calls") or ():
        function = call.get("function", call) if isinstance(call, dict) else {"name": call}
        arguments = json.dumps(function.get("arguments"), ensure_ascii=False)
        parts.append(f"{function.get('name')}({arguments})")
    return "\n".join(parts)


def _image_paths(prompt: str | list[dict[str, Any]]) -> tuple[str, ...]:
    contents = [] if isinstance(prompt, str) else [message.get("content") for message in prompt]
    return tuple(y["image"] for x in contents if isinstance(x, list) for y in x if "image" in y)


def _by_role(messages: list[dict[str, Any]]) -> list[Shown]:
    return [Shown(x["role"], message_text(x), _image_paths([x])) for x in messages]


def _histories(path: Path) -> Histories:
    """The first few prompts in a log of samples, with their responses at evenly spaced steps."""
    by_prompt: dict[Shown, dict[int, dict[str, Any]]] = {}
    for sample in read_log(path):
        if not {"prompt", "response", "reward"} <= set(sample):
            return {}  # a file of the user's that has this name
        asked = sample.pop("prompt")
        prompt = Shown("", prompt_text(asked), _image_paths(asked))
        following = sample.pop("messages", [])[1 if isinstance(asked, str) else len(asked) :]
        sample["conversation"] = _by_role(following)
        sample["calls"] = [
            call | {"conversation": _by_role([*call["messages"], call["reply"]])}
            for call in sample.get("calls", ())
        ]
        if prompt in by_prompt or len(by_prompt) < PROMPTS_SHOWN:
            by_prompt.setdefault(prompt, {}).setdefault(sample["step"], sample)
    histories = {}
    for prompt, by_step in by_prompt.items():
        samples = list(by_step.values())
        indexes = {round(x * (len(samples) - 1) / (STEPS_SHOWN - 1)) for x in range(STEPS_SHOWN)}
        histories[prompt] = [samples[index] for index in sorted(indexes)]
    return histories


def flat_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config's nested sections, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        is_section = value and isinstance(value, dict)
        flat |= flat_settings(value, f"{name}.") if is_section else {name: value}
    return flat
