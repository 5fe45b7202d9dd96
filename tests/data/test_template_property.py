"""Generated templates and conversations: a row is refused exactly when a piece of it would be lost.

Each piece is a word of its own, so searching the text for it is a reference that shares nothing
with the product's markers. A second run repeats one word everywhere, which a search could not tell
apart, and must get the same verdict.
"""

import itertools
import random
import re

import pytest

from rlhf.chat.encoder import Chat
from rlhf.chat.render import TemplateInputs
from rlhf.errors import BadRow
from tests.data.template_shapes import PROMPT, assistant, call, result, tokenizer_with, user
from tests.support.views import marked

# For each part of a template: ways to write it that lose nothing, and ways that can.
PARTS = {
    "tools": (
        [
            "{{ tools | tojson if tools }}",
            "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}",
        ],
        ["", "{{ tools[0] | tojson if tools }}", "{{ 'Tools exist.' if tools }}"],
    ),
    "messages": (
        ["messages"],
        ["messages[-3:]", "messages if m.role != 'system'", "messages if m.role != 'tool'"],
    ),
    "reasoning": (
        [
            "{{ m.reasoning_content }}",
            "{% if m.thinking %}<think>{{ m.thinking | trim }}</think>{% endif %}",
            "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}",
        ],
        ["", "<think></think>"],
    ),
    "content": (
        [
            "{{ m.content }}",
            "{{ m.content | trim }}",
            "{{ m.content | tojson(ensure_ascii=true) }}",
            "{{ m.content if loop.last else m.content.split('</think>')[-1] }}",
            "{% for p in m.content %}{{ p.text }}{% endfor %}",
        ],
        [
            "{{ m.content.split('</think>')[-1] }}",
            "{{ m.content if not m.tool_calls }}",
            "{{ m.content.split('\\n')[0] }}",
        ],
    ),
    "calls": (["m.tool_calls"], ["[]", "(m.tool_calls or [])[:1]", "m.tool_calls if loop_last"]),
    "call": (
        [
            "{{ c.function | tojson }}",
            "{{ c.name + c.arguments }}",
            "{{ c.function.name }}"
            "{% for k, x in c.function.arguments | items %} {{ x }}{% endfor %}",
        ],
        [
            "{{ c.function.name }}",
            "{{ c.function.arguments | tojson }}",
            "{{ c.function.name }}{% for k, x in c.function.arguments | items if x is string %} "
            "{{ x }}{% endfor %}",
        ],
    ),
    "end": (["<|end|>\n", "", "{{ '<|done|>' if loop.last else '<|end|>' }}"], []),
}


def make_template(rng):
    part = {
        name: rng.choice(lossy if lossy and rng.random() < 0.15 else whole)
        for name, (whole, lossy) in PARTS.items()
    }
    return (
        f"{part['tools']}{{% for m in {part['messages']} %}}{{% set loop_last = loop.last %}}"
        f"<|{{{{ m.role }}}}|>{part['reasoning']}{part['content']}{{% for c in {part['calls']} %}}"
        f"<|call|>{part['call']}<|/call|>{{% endfor %}}{part['end']}{{% endfor %}}{PROMPT}"
    )


def make_conversation(rng, numbers):
    """Words start with a if the assistant wrote them, r for its reasoning, and otherwise o."""

    def word(letter):
        return f"{letter}{next(numbers)}"

    def text(letter):
        return rng.choice(["{} ", " {}", '"{}" é', "{}\n" + word(letter)]).format(word(letter))

    def answer(content, **more):
        style = rng.choice(["none", "none", "inline", "reasoning_content", "thinking"])
        if style == "inline":
            content = f"<think>{word('r')}</think>{content}"
        elif style != "none":
            more[style] = word("r")
        return assistant(content, **more)

    messages = [{"role": "system", "content": text("o")}] if rng.random() < 0.3 else []
    for _ in range(rng.randint(1, 2)):
        messages.append(user(text("o")))
        if rng.random() < 0.4:
            count = rng.randint(1, 2)
            calls = [call(word("a"), x=word("a"), y=next(numbers)) for _ in range(count)]
            messages.append(answer(rng.choice(["", text("a")]), tool_calls=calls))
            messages += [result(text("o")) for _ in calls]
        messages.append(answer(text("a")))
    tools = [{"function": {"name": word("o")}} for _ in range(rng.choice([0, 0, 1, 2]))]
    return messages, tools or None


def words_in(value):
    return set(re.findall(r"[aro]?7\d{5}", str(value)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_piece_is_lost_without_a_refusal(seed):
    rng, tokenizer, verdicts = random.Random(seed), tokenizer_with(None), []
    for _ in range(25):
        tokenizer.chat_template = make_template(rng)
        chat = Chat(tokenizer)
        for use in ("demonstration", "reward model", "prompt") * 2:
            state = rng.getstate()
            messages, tools = make_conversation(rng, itertools.count(700_000))
            rng.setstate(state)
            repetitive = make_conversation(rng, itertools.repeat(700_000))
            text = encode(chat, use, messages, tools)
            case = (tokenizer.chat_template, use, messages, tools, text)
            assert (encode(chat, use, *repetitive) is None) == (text is None), case
            verdicts.append(text is None)

            messages = messages[:-1] if use == "prompt" else messages
            earlier = messages if use == "prompt" else messages[:-1]
            required = words_in([messages, tools]) - {x for x in words_in(earlier) if x[0] == "r"}
            if text is None:
                rendered = chat.renderer.render(messages, TemplateInputs(tools), use == "prompt")
                assert words_in([messages, tools]) - words_in(rendered), case
                continue
            assert required <= words_in(text), case
            if use == "demonstration":
                trained = words_in(re.findall("(?s)«.*?»", text))
                assert trained == {x for x in words_in(text) if x[0] != "o"}, case
                assert re.search(r"<\|(end|done|user)\|>»\s*$", text), case
    assert 0.1 < sum(verdicts) / len(verdicts) < 0.7


def encode(chat, use, messages, tools):
    """The row as text with its trained tokens in «», or None if it is refused by name."""
    inputs = TemplateInputs(tools)
    try:
        if use == "prompt":
            row = chat.encode_prompt(messages[:-1], inputs)
        else:
            row = chat.encode(messages, 0, inputs, mark_response=use == "demonstration")
    except BadRow as error:
        assert re.search(r"leaves out .*(message \d|the tools)", str(error)), (
            chat.tokenizer.chat_template
        )
        return None
    return marked(chat.tokenizer, row.ids, row.response or [False] * len(row.ids))
