"""Chat templates with tools, each with the turns and the call format of a model family."""

import functools

import tokenizers

from rlhf.chat.calls.parts import ResponseReader
from rlhf.chat.calls.reader import call_format, parse_calls
from rlhf.chat.encoder import Chat
from rlhf.chat.templates import DIALOGUE, TOOLS_IN_CHATML, TOOLS_IN_DIALOGUE
from tests.data.template_shapes import each_turn
from tests.support import tiny

SPECIAL = [
    *("<|im_start|>", "<|im_end|>", "<|observation|>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|call|>", "<|return|>", "<|constrain|>"),
    *("[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    *("<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    *('<|"|>', "<|channel>", "<channel|>"),
]
# As in Qwen's tokenizer, these are tokens but not special ones.
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]

SHOW_TOOLS = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
EACH_CALL = "{% for c in m.tool_calls %}{% set f = c.function %}"
EACH_ARGUMENT = "{% for key, x in f.arguments.items() %}"
AS_TEXT = "{{ x if x is string else x | tojson }}"


def turn_parser(chat):
    """Reads a turn after a prefix, as a run with `TOOLS` does."""
    reader = ResponseReader(chat, call_format(chat, TOOLS))
    return lambda prefix, turn, tools: parse_calls(reader.read(prefix, turn), tools)


def generating(text):
    return "{% if add_generation_prompt %}" + text + "{% endif %}"


def chatml(call, before_calls="", after_calls="", opening=""):
    """Qwen's turns: consecutive results share a turn of the user."""
    return each_turn(
        "{% if m.role == 'tool' %}{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}"
        "{{ '\\n<tool_response>\\n' + m.content + '\\n</tool_response>' }}"
        "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"
        "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{before_calls}{EACH_CALL}{call}{{% endfor %}}{after_calls}"
        "{% endif %}<|im_end|>\n{% endif %}",
        SHOW_TOOLS,
        generating(f"<|im_start|>assistant\n{opening}"),
    )


HERMES_CALL = "<tool_call>\n{{ f | tojson }}\n</tool_call>"
QWEN = chatml(HERMES_CALL)
QWEN_CODER = chatml(
    f"<tool_call>\n<function={{{{ f.name }}}}>\n{EACH_ARGUMENT}<parameter={{{{ key }}}}>\n"
    f"{AS_TEXT}\n</parameter>\n{{% endfor %}}</function>\n</tool_call>"
)
DEEPSEEK_V3 = chatml(
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
    "{{ f.arguments | tojson }}\n```<｜tool▁call▁end｜>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = chatml(
    "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}<｜tool▁call▁end｜>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
)
DEEPSEEK_V32 = chatml(
    f'<｜DSML｜invoke name="{{{{ f.name }}}}">\n{EACH_ARGUMENT}'
    '<｜DSML｜parameter name="{{ key }}" string="{{ (x is string) | tojson }}">'
    f"{AS_TEXT}</｜DSML｜parameter>\n{{% endfor %}}</｜DSML｜invoke>\n",
    "<｜DSML｜function_calls>\n",
    "</｜DSML｜function_calls>",
)
_PYTHON_CALL = (
    f"{{{{ f.name }}}}({EACH_ARGUMENT}{{{{ key }}}}={{{{ x | tojson }}}}, {{% endfor %}})"
)
LFM2 = chatml(_PYTHON_CALL + ", ", "<|tool_call_start|>[", "]<|tool_call_end|>")
OLMO = chatml(_PYTHON_CALL + "\n", "<function_calls>", "</function_calls>")

LLAMA = each_turn(
    "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('only one call') }}{% endif %}"
    f'{EACH_CALL}{{"name": "{{{{ f.name }}}}", "parameters": {{{{ f.arguments | tojson }}}}}}'
    "{% endfor %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot_id|>",
    "<bos>" + SHOW_TOOLS,
    generating("<|start_header_id|>assistant<|end_header_id|>\n\n"),
)

GLM = each_turn(
    "{% if m.role == 'tool' %}{% if loop.previtem.role != 'tool' %}<|observation|>{% endif %}"
    "{{ '\\n<tool_response>\\n' + m.content + '\\n</tool_response>' }}"
    f"{{% else %}}<|{{{{ m.role }}}}|>\n{{{{ m.content }}}}{EACH_CALL}<tool_call>{{{{ f.name }}}}\n"
    f"{EACH_ARGUMENT}<arg_key>{{{{ key }}}}</arg_key>\n<arg_value>{AS_TEXT}</arg_value>\n"
    "{% endfor %}</tool_call>{% endfor %}{% endif %}",
    SHOW_TOOLS,
    generating("<|assistant|>"),
)

