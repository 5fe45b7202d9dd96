"""Describe a Python function to the model, and answer the model's calls of it.

A call only selects one of the tools and gives it data. Nothing that the model wrote is executed.
"""

import copy
import inspect
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from PIL import Image
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

from rlhf.chat.calls.syntax import Call
from rlhf.chat.messages import LIST_RESULT, Message, is_image_part
from rlhf.environments.interface import Reply
from rlhf.environments.returned import encodable, read_content, unexpected
from rlhf.environments.running import Invoke, Raised
from rlhf.errors import RLHFError, first_line
from rlhf.images.files import is_data_uri, source_in
from rlhf.redaction import redact
from rlhf.user_code.signatures import Signature, name_of, without_partial
from rlhf.values import as_items, nesting_levels

log = logging.getLogger(__name__)

_NO_DESCRIPTION = "-"
_CONVERSIONS = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


class _BadCall(Exception):
    """Its text is for the model."""


class Tool:
    """What a function takes. One `Tool` serves a method of all objects of a class."""

    def __init__(self, function: Any, name: str | None = None) -> None:
        """Raises RLHFError if the function can't be described to a model."""
        inner = without_partial(function)
        if not callable(inner) or inspect.isclass(inner):
            raise RLHFError(
                f"A tool must be a function, and {inner!r:.80} is none. "
                "A class whose methods are tools is an environment."
            )
        self.name: str = name or getattr(function, "__name__", None) or name_of(function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise RLHFError(f"The tool {self.name} must return its result, not yield it.")
        if not (docstring := _docstring(function)):
            raise RLHFError(f"The tool {self.name} needs a docstring, which the model will read.")
        try:
            self._signature = Signature(function, evaluate_hints=True)
            for key, parameter in self._signature.parameters.items():
                if parameter.annotation is parameter.empty:
                    raise TypeError(f"its parameter {key!r} has no type hint.")
            self._types = {
                key: _adapter(parameter.annotation)
                for key, parameter in self._signature.parameters.items()
            }
            structures = {key: _structure(adapter) for key, adapter in self._types.items()}
            self.definition = _json_schema(self.name, docstring, self._signature, structures)
        except Exception as error:
            raise RLHFError(
                f"The tool {self.name} can't be described to the model: {first_line(error)}"
            ) from None
        self._has_logged_error = False

    def run(self, function: Callable[..., Any], call: Call, invoke: Invoke) -> Message:
        """The fields of the result's message."""
        bound = self._signature.bind(function, self._arguments(call.arguments))
        try:
            result = invoke(f"The tool {self.name}", bound)
        except Raised as raised:
            if not self._has_logged_error:
                self._has_logged_error = True
                log.warning("%s\nOnly this tool's first error is logged.", raised)
            if raised.needs_main_thread:  # no call that the model could write would work
                raise
            raise _BadCall(f"{type(raised.error).__name__}: {raised.error}") from None
        if _holds_pixels(result):
            if (content := read_content(f"the tool {self.name}", result)) is None:
                raise unexpected(
                    f"The tool {self.name}", "an image, or a list of texts and images", result
                )
            return {"content": content}
        try:
            fields: Message = {"content": encodable(str(result))}
        except Exception as error:  # Python refuses to print a huge integer
            raise _BadCall(f"The result can't be written as text: {error}") from None
        if isinstance(result, list):
            with suppress(TypeError, ValueError, RecursionError):
                fields[LIST_RESULT] = json.loads(json.dumps(result, default=str, allow_nan=False))
        return fields

    def _arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        parameters = self._signature.parameters
        if unknown := [key for key in given if key not in parameters]:
            known = ", ".join(parameters) or "none"
            raise _BadCall(f"{self.name} has no argument {unknown[0]!r}. Its arguments: {known}.")
        if missing := [key for key in self._signature.required if key not in given]:
            raise _BadCall(f"{self.name} needs the argument {missing[0]!r}.")
        return {key: self._convert(key, value) for key, value in given.items()}

    def _convert(self, key: str, value: Any) -> Any:
        """To the hinted type, since `"3" * 4` would give a wrong result rather than an error."""
        if value is None and self._signature.parameters[key].default is None:
            return None
        try:
            (converted,) = self._types[key].validate_python((copy.deepcopy(value),))
        except RecursionError:
            raise _BadCall(f"The argument {key!r} of {self.name} is nested too deeply.") from None
        except ValidationError as error:
            first = error.errors()[0]
            field = f" ({first['loc'][-1]})" if first["type"] == "missing" else ""
            problem = first["msg"] + field
            raise _BadCall(f"The argument {key!r} of {self.name} is wrong: {problem}.") from None
        would_lose_digits = type(value) is int and isinstance(converted, float)
        return value if would_lose_digits else converted


# The tools of an episode by name, each with the function to call.
Toolbox = Mapping[str, tuple[Tool, Callable[..., Any]]]


def answer_calls(calls: list[Call], tools: Toolbox, invoke: Invoke) -> Reply:
    """Run the calls in order. What is wrong with one becomes its result."""
    messages, errors = [], 0
    for call in calls:
        try:
            fields = _answer(call, tools, invoke)
        except _BadCall as error:
            content = json.dumps({"error": redact(str(error))}, ensure_ascii=False)
            fields = {"content": encodable(content)}
            errors += 1
        messages.append({"role": "tool", "name": encodable(call.name), **fields})
    return Reply(messages, errors=errors)


def _answer(call: Call, tools: Toolbox, invoke: Invoke) -> Message:
    if call.problem:
        raise _BadCall(call.problem)
    if call.name not in tools:
        raise _BadCall(f"There is no tool {call.name!r}. The tools: {', '.join(tools) or 'none'}.")
    tool, function = tools[call.name]
    return tool.run(function, call, invoke)


def _holds_pixels(result: Any) -> bool:
    """A file's name or a URL stays text, also in a part such as {"type": "image", …}."""
    levels = islice(nesting_levels([result]), 3)  # the result, its parts, and their fields
    is_inline = (is_image_part(x) and is_data_uri(source_in(x)) for x in as_items(result))
    return any(isinstance(x, Image.Image) for level in levels for x in level) or any(is_inline)


def _adapter(hint: Any) -> TypeAdapter[Any]:
    """For the hint in a tuple of one, since pydantic takes no config for a bare dataclass."""
    return TypeAdapter(tuple[hint], config=_CONVERSIONS)


def _structure(adapter: TypeAdapter[Any]) -> dict[str, Any] | None:
    """The schema of a hint that has a class with fields, which transformers can't describe."""
    try:
        schema = adapter.json_schema()
    except PydanticUserError:  # a class that JSON has no form for
        return None

    def inlined(value: Any, outer: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [inlined(item, outer) for item in value]
        if not isinstance(value, dict):
            return value
        if isinstance(name := value.get("$ref"), str):
            target = {"type": "object"} if name in outer else schema["$defs"][name.split("/")[-1]]
            return inlined(target, (*outer, name))
        kept = (key for key in value if not (key == "title" and isinstance(value[key], str)))
        return {key: inlined(value[key], outer) for key in kept}

    has_fields = any("properties" in x for x in schema.get("$defs", {}).values())
    return inlined(schema["prefixItems"][0], ()) if has_fields else None


def _docstring(function: Any) -> str | None:
    inner = without_partial(function)
    if inner is not function and "__doc__" in vars(function):
        return inspect.getdoc(function)
    if not inspect.isroutine(inner) and type(inner).__call__.__doc__ and not inner.__doc__:
        return inspect.getdoc(inner.__call__)
    return inspect.getdoc(inner)


def _json_schema(
    name: str, docstring: str, signature: Signature, structures: Mapping[str, Any]
) -> dict[str, Any]:
    """transformers' schema, for a stand-in that has only the parameters which the model fills.

    transformers demands a description of each argument. Here a missing one is left empty.
    """
    parameters = {
        key: x.replace(annotation=dict) if structures[key] else x
        for key, x in signature.parameters.items()
    }
    summary, described, returns = parse_google_format_docstring(docstring.strip())
    if undescribed := [key for key in parameters if key not in described]:
        lines = [f"    {key}: {described.get(key) or _NO_DESCRIPTION}" for key in parameters]
        docstring = "\n".join([summary, "", "Args:", *lines])
        if returns:
            docstring += f"\n\nReturns:\n    {returns}"

    def stand_in() -> None: ...

    stand_in.__name__, stand_in.__doc__ = name, docstring
    stand_in.__signature__ = inspect.Signature([*parameters.values()])  # type: ignore[attr-defined]
    stand_in.__annotations__ = {key: x.annotation for key, x in parameters.items()}
    if signature.return_hint is not inspect.Signature.empty:
        stand_in.__annotations__["return"] = signature.return_hint
    schema = get_json_schema(stand_in)
    properties = schema["function"]["parameters"]["properties"]
    for key in parameters:
        description = {"description": "" if key in undescribed else properties[key]["description"]}
        properties[key] = (structures[key] or properties[key]) | description
    return schema
