"""A long conversation costs what its length does, and gets the masks of rendering it in full."""

import itertools
import random
from unittest import mock

import pytest

from rlhf.chat import excerpts
from rlhf.chat.encoder import Chat
from rlhf.chat.render import Renderer
from rlhf.errors import BadRow
from tests.data import template_shapes as shapes
from tests.data.template_shapes import assistant, call, each_turn, result, tokenizer_with, user
from tests.data.test_template_property import make_conversation, make_template
from tests.support.views import marked

SHAPES = ["WITH_TOOLS", "CHANNELS", "ONE_LONG_TURN", "NO_TERMINATOR", "JOINED_ARGUMENTS"]
NUMBERED = each_turn(
    "<|{{ m.role }}|>{{ loop.index }}:{{ m.content }}<|end|>",
    after="{% if add_generation_prompt %}<|assistant|>{{ messages | length + 1 }}:{% endif %}",
)
# The latest switch, however long ago, decides whether the generation prompt closes the reasoning.
SWITCHED = each_turn(
    "{% if '/no_think' in m.content %}{% set state.off = true %}"
    "{% elif '/think' in m.content %}{% set state.off = false %}{% endif %}"
    "<|{{ m.role }}|>{{ '</think>' if state.off and m.role == 'assistant' }}{{ m.content }}<|end|>",
    "{% set state = namespace(off=false) %}",
    "{% if add_generation_prompt %}<|assistant|>{{ '</think>' if state.off }}{% endif %}",
)


def conversation(exchanges, shape):
    messages = []
    for number in range(exchanges):
        messages.append(user(f"q{number}"))
        if shape == "THINKING":
            messages.append(assistant(f"a{number}", reasoning_content="r"))
            continue
        if number % 2:
            messages += [assistant(tool_calls=[call(x="y")]), result("z")]
        messages.append(assistant(f"a{number}"))
    return messages


def outcome(chat, messages):
    try:
        row = chat.encode(messages)
    except BadRow as error:
        return str(error)
    return marked(chat.tokenizer, row.ids, row.response)


def outcome_in_full(chat, messages):
    with mock.patch.object(excerpts, "SHORT", len(messages)):
        return outcome(chat, messages)


@pytest.mark.parametrize("shape", [*SHAPES, "THINKING"])
def test_ten_times_the_turns_render_at_most_twelve_times_the_messages(shape):
    chat, rendered = Chat(tokenizer_with(getattr(shapes, shape))), []
    short = conversation(10, shape)
    assert "«" in outcome(chat, short) == outcome_in_full(chat, short)
    for messages in (short, conversation(100, shape)):
        with mock.patch.object(Renderer, "render", autospec=True, side_effect=Renderer.render) as x:
            chat.encode(messages)
        rendered.append(sum(len(each.args[1]) for each in x.call_args_list))
    assert rendered[1] <= 12 * rendered[0]


def test_generated_templates_give_the_same_masks_and_refusals():
    rng, tokenizer, kept = random.Random(0), tokenizer_with(None), 0
    for _ in range(20):
        tokenizer.chat_template, numbers = make_template(rng), itertools.count(700_000)
        messages = [x for _ in range(6) for x in make_conversation(rng, numbers)[0]]
        chat = Chat(tokenizer)
        found = outcome(chat, messages)
        assert found == outcome_in_full(chat, messages), tokenizer.chat_template
        kept += "«" in found
    assert kept > 5


@pytest.mark.parametrize("template", [NUMBERED, SWITCHED], ids=["numbered", "switched"])
def test_a_template_that_looks_far_back_is_rendered_in_full(template):
    messages = [x for number in range(20) for x in (user("q"), assistant(f"a{number}"))]
    messages[10], messages[24] = user("q /no_think"), user("q /think")
    found = outcome(Chat(tokenizer_with(template)), messages)
    assert all(f"«a{number}<|end|>»" in found for number in range(20)), found


def test_an_exchange_of_empty_messages_is_lined_up_with_what_came_before_it():
    messages = [x for number in range(20) for x in (user("q"), assistant(f"a{number}"))]
    messages[19:21] = assistant(""), user("")
    found = outcome(Chat(tokenizer_with(shapes.BASIC)), messages)
    assert "<|assistant|>«<|end|>»<|user|><|end|><|assistant|>«a10<|end|>»" in found


@pytest.mark.parametrize("limit", [5, 13, 14, 100, 166])
def test_a_long_prompt_keeps_as_many_of_its_latest_exchanges_as_fit(load, limit):
    """An exchange takes 8 tokens, and the last question 5 with the generation prompt."""
    messages = [x for n in range(10, 31) for x in (user(str(n)), assistant("ok"))] + [user("go")]
    data = load(
        [{"prompt": messages}],
        "data.truncate_prompt=left",
        kind="prompts",
        limit=limit,
        template=shapes.BASIC,
    )
    (prompt,) = data.train.prompts([0]).prompts
    assert prompt == messages[-1 - 2 * ((limit - 5) // 8) :]
