"""`rlhf train`."""

import argparse
import json
import textwrap

from rlhf.config import rules
from rlhf.config.load import default_config, groups, load_config, to_yaml
from rlhf.config.schema import SCHEMAS, PPOConfig, walk

_ABOUT = """Train a model. With no model, data or reward among the settings, a small demo runs.

example: rlhf train ppo model.path=runs/sft/hf reward.model=runs/reward/hf data.train=prompts.jsonl
"""


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rlhf train",
        description=_ABOUT,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("trainer", nargs="?", help=", ".join(SCHEMAS))
    parser.add_argument("settings", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("--config", metavar="FILE", help="start from a YAML file, such as a run's")
    parser.add_argument("--print-config", action="store_true", help="show the config and stop")
    parser.add_argument("-h", "--help", action="store_true", help="list the trainer's settings")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        shown = options.trainer if options.trainer in SCHEMAS else "ppo"
        print(f"{parser.format_help()}\n{describe_settings(shown)}")
        return
    if options.trainer is None:
        parser.error(f"name a trainer: {', '.join(SCHEMAS)}")

    config = load_config(options.trainer, options.settings, file=options.config)
    if options.print_config:
        print(to_yaml(config), end="")
        return
    if isinstance(config, PPOConfig):
        rules.check_reward(config, None)  # before the seconds that importing torch takes

    from rlhf.trainers.api import TRAINERS

    TRAINERS[options.trainer](config).fit()


def describe_settings(trainer: str) -> str:
    lines = [f"settings of {trainer}, with their defaults:"]
    lines += [f"  {name}={'|'.join(choices)}" for name, choices in groups().items()]
    for key, value, field in walk(default_config(trainer)):
        shown = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        lines.append(
            textwrap.fill(
                field.description or "",
                width=120,
                initial_indent=f"  {f'{key}={shown}':42} ",
                subsequent_indent=" " * 45,
            )
        )
    return "\n".join(lines)
