"""What else changes when a setting is given, on the command line or by assigning to a config."""

import copy
from collections.abc import Collection
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from typing import Any

from rlhf.config.fields import LISTENER
from rlhf.config.rules import EXCLUSIVE
from rlhf.config.schema import Config, flatten

# Setting any of these means that the user wants a run of their own, and not the demo.
ENDS_DEMO = {
    *("recipe", "model", "model.path", "data", "data.train", "data.eval"),
    *("env", "env.tools", "env.factory", "env.agent", "teacher", "teacher.path"),
    *(name + key for name in ("reward", "cost") for key in ("", ".model", ".fn", ".url", ".mix")),
}


def displaced_by(key: str, is_null: bool, has_demos_decay: bool) -> dict[str, Any]:
    """The new values of the settings that giving `key` overrules, as train.steps does epochs."""
    if key == "deepspeed.stage":
        return {"deepspeed.auto": False}
    if key == "optimizer.schedule" and has_demos_decay:  # its end belongs to the demo's schedule
        return {"optimizer.min_lr_ratio": 0.0}
    return {x: None for keys in EXCLUSIVE if key in keys and not is_null for x in keys if x != key}


class Assignments:
    """Listens to all sections of a config, so that an assignment acts as one more override."""

    def __init__(self, config: Config, given: Collection[str], defaults: Config | None) -> None:
        """
        Args:
            given: The keys and sections that the user has set. No other setting changes those.
            defaults: If `config` is the demo's, the values that apply outside the demo.
        """
        self._config, self._given = config, set(given)
        self._implied = config.implied_defaults
        values = flatten(config)
        # By each key that has the demo's value, the one that it gets when the demo ends.
        self._after_demo = {
            key: copy.copy(value)
            for key, value in (flatten(defaults) if defaults else {}).items()
            if value != values[key] and key not in self._implied and not self._is_given(key)
        }
        self._listen_to(config, "")

    def __call__(self, key: str, owner: Any) -> None:
        """`key` is the setting or section that has just been assigned in `owner`."""
        if key == "from_python" and owner is not self._config:
            self._imply_in_copy(owner)
            return
        value = reduce(getattr, key.split("."), self._config)
        if key not in flatten(self._config):  # a section, which may also be another config's
            self._listen_to(value := copy.deepcopy(value), f"{key}.")
            self._store({key: value})
        displaced = displaced_by(key, value is None, "optimizer.min_lr_ratio" in self._after_demo)
        self._given |= {key, *displaced}
        self._store(displaced)
        self._after_demo = {k: x for k, x in self._after_demo.items() if not self._is_given(k)}
        if key in ENDS_DEMO:
            self.end_demo()
        before, self._implied = self._implied, self._config.implied_defaults
        if before != self._implied:
            plain = flatten(type(self._config)())
            values = {name: plain[name] for name in before} | self._implied
            self._store({k: x for k, x in values.items() if not self._is_given(k)})

    def end_demo(self) -> None:
        self._store(self._after_demo)
        self._after_demo = {}

    def _imply_in_copy(self, config: Config) -> None:
        """A trainer's copy shares its sections with the user's config, which must not change."""
        for key, value in config.implied_defaults.items():
            if key not in self._implied and not self._is_given(key):
                section, name = key.split(".")
                vars(config)[section] = replace(getattr(config, section), **{name: value})

    def _is_given(self, key: str) -> bool:
        """Whether the key was set, or its section, or a name inside its value."""
        return any(f"{key}.".startswith(f"{x}.") or x.startswith(f"{key}.") for x in self._given)

    def _listen_to(self, section: Any, prefix: str) -> None:
        vars(section)[LISTENER] = self, prefix
        for item in fields(section):
            if is_dataclass(item.default_factory):
                self._listen_to(getattr(section, item.name), f"{prefix}{item.name}.")

    def _store(self, values: dict[str, Any]) -> None:
        """Change settings without that counting as an assignment."""
        for key, value in values.items():
            *path, name = key.split(".")
            vars(reduce(getattr, path, self._config))[name] = value


def end_demo(config: Config) -> None:
    """For a program that brings inputs of its own: take the demo's values out of `config`."""
    if LISTENER in vars(config):
        vars(config)[LISTENER][0].end_demo()
