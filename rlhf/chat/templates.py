"""Choose the chat template, and supply one for a model that has none."""

import re
from pathlib import Path
from typing import Any

from rlhf.errors import RLHFError

# The response simply continues the prompt, as in a base model's own training.
PLAIN = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}"
    "{% elif message['role'] != 'user' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)

# "User: ...\n\nAssistant: ...", with EOS closing each of the assistant's turns.
DIALOGUE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}{{ message['role'] | capitalize }}: "
    "{% if message['reasoning_content'] %}<think>{{ message['reasoning_content'] }}</think>"
    "{% endif %}{{ message['content'] }}"
    "{% if message['tool_calls'] %}{{ message['tool_calls'] | tojson }}{% endif %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% if not loop.last or message['role'] != 'assistant' or add_generation_prompt %}"
    "{{ '\\n\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

# The prompt that safe-rlhf's models were trained with.
SAFE_RLHF = (
    "BEGINNING OF CONVERSATION: {% for message in messages %}"
    "{% if message['role'] == 'user' %}USER: {{ message['content'] }} ASSISTANT:"
    "{% elif message['role'] == 'assistant' %}{{ message['content'] }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)

# For encoders such as BERT, whose tokenizers have a separator token.
ENCODER = "{{ cls_token }}{% for turn in messages %}{{ turn.content }}{{ sep_token }}{% endfor %}"

# The tools stand in the system turn, one a line. A call is
# <tool_call>{"name":"f","arguments":{"x":1}}</tool_call>, and each result is a turn of its own.
# It needs the macros `start` and `end`, which go around a turn, and `generation_prompt`.
_TOOLS = (
    "{% macro compact(value) %}{{ value | tojson(separators=(',', ':')) }}{% endmacro %}"
    "{% set system = messages[:1] | selectattr('role', 'eq', 'system') | list if tools else [] %}"
    "{% if tools %}{{ start('system') }}"
    "{% for message in system %}{{ message['content'] }}{{ '\\n\\n' }}{% endfor %}Tools:"
    "{% for tool in tools %}{{ '\\n' }}{{ compact(tool['function'] or tool) }}{% endfor %}"
    "{{ end('system') }}{% endif %}"
    "{% for message in messages[system | length:] %}{{ start(message['role']) }}"
    "{% if message['reasoning_content'] %}<think>{{ message['reasoning_content'] }}</think>"
    "{% endif %}{{ message['content'] or '' }}"
    "{% for call in message['tool_calls'] or [] %}{% set function = call['function'] or call %}"
    "{% if message['content'] or not loop.first %}{{ '\\n' }}{% endif %}<tool_call>"
    "{{ compact({'name': function['name'], 'arguments': function['arguments'] or {}}) }}"
    "</tool_call>{% endfor %}{{ end(message['role']) }}{% endfor %}"
    "{% if add_generation_prompt %}{{ generation_prompt }}{% endif %}"
)
TOOLS_IN_CHATML = (
    "{% macro start(role) %}<|im_start|>{{ role }}{{ '\\n' }}{% endmacro %}"
    "{% macro end(role) %}<|im_end|>{{ '\\n' }}{% endmacro %}"
    "{% set generation_prompt = start('assistant') %}" + _TOOLS
)
TOOLS_IN_DIALOGUE = (
    "{% macro start(role) %}{{ role | capitalize }}: {% endmacro %}"
    "{% macro end(role) %}{{ eos_token if role == 'assistant' }}{{ '\\n\\n' }}{% endmacro %}"
    "{% set generation_prompt = 'Assistant:' %}" + _TOOLS
)

_NAMED = {"plain": PLAIN, "dialogue": DIALOGUE, "tools": TOOLS_IN_DIALOGUE, "safe_rlhf": SAFE_RLHF}


def set_template(tokenizer: Any, choice: str, default: str = "plain") -> None:
    """Give the tokenizer the chat template that `data.template` asks for.

    The template is exported with the model, so that the next stage renders rows in the same way.
    So is the response template, with which transformers parses what the model writes.

    Args:
        choice: "auto", the name of a built-in template, or the path of a Jinja file.
        default: The built-in template that "auto" means for a tokenizer without one. It is "tools"
            for a run that has some.
    """
    if choice == "auto" and not tokenizer.chat_template:
        choice = default
    if choice != "auto":
        tokenizer.chat_template = choose_template(tokenizer, choice)
    if choice in _NAMED:  # the model's own response template describes another format
        tokenizer.init_kwargs.pop("response_template", None)
        tokenizer.response_template = _tools_response(tokenizer) if choice == "tools" else None


def choose_template(tokenizer: Any, choice: str) -> str:
    """The Jinja source of a built-in template, or of the one in a file."""
    if choice not in _NAMED:
        try:
            return Path(choice).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise RLHFError(
                f"data.template={choice}: give auto, {', '.join(_NAMED)} or an existing Jinja file."
            ) from None
    if choice == "tools" and _has_chatml(tokenizer):
        return bos_prefix(tokenizer) + TOOLS_IN_CHATML
    if tokenizer.eos_token is None:
        raise RLHFError("The tokenizer has no EOS token, so a response could never end.")
    return bos_prefix(tokenizer) + _NAMED[choice]


def _has_chatml(tokenizer: Any) -> bool:
    return {"<|im_start|>", "<|im_end|>"} <= tokenizer.get_added_vocab().keys()


def _tools_response(tokenizer: Any) -> dict[str, Any]:
    """The response template that goes with the chat template `tools`."""
    is_chatml = _has_chatml(tokenizer)
    terminator = "<|im_end|>" if is_chatml else tokenizer.eos_token
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|im_start|>assistant\n" if is_chatml else "Assistant:",
        "fields": {
            "reasoning_content": {"open_pattern": " ?<think>", "close": "</think>"},
            "tool_calls": {
                "open_pattern": r"\s?<tool_call>",
                "close": "</tool_call>",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": "{content}"},
            },
            "content": {"close_pattern": re.escape(terminator) + r"\s*"},
        },
    }


def bos_prefix(tokenizer: Any) -> str:
    """Jinja that starts a text as the tokenizer would when it adds its own special tokens.

    Rendered conversations are tokenized without that step, so a BOS has to come from the template.
    """
    own = tokenizer("a")["input_ids"]
    if own[:1] != [tokenizer.bos_token_id]:
        return ""
    # SentencePiece puts a space before a text's first word, but not after a BOS in the text.
    bare, spaced = (
        tokenizer(f"{tokenizer.bos_token}{gap}a", add_special_tokens=False)["input_ids"]
        for gap in ("", " ")
    )
    if own[: len(bare)] != bare and own[: len(spaced)] == spaced:
        return "{{ bos_token }}{{ ' ' }}"
    return "{{ bos_token }}"
