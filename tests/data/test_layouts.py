import pytest

import rlhf
from rlhf.cli import main
from rlhf.data.order import Order
from tests.support import tiny
from tests.support.views import demonstrations, pairs, prompts

USER, ANSWER, WORSE = (
    {"role": r, "content": c} for r, c in (("user", "q"), ("assistant", "a"), ("assistant", "b"))
)
PLAIN, DIALOGUE = "q«a<eos>»", "User: q\n\nAssistant:« a<eos>»"
CALL = [{"function": {"name": "f"}}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "response": "a"}, PLAIN),
        ({" Prompt ": "q", "COMPLETION": "a", "id": 7}, PLAIN),
        ({"question": "q", "answer": "a"}, PLAIN),
        ({"text": "qa", "score": 3}, "q«a<eos>»"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, PLAIN),
        ({"instruction": "q", "context": "", "response": "a"}, PLAIN),
        ({"instruction": "q", "input": "i", "output": "a"}, "q\n\ni«a<eos>»"),
        ({"messages": [USER, ANSWER], "prompt": "q"}, DIALOGUE),
        ({"prompt": [USER], "completion": [ANSWER]}, DIALOGUE),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            DIALOGUE,
        ),
        (
            {"messages": [USER | {"content": [{"type": "text", "text": "q"}]}, ANSWER, USER]},
            DIALOGUE,
        ),
        (
            {
                "system": "s",
                "history": [["h", "i"]],
                "instruction": "q",
                "input": "",
                "output": "a",
            },
            f"System: s\n\nUser: h\n\nAssistant: i<eos>\n\n{DIALOGUE}",
        ),
        (
            {"messages": [USER, WORSE | {"weight": 0}, USER, ANSWER]},
            f"User: q\n\nAssistant: b<eos>\n\n{DIALOGUE}",
        ),
        (
            {
                "tools": [{"n": 1}],
                "messages": [
                    USER,
                    {"role": "assistant", "tool_calls": CALL},
                    {"role": "tool", "content": "r"},
                    ANSWER,
                ],
            },
            'Tools: [{"n": 1}]\n\nUser: q\n\nAssistant:« [{"function": {"name": "f"}}]<eos>»'
            "\n\nTool: r\n\nAssistant:« a<eos>»",
        ),
        ({"prompt": "{{ 1 }} ${x} {y}", "response": "\x1b[2J"}, "{{ 1 }} ${x} {y}«\x1b[2J<eos>»"),
    ],
)
def test_demonstrations(load, row, expected):
    assert demonstrations(load([row])) == [expected]


@pytest.mark.parametrize(
    ("row", "is_chat"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, False),
        ({"prompt": "q", "chosen": [USER, ANSWER], "rejected": [USER, WORSE]}, True),
        ({"prompt": [USER], "chosen": [ANSWER], "rejected": [WORSE]}, True),
        ({"conversations": [USER], "chosen": ANSWER, "rejected": WORSE}, True),
        (
            {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
            True,
        ),
        ({"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": "a", "rejected": "b"}, True),
        ({"prompt": "q", "response_0": "b", "response_1": "a", "better_response_id": 1}, False),
        ({"prompt": "q", "response1": "a", "response2": "b", "label": "1"}, False),
        ({"prompt": "q", "Response A": "b", "Response B": "a", "winner": "model_b"}, False),
        ({"prompt": "q", "responses": ["b", "a"], "scores": [0.5, 2]}, False),
        ({"prompt": "q", "responses": ["b", "a"], "ranks": "[2, 1]"}, False),
        ({"prompt": "q", "ranked_responses": ["a", "b"]}, False),
        ({"text": [f"## Human:\nq\n\n## Assistant:\n {x}" for x in "ab"], "score": [1, 0]}, True),
    ],
)
def test_preferences_and_their_prompts(load, row, is_chat):
    asked = "User: q\n\nAssistant:" if is_chat else "q"
    assert pairs(load([row], kind="pairs")) == [
        tuple(f"{asked}{' ' * is_chat}{x}<eos>" for x in "ab")
    ]
    assert prompts(load([row], kind="prompts")) == ["q" if row.get("prompt") == "q" else asked]


def test_conversations_that_part_early_are_a_pair_from_there_on(load):
    sides = {"chosen": [USER, ANSWER, USER, WORSE], "rejected": [USER, WORSE]}
    assert demonstrations(load([sides])) == [f"{DIALOGUE}\n\nUser: q\n\nAssistant:« b<eos>»"]
    other = sides | {"rejected": [USER | {"content": "r"}, WORSE]}
    data = load([sides, other], kind="response pairs")
    assert len(data.train) == 1 and "1: the conversations have different prompts" in data.summary


