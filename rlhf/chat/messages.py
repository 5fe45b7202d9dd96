"""Check a row's values, and bring conversations in any framework's style to transformers' form.

In that form a message has a `role` (system, user, assistant or tool) and text as its `content`. An
assistant's message may also have `tool_calls` and reasoning. Other keys are kept as they are.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from rlhf.batch import Messages, Prompt
from rlhf.chat.tool_calls import make_call, name_of, parse_call_turn, with_parsed_arguments
from rlhf.errors import BadRow, did_you_mean
from rlhf.images.files import ImageFile, is_url, looks_like_image, read_image, source_in
from rlhf.images.marks import SLOT, interleaved, mark_of, require_count
from rlhf.values import as_flag, as_items, describe_value

Message = dict[str, Any]

# The keys that data sets and chat templates use for an assistant's reasoning.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The key under which a turn that was written as a call keeps its original text.
CALL_TEXT = "call_text"
# The key under which a tool's message keeps a result that was a list, for reward functions.
LIST_RESULT = "list_result"
# The key under which a message lists the source of each SLOT in its content, until `with_images`.
# For a part that has none, that is its index among the row's images, or None.
IMAGE_SOURCES = "image_sources"

_CALL_ROLES = ("function_call", "tool_call", "tool_calls")  # the content is the call itself
_RESULT_ROLES = ("function", "function_response", "observation", "tool_response", "tool_result")
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys((*_RESULT_ROLES, "ipython"), "tool"),
}
_SPEAKER = re.compile(r"(?:^\s*|\n\n+)(?:#+ ?)?(Human|Assistant):\n? ?")

# The types of a content's parts.
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")

# Keys that say whether a turn is trained, with the value that means "yes".
_LOSS_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_scale", "loss_weight", "loss_mask"), True),
    **dict.fromkeys(("step_loss_mask", "train", "training", "trainable"), True),
    "masked": False,
}


def as_text(value: Any, field: str) -> str:
    """`value`, if it is valid text. `field` names it in the error message."""
    if not isinstance(value, str):
        hint = " (put it in quotes)" if isinstance(value, int | float) else ""
        raise BadRow(f"field {field!r} must be text, not {describe_value(value)}{hint}")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise BadRow(f"field {field!r} holds half of a Unicode character")
    return value


def well_formed(text: str) -> str:
    """`text` with each half of a Unicode character replaced, since no tokenizer takes one."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def as_list(value: Any, field: str) -> list[Any]:
    """`value` as a list. It may be an array, or JSON text as in a table's cell."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRow(f"field {field!r} must be a list, and is not valid JSON") from None
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise BadRow(f"field {field!r} must be a list, not {describe_value(value)}")
    return list(value)


def as_messages(prompt: Prompt) -> Messages:
    """A prompt as a list of messages. A text becomes one message from the user."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_response(prompt: Prompt, response: str) -> Messages:
    """The conversation in which the assistant answers `prompt` with `response`."""
    return [*as_messages(prompt), {"role": "assistant", "content": response}]


def with_system(prompt: Prompt, system: str | None) -> Prompt:
    """`prompt` with the system message `system` first, unless it already starts with one."""
    messages = as_messages(prompt)
    if system is None or (messages and messages[0]["role"] == "system"):
        return prompt
    return [{"role": "system", "content": system}, *messages]


def to_messages(value: Any, field: str) -> Messages:
    """Check and convert a message or a list of messages. `field` names it in error messages.

    The result can have another length: turns that are calls join the assistant's turn before them,
    and tool results that were parts of a user's message become messages of their own.
    """
    items = [value] if isinstance(value, dict) else as_list(value, field)
    if not items:
        raise BadRow(f"field {field!r} holds no messages")
    messages: Messages = []
    unanswered: list[str | None] = []  # the names of the converted calls that await a result
    for index, item in enumerate(items):
        for message in _convert(item, f"{field}[{index}]"):
            if CALL_TEXT in message:
                unanswered += map(name_of, message["tool_calls"])
            elif message["role"] != "tool":
                unanswered.clear()
            elif unanswered:
                message.setdefault("name", unanswered.pop(0))
            if CALL_TEXT in message and messages and _can_join(messages[-1], message):
                message = _joined(messages.pop(), message)
            messages.append(message)
    return messages


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") in _IMAGE_PARTS or {k for k in part if part[k] is not None} == {"image"}


