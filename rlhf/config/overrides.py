"""Check one `key=value` before Hydra sees it, so that a mistake gets a plain message."""

import re
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rlhf.config.schema import SCHEMAS, Config, walk
from rlhf.errors import RLHFError, did_you_mean

# The hint for other frameworks' settings that are left out on purpose.
_WHY_NOT = dict.fromkeys(
    ("min_length", "min_new_tokens", "repetition_penalty"),
    " Responses are sampled from exactly the distribution that is trained, which can have a "
    "temperature, top_k and top_p, and nothing else.",
)
# What Hydra's grammar reads as a constant or a number, in any case. "007" stays text.
_NOT_TEXT = re.compile(r"(?i)true|false|null|-?((0|[1-9]\d*)(\.\d+)?|\.\d+)(e[-+]?\d+)?")


def key_of(override: str) -> str:
    """Every key exists already, so Hydra's "+" for adding one is the same as setting it."""
    return override.partition("=")[0].lstrip("+")


def for_hydra(text: str, schema: type[Config], groups: dict[str, list[str]]) -> str:
    """A user's `key=value` in Hydra's grammar."""
    if "=" not in text:
        raise RLHFError(f"Cannot read {text!r}: write settings as key=value.")
    key, value = key_of(text), text.partition("=")[2]
    if key in groups:
        if value not in groups[key]:
            choices = ", ".join(groups[key])
            problem = f"choose from {choices}" if choices else f"{schema.trainer} has none"
            raise RLHFError(f"{text}: {problem}.")
        return f"recipe={schema.trainer}/{value}" if key == "recipe" else f"{key}={value}"
    if _is_free_form(key, schema):
        return f"++{key}={value if _NOT_TEXT.fullmatch(value) else _as_text(value)}"
    check_key(key, schema)
    field = _fields(schema).get(key)
    holds = set(_types(field.type)) if field else set()
    is_structure = list in holds and value.startswith(("[", "{"))
    if str in holds and dict not in holds and not is_structure and value.lower() != "null":
        value = _as_text(value)
    try:
        sweep = OverridesParser.create().parse_override(f"{key}={value}").is_sweep_override()
    except HydraException:
        raise RLHFError(f"Cannot read the value of {key}. Put text in quotes.") from None
    if sweep:
        shown = "..." if dict in holds or key.endswith((".mix", ".metrics")) else value  # secrets
        raise RLHFError(
            f"{key}: a list needs brackets, as in {key}=[{shown}]. A sweep needs --multirun."
        )
    # Without "++", Hydra refuses to put new names into a mapping.
    return f"++{key}={value}" if dict in holds else f"{key}={value}"


def by_key(settings: Mapping[Any, Any], schema: type[Config], prefix: str = "") -> dict[str, Any]:
    """Settings that are nested, dotted or both, by their dotted keys. A setting's dict stays."""
    known = _fields(schema)
    found: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and any(x.startswith(f"{key}.") for x in known):
            found |= by_key(value, schema, f"{key}.")
        else:
            found[key] = value
    return found


def _is_free_form(key: str, schema: type[Config]) -> bool:
    """Whether the key is a name of the user's own, inside a setting that holds a mapping."""
    mappings = ("reward.args.", "cost.args.", "data.template_args.", "data.image_args.")
    return key.startswith(mappings) and _knows(schema, key.partition(".")[0])


def _as_text(value: str) -> str:
    """Hydra's grammar would choke on a path with "é" or "(", and read "007" as a number."""
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value if is_quoted else QuotedString(value, Quote.single).with_quotes()


def check_key(key: str, schema: type[Config]) -> None:
    if _knows(schema, key) or _is_free_form(key, schema):
        return
    if others := [name for name, other in SCHEMAS.items() if _knows(other, key)]:
        raise RLHFError(f"{key} is a setting of {', '.join(others)}, not of {schema.trainer}.")
    hint = _WHY_NOT.get(key.rpartition(".")[2]) or nearest_key(key, _fields(schema))
    raise RLHFError(f"Unknown setting {key}.{hint or ' --help lists the settings.'}")


def nearest_key(key: str, known: Collection[str]) -> str:
    """A sentence that offers a key of a similar spelling, or of that name in another section."""
    same_name = [x for x in known if x.rpartition(".")[2] == key.rpartition(".")[2]]
    if same_name and ("." not in key or not did_you_mean(key, known)):
        return f" Did you mean {same_name[0]}?"
    return did_you_mean(key, known)


def _fields(schema: type[Config]) -> dict[str, Any]:
    return {key: field for key, _, field in walk(schema())}


def _knows(schema: type[Config], key: str) -> bool:
    return any(f"{known}.".startswith(f"{key}.") for known in _fields(schema))


def _types(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    yield origin or annotation
    for argument in typing.get_args(annotation)[: 1 if origin is typing.Annotated else None]:
        yield from _types(argument)
