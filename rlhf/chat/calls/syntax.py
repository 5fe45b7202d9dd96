"""Read the text of a call, in each syntax that models write: JSON, tags, Python and Gemma's.

A reader takes the text between a call's opening and its end, and returns the calls in it. It raises
ValueError, in words for the model, if the text is malformed. Each takes linear time.
"""

import ast
import json
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

from rlhf.chat.tool_calls import function_of, json_values, name_of
from rlhf.values import as_items

_SEPARATOR = re.compile(r"[\s;,]*")
_GEMMA_QUOTE = '<|"|>'
_GEMMA_KEY = re.compile(r"(?<=[{,])\s*+([^\s\"{}\[\],:]++)\s*+:")
_PRINTED_CONSTANT = re.compile(r"\b(?:None|True|False)(?=\s*+[,}\]])")  # as Jinja prints them
_PYTHON_CONSTANTS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class Call:
    """A call of a tool, as the model wrote it.

    Attributes:
        name: The tool's, or "" if the call is too malformed to tell.
        arguments: By name.
        problem: Why it can't be run as written, in words for the model. None if it is well formed.
        is_text: The syntax has no types, so every value was written as text.
        id: What the model called this call, in the formats that have such a thing.
    """

    name: str
    arguments: Any = field(default_factory=dict)
    problem: str | None = None
    is_text: bool = field(default=False, compare=False)
    id: str | None = field(default=None, compare=False)

    def in_transformers_form(self) -> dict[str, Any]:
        form = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return {"id": self.id, **form} if self.id else form


def json_calls(text: str) -> list[Call]:
    """{"name": "f", "arguments": {...}}, several of those, or a list of them."""
    values = list(json_values(text, _SEPARATOR))
    return [from_object(x) for value in values for x in as_items(value)]


def from_object(value: Any) -> Call:
    """A call from an object with a name and its arguments, flat or under "function"."""
    name, function = name_of(value), function_of(value)
    if name is None:
        raise ValueError('it has to be an object with "name" and "arguments"')
    keys = [key for key in function if key not in ("name", "type", "id")]
    if keys not in ([], ["arguments"], ["parameters"]):
        raise ValueError('its arguments have to stand together, under "arguments"')
    arguments = function[keys[0]] if keys else None
    if isinstance(arguments, str):  # as in OpenAI's API
        arguments = _json_arguments(arguments)
    call_id = value.get("id") if isinstance(value.get("id"), str) else None
    return Call(name, {} if arguments is None else arguments, id=call_id)


def llama_calls(text: str) -> list[Call]:
    """JSON, or a call of a built-in tool such as brave_search.call(query="...")."""
    return json_calls(text) if text.lstrip().startswith("{") else python_calls(text)


def mistral_calls(text: str) -> list[Call]:
    """A JSON list, or f[ARGS]{...} with an optional [CALL_ID]id after the name."""
    if text.lstrip().startswith(("[", "{")):
        return json_calls(text)
    header, arguments = _split(text, "[ARGS]")
    name, _, call_id = header.partition("[CALL_ID]")
    return [Call(name.strip(), _json_arguments(arguments), id=call_id or None)]


def deepseek_call(text: str) -> list[Call]:
    """f<｜tool▁sep｜>{...}, or function<｜tool▁sep｜>f and the arguments in a JSON code block."""
    name, arguments = _split(text, "<｜tool▁sep｜>")
    if name.strip() == "function" and not arguments.lstrip().startswith("{"):
        name, _, block = arguments.partition("\n")
        arguments = block.strip().removeprefix("```json").removesuffix("```")
    return [Call(name.strip(), _json_arguments(arguments))]


def harmony_call(text: str) -> list[Call]:
    """functions.f, the rest of the message's header, and <|message|>{...}."""
    header, arguments = _split(text, "<|message|>")
    name = re.split(r"[\s<]", header, maxsplit=1)[0].removeprefix("functions.")
    return [Call(name, _json_arguments(arguments))]


def gemma_call(text: str) -> list[Call]:
    """call:f{key:<|"|>text<|"|>,n:1}, which is JSON with bare keys and quotes of its own."""
    name, rest = _split(text, "{")
    parts = ("{" + rest).split(_GEMMA_QUOTE)
    if len(parts) % 2 == 0:
        raise ValueError(f"a text in it is not closed with {_GEMMA_QUOTE}")
    parts[::2] = [
        _PRINTED_CONSTANT.sub(
            lambda x: json.dumps(read_value(x[0])), _GEMMA_KEY.sub(r'"\1":', part)
        )
        for part in parts[::2]
    ]
    parts[1::2] = map(json.dumps, parts[1::2])
    return [Call(name.strip().removeprefix("call:"), _json_arguments("".join(parts)))]