def with_images(message: Message, read: Callable[[Any], ImageFile]) -> Message:
    """A message of `to_messages` with the marks of its images. `read` is given each source."""
    if IMAGE_SOURCES not in message:
        return message
    marks = [mark_of(read(source)) for source in message[IMAGE_SOURCES]]
    rest = {key: value for key, value in message.items() if key != IMAGE_SOURCES}
    require_count(len(pieces := message["content"].split(SLOT)) - 1, len(marks))
    return rest | {"content": interleaved(pieces, marks)}


def read_prompt(prompt: Prompt) -> Prompt:
    """One that a program gives, with the marks of any images among its messages' parts."""
    if isinstance(prompt, str) or all(isinstance(x.get("content"), str) for x in prompt):
        return prompt
    return [with_images(message, read_image) for message in to_messages(prompt, "prompt")]


def parse_transcript(text: str) -> Messages | None:
    """The turns of "Human: ...\\n\\nAssistant: ...", or None if the text is no such transcript."""
    before, *parts = _SPEAKER.split(text)
    if before or len(parts) < 4:
        return None
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLES[speaker.lower()], "content": words} for speaker, words in turns]


def reasoning_keys(message: Message) -> list[str]:
    """The keys under which a message has reasoning. `"thinking": true` is only a switch."""
    return [key for key in REASONING_KEYS if message.get(key) and message[key] is not True]


def is_trained(message: Message) -> bool:
    """Whether an assistant's message is to be learnt: a flag such as `"loss": false` says no."""
    trained = True
    for key in _LOSS_FLAGS.keys() & message.keys():
        flag = as_flag(message[key])
        if flag is None:
            raise BadRow(
                f"a message's {key!r} must be true, false, 1 or 0, not "
                f"{describe_value(message[key])}: a turn is either trained or not"
            )
        trained = trained and flag == _LOSS_FLAGS[key]
    return trained


def _convert(item: Any, field: str) -> Messages:
    if not isinstance(item, dict):
        raise BadRow(
            f"field {field!r} must be a message with role and content, not {describe_value(item)}"
        )
    # Arrow fills in the keys that only other messages have with nulls.
    rest = {str(key).strip().lower(): x for key, x in item.items() if x is not None}
    role_key, content_key = ("from", "value") if "from" in rest else ("role", "content")
    written_role = as_text(rest.pop(role_key, None), f"{field}.{role_key}")
    role = written_role.strip().lower().replace("-", "_")
    if role not in _ROLES:
        problem = f"field '{field}.{role_key}' has the unknown role {written_role!r}."
        raise BadRow((problem + did_you_mean(role, _ROLES)).rstrip(".?"))
    content, content_field = rest.pop(content_key, None), f"{field}.{content_key}"
    content = content.tolist() if hasattr(content, "tolist") else content
    calls = _pop_calls(rest, field)
    message = {"role": _ROLES[role], "content": "", **rest}
    if calls:
        message["tool_calls"] = calls
    else:
        message.pop(CALL_TEXT, None)

    if role in _CALL_ROLES and not calls:
        message["content"], message["tool_calls"] = parse_call_turn(content, content_field)
        message[CALL_TEXT] = content if isinstance(content, str) else _as_json(content)
    elif message["role"] == "tool" and _is_json_result(content):
        message["content"] = _as_json(content)
    elif isinstance(content, list | dict):
        return _with_parts(message, content, content_field)
    elif content is not None or not calls:
        message["content"] = as_text(content, content_field)
    return [message]


