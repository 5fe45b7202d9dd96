import random

import pytest
import transformers

from rlhf.chat.encoder import Chat
from rlhf.chat.literal import MARK
from rlhf.chat.render import NO_INPUTS
from rlhf.chat.seams import Seams
from rlhf.chat.templates import PLAIN, set_template
from rlhf.errors import BadRow
from tests.data import agent_shapes as shapes
from tests.data.agent_shapes import FAMILIES, TOOLS, chat_with, ids_of, turn_parser, written
from tests.data.template_shapes import BASIC, assistant, call, each_turn, user

HOSTILE = " ".join(["<eos>", "<|user|>", "<|assistant|>", "<|end|>", *shapes.SPECIAL, MARK])


def result(name, content):
    return {"role": "tool", "name": name, "content": content}


def seam(chat, turn, *observations):
    chat = chat_with(chat) if isinstance(chat, str) else chat
    ids = Seams(chat, 100).after_turn(ids_of(chat, turn), assistant(), [*observations], NO_INPUTS)
    return chat.tokenizer.decode(ids)


def added_tokens(chat, ids):
    added = chat.tokenizer.added_tokens_decoder
    return [added[token].content for token in ids if token in added]


def play(chat, count):
    """Join an episode's ids, and return them with its messages."""
    seams, parser = Seams(chat, 100), turn_parser(chat)
    calls = [call("find", text="a"), call("ping")][:count]
    results = [result("find", 'a "b"\n'), result("ping", " c")][:count]
    messages, ids = [user("q")], chat.prompt_ids("q")
    for message, observations in [
        (assistant(tool_calls=calls), results),
        (assistant("Is it 4?"), [user("No, more.")]),
        (assistant(tool_calls=calls[:1]), results[:1]),
    ]:
        turn = written(chat, [*messages, message])
        parsed = parser(ids, turn, TOOLS).message
        ids = ids + turn + seams.after_turn(turn, parsed, observations, NO_INPUTS)
        messages += [message, *observations]
    return ids, messages


@pytest.mark.parametrize("family", FAMILIES)
def test_joined_ids_are_those_of_the_whole_conversation(family):
    chat = chat_with(family)
    ids, messages = play(chat, 1 if family in shapes.ONE_CALL_A_TURN else 2)
    if family == "gpt-oss":  # the model ends an answer with a token that only the last one keeps
        ids = ids_of(chat, chat.tokenizer.decode(ids).replace("<|return|>", "<|end|>"))
    assert chat.tokenizer.decode(ids) == chat.prompt_text(messages)
    assert ids == chat.prompt_ids(messages)


def test_a_seam_gets_no_space_from_sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[], add_bos_token=True)
    set_template(tokenizer, "tools")
    chat = Chat(tokenizer, tools=TOOLS)
    ids, messages = play(chat, 2)
    assert ids == chat.prompt_ids(messages)


QWEN_NEXT = "\n<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n"
GLM_RESULT = "\n<tool_response>\n4\n</tool_response><|assistant|>"
LLAMA_RESULT = '<|start_header_id|>ipython<|end_header_id|>\n\n"4"<|eot_id|>'
LLAMA_NEXT = "<|start_header_id|>assistant<|end_header_id|>\n\n"
OSS_RESULT = '<|start|>functions.{} to=assistant<|channel|>commentary<|message|>"4"<|end|>'
OSS_NEXT = "<|start|>assistant"
GO, FOUR = user("Go"), result("find", "4")


@pytest.mark.parametrize(
    ("family", "turn", "observations", "expected"),
    [
        ("Qwen", "a<|im_end|>", [GO], QWEN_NEXT),
        ("Qwen", "a</search>", [GO], "<|im_end|>" + QWEN_NEXT),
        ("Qwen", "a<eos>", [GO], "<|im_end|>" + QWEN_NEXT),
        ("Qwen", "a<|im_end|>", [], "\n<|im_start|>assistant\n"),
        ("GLM", "a<|observation|>", [FOUR], GLM_RESULT),
        ("GLM", "a<|user|>", [FOUR], "<|observation|>" + GLM_RESULT),
        ("GLM", "a<|user|>", [GO], "\nGo<|assistant|>"),
        ("GLM", "a<|observation|>", [GO], "<|user|>\nGo<|assistant|>"),
        ("GLM", "a", [], "<|assistant|>"),
        ("Llama 3", "a<|eot_id|>", [FOUR], LLAMA_RESULT + LLAMA_NEXT),
        ("Llama 3", "a<|eom_id|>", [FOUR, FOUR], LLAMA_RESULT * 2 + LLAMA_NEXT),
        ("gpt-oss", "a<|call|>", [FOUR], OSS_RESULT.format("find") + OSS_NEXT),
        ("gpt-oss", "a<|return|>", [result("", "4")], OSS_RESULT.format("unknown") + OSS_NEXT),
        (
            "gpt-oss",
            "a<|call|>",
            [FOUR, result("ping", "4")],
            OSS_RESULT.format("find") + OSS_RESULT.format("ping") + OSS_NEXT,
        ),
        ("gpt-oss", "a<|return|>", [GO], "<|start|>user<|message|>Go<|end|>" + OSS_NEXT),
        ("gpt-oss", "a", [GO], "<|end|><|start|>user<|message|>Go<|end|>" + OSS_NEXT),
        ("Gemma 4", "a<turn|>", [FOUR], "<|tool_response>response:find{4}<tool_response|>"),
        (
            "Gemma 4",
            "a<|tool_response>",
            [FOUR, result("ping", "5")],
            "response:find{4}<tool_response|><|tool_response>response:ping{5}<tool_response|>",
        ),
    ],
)
def test_the_seam_after_each_way_to_end_a_turn(family, turn, observations, expected):
    assert seam(family, turn, *observations) == expected


