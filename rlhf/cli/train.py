"""`rlhf train`."""

import argparse

from rlhf.cli.settings import config_from, settings_parser
from rlhf.config import rules
from rlhf.config.load import to_yaml

_ABOUT = """Train a model. With no model, data or reward among the settings, a small demo runs.

example: rlhf train ppo model.path=runs/sft/hf reward.model=runs/reward/hf data.train=prompts.jsonl
"""


def main(arguments: list[str]) -> None:
    parser = settings_parser("train", _ABOUT)
    parser.add_argument("--print-config", action="store_true", help="show the config and stop")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    options = parser.parse_intermixed_args(arguments)
    config = config_from(parser, options)
    if options.print_config:
        print(to_yaml(config), end="")
        return
    rules.check_inputs(config)  # before the seconds that importing torch takes

    from rlhf.trainers.api import TRAINERS

    TRAINERS[options.trainer](config).fit()