def test_lists_of_chosen_and_rejected_texts_make_every_pair(load):
    rows = [{"prompt": "q", "chosen": ["a", "b"], "rejected": ["c", "d"]}]
    expected = [(f"q{x}<eos>", f"q{y}<eos>") for x in "ab" for y in "cd"]
    assert pairs(load(rows, kind="pairs")) == expected


@pytest.mark.parametrize("kind", ["prompts", "sft"])
def test_a_prompt_that_ends_in_the_assistants_turn_is_refused(load, kind):
    with pytest.raises(rlhf.RLHFError, match="ends in a turn of the assistant"):
        load([{"prompt": [USER, ANSWER], "completion": "b"}], kind=kind)


@pytest.mark.parametrize(
    "prompt",
    [
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n",
        "<|start_header_id|>user<|end_header_id|>\n\nq<|eot_id|><|start_header_id|>assistant<|end_header_id|>",
        "<bos><start_of_turn>user\nq<end_of_turn>\n<start_of_turn>model\n",
        "<s>[INST] q [/INST]",
        "<｜User｜>q<｜Assistant｜><think>",
    ],
)
def test_a_prompt_in_another_models_template_is_not_wrapped(load, prompt):
    with pytest.raises(rlhf.RLHFError, match="another model's chat template"):
        load([prompt], "data.template=dialogue", kind="prompts")
    assert prompts(load([prompt], "data.template=plain", kind="prompts")) == [prompt]
    assert len(load([f"What is {prompt}?"], "data.template=dialogue", kind="prompts").train) == 1


def test_texts_that_share_an_unmarked_prompt(load):
    row = {"chosen": "The sky is blue", "rejected": "The sky is black"}
    assert pairs(load([row], kind="pairs")) == [("The sky is blue<eos>", "The sky is black<eos>")]
    assert prompts(load([row], kind="prompts")) == ["The sky is"]


def test_ties_and_equal_pairs_are_counted(load):
    lists = [
        (["a", "b", "c"], [2, 1, 1]),
        (["a", "b"], [1, 1]),
        (["a", "a"], [2, 1]),
        (["12345a", "12345b"], [1, 0]),
    ]
    data = load(
        [{"prompt": "q", "responses": x, "scores": y} for x, y in lists], kind="pairs", limit=5
    )
    assert pairs(data) == [("qa<eos>", "qb<eos>"), ("qa<eos>", "qc<eos>")]
    for line in (
        "4 rows read, 1 kept",
        "1: tie",
        "1: equal responses",
        "1: equal after truncation",
    ):
        assert line in data.summary


def test_a_mapping_and_a_template(load):
    rows = [{"Post": "{x}", "n": 3, "tldr": " y", "response": "unused"}]
    settings = ["data.columns.response=tldr", "data.prompt_template={post} #{n}\\nTL;DR:"]
    assert demonstrations(load(rows, *settings)) == ["{x} #3\nTL;DR:« y<eos>»"]


@pytest.mark.parametrize("kind", ["sft", "pairs", "prompts"])
def test_a_prompt_over_the_limit_is_dropped_and_counted(load, kind):
    long, short = ({"prompt": "p" * n, "chosen": "a", "rejected": "b"} for n in (40, 3))
    data = load([long, short], kind=kind, limit=32)
    assert len(data.train) == 1 and "1: prompt too long" in data.summary
    with pytest.raises(rlhf.RLHFError, match=r"(?s)No usable rows.*limit is 32"):
        load([long], kind=kind, limit=32)


def test_a_cut_answer_has_no_eos(load):
    rows = [{"prompt": "q", "response": "abcdefgh"}, {"prompt": "q", "response": "a"}]
    data = load(rows, limit=4)
    assert demonstrations(data) == ["q«abc»", PLAIN] and "1 truncated" in data.summary
    assert demonstrations(load(rows, "data.truncate_response=false", limit=4)) == [PLAIN]


@pytest.mark.parametrize(("side", "kept"), [("left", "6789"), ("right", "0123")])
def test_a_cut_prompt_keeps_its_templates(load, side, kept):
    settings = [
        f"data.truncate_prompt={side}",
        "data.prompt_template=<{post}>TL;DR:",
        "data.template=dialogue",
    ]
    rows, asked = [{"post": "0123456789", "response": "a"}], f"User: <{kept}>TL;DR:\n\nAssistant:"
    assert prompts(load(rows, *settings, kind="prompts", limit=len(asked))) == [asked]
    assert demonstrations(load(rows, *settings, limit=len(asked) + 3)) == [f"{asked}« a<eos>»"]


