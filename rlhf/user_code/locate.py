"""Where a config says that a user's function is.

The command line checks this before it imports torch, so this module must import nothing heavy.
"""

from dataclasses import dataclass
from pathlib import Path

from rlhf.config.rewards import term_configs
from rlhf.config.schema import Config, RLConfig, flatten
from rlhf.errors import RLHFError


@dataclass(frozen=True)
class FunctionReference:
    """A value of a key such as `reward.fn`: `path/to/file.py:name` or `package.module:name`.

    Attributes:
        setting: The config key, for error messages.
        location: The file or the module.
        name: The function's name, which may have dots, as in `Scorer.score`.
    """

    setting: str
    location: str
    name: str

    @classmethod
    def parse(cls, setting: str, text: str) -> "FunctionReference":
        """Raises RLHFError if the text has the wrong form, or names a file that does not exist."""
        location, _, name = text.rpartition(":")
        if not location or not name:
            raise RLHFError(f"{setting}={text}: write path/to/file.py:name or package.module:name.")
        reference = cls(setting, location, name)
        if reference.file and not reference.file.is_file():
            raise reference.error("no such file.")
        return reference

    @property
    def file(self) -> Path | None:
        """None if the location is a module's name."""
        return Path(self.location).expanduser() if self.location.endswith(".py") else None

    def error(self, problem: str) -> RLHFError:
        return RLHFError(f"{self.setting}={self.location}:{self.name}: {problem}")


def check_named_functions(config: Config) -> None:
    """Raise RLHFError if a function is named in the wrong form, or its file is missing."""
    if not isinstance(config, RLConfig):
        return
    named = [("reward.fn", term.fn) for term in config.reward.metrics]
    for section, signal in config.signals.items():
        named += [(f"{section}.fn", term.fn) for term in term_configs(signal)]
    named += [("env.tools", tool) for tool in config.env.tools]
    named.append(("env.factory", config.env.factory))
    for setting, value in flatten(config).items():
        if setting in ("ppo.loss", "grpo.advantage") and ":" in value:
            named.append((setting, value))
    for setting, text in named:
        if text:
            FunctionReference.parse(setting, text)
