"""From a row's fields to the conversation that a trainer needs."""

from typing import Any

from rlhf.batch import Messages, Prompt
from rlhf.data.chat import BadRow, as_messages, with_response

ROLES = ("system", "user", "assistant", "tool")


def demonstration(fields: dict[str, Any]) -> tuple[Messages, int]:
    if "messages" in fields:
        return _messages(fields, "messages"), 0
    asked = prompt(fields)
    return with_response(asked, _text(fields, "response")), len(as_messages(asked))


def preference(fields: dict[str, Any]) -> tuple[Messages, Messages]:
    asked = prompt(fields)
    return with_response(asked, _text(fields, "chosen")), with_response(asked, _text(fields, "rejected"))


def prompt(fields: dict[str, Any]) -> Prompt:
    if isinstance(fields.get("prompt"), list):
        return _messages(fields, "prompt")
    return _text(fields, "prompt")


def _text(fields: dict[str, Any], name: str) -> str:
    if not isinstance(fields.get(name), str):
        raise BadRow(f"field {name!r} must be text")
    return fields[name]


def _messages(fields: dict[str, Any], name: str) -> Messages:
    for message in fields[name]:
        if message["role"] not in ROLES:
            raise BadRow(f"field {name!r} has the role {message['role']!r}")
    return fields[name]