def _pop_calls(message: Message, field: str) -> list[Any]:
    """Take a message's calls out of it: `tool_calls`, and OpenAI's older `function_call`."""
    listed = message.pop("tool_calls", "")
    listed = [] if isinstance(listed, str) and not listed.strip() else listed
    listed = [listed] if isinstance(listed, dict) else as_list(listed, f"{field}.tool_calls")
    calls = list(map(with_parsed_arguments, listed))
    if single := message.pop("function_call", None):
        calls.append(make_call(with_parsed_arguments(single), f"{field}.function_call"))
    return calls


def _is_json_result(content: Any) -> bool:
    """Whether a tool's result is data, such as a number or an object, rather than typed parts."""
    if content is None or isinstance(content, str):
        return False
    parts = as_items(content)
    if all(isinstance(part, str) for part in parts):
        return not parts
    has_type = (isinstance(part, dict) and part.get("type") in _TEXT_PARTS[1:] for part in parts)
    only_text = (isinstance(part, dict) and part.keys() == {"text"} for part in parts)
    return not any(has_type) and not any(map(_shows_image, parts)) and not all(only_text)


def _shows_image(part: Any) -> bool:
    """A tool's result may only tell of an image, as a search's does."""
    if not (is_image_part(part) and part.get("type")):
        return False
    if (source := source_in(part)) is None:
        return all(x is None or key in ("type", "index") for key, x in part.items())
    return looks_like_image(source) and not is_url(source)


def _with_parts(message: Message, content: Any, field: str) -> Messages:
    """Fill `message` from typed parts. Parts that are tool results become messages before it."""
    results: Messages = []
    for index, part in enumerate(as_items(content)):
        where = f"{field}[{index}]"
        kind = part.get("type") if isinstance(part, dict) else None
        if is_image_part(part):
            if message["role"] == "assistant":
                raise BadRow(f"field {where!r} is an image, and the assistant writes only text")
            source = source_in(part)
            message["content"] += SLOT
            sources = message.setdefault(IMAGE_SOURCES, [])
            sources.append(part.get("index") if source is None else source)
        elif kind in _TEXT_PARTS:
            message["content"] += _text_of_part(part, where)
        elif kind in _REASONING_PARTS:
            key = next((key for key in REASONING_KEYS if key in message), REASONING_KEYS[0])
            message[key] = as_text(message.get(key, ""), key) + _text_of_part(part, where)
        elif kind in _CALL_PARTS:
            call = with_parsed_arguments(part.get("value") or part.get(kind) or part)
            message.setdefault("tool_calls", []).append(make_call(call, where))
        elif kind == "tool_result":
            result = {"content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
            results += _convert({"role": "tool", **result}, where)
        elif part.get("text"):
            message["content"] += _text_of_part(part, where)
        else:
            raise BadRow(
                f"field {where!r} has the type {kind!r}, and only text and images are read"
            )
    is_empty = not message["content"] and "tool_calls" not in message
    return results if results and is_empty else [*results, message]


def _text_of_part(part: Any, field: str) -> str:
    if isinstance(part, dict):
        keys = ("text", "value", "content", *REASONING_KEYS)
        part = next((part[key] for key in keys if part.get(key) is not None), None)
    return as_text(part, f"{field}.text")


def _can_join(previous: Message, call_turn: Message) -> bool:
    return previous["role"] == "assistant" and is_trained(previous) == is_trained(call_turn)


def _joined(previous: Message, call_turn: Message) -> Message:
    """One assistant's message with the text and the calls of both."""
    texts = (previous.get(CALL_TEXT, previous["content"]), call_turn[CALL_TEXT])
    joined = call_turn | previous
    joined["content"] = previous["content"] + call_turn["content"]
    joined["tool_calls"] = previous.get("tool_calls", []) + call_turn["tool_calls"]
    joined[CALL_TEXT] = "\n".join(filter(None, texts))
    if CALL_TEXT not in previous and "tool_calls" in previous:
        del joined[CALL_TEXT]  # the earlier calls were never text
    return joined


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