def test_the_oldest_exchange_goes_first(load):
    rows = [{"messages": [USER | {"content": "old"}, WORSE, USER, ANSWER]}]
    assert demonstrations(load(rows, "data.truncate_prompt=left", limit=30)) == [DIALOGUE]


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (
            {"question": "q", "answer": "a"},
            {"question": "q", "answer": 42},
            "field 'answer' must be text, not the number 42",
        ),
        ({"prompt": "q", "response": "a"}, {"prompt": "q"}, "field 'response' is missing"),
        (
            {"prompt": "q", "response": "a"},
            {"prompt": "\ud800", "response": "a"},
            "field 'prompt' holds half",
        ),
        ({"prompt": "q", "response": "a"}, [1], "a row must be an object"),
        (
            {"messages": [USER, ANSWER]},
            {"messages": [USER, ANSWER | {"role": "asistant"}]},
            "field 'messages[1].role' has the unknown role 'asistant'. Did you mean assistant",
        ),
    ],
)
def test_a_bad_row_is_named_or_skipped(load, tmp_path, good, bad, message):
    file = tiny.write_rows(tmp_path / "d.jsonl", [good] * 6 + [bad])
    with pytest.raises(rlhf.RLHFError) as error:
        load(file)
    assert f"{file}, line 7: {message}" in str(error.value)
    data = load(file, "data.skip_bad_rows=true")
    assert len(data.train) == 6 and "1: malformed" in data.summary


def test_an_unknown_layout_and_an_ambiguous_winner(load):
    with pytest.raises(rlhf.RLHFError, match=r"found 'foo'.*data\.columns"):
        load([{"foo": "x"}])
    with pytest.raises(rlhf.RLHFError, match="can be read in more than one way"):
        load([{"prompt": "q", "response_a": "a", "response_b": "b", "winner": 1}], kind="pairs")


def test_proportions_and_a_held_out_share(load, tmp_path):
    for name in "ab":
        rows = [{"prompt": f"{i % 20}", "response": f"{name}{i}"} for i in range(40)]
        tiny.write_rows(tmp_path / f"{name}.jsonl", rows)
    sources = (
        f"[{{path:{tmp_path}/a.jsonl,proportion:2.5}},{{path:{tmp_path}/b.jsonl,proportion:0.5}}]"
    )
    data = load(sources, "data.eval_share=0.25")
    trained, held_out = demonstrations(data), demonstrations(data, "eval")
    assert [sum(f"«{name}" in x for x in trained) for name in "ab"] == [75, 15] and len(
        held_out
    ) == 20
    assert not {x.split("«")[0] for x in trained} & {x.split("«")[0] for x in held_out}


def test_each_epoch_has_every_row_once_in_a_new_order():
    order = Order(rows=10, batch_size=4, seed=0)
    first, second = (
        [i for step in steps for i in order.batch(step)] for steps in ((1, 2, 3), (4, 5, 6))
    )
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


def test_the_data_command_needs_no_weights_and_obeys_no_escape(tmp_path, capsys):
    tiny.make_model(vocab_size=300).config.save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    file = tiny.write_rows(
        tmp_path / "d.jsonl", [{"prompt": "q\x1b[2J", "chosen": "a", "rejected": "b"}]
    )
    for trainer, shown in (
        ("sft", "q\\x1b[2J⟦a<eos>⟧"),
        ("reward", "b⟦<eos>⟧"),
        ("ppo", "q\\x1b[2J\n"),
    ):
        assert main(["data", trainer, f"model.path={tmp_path}", f"data.train={file}"]) == 0
        output = capsys.readouterr().out
        assert shown in output and "1 rows read, 1 kept" in output and "\x1b" not in output


def test_optional_columns_far_down_the_file(load):
    rows = [{"instruction": "q", "output": "a"}] * 60
    late = {"instruction": "q", "input": "i", "system": "s", "output": "a"}
    assert demonstrations(load([*rows, late]))[-1] == "s\n\nq\n\ni«a<eos>»"
    with pytest.raises(rlhf.RLHFError, match=r"row 61: .*data\.template=dialogue"):
        load([*rows, late | {"history": [["h", "i"]]}])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"problem": "q", "messages": [USER, ANSWER], "answer": "4"}, DIALOGUE),
        ({"messages": [USER], "answer": "a"}, DIALOGUE),
        ({"context": "c", "question": "q", "answer": "a"}, "q\n\nc«a<eos>»"),
        ({"prompt": "q", "response": '[{"from":"x"}]', "tools": "saw"}, 'q«[{"from":"x"}]<eos>»'),
    ],
)
def test_columns_that_could_be_mistaken(load, row, expected):
    assert demonstrations(load([row])) == [expected]