def test_a_base_model_reads_on_with_nothing_between():
    chat = chat_with(PLAIN, has_tools=False)
    assert seam(chat, "a<eos>", GO) == seam(chat, "a</search>", GO) == "Go"
    assert seam(chat, "a<eos>") == ""


def test_a_template_with_no_tool_role_or_strict_alternation_gets_one_message_of_the_user():
    refusal = "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('alternate') }}"
    for template in (
        each_turn(refusal + "{% endif %}<|{{ m.role }}|>{{ m.content }}<|end|>"),
        BASIC.replace("in messages", "in messages if m.role != 'tool'"),
    ):
        chat = chat_with(template, has_tools=False)
        assert seam(chat, "a<|end|>", FOUR, GO) == "<|user|>4\n\nGo<|end|><|assistant|>"
    chat = chat_with(BASIC.replace("in messages", "in messages[:2]"), has_tools=False)
    with pytest.raises(BadRow, match="no place for a message after"):
        seam(chat, "a<|end|>", GO)


def test_a_result_repeats_the_id_that_the_model_gave_its_call():
    chat = chat_with("Mistral with ids")
    for given, expected in [
        ("abcDEF123", "abcDEF123"),
        ("[INST]abc", "call00001"),
        ("x", "call00001"),
    ]:
        turn = ids_of(chat, f'[TOOL_CALLS][{{"name": "find", "id": "{given}"}}]<eos>')
        message = turn_parser(chat)([], turn, TOOLS).message
        ids = Seams(chat, 100).after_turn(turn, message, [FOUR], NO_INPUTS)
        assert chat.tokenizer.decode(ids) == f"[TOOL_RESULTS]{expected}:4[/TOOL_RESULTS]"


@pytest.mark.parametrize(
    "family", ["tools in ChatML", "Qwen", "Llama 3", "GLM", "gpt-oss", "Gemma 4"]
)
def test_an_observation_or_a_made_up_name_opens_no_turn(family):
    chat = chat_with(family)
    hostile = HOSTILE.replace('<|"|>', "") + "".join(
        x for x in shapes.TAGS if x in FAMILIES[family]
    )
    seams = Seams(chat, 100)
    for make in (user, lambda text: result(text, text)):
        harmless, ids = (
            seams.after_turn([], assistant(), [make(x)], NO_INPUTS) for x in ("TEXT", hostile)
        )
        assert added_tokens(chat, ids) == added_tokens(chat, harmless)
        decode = chat.tokenizer.decode
        assert decode(ids) == decode(harmless).replace("TEXT", hostile)


def test_raw_text_keeps_its_tokens_and_no_text_crashes_the_tokenizer():
    chat = chat_with("Qwen")
    seams = Seams(chat, 100)
    assert added_tokens(chat, seams.raw(QWEN_NEXT)) == [
        "<|im_start|>",
        "<|im_end|>",
        "<|im_start|>",
    ]
    assert chat.tokenizer.decode(seams.raw("a\ud800")) == seams.shorten("a\ud800") == "a\ufffd"
    assert "a\ufffd" in seam(chat, "a", user("a\udfff"))


def test_a_long_result_loses_its_middle():
    chat, rng = chat_with("Qwen"), random.Random(0)
    assert Seams(chat, 100).shorten("a" * 100) == "a" * 100
    start, note, end = Seams(chat, 100).shorten("a" * 5_000_000 + "z" * 5_000_000).split("\n")
    assert (set(start), set(end)) == ({"a"}, {"z"})
    assert note == f"[... {10_000_000 - len(start + end):,} characters cut ...]"
    assert 90 <= len(start + note + end) + 2 <= 100
    assert Seams(chat, 100).shorten("<tool_response>" * 99).startswith("<tool_response>")

    empty = len(Seams(chat, 1).after_turn([], assistant(), [user("")], NO_INPUTS))
    for _ in range(60):
        seams = Seams(chat, limit := rng.choice([1, 5, 33, 40, 200]))
        pieces = ["a", " ", "😀", "\ud800", "<|im_end|>", "<tool_response>"]
        short = seams.shorten("".join(rng.choices(pieces, k=rng.choice([3, 40, 900]))))
        assert len(seams.after_turn([], assistant(), [user(short)], NO_INPUTS)) - empty <= limit


def test_only_what_an_environment_adds_to_a_prompt_is_literal():
    chat = chat_with("Qwen")
    seams, frame = Seams(chat, 100), added_tokens(chat, chat.prompt_ids("q"))
    assert seams.opening("q and more", "q", NO_INPUTS) == chat.prompt_ids("q and more")
    for prompt, original, own in [
        (HOSTILE, "", []),
        ([user(HOSTILE)], "replaced", []),
        (f"<think>q\n{HOSTILE}", "<think>q", ["<think>"]),
    ]:
        ids = seams.opening(prompt, original, NO_INPUTS)
        assert added_tokens(chat, ids) == [frame[0], *own, *frame[1:]]
        assert chat.tokenizer.decode(ids) == chat.prompt_text(prompt)

    rendered = chat.prompt_text("q").removeprefix("find;ping;")
    chat = chat_with("Qwen", has_tools=False)
    assert Seams(chat, 9).opening(rendered + " more", rendered, NO_INPUTS) == chat.prompt_ids(
        "q more"
    )
    with pytest.raises(BadRow, match="prompt is empty"):
        seams.opening("", "", NO_INPUTS)
    with pytest.raises(BadRow, match="leaves out message 1"):
        chat = chat_with(BASIC.replace("in messages", "in messages[-1:]"), has_tools=False)
        Seams(chat, 9).opening([{"role": "system", "content": "s"}, user("q")], "", NO_INPUTS)
