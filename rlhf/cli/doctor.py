"""`rlhf doctor`."""

import argparse
import json
import math
from pathlib import Path

from rlhf.cli.early_checks import check_model_folder
from rlhf.cli.startup import importing_libraries
from rlhf.config.load import load_config
from rlhf.config.methods import method_names
from rlhf.config.schema import Config, RLConfig
from rlhf.errors import RLHFError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rlhf doctor", description="Check a model's precision and memory, and this machine."
    )
    parser.add_argument("model", metavar="MODEL", help="hub id or folder")
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="key=value",
        help="settings of the planned run, as for `rlhf train`",
    )
    parser.add_argument(
        "--trainer", choices=method_names(), default="ppo", help="of the planned run (default: ppo)"
    )
    parser.add_argument(
        "--gpus", type=int, help="GPUs in the planned run (default: this machine's, or 1)"
    )
    parser.add_argument(
        "--memory",
        type=float,
        metavar="GIB",
        help="memory of each GPU (default: this machine's, or 80)",
    )
    parser.add_argument(
        "--texts", type=Path, metavar="FILE", help="texts to measure precision on, one a line"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
    options = parser.parse_intermixed_args(arguments)
    if options.gpus is not None and options.gpus < 1:
        parser.error("--gpus must be at least 1")
    if options.memory is not None and not 0 < options.memory < math.inf:
        parser.error("--memory must be a number of GiB above 0")
    config = _config(options)
    check_model_folder("MODEL", options.model)
    try:
        texts = options.texts and options.texts.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise RLHFError(f"Cannot read {options.texts}: {error}") from None

    with importing_libraries():
        from rlhf.doctor.examine import as_table, examine
        from rlhf.inputs import set_episode_tokens
        from rlhf.models.loading.source import find_model, set_verbosity
        from rlhf.tracking.terminal import say, show_notes

    set_verbosity(False)
    show_notes(is_main=not options.json)
    source = find_model(
        "MODEL", options.model, config.model.trust_remote_code, config.model.revision
    )
    if isinstance(config, RLConfig) and config.env.is_interactive:
        set_episode_tokens(config, source)
    findings = examine(source, config, options.gpus, options.memory, texts)
    if options.json:  # an overflow gives NaN, which JSON lacks, so it becomes null
        print(json.dumps(json.loads(json.dumps(findings), parse_constant=lambda _: None), indent=2))
    else:
        say(as_table(findings))


def _config(options: argparse.Namespace) -> Config:
    """The config of the run that is planned, in which MODEL is the model to train."""
    if any(text.lstrip("+").startswith("model.path=") for text in options.settings):
        raise RLHFError("MODEL names the model, so leave out model.path.")
    config = load_config(options.trainer, ["model.path=null", *options.settings])
    config.model.path = options.model
    config.model.trust_remote_code |= options.trust_remote_code
    return config
