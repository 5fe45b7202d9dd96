"""`rlhf train`."""

import argparse
import copy
import os
import time
from pathlib import Path
from typing import Any

from rlhf.cli.early_checks import check_training
from rlhf.cli.settings import config_from, settings_parser
from rlhf.cli.startup import importing_libraries
from rlhf.config.load import to_yaml
from rlhf.config.sweep import combinations
from rlhf.errors import RLHFError
from rlhf.reporting.page import require_report_or_nothing, write_page

_ABOUT = """Train a model. With no model, data or reward among the settings, a small demo runs.

example: rlhf train ppo model.path=runs/sft/hf reward.model=runs/reward/hf data.train=prompts.jsonl
"""


def main(arguments: list[str]) -> None:
    parser = settings_parser("train", _ABOUT)
    parser.add_argument("--print-config", action="store_true", help="show the config and stop")
    parser.add_argument(
        "--multirun", "-m", action="store_true", help="a run for each combination, as in seed=0,1"
    )
    parser.add_argument(
        "--unfinished-marker",
        type=Path,
        metavar="FILE",
        help="create this file if train.max_minutes stops the run or the sweep before its end",
    )
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    options = parser.parse_intermixed_args(arguments)
    each = combinations(options.settings) if options.multirun else [options.settings]
    configs = [config_from(parser, options, settings) for settings in each]
    if options.print_config:
        print("---\n".join(map(to_yaml, configs)), end="")
        return
    if options.multirun:
        _check_sweep(configs)
    else:
        check_training(configs[0])
    finished = _sweep(configs, each) if options.multirun else _train(configs[0])
    if options.unfinished_marker and not finished:
        _create_marker(options.unfinished_marker)


def _train(config: Any) -> bool:
    """Returns whether the run reached its last step."""
    with importing_libraries():
        from rlhf.trainers.api import AnyTrainer

    return AnyTrainer(config).fit().export_dir is not None


def _create_marker(path: Path) -> None:
    from rlhf.engine.ranks import join

    ranks = join()
    with ranks.together():
        if ranks.is_main:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()


def _check_sweep(configs: list[Any]) -> None:
    """Check every run before the first one starts."""
    folder = configs[0].output_dir
    if any(x.output_dir != folder or x.resume not in (None, "auto") for x in configs):
        raise RLHFError("A sweep has one output_dir, and continues only with resume=auto.")
    if os.environ.get("WANDB_RUN_ID") and sum("wandb" in x.logger for x in configs) > 1:
        raise RLHFError("WANDB_RUN_ID would log all runs of the sweep as one. Unset it.")
    repositories = [x.export.push for x in configs if x.export.push]
    if len(set(repositories)) < len(repositories):
        raise RLHFError(
            "The runs of this sweep would replace each other on the hub. Give each a name of its "
            "own, as in 'export.push=my-model-${seed}'."
        )
    if folder:
        require_report_or_nothing(Path(folder).expanduser() / "report.html")
    for number, config in enumerate(copy.deepcopy(configs)):
        if folder:
            config.output_dir = str(Path(folder, str(number)))
        check_training(config)


def _sweep(configs: list[Any], settings: list[list[str]]) -> bool:
    """Train each config in a numbered folder, and write a report that compares the runs.

    Returns whether every run reached its last step.
    """
    with importing_libraries():
        from rlhf.checkpoint.folder import new_folder
        from rlhf.engine.ranks import join
        from rlhf.tracking.terminal import say
        from rlhf.trainers.api import AnyTrainer

    first = configs[0]
    ranks, start = join(first.train.timeout), time.monotonic()
    named = first.output_dir or new_folder(first.trainer)
    folder, runs = Path(ranks.gather(named)[0]).expanduser(), []
    for number, (config, own) in enumerate(zip(configs, settings, strict=True)):
        config.output_dir = str(folder / str(number))
        if ranks.is_main:
            swept = [text for text in own if not all(text in others for others in settings)]
            say(f"\nRun {number + 1} of {len(configs)}, in {config.output_dir}: {' '.join(swept)}")
        if config.train.max_minutes:  # the budget is the whole sweep's
            config.train.max_minutes = max(
                config.train.max_minutes - (time.monotonic() - start) / 60, 1e-9
            )
        runs.append(AnyTrainer(config).fit())
        if runs[-1].export_dir is None:
            break
    with ranks.together():
        if ranks.is_main:
            write_page([run.output_dir for run in runs], folder / "report.html")
            say(f"The runs are compared in {folder / 'report.html'}")
    return runs[-1].export_dir is not None
