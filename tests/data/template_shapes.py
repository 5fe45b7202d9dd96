"""Small chat templates, each with the shape of a current model family's, and tools to try them."""

import json

import tokenizers

from rlhf.chat.encoder import Chat
from rlhf.chat.messages import to_messages
from rlhf.chat.render import TemplateInputs
from tests.support import tiny
from tests.support.views import marked

TAGS = ["<|system|>", "<|tool|>", "<|done|>", "<|call|>", "<|go|>", "<|/call|>"]
PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALLS = "{% for c in m.tool_calls %}<|call|>{{ c.function | tojson }}<|/call|>{% endfor %}"


def each_turn(body, before="", after=PROMPT):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


BASIC = each_turn("<|{{ m.role }}|>{{ m.content }}<|end|>")
WITH_TOOLS = each_turn("<|{{ m.role }}|>{{ m.content }}" + CALLS + "<|end|>", TOOLS)

# gpt-oss: the last answer and a call have terminators of their own, and <|end|> also closes the
# reasoning, which only the last turn keeps. Only a turn's first call is shown.
CHANNELS = each_turn(
    "{% if m.tool_calls %}<|assistant|>to {{ m.tool_calls[0].function.name }}:"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|go|>"
    "{% elif m.role == 'assistant' and loop.last %}"
    "{% if m.thinking %}<|assistant|>analysis:{{ m.thinking }}<|end|>{% endif %}"
    "<|assistant|>final:{{ m.content }}<|done|>"
    "{% elif m.role == 'assistant' %}<|assistant|>final:{{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}<|tool|>{{ m.content | tojson }}<|end|>"
    "{% else %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endif %}",
    "{% for t in tools or [] %}def {{ t.function.name }};{% endfor %}",
)

# Gemma 4: results stand inside the assistant's turn, which goes on after them without a header.
ONE_LONG_TURN = each_turn(
    "{% if m.role == 'tool' %}{{ m.content }};{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|{{ m.role }}|>{% endif %}"
    "{{ m.content }}" + CALLS + "{{ '<|tool|>' if m.tool_calls else '<|end|>' }}{% endif %}",
    after="{% if messages[-1].role != 'tool' %}" + PROMPT + "{% endif %}",
)

# GLM: nothing closes a turn, so the model stops by writing the next role's tag.
NO_TERMINATOR = each_turn("<|{{ m.role }}|>{{ m.content }}" + CALLS)

# DeepSeek: a call needs a type, and its arguments as text. No header follows a result.
JOINED_ARGUMENTS = each_turn(
    "{% if m.role == 'user' %}<|user|>{{ m.content }}<|assistant|>"
    "{% elif m.role == 'tool' %}<|tool|>{{ m.content }}<|go|>{% else %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.type + ' ' + c.function.name + c.function.arguments }}"
    "{% endfor %}<eos>{% endif %}",
    after="",
)

# Qwen3: reasoning comes from a field or from the content, and only the last turn keeps it. The
# generation prompt opens the reasoning, or closes it at once.
THINKING = each_turn(
    "<|{{ m.role }}|>{% if m.role == 'assistant' and loop.last %}<think>"
    "{{ m.reasoning_content or m.content.rpartition('</think>')[0].split('<think>')[-1] }}</think>"
    "{% endif %}{{ m.content.split('</think>')[-1] }}<|end|>",
    after="{% if add_generation_prompt %}<|assistant|><think>"
    "{% if enable_thinking is false %}</think>{% endif %}{% endif %}",
)

# Multimodal models: only typed parts are printed.
PARTS_ONLY = each_turn(
    "<|{{ m.role }}|>{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}<|end|>"
)

DATED = "{{ strftime_now('%-d %B %Y') }}" + BASIC


def tokenizer_with(template):
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.add_tokens([tokenizers.AddedToken(tag, special=True) for tag in TAGS], True)
    return tokenizer


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content="", **more):
    return {"role": "assistant", "content": content, **more}


def result(content):
    return {"role": "tool", "content": content}


def call(name="f", **arguments):
    return {"function": {"name": name, "arguments": arguments}}


def shown_call(name="f", **arguments):
    """A call as CALLS prints it."""
    return f"<|call|>{json.dumps({'name': name, 'arguments': arguments})}<|/call|>"


def shown(template, messages, tools=None):
    """A conversation as it is trained on, with the trained tokens in «»."""
    tokenizer = tokenizer_with(template)
    row = Chat(tokenizer).encode(to_messages(messages, "messages"), 0, TemplateInputs(tools))
    return marked(tokenizer, row.ids, row.response)
