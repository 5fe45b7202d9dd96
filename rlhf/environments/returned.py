"""Check what an environment returned. Each `name` is that of the method, for the message."""

import copy
import math
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from PIL import Image

from rlhf.batch import Messages, Prompt
from rlhf.chat.messages import Message, is_image_part
from rlhf.environments.interface import EnvironmentFailed
from rlhf.errors import BadRow
from rlhf.images.files import copy_image, source_in
from rlhf.images.marks import mark_of, with_marks
from rlhf.values import as_items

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
    if (text := read_content(name, value)) is not None:
        return text
    given = [value] if isinstance(value, Mapping) else value
    messages = [_message(name, x) for x in given] if isinstance(given, list | tuple) else [{}]
    if not all(messages):
        raise unexpected(name, f"as its observation text, or {_MESSAGES}", value)
    return messages


def read_content(name: str, content: Any) -> str | None:
    """Text with the marks of its images, if that is all there is. Both may come in parts."""
    parts = content if isinstance(content, list | tuple) else [content]
    texts, has_image = [], any(map(_is_image, parts))
    if not has_image and not (isinstance(content, list) and content):
        return encodable(content) if isinstance(content, str) else None
    for part in parts:
        if _is_image(part):
            with _blaming(name):
                texts.append(mark_of(copy_image(source_in(part))))
        elif isinstance(part, Mapping) and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif isinstance(part, str) and has_image:
            texts.append(part)
        else:
            return None
    return encodable("".join(texts))


def with_spelled_images(name: str, text: str, images: Any) -> str:
    """As OpenRLHF's feedback has them: where the text spells one, or else before it."""
    with _blaming(name):
        return with_marks(text, [copy_image(source_in(x)) for x in as_items(images)])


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


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """An image that can't be read is the environment's fault, not the row's."""
    try:
        yield
    except BadRow as fault:
        raise EnvironmentFailed(f"In what {name} returned, {fault}.") from None


def _scalar(value: Any) -> Any:
    """The number in a tensor or an array of one element, or None if there are more."""
    if hasattr(value, "shape"):
        return value.item() if math.prod(value.shape) == 1 else None
    return value


def _is_image(part: Any) -> bool:
    return isinstance(part, Image.Image) or is_image_part(part)


def _message(name: str, value: Any) -> Message:
    """Empty if `value` is no message."""
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        return {}
    content = read_content(name, value.get("content"))
    if content is None and not value.get("tool_calls"):
        return {}
    return copy.deepcopy({**value, "content": content or ""})
