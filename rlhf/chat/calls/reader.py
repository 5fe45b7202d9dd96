"""Read the tool calls in a turn that a model wrote."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rlhf.chat.calls.formats import FORMATS, Format, Stretch, declared_format, json_between_tags
from rlhf.chat.calls.parts import Parts, ResponseReader
from rlhf.chat.calls.syntax import Call, read_value
from rlhf.chat.encoder import TOOLS_ADVICE, Chat
from rlhf.chat.messages import Message
from rlhf.chat.render import ASKING, TemplateInputs, example_message
from rlhf.chat.tool_calls import Tools, name_of, parameters_of
from rlhf.errors import BadRow, RLHFError, first_line
from rlhf.values import MAX_DEPTH, as_items, nesting_levels

# Where the formats put a tool's name, to tell it even in a malformed call.
_NAME = re.compile(
    r'(?:"name"\s*:\s*"|<function=|invoke name="|call:|functions\.|function<｜tool▁sep｜>)([\w.-]+)'
    r"|\A[\s\[]*([\w.-]+)\s*(?:<arg_key>|<｜tool▁sep｜>|\[ARGS\]|\[CALL_ID\]|\()"
)
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}


@dataclass(frozen=True)
class ParsedTurn:
    """What a model wrote in one turn.

    Attributes:
        message: In transformers' form, with `content` and perhaps `reasoning_content` and
            `tool_calls`. A malformed call stays in the content, as it was written.
        calls: All of them in their order, the malformed ones included.
    """

    message: Message
    calls: list[Call]


def parse_calls(parts: Parts, tools: Tools) -> ParsedTurn:
    """Nothing that the model wrote is run, and none of it raises an error.

    Args:
        parts: From a reader that was given the model's `call_format`.
        tools: The definitions by which arguments that were written as text get their types.
    """
    content, reasoning, calls = [], [], []
    tool_calls: list[dict[str, Any]] = []
    for stretch in parts.stretches:
        if stretch.kind == "reasoning":
            reasoning.append(stretch.body.strip())
        elif stretch.kind == "content":
            content.append(stretch.body)
        else:
            try:
                written = _read_calls(stretch, tools)
            except ValueError as error:
                calls.append(Call(_name_in(stretch), {}, f"The call is malformed: {error}."))
                content.append(stretch.whole)
                continue
            tool_calls += (x.in_transformers_form() for x in written)
            # A tool gets a copy, since it may change its arguments.
            calls += [Call(x.name, json.loads(json.dumps(x.arguments))) for x in written]
    message: Message = {"role": "assistant", "content": "".join(content).strip()}
    if any(reasoning):
        message["reasoning_content"] = "\n".join(filter(None, reasoning))
    if tool_calls:
        message["tool_calls"] = tool_calls
    return ParsedTurn(message, calls)


def call_format(chat: Chat, tools: Tools) -> Format:
    """The known format and the response template, if they read back what the template writes.

    A response template often misses a call that is malformed near its start, and a known format
    lacks what is particular to one model. So where both read the test call, both are used.
    Raises RLHFError if the model cannot be shown `tools`, or no call could be recognized.
    """
    chat.require_shown(tools)
    try:
        declared = [x for x in declared_format(chat.tokenizer, strict=True) if x.kind == "calls"]
    except ValueError as error:
        raise RLHFError(
            f"The response template is not valid: {first_line(error)}. {TOOLS_ADVICE}"
        ) from None
    example = Call("look_up", {"text": "a b", "count": 3})
    calling = example_message("assistant", tool_calls=[example.in_transformers_form()])
    try:
        row = chat.encode([ASKING, calling], 1, TemplateInputs(tools))
    except BadRow:
        if declared:
            return declared
        raise RLHFError(f"The chat template has no place for a tool call. {TOOLS_ADVICE}") from None
    turn = [token for token, is_own in zip(row.ids, row.response, strict=True) if is_own]
    prefix = row.ids[: row.response.index(True)]

    def read(regions: Format) -> ParsedTurn:
        return parse_calls(ResponseReader(chat, regions).read(prefix, turn), None)

    def reads_back(regions: Format) -> bool:
        return bool(regions) and read(regions).calls == [example]

    found = ResponseReader(chat).read(prefix, turn).stretches
    written = "".join(stretch.whole for stretch in found if stretch.kind != "reasoning")
    readers = filter(reads_back, [*FORMATS.values(), json_between_tags(written)])
    known = min(readers, key=lambda regions: bool(read(regions).message["content"]), default=())
    if regions := [*known, *(declared if reads_back(declared) else ())]:
        return regions
    raise RLHFError(
        f"The chat template writes a tool call as {written!r}. That is no known format, and the "
        f"tokenizer has no response template that reads it. {TOOLS_ADVICE}"
    )


def _read_calls(stretch: Stretch, tools: Tools) -> list[Call]:
    """The calls in a stretch, with their arguments' types. Raises ValueError if it is malformed."""
    assert stretch.region and stretch.region.read
    if not stretch.is_closed:
        raise ValueError("it is not closed")
    try:
        calls = [_with_types(x, tools) for x in stretch.region.read(stretch.body, stretch.captures)]
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not calls or not all(call.name for call in calls):
        raise ValueError("it names no tool")
    for call in calls:
        _require_json([call.name, call.id, call.arguments])
    return calls


def _require_json(value: Any) -> None:
    """Python reads more than JSON has, and a message has to be written as JSON again."""
    if len(list(nesting_levels(value))) >= MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError):
        raise ValueError("it has a number or a character that JSON does not allow") from None


def _with_types(call: Call, tools: Tools) -> Call:
    if not isinstance(call.arguments, dict):
        raise ValueError("its arguments have to be an object")
    schemas = next((parameters_of(x) for x in tools or () if name_of(x) == call.name), {})
    arguments = {
        key: _cast(x, _types(schemas.get(key)), call.is_text) if isinstance(x, str) else x
        for key, x in call.arguments.items()
    }
    return replace(call, arguments=arguments)


def _cast(text: str, types: set[str], has_no_quotes: bool) -> Any:
    """`text` as a value of one of a schema's `types`. It stays text if it holds no such value."""
    if "string" in types:
        is_null = has_no_quotes and "null" in types and text in ("null", "None")
        return None if is_null else text
    with suppress(ValueError):
        if not types:
            return json.loads(text) if has_no_quotes else text
        value = read_value(text)
        if "integer" in types and isinstance(value, float) and value.is_integer():
            return value if "number" in types else int(value)
        if any(type(value) in _JSON_TYPES.get(name, ()) for name in types):
            return value
    return text


def _types(schema: Any) -> set[str]:
    """The JSON types that a parameter's schema allows. Empty if it does not say."""
    if not isinstance(schema, dict):
        return set()
    types = {name for name in as_items(schema.get("type")) if isinstance(name, str)}
    types = types.union(*(_types(x) for key in ("anyOf", "oneOf") for x in schema.get(key) or ()))
    return types | {"null"} if types and schema.get("nullable") else types


def _name_in(stretch: Stretch) -> str:
    found = _NAME.search(stretch.body[:300])
    return stretch.captures.get("name") or (found[1] or found[2] if found else "")