def xml_call(text: str) -> list[Call]:
    """<function=f><parameter=key>value</parameter></function>, with each on a line of its own."""
    calls = []
    for function in _elements(text, "<function=", "</function>"):
        name, body = _split(function, ">")
        pairs = (_split(x, ">") for x in _elements(body, "<parameter=", "</parameter>"))
        arguments = {key: value.removeprefix("\n").removesuffix("\n") for key, value in pairs}
        calls.append(Call(name.strip(), arguments, is_text=True))
    return calls


def glm_call(text: str) -> list[Call]:
    """f<arg_key>key</arg_key><arg_value>value</arg_value>"""
    name = text.partition("<arg_key>")[0]
    if not re.fullmatch(r"[\w.-]+", name.strip()):
        raise ValueError("it has to start with the tool's name, followed by <arg_key>")
    arguments = {}
    for pair in _elements(text[len(name) :], "<arg_key>", "</arg_value>"):
        key, value = _split(pair, "</arg_key>")
        arguments[key.strip()] = _split(value, "<arg_value>")[1]
    return [Call(name.strip(), arguments, is_text=True)]


def dsml_calls(text: str) -> list[Call]:
    """DeepSeek's <invoke name="f"><parameter name="key" string="true">value</parameter></invoke>"""
    text, calls = re.sub("｜DSML｜ ?", "｜DSML｜", text), []
    for invoke in _elements(text, '<｜DSML｜invoke name="', "</｜DSML｜invoke>"):
        (name, body), arguments = _split(invoke, '">'), {}
        for parameter in _elements(body, '<｜DSML｜parameter name="', "</｜DSML｜parameter>"):
            key, rest = _split(parameter, '" string="')
            is_string, value = _split(rest, '">')
            arguments[key] = value if is_string == "true" else _json_arguments(value)
        calls.append(Call(name, arguments))
    return calls


def python_calls(text: str) -> list[Call]:
    """f(x=1), one a line or in a list. The text is only parsed, and values have to be literals."""
    calls = []
    for statement in _python_tree(text).body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        for node in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(node, ast.Call) or node.args or not all(x.arg for x in node.keywords):
                raise ValueError("it has to be written as name(argument=value)")
            arguments = {x.arg: _literal(x.value) for x in node.keywords}
            calls.append(Call(ast.unparse(node.func).removesuffix(".call"), arguments))
    return calls


def read_value(text: str) -> Any:
    """What a text holds as JSON or as a literal of Python. Raises ValueError if it is neither."""
    try:
        return json.loads(text)
    except ValueError:
        statements = _python_tree(text).body
    if len(statements) != 1 or not isinstance(statements[0], ast.Expr):
        raise ValueError("it is not a value")
    return _literal(statements[0].value)


def _python_tree(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as "\d"
            return ast.parse(text.strip())
    except (SyntaxError, MemoryError):  # the latter is how the parser refuses deep nesting
        raise ValueError("it is not valid Python") from None


def _literal(node: ast.expr) -> Any:
    """The value of a literal. Templates print nested ones as JSON, with true, false and null."""
    if isinstance(node, ast.Name) and node.id in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return list(map(_literal, node.elts))
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        pairs = zip(node.keys, node.values, strict=True)
        return {_literal(key): _literal(value) for key, value in pairs if key}
    match node:
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    raise ValueError("its arguments have to be plain values")


def _json_arguments(text: str) -> Any:
    values = list(json_values(text, _SEPARATOR))
    if len(values) > 1:
        raise ValueError("more text follows its arguments")
    return values[0] if values else {}


def _elements(text: str, opening: str, closing: str) -> list[str]:
    """What stands between each `opening` and its `closing`. Only spaces may lie outside them.

    A `closing` that neither an `opening` nor the end follows is part of a value.
    """
    ends = rf"{re.escape(closing)}(?=\s*+(?:{re.escape(opening)}|\Z))"
    *elements, rest = (part.lstrip() for part in re.split(ends, text))
    if not all(element.startswith(opening) for element in elements):
        raise ValueError(f"{closing} has no {opening}")
    if rest:
        raise ValueError(f"{closing if rest.startswith(opening) else opening} is missing")
    return [element.removeprefix(opening) for element in elements]


def _split(text: str, separator: str) -> tuple[str, str]:
    before, found, after = text.partition(separator)
    if not found:
        raise ValueError(f"{separator} is missing")
    return before, after
