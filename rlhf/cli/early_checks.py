"""Report the mistakes that need no model before importing torch, which takes several seconds.

The job makes each of these checks again, on all its ranks together. So with several nodes they are
left to the job: a node that failed alone here would keep the others waiting for it.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from rlhf.checkpoint.conflicts import check_folder, data_sources, named_folder, named_models
from rlhf.checkpoint.push import check_push
from rlhf.config.completeness import check_inputs
from rlhf.config.schema import Config
from rlhf.data.read.local_files import require_local_files
from rlhf.errors import RLHFError, did_you_mean
from rlhf.tracking.services import require_installed
from rlhf.user_code.locate import check_named_functions


def check_training(config: Config) -> None:
    """Raise `RLHFError` if an input of the run is missing, or its output folder is taken."""
    check_inputs(config)
    if _spans_nodes():
        return
    require_installed(config.logger)
    if config.export.push:
        check_push(config.export.push)
    check_files(config)
    check_named_functions(config)
    if config.resume not in (None, "auto") and not Path(str(config.resume)).expanduser().exists():
        raise RLHFError(f"resume={config.resume}: no such folder.")
    if folder := named_folder(config):
        try:
            check_folder(config, folder)
        except OSError as error:
            raise RLHFError(f"Cannot use {error.filename or folder}: {error.strerror}.") from None


def check_files(config: Config, data_flag: str | None = None) -> None:
    """Raise `RLHFError` if a local model or data file in the config is missing."""
    for setting, name in named_models(config):
        check_model_folder(setting, name)
    for setting, source in data_sources(config):
        require_local_files(data_flag or setting, source)


def check_inference(config: Config, models: Sequence[str] = ()) -> None:
    """The same for `eval`, `generate` and `score`. `models` are the MODEL arguments."""
    if not _spans_nodes():
        for model in models:
            check_model_folder("MODEL", model)
        check_files(config, "--data")
        check_named_functions(config)


def check_model_folder(setting: str, name: str) -> None:
    """Raise `RLHFError` if `name` does not exist and can't be a hub id either."""
    path = Path(name).expanduser()
    if not path.exists() and (name.count("/") > 1 or name.startswith(("/", ".", "~"))):
        hint = did_you_mean(str(path), map(str, path.parent.glob("*")))
        raise RLHFError(f"{setting}={name}: no such folder.{hint}")


def _spans_nodes() -> bool:
    on_this_node = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1
    return int(os.environ.get("WORLD_SIZE", 1)) > int(on_this_node)
