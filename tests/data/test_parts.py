"""A response is read in one way, whatever the template."""

import pytest
import tokenizers
import transformers

from rlhf.chat.calls.parts import ResponseReader, answer_in
from rlhf.chat.encoder import Chat
from rlhf.chat.templates import DIALOGUE, PLAIN
from tests.data import agent_shapes as shapes
from tests.data.agent_shapes import chat_with, ids_of

HARMONY = "<|channel|>analysis<|message|>1<|end|><|start|>assistant<|channel|>final<|message|>2"
MUSING = shapes.QWEN.replace(
    "{{ m.role }}\n",
    "{{ m.role }}\n{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}",
)


@pytest.mark.parametrize(
    ("template", "prefix", "written", "text", "answer"),
    [
        ("Qwen", "", " 2 ", " 2 ", "2"),
        ("Qwen", "", "<think>1</think>\n2", "<think>1</think>\n2", "2"),
        ("Qwen", "", "2<think>1", "2<think>1", ""),
        ("Qwen", "<think>\n", "1</think>2", "<think>\n1</think>2", "2"),
        ("Qwen", "<think>\n", "1", "<think>\n1", ""),
        ("Qwen", "<think></think>", "2", "2", "2"),
        ("Qwen", "<seed:think>", "1</seed:think>2", "<seed:think>1</seed:think>2", "2"),
        ("Qwen", "", "2<tool_call>1</tool_call>", "2<tool_call>1</tool_call>", "2"),
        ("Qwen", "", "2[TOOL_CALLS]f[ARGS]1", "2f1", "2"),
        ("gpt-oss", "<|start|>assistant", HARMONY, "<think>1</think>2", "2"),
        ("Gemma 4", "", "<|channel>thought\n1<channel|>2", "<think>1</think>2", "2"),
        ("Gemma 4", "<|channel>thought\n", "1<channel|>2", "<think>1</think>2", "2"),
        (MUSING, "", "<muse>1</muse>2", "<muse>1</muse>2", "2"),
    ],
    ids=range(13),
)
def test_reasoning_and_calls_stay_apart_from_the_answer(template, prefix, written, text, answer):
    chat = chat_with(template)
    ids = ids_of(chat, prefix), ids_of(chat, written) + chat.stop_ids[:1]
    parts = ResponseReader(chat).read(*ids)
    assert (parts.opened + parts.text, parts.answer) == (text, answer)
    kept = ResponseReader(chat, keep_special_tokens=True).read(*ids)
    assert (kept.text, kept.answer) == (written, answer)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("1</think>2", "2"),
        ("<think>1</think>3</think>2", "2"),
        ("[THINK]1[/THINK]2", "2"),
        ("◁think▷1◁/think▷2", "2"),
        ("<reasoning>1</reasoning><answer>2</answer>", "<answer>2</answer>"),
        (HARMONY, "2"),
        ('{"name": "Ada", "arguments": 2}', '{"name": "Ada", "arguments": 2}'),
    ],
)
def test_the_answer_in_a_bare_text(text, answer):
    assert answer_in(text) == answer


@pytest.mark.parametrize(("template", "text"), [(PLAIN, " good"), (DIALOGUE, "good")], ids=range(2))
def test_sentencepiece_keeps_the_space_that_the_template_does_not_write(template, text):
    symbols = ["<eos>", "<unk>", "▁was", "▁good"]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in symbols], 1))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", chat_template=template
    )
    assert ResponseReader(Chat(tokenizer)).read([2], [3, 0]).text == text
