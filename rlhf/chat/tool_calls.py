"""Bring tool calls and tool definitions, as data sets store them, to transformers' form.

That form is {"type": "function", "function": {"name": ..., "arguments": {...}}} for a call. Keys
that a row's call has beyond those are kept, since a chat template may print them.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlhf.batch import Messages
from rlhf.errors import BadRow
from rlhf.values import as_items, describe_value

Tools = list[Any] | None

# LLaMA-Factory allows reasoning before the calls of a function_call turn, and tags around them.
_REASONING_FIRST = re.compile(r"(?s)\s*<think>.*?</think>\s*")
_CALL_TAGS = re.compile(r"\s*(?:</?tool_call>\s*)*")


def function_of(call: Any) -> Any:
    """The part of a call or a tool definition that has the name, whether it is nested or flat."""
    is_nested = isinstance(call, dict) and isinstance(call.get("function"), dict)
    return call["function"] if is_nested else call


def with_function(call: Any, function: Any) -> Any:
    """A copy of a call or a tool definition, with `function` in place of `function_of(call)`."""
    return function if function_of(call) is call else call | {"function": function}


def name_of(call: Any) -> str | None:
    """The name of the function in a call or a tool definition, if it has one."""
    function = function_of(call)
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def with_parsed_arguments(call: Any) -> Any:
    """OpenAI stores arguments as JSON text, which a chat template would encode a second time."""
    call = _parsed(call)
    function = function_of(call)
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    return with_function(call, function | {"arguments": _parsed(function["arguments"])})


def make_call(value: Any, field: str) -> dict[str, Any]:
    """Convert a call such as {"name", "arguments"} or Anthropic's {"name", "input"}."""
    if name_of(value) is None:
        raise BadRow(f"field {field!r} must be a call with a name, not {describe_value(value)}")
    function = function_of(value)
    keys = [key for key in function if key not in ("name", "type", "id", "index")]
    given = [function[key] for key in keys if function[key] is not None]
    if len(given) > 1:
        raise BadRow(f"field {field!r} must be a call with a name and arguments, and has {keys}")
    arguments = _parsed(given[0]) if given else {}
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | {"id": value["id"]} if value.get("id") else call


def parse_call_turn(content: Any, field: str) -> tuple[str, list[dict[str, Any]]]:
    """Read a turn whose content is one or more calls, as LLaMA-Factory and ms-swift write it.

    Returns the reasoning that precedes the calls, with its tags, or "". And the calls.
    """
    reasoning, values = "", [content]
    if isinstance(content, str):
        found = _REASONING_FIRST.match(content)
        reasoning = found[0] if found else ""
        try:
            values = list(json_values(content[len(reasoning) :], _CALL_TAGS))
        except (ValueError, RecursionError):
            raise BadRow(f"field {field!r} must hold a tool call as JSON") from None
    items = [item for value in values for item in as_items(value)]
    if not items:
        raise BadRow(f"field {field!r} holds no tool call")
    return reasoning, [make_call(item, field) for item in items]


def json_values(text: str, separator: re.Pattern[str]) -> Iterator[Any]:
    """JSON values that follow one another. `separator` must also match an empty text."""
    decoder, position = json.JSONDecoder(), 0
    while (gap := separator.match(text, position)) and gap.end() < len(text):
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
        yield value


def read_tools(value: Any) -> Tools:
    """The tool definitions in a row's `tools` column, or None if it holds none.

    A parameter whose schema is null is removed: Arrow added it because another row's tool has it.
    """
    value = _parsed(value.tolist() if hasattr(value, "tolist") else value)
    if name_of(value):
        value = [value]
    if not isinstance(value, list) or not value:
        return None
    return [_without_null_parameters(_parsed(tool)) for tool in value]


def select_tools(listed: Tools, available: list[Any], has_environment: bool) -> Tools:
    """The tools that a row's prompt shows. Raises BadRow if it lists one that cannot be run.

    Args:
        listed: The row's `tools`, as names or definitions. Without any, it gets all.
        available: The definitions of the run's tools.
        has_environment: An environment may have further tools, so a definition is shown as it is.
    """
    if not listed or not (available or has_environment):
        return listed or available or None
    by_name, shown = {name_of(tool): tool for tool in available}, []
    for tool in listed:
        name = tool if isinstance(tool, str) else name_of(tool)
        if has_environment and name_of(tool):
            shown.append(tool)
        elif name in by_name:
            shown.append(by_name[name])
        else:
            found = repr(name) if name else "a tool without a name"
            advice = "Give its whole definition, or set" if has_environment else "Remove it, or set"
            raise BadRow(
                f"field 'tools' has {found}, which is not one of the run's tools. {advice} "
                "data.ignore_columns=tools to show every tool in every prompt"
            )
    return shown


def without_undeclared_nulls(messages: Messages, tools: Tools) -> Messages:
    """Remove each null argument that the called tool does not declare.

    Arrow adds such arguments from other rows' calls, and they stay when the rows are saved as JSON.
    """
    declared = {name_of(tool): parameters_of(tool) for tool in tools or () if name_of(tool)}

    def clean(call: Any) -> Any:
        function = function_of(call)
        if name_of(call) not in declared or not isinstance(function.get("arguments"), dict):
            return call
        names = declared[name_of(call)]
        kept = {key: x for key, x in function["arguments"].items() if x is not None or key in names}
        return with_function(call, function | {"arguments": kept})

    return [
        message | {"tool_calls": list(map(clean, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def parameters_of(tool: Any) -> dict[str, Any]:
    """A tool's parameters by name. Some data sets list them directly, without a JSON schema."""
    schema = function_of(tool).get("parameters")
    parameters = schema.get("properties", schema) if isinstance(schema, dict) else None
    return parameters if isinstance(parameters, dict) else {}


def _without_null_parameters(value: Any, parent: str = "") -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: _without_null_parameters(item, key)
        for key, item in value.items()
        if item is not None or parent != "properties"
    }


def _parsed(value: Any) -> Any:
    """What a text holds as JSON. Any other value is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
