"""Compose a config with Hydra, and return it as a validated dataclass."""

import copy
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import pydantic
import yaml
from hydra import compose
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlhf.config import rules
from rlhf.config.assignment import ENDS_DEMO, Assignments, displaced_by
from rlhf.config.completeness import BUILT_IN
from rlhf.config.defaults_list import compose_file, own_hydra, without_hydra_groups
from rlhf.config.methods import CONF_DIR, find_schema, group_folders, method_names
from rlhf.config.overrides import by_key, check_key, for_hydra, key_of
from rlhf.config.schema import Config, flatten, implied_by
from rlhf.config.secrets import escape, protect_references, without_secrets
from rlhf.errors import RLHFError, did_you_mean, first_line

_File = str | os.PathLike[str]
_FROM_PYTHON = " (from Python)"


def load_config(
    trainer: str,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    file: _File | Sequence[_File | dict[str, Any]] | None = None,
) -> Any:
    """The config of `trainer` (sft, dpo, ppo or another of `rlhf train`), as a dataclass.

    With no file, and no recipe, model, data or reward among the overrides, this is the demo.

    Assigning to the result, as in `config.optimizer.lr = 1e-5`, acts as one more override. So
    assigning a model, data or a reward takes all the demo's values out again.

    Args:
        overrides: A dict, nested or with dotted keys, as in `{"optimizer.lr": 1e-5}`. Its texts are
            taken as they are. Or a list of `key=value` strings, as on the command line.
        file: YAML with settings, such as a run's `config.yaml`. Overrides win over it.
            A list of files is merged in order, so later files win. Each may have a `defaults` list.

    Raises:
        RLHFError: If a setting is unknown, has a wrong value, or would have no effect.
    """
    schema, choices = find_schema(trainer), groups(trainer)
    parsed, literal = _read_overrides(overrides, schema, choices)
    is_null = {key_of(text): text.partition("=")[2].lower() == "null" for text in parsed}
    is_null |= {key: value is None for key, value in literal.items()}
    given = set(is_null)
    files = [file] if isinstance(file, str | os.PathLike) else list(file or ())
    saved = _read_files(files, schema, choices, replaced=given & set(choices))

    # These overrides go first. They clear what a file or the demo has set and the user's overrides
    # set in another way, such as train.epochs when they give train.steps.
    first = []
    if "deepspeed" in given:
        saved.pop("deepspeed", None)
    elif isinstance(saved.get("deepspeed"), str):
        first.append(for_hydra(f"deepspeed={saved.pop('deepspeed')}", schema, choices))
    has_demo = (CONF_DIR / "demo" / f"{trainer}.yaml").exists()
    if is_demo := has_demo and not files and not given & ENDS_DEMO:
        first.append(f"demo={trainer}")
    for key in is_null:
        displaced = displaced_by(key, is_null[key], has_demos_decay=is_demo)
        first += [f"{name}={json.dumps(value)}" for name, value in displaced.items()]

    config = _compose(schema, saved, [*first, *parsed], literal)
    if defaults := config.implied_defaults:
        literal = _newly_implied(config, by_key(saved, schema), given) | literal
        config = _compose(schema, saved, [*first, *parsed], literal, defaults)
    rules.check(config)
    without_secrets(config)  # from here on, messages hide the secrets that were typed
    given |= {*map(key_of, first), *by_key(saved, schema), *_keys_of_recipe(parsed, schema)}
    Assignments(config, given, default_config(trainer) if is_demo else None)
    return config


@cache
def default_config(trainer: str) -> Config:
    """A trainer's values for the settings that aren't given, outside the demo. Don't change it."""
    return _compose(find_schema(trainer), {}, [])


def read_saved(trainer: str, path: Path) -> Config:
    """A config that a run stored. Settings that were added since then have their defaults."""
    schema = find_schema(trainer)
    return _compose(schema, _read_file(path, schema), [])


def read_of_any_trainer(path: Path) -> Config:
    """A file doesn't name its trainer, so this is the config of the first that has its settings."""
    problems = []
    for schema in map(find_schema, method_names()):
        try:
            return _compose(schema, _read_file(path, schema) | {"deepspeed": {}}, [])
        except RLHFError as error:
            problems.append(error)
    raise next((x for x in problems if " is a setting of " not in str(x)), problems[0])