# Only a turn's first call is shown, and a result gets the name of the last call that was.
GPT_OSS = each_turn(
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ last.name }} to=assistant<|channel|>"
    "commentary<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}",
    "{% set last = namespace(name='') %}" + SHOW_TOOLS,
    generating("<|start|>assistant"),
)


def _mistral(calls, result):
    return each_turn(
        "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        f"{{% elif m.role == 'tool' %}}[TOOL_RESULTS]{result}[/TOOL_RESULTS]"
        f"{{% else %}}{{{{ m.content }}}}{calls}<eos>{{% endif %}}",
        SHOW_TOOLS,
        "",
    )


MISTRAL = _mistral(
    EACH_CALL + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{% endfor %}",
    "{{ m.content }}",
)
MISTRAL_WITH_IDS = _mistral(
    EACH_CALL + "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 letters') }}{% endif %}"
    "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
    "{{ dict(f, id=c.id) | tojson }}{{ ']' if loop.last }}{% endfor %}",
    "{{ m.tool_call_id }}:{{ m.content }}",
)

# Results stand inside the model's turn, and get their names from their calls' ids.
GEMMA = each_turn(
    "{% if m.role == 'tool' %}{% if loop.previtem.role == 'tool' %}<|tool_response>{% endif %}"
    "response:{{ (last.calls | selectattr('id', 'eq', m.tool_call_id) | list)[-1].function.name }}"
    "{{ '{' + m.content + '}' }}<tool_response|>{% else %}{% set last.calls = m.tool_calls %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}\n{% endif %}"
    f"{{{{ m.content }}}}{EACH_CALL}<|tool_call>call:{{{{ f.name + '{{' }}}}{EACH_ARGUMENT}"
    """{{ key }}:{{ '<|"|>' + x + '<|"|>' if x is string else x | tojson }}"""
    "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>{% endfor %}"
    "{{ '<|tool_response>' if m.tool_calls else '<turn|>\\n' }}{% endif %}",
    "{% set last = namespace(calls=[]) %}" + SHOW_TOOLS,
    generating("{% if messages[-1].role != 'tool' %}<|turn>assistant\n{% endif %}"),
)

FAMILIES = {
    "tools in ChatML": TOOLS_IN_CHATML,
    "tools": TOOLS_IN_DIALOGUE,
    "dialogue": DIALOGUE,
    "Qwen": QWEN,
    "Qwen3-Coder": QWEN_CODER,
    "Llama 3": LLAMA,
    "GLM": GLM,
    "gpt-oss": GPT_OSS,
    "Mistral": MISTRAL,
    "Mistral with ids": MISTRAL_WITH_IDS,
    "Gemma 4": GEMMA,
    "DeepSeek V3": DEEPSEEK_V3,
    "DeepSeek V3.1": DEEPSEEK_V31,
    "DeepSeek V3.2": DEEPSEEK_V32,
    "LFM2": LFM2,
    "Olmo 3": OLMO,
}
ONE_CALL_A_TURN = ("Llama 3", "gpt-oss")


def definition(name, **types):
    properties = {key: x if isinstance(x, dict) else {"type": x} for key, x in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    definition("find", text="string", count="integer", exact="boolean", within="array"),
    definition("ping"),
]


def tokenizer_with(template):
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.add_tokens([tokenizers.AddedToken(x, special=True) for x in SPECIAL], True)
    tokenizer.add_tokens([tokenizers.AddedToken(x, normalized=False) for x in TAGS])
    return tokenizer


@functools.cache
def chat_with(template, has_tools=True):
    tokenizer = tokenizer_with(FAMILIES.get(template, template))
    stops = [tokenizer.convert_tokens_to_ids("<|eom_id|>")] if template == "Llama 3" else None
    return Chat(tokenizer, stops, tools=TOOLS if has_tools else None)


def ids_of(chat, text):
    return chat.tokenize(text)["input_ids"]


def written(chat, messages):
    """The ids that a model writes for the last of `messages`, if it follows its template."""
    row = chat.encode(messages, len(messages) - 1)
    return [token for token, is_own in zip(row.ids, row.response, strict=True) if is_own]
