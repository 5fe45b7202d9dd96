"""Where a config says that a user's function is.

The command line checks this before it imports torch, so this module must import nothing heavy.
"""

from pathlib import Path

from rlhf.config.completeness import BUILT_IN
from rlhf.config.rewards import term_configs
from rlhf.config.schema import Config, RLConfig, flatten
from rlhf.errors import RLHFError


def split_reference(setting: str, text: str) -> tuple[str, str, Path | None]:
    """The two parts of `path/to/file.py:name` or `package.module:name`, and the file if it is one.

    The name may have dots, as in `Scorer.score`.
    """
    location, _, name = text.rpartition(":")
    if not location or not name:
        raise RLHFError(f"{setting}={text}: write path/to/file.py:name or package.module:name.")
    file = Path(location).expanduser().resolve() if location.endswith(".py") else None
    if file and not file.is_file():
        raise RLHFError(f"{setting}={text}: no such file.")
    return location, name, file


def check_named_functions(config: Config) -> None:
    """Raise RLHFError if a function is named in the wrong form, or its file is missing."""
    chosen = [(key, x) for key, x in flatten(config).items() if key in BUILT_IN.values()]
    named = [(setting, text) for setting, text in chosen if ":" in text]
    if isinstance(config, RLConfig):
        named += [("reward.fn", term.fn) for term in config.reward.metrics]
        for section, signal in config.signals.items():
            named += [(f"{section}.fn", term.fn) for term in term_configs(signal)]
        named += [("env.tools", tool) for tool in config.env.tools]
        named += [("env.factory", config.env.factory), ("env.agent", config.env.agent)]
    for setting, text in named:
        if text:
            split_reference(setting, text)