def groups(trainer: str) -> dict[str, list[str]]:
    folders = group_folders(trainer)
    return {name: sorted(x.stem for x in path.glob("*.yaml")) for name, path in folders.items()}


def to_yaml(config: Config) -> str:
    """Text that `load_config(file=...)` turns back into the same config, apart from secrets."""
    values = asdict(without_secrets(config))
    for argument, names in (values.get("from_python") or {}).items():
        if argument in BUILT_IN:
            section, key = BUILT_IN[argument].split(".")
            values[section][key] = ", ".join(names) + _FROM_PYTHON
    return OmegaConf.to_yaml(escape(values))


def _read_overrides(
    overrides: Sequence[str] | Mapping[str, Any],
    schema: type[Config],
    choices: dict[str, list[str]],
) -> tuple[list[str], dict[str, Any]]:
    """Those for Hydra, and by key the values that Hydra never sees."""
    if not isinstance(overrides, Mapping):
        if isinstance(overrides, str) or not all(isinstance(x, str) for x in overrides):
            raise RLHFError("Give the overrides as {'train.steps': 10} or as ['train.steps=10'].")
        return [for_hydra(text, schema, choices) for text in overrides], {}
    literal = by_key(overrides, schema)
    chosen = [f"{group}={literal.pop(group)}" for group in choices if group in literal]
    for key in literal:
        check_key(key, schema)
    return [for_hydra(text, schema, choices) for text in chosen], literal


