import pytest
import transformers

import rlhf
from rlhf.chat.encoder import Chat
from rlhf.chat.messages import with_response
from rlhf.chat.templates import set_template
from tests.support import tiny
from tests.support.views import marked

CHAT = [*with_response("a", "<think>t</think>b"), *with_response("c", "<think>u</think>d")]
PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
TAGGED = (
    "{% for m in messages %}<|{{ m.role }}|>{{ CONTENT }}<|end|>\n{{ '' }}{% endfor %}" + PROMPT
)


def encode(template, messages=CHAT, adds_bos=False):
    tokenizer = tiny.byte_tokenizer(template and template.replace("CONTENT", "m.content"), adds_bos)
    set_template(tokenizer, "auto", "dialogue" if len(messages) > 2 else "plain")
    row = Chat(tokenizer).encode(messages)
    assert row.ids == tokenizer.apply_chat_template(messages)["input_ids"]
    return marked(tokenizer, row.ids, row.response)


def test_a_template_without_generation_markers():
    assert encode(TAGGED) == (
        "<|user|>a<|end|>\n<|assistant|>«<think>t</think>b<|end|>»\n"
        "<|user|>c<|end|>\n<|assistant|>«<think>u</think>d<|end|>»\n"
    )


def test_a_template_that_drops_earlier_reasoning():
    template = TAGGED.replace(
        "CONTENT", "m.content if loop.last else m.content.split('</think>')[-1]"
    )
    assert encode(template) == (
        "<|user|>a<|end|>\n<|assistant|>«b<|end|>»\n"
        "<|user|>c<|end|>\n<|assistant|>«<think>u</think>d<|end|>»\n"
    )


def test_a_template_that_trims_and_a_response_that_repeats_the_prompt():
    template = TAGGED.replace("CONTENT", "m.content | trim")
    assert (
        encode(template, with_response("a", " a ")) == "<|user|>a<|end|>\n<|assistant|>«a<|end|>»\n"
    )


def test_a_template_that_changes_the_text_and_ends_only_the_last_turn():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content | capitalize }} {% endfor %}<eos>"
    assert encode(template, with_response("a", "b c") * 2) == (
        "user: A assistant: «B c» user: A assistant: «B c <eos>»"
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% for m in messages %}{{ m.role }}: {{ CONTENT }} {% endfor %}",
            "could not learn to stop",
        ),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "not valid Jinja"),
    ],
)
def test_a_template_that_cannot_be_trained_on_is_refused(template, message):
    with pytest.raises(rlhf.RLHFError, match=message):
        encode(template)


@pytest.mark.parametrize("template", [None, "{{ bos_token }}" + TAGGED])
def test_one_bos(template):
    text = encode(template, adds_bos=True)
    assert text.startswith("<bos>") and text.count("<bos>") == 1


def test_the_defaults_train_every_eos_also_when_it_is_the_pad_token():
    assert encode(None, with_response("Review:", " fine")) == "Review:« fine<eos>»"
    assert encode(None, [*with_response("a", "b"), *with_response("c", "d")]) == (
        "User: a\n\nAssistant:« b<eos>»\n\nUser: c\n\nAssistant:« d<eos>»"
    )
    tokenizer = tiny.byte_tokenizer("{% for m in messages %}{{ m.content }}<eos>{% endfor %}")
    tokenizer.pad_token = "<eos>"
    row = Chat(tokenizer).encode(with_response("a", "b"))
    assert marked(tokenizer, row.ids, row.response) == "a<eos>«b<eos>»"


def test_what_closes_a_turn_is_a_stop_token():
    chat = Chat(tiny.byte_tokenizer(TAGGED.replace("CONTENT", "m.content")), [1])
    assert chat.tokenizer.convert_ids_to_tokens(chat.stop_ids) == ["<bos>", "<eos>", "<|end|>"]


@pytest.mark.parametrize(
    ("content", "messages", "lost"),
    [
        (
            "m.content if m.role != 'system'",
            [{"role": "system", "content": "be brief"}, *CHAT],
            "message 1",
        ),
        ("m.content.split('</think>')[-1]", CHAT[:2], "the reasoning of message 2"),
        ("m.content", [CHAT[0], CHAT[1] | {"reasoning": "t"}], "the reasoning of message 2"),
        ("m.content", [CHAT[0], CHAT[1] | {"tool_calls": [{"name": "f"}]}], "tool call 1 of"),
        ("m.content[:50]", with_response("a", "b" * 60), r"message 2 \(assistant\)"),
        ("m.content | replace('and', '')", with_response("a and b", "c"), r"message 1 \(user\)"),
        # The lost text also stands elsewhere in the row.
        ("m.content if loop.index != 3", with_response("a", "b") * 2, r"message 3 \(user\)"),
    ],
)
def test_what_a_template_would_leave_out_is_refused(content, messages, lost):
    with pytest.raises(rlhf.RLHFError, match=f"leaves out {lost}"):
        encode(TAGGED.replace("CONTENT", content), messages)


def test_a_sentencepiece_tokenizer_keeps_the_space_before_its_first_word():
    vocabulary = {x: i for i, x in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"])}
    tokenizer = transformers.LlamaTokenizer(
        vocab=vocabulary, merges=[("▁", "a")], add_bos_token=True
    )
    set_template(tokenizer, "plain")
    assert Chat(tokenizer).prompt_ids("ab") == tokenizer("ab")["input_ids"] == [1, 6, 5]
