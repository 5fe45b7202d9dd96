"""What config sections are built from: checked types, and the dataclass decorator."""

import ast
import inspect
import itertools
from collections.abc import Mapping
from dataclasses import field, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from rlhf.errors import RLHFError, did_you_mean

_T = TypeVar("_T")
# A section's attribute, if it has one: what to tell of each assignment, and its keys' prefix.
LISTENER = "_listener"


class InvalidSetting(RLHFError, ValueError):
    """A program assigned a wrong value to a setting, or a setting that doesn't exist."""


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _one_or_many(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


OneOrMany = BeforeValidator(_one_or_many)
Number = Annotated[float, BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Size = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
Beta = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_flag)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Texts = Annotated[list[Text], OneOrMany]


def name_or_function(*names: str) -> AfterValidator:
    """For a text that is one of the built-in `names`, or says where a user's function is."""

    def check(value: str) -> str:
        if value not in names and ":" not in value:
            raise ValueError(f"should be {', '.join(names)} or path/to/file.py:name")
        return value

    return AfterValidator(check)


@cache
def descriptions(cls: type) -> dict[str, str]:
    """The docstring of each of a section's fields."""
    found = {}
    for base in filter(is_dataclass, cls.__mro__):
        (definition,) = ast.parse(inspect.getsource(base)).body
        for item, after in itertools.pairwise(cast(ast.ClassDef, definition).body):
            if isinstance(item, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[ast.unparse(item.target)] = ast.literal_eval(after.value)
    return found


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
def section(cls: type[_T]) -> type[_T]:
    """A dataclass that checks its values, also on assignment, and refuses unknown names.

    A field's docstring is its line in `--help`.
    """
    rules = pydantic.ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_assignment=True,
        defer_build=True,
    )
    made: Any = pydantic.dataclasses.dataclass(cls, config=rules, kw_only=True)
    assign = made.__setattr__

    def assign_or_explain(self: Any, name: str, value: Any) -> None:
        refusal, known = f"Cannot set {name} of {cls.__name__}", {x.name: x for x in fields(self)}
        if name not in known:
            raise InvalidSetting(f"{refusal}: there is no such setting.{did_you_mean(name, known)}")
        if is_dataclass(known[name].default_factory) and isinstance(value, Mapping):
            for key, item in value.items():  # the section's other settings stay
                setattr(getattr(self, name), key, item)
            return
        listener, prefix = vars(self).get(LISTENER, (None, ""))
        try:
            assign(self, name, value)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InvalidSetting(f"{refusal}: {problem}.") from None
        if listener:
            vars(self)[LISTENER] = listener, prefix  # pydantic keeps only the fields
            listener(prefix + name, self)

    made.__setattr__ = assign_or_explain
    return cast(type[_T], made)