def _newly_implied(config: Config, saved: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """A run's config.yaml spells out every default. Those yield to what an override now implies."""
    plain, values = flatten(type(config)()), flatten(config)
    chosen = {*given, *implied_by(values | saved)}
    implied = config.implied_defaults.items()
    return {key: x for key, x in implied if key not in chosen and values[key] == plain[key]}


def _keys_of_recipe(overrides: list[str], schema: type[Config]) -> list[str]:
    keys: list[str] = []
    for text in overrides:
        if key_of(text) == "recipe":  # as in recipe=ppo/summarize
            file = CONF_DIR / f"{text.replace('=', '/')}.yaml"
            keys += by_key(yaml.safe_load(file.read_bytes()), schema)
    return keys


def _read_files(
    files: Sequence[_File | dict[str, Any]],
    schema: type[Config],
    choices: dict[str, list[str]],
    replaced: Collection[str],
) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    for path in files:
        later = path if isinstance(path, dict) else _read_file(Path(path), schema, replaced)
        if saved.get("deepspeed") in choices["deepspeed"] and "deepspeed" in later:
            # A group's name can't be merged with single settings, but the group's content can.
            group: Any = OmegaConf.load(CONF_DIR / "deepspeed" / f"{saved['deepspeed']}.yaml")
            saved["deepspeed"] = {"auto": False, **group}
        saved = _merged(saved, later)
    return saved


def _read_file(path: Path, schema: type[Config], replaced: Collection[str] = ()) -> dict[str, Any]:
    """`replaced` are the groups that the command line chooses, in place of the file's choice."""
    try:
        saved: Any = OmegaConf.to_container(OmegaConf.load(path))
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise RLHFError(f"Cannot read the config {path}: {' '.join(str(error).split())}") from None
    if not isinstance(saved, dict):
        raise RLHFError(f"{path} must hold settings by name, not a list.")
    saved = {str(key): value for key, value in saved.items()}
    own = {key: value for key, value in saved.items() if key != "defaults"}
    if "defaults" in saved:
        entries, saved = saved["defaults"], compose_file(path, saved, schema.trainer, replaced)
        if "_self_" not in entries[:-1]:  # its own settings come last, as those of a later file
            saved = _merged(saved, own)
    for key in own | saved:
        check_key(str(key), schema)
    for section, key in (setting.split(".") for setting in BUILT_IN.values()):
        if str(_section(saved, section).get(key)).endswith(_FROM_PYTHON):
            del saved[section][key]  # the setting `from_python` asks for the function
    zero = saved.get("deepspeed")
    if isinstance(zero, dict) and "stage" in zero:
        zero.setdefault("auto", False)  # the file's stage is a choice, which no plan may change
    return saved


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Sections are merged key by key. Of two settings that exclude each other, the later wins."""
    earlier = copy.deepcopy(earlier)
    for keys in rules.EXCLUSIVE:
        places = [key.split(".") for key in keys]
        if any(_section(later, section).get(name) is not None for section, name in places):
            for section, name in places:
                _section(earlier, section).pop(name, None)
    return _overlaid(earlier, later)


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    section = settings.get(name)
    return section if isinstance(section, dict) else {}


def _overlaid(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    merged = dict(earlier)
    for key, value in later.items():
        merged[key] = _overlaid(_section(earlier, key), value) if isinstance(value, dict) else value
    return merged


def _with_values(settings: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested `settings`, with the `values` of these dotted keys."""
    for key, value in values.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        settings = _overlaid(settings, value)
    return settings


def _compose(
    schema: type[Config],
    saved: dict[str, Any],
    overrides: list[str],
    literal: Mapping[str, Any] = {},
    defaults: Mapping[str, Any] = {},
) -> Config:
    """By dotted key, `literal` values win over all, and `defaults` replace the schema's."""
    store, base = ConfigStore.instance(), _with_values(asdict(schema()), defaults)
    try:
        # Hydra's time goes to copying settings, and it needs only the sections that are overridden.
        named = {key_of(text).partition(".")[0] for text in overrides}
        store.store("rlhf_schema", {name: x for name, x in base.items() if name in named})
        store.store("rlhf_file", saved)
        with own_hydra(CONF_DIR), without_hydra_groups():
            composed = compose(schema.trainer, overrides)
        values: Any = OmegaConf.to_container(composed)
        values = _overlaid(base, values)
        if re.search(r"\$\{|\?\?\?", repr(values)):  # a reference, or a value that must be given
            values = _with_values(protect_references(values), escape(dict(literal)))
            protected = OmegaConf.create(values, flags={"allow_objects": True})
            values = OmegaConf.to_container(protected, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException) as error:
        cause = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
        raise RLHFError(f"Cannot apply the settings: {first_line(error)}{cause}") from None
    try:
        return schema(**_with_values(values, literal))
    except pydantic.ValidationError as error:
        raise RLHFError(_first_problem(error, schema)) from None


def _first_problem(error: pydantic.ValidationError, schema: type[Config]) -> str:
    """The first wrong setting. pydantic reports once for each type that a setting may have."""
    known = flatten(schema())
    by_setting: dict[str, list[Any]] = {}
    for problem in error.errors():
        place = [str(part) for part in problem["loc"]]
        keys = [".".join(place[:end]) for end in range(1, len(place) + 1)]
        setting = next((key for key in keys if key in known), keys[-1])
        by_setting.setdefault(setting, []).append(problem)
    key, problems = next(iter(by_setting.items()))
    if key not in known:
        inside = [name for name in known if name.startswith(f"{key}.")]
        if inside:
            return f"{key} is a section. Set one of its keys, such as {inside[0]}."
        return f"Unknown setting {key}.{did_you_mean(key, known)}"
    # If the value is a mapping, a mistake inside it is more useful than "it should be text".
    for problem in problems:
        field = problem["loc"][-1]
        if problem["type"] == "unexpected_keyword_argument":
            return f"{key} has no field {field!r}."
        if problem["type"] == "missing" and isinstance(field, str):
            return f"{key} needs the field {field!r}."
    shortest = min(problems, key=lambda problem: len(str(problem["input"])))
    value, field = shortest["input"], shortest["loc"][-1]
    is_inside = any(isinstance(x["input"], dict) and field in x["input"] for x in problems)
    key = f"{key}, field {field}" if is_inside else key
    wanted = [
        re.sub(r"^(Input |Value error, )", "", problem["msg"]).split(", unable to")[0]
        for problem in problems
        if problem["input"] == value or len(problems) == 1
    ]
    return f"{key}: {value!r} {', or '.join(dict.fromkeys(wanted or ['should be finite']))}."
