"""Check what an environment returned. Each `name` is that of the method, for the message."""

import copy
import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rlhf.batch import Messages, Prompt
from rlhf.environments.interface import EnvironmentFailed

_MESSAGES = 'a list of messages, each with a "role" and text as its "content"'
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def unexpected(name: str, expected: str, value: Any) -> EnvironmentFailed:
    return EnvironmentFailed(f"{name} must return {expected}, not {_SHORT.repr(value)}.")


def encodable(text: str) -> str:
    """Tokenizers refuse a lone surrogate, which a file's name or a JSON escape can produce."""
    return text.encode(errors="replace").decode()


def read_text(name: str, what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise unexpected(name, f"text as {what}", value)
    return encodable(value)


def read_reward(name: str, value: Any) -> float:
    number = _scalar(value)
    with suppress(TypeError, OverflowError):
        if math.isfinite(number):
            return float(number)
    raise unexpected(name, "a finite number as the reward", value)


def read_flag(name: str, what: str, value: Any) -> bool:
    flag = _scalar(value)
    if not isinstance(flag, int | float) or flag not in (0, 1):
        raise unexpected(name, f"True or False as {what}", value)
    return bool(flag)


def read_fields(name: str, value: Any, *keys: str) -> list[Any]:
    if not isinstance(value, Mapping) or not all(key in value for key in keys):
        raise unexpected(name, f"a dict with {', '.join(map(repr, keys))}", value)
    return [value[key] for key in keys]


def read_observation(name: str, value: Any) -> Prompt:
    """Text or messages. The messages are copies, since the environment may change its own."""
    if (text := _text_of(value)) is not None:
        return text
    messages = [value] if isinstance(value, Mapping) else value
    if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
        raise unexpected(name, f"as its observation text, or {_MESSAGES}", value)
    return [
        copy.deepcopy(dict(x)) | {"content": _text_of(x.get("content") or "")} for x in messages
    ]


def as_messages(prompt: Prompt) -> Messages:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if prompt else []
    return copy.deepcopy(prompt)


def joined(prompt: Prompt, added: Prompt, separator: str = "") -> Prompt:
    """Text continues the user's last message. Messages follow it, but a system message leads."""
    if not added:
        return prompt
    if isinstance(prompt, str) and isinstance(added, str):
        return prompt + separator + added if prompt else added
    messages = as_messages(prompt)
    if isinstance(added, str):
        if not messages or messages[-1]["role"] != "user":
            return messages + as_messages(added)
        last = messages.pop()
        return [*messages, last | {"content": joined(last["content"], added, separator)}]
    if added[0]["role"] == "system" and all(x["role"] != "system" for x in messages):
        return [added[0], *messages, *added[1:]]
    return messages + added


def _scalar(value: Any) -> Any:
    """The number in a tensor or an array of one element, or None if there are more."""
    if hasattr(value, "shape"):
        return value.item() if math.prod(value.shape) == 1 else None
    return value


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        return False
    return _text_of(value.get("content")) is not None or bool(value.get("tool_calls"))


def _text_of(content: Any) -> str | None:
    """Text, which may come in parts such as {"type": "text", "text": …}. Otherwise None."""
    if isinstance(content, list) and content:
        parts = [x.get("text") if isinstance(x, Mapping) else None for x in content]
        content = "".join(map(str, parts)) if all(isinstance(x, str) for x in parts) else None
    return encodable(content) if isinstance(content, str) else None