@pytest.mark.parametrize(
    ("row", "setting", "message"),
    [
        ({"post": "a b", "chosen": "I do", "rejected": "I don't"}, "seed=0", "data.columns.prompt"),
        ({"chosen": "yes", "rejected": "no"}, "seed=0", "data.columns.prompt"),
        ({"prompt": "q", "response": "a", "x": "b"}, "data.columns.chosen=x", "has no effect"),
        ({"messages": [USER, ANSWER], "x": "b"}, "data.prompt_template={x}", "expected the fields"),
    ],
)
def test_what_would_be_left_out_is_refused(load, row, setting, message):
    with pytest.raises(rlhf.RLHFError, match=message):
        load([row], setting)


def test_unread_columns_are_named_and_a_backslash_can_be_written(load):
    rows = [{"x": "q", "response": "a", "id": 1}]
    data = load(rows, r"data.prompt_template=\text \\neq{x}")
    assert demonstrations(data) == [r"\text \neqq«a<eos>»"] and "not read: id" in data.summary


def test_tool_arguments_are_encoded_once(load):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"a": 1}'}}]}
    assert '"arguments": {"a": 1}' in demonstrations(load([{"messages": [USER, call]}]))[0]


def test_the_digest_for_resuming_does_not_follow_the_date(load):
    template = "{% for m in messages %}DATE{{ m.content }}<eos>{% endfor %}"
    rows = [{"prompt": "q", "response": "a"}]
    assert len({load(rows, template=template.replace("DATE", x)).digest for x in "12"}) == 1


def test_empty_cells_are_counted(load):
    data = load([{"prompt": p, "response": r} for p, r in ("qa", ("", "a"), "q ")])
    assert demonstrations(data) == [PLAIN]
    assert "1: empty prompt" in data.summary and "1: empty response" in data.summary


@pytest.mark.parametrize("prompt", [{}, {"prompt": "q"}])
@pytest.mark.parametrize("repeated", [[], ["h", "i"]])
def test_whole_conversations_get_the_system_and_the_history(load, prompt, repeated):
    def chat(*texts):
        return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]

    context = {"system": "s", "history": [["h", "i"]]}
    expected = pairs(
        load([context | {"prompt": "q", "chosen": "a", "rejected": "b"}], kind="pairs")
    )
    sides = {"chosen": chat(*repeated, "q", "a"), "rejected": chat(*repeated, "q", "b")}
    assert pairs(load([context | prompt | sides], kind="pairs")) == expected
    system = [{"role": "system", "content": "s"}]
    sides = {side: system + turns for side, turns in sides.items()}
    assert pairs(load([context | prompt | sides], kind="pairs")) == expected


def test_texts_that_share_an_unmarked_prompt_get_the_system(load):
    expected = prompts(load([{"system": "s", "prompt": "q"}], kind="prompts"))
    row = {"system": "s", "chosen": "q a", "rejected": "q b"}
    assert prompts(load([row], kind="prompts")) == expected


@pytest.mark.parametrize("column", ["input", "context"])
def test_messages_come_before_an_input_or_a_context(load, column):
    asked = [{"role": "user", "content": "q"}]
    answered = [*asked, {"role": "assistant", "content": "a"}]
    for row in ({"messages": asked}, {"messages": answered}, {"messages": asked, "answer": "a"}):
        assert prompts(load([row | {column: "wiki"}], kind="prompts")) == ["User: q\n\nAssistant:"]
    expected = demonstrations(load([{"messages": answered}]))
    assert demonstrations(load([{"messages": asked, "answer": "a", column: "wiki"}])) == expected
    row = {"messages": asked, column: "wiki"}
    assert prompts(load([row], f"data.columns.prompt={column}", kind="prompts")) == ["wiki"]
    for rest in ({"conversation": "id7"}, {"messages": answered, "chosen": "a", "rejected": "b"}):
        assert prompts(load([{column: "q"} | rest], kind="prompts")) == ["q"]


@pytest.mark.parametrize("column", ["input", "context"])
def test_a_context_cannot_be_appended_to_messages(load, column):
    row = {"question": [{"role": "user", "content": "q"}], "answer": "a"}
    with pytest.raises(rlhf.RLHFError, match=f"row 1: field '{column}' can't be appended"):
        load([row | {column: "wiki"}])
    expected = demonstrations(load([row | {column: ""}]))
    assert demonstrations(load([row | {column: "x"}], f"data.ignore_columns={column}")) == expected
