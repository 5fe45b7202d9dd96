"""Columns that change what a row means: labels, loss flags, weights, winners and rankings."""

import pytest

from tests.support import tiny
from tests.support.ranks import error_of
from tests.support.views import demonstrations, pairs, prompts

FIRST, SECOND = ("qa<eos>", "qb<eos>"), ("qb<eos>", "qa<eos>")


def answers(column, *values):
    return [{"prompt": "q", "response": f"r{i}", column: x} for i, x in enumerate(values)]


def learnt(data):
    return [int(text.split("«r")[1].removesuffix("<eos>»")) for text in demonstrations(data)]


def votes(sides, *values, column="label"):
    first, second = sides.split()
    return [{"prompt": "q", first: "a", second: "b", column: value} for value in values]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("Label", "TRUE", " False "),
        ("correct", 1, 0),
        ("thumbs", 1.0, -1.0),
        ("label", "good", "Bad."),
        ("label", "chosen", "rejected"),
        ("kto_tag", True, False),
        ("is_correct", "yes", "no"),
        ("feedback", "positive", "negative"),
        ("rating", "thumbs up", "Thumbs-Down"),
        ("loss", True, False),
        ("train", 1, 0),
        ("skip", False, True),
        ("weight", 1, 0),
        ("sample_weight", "2.5", "0,0"),
    ],
)
def test_a_row_that_is_marked_as_bad_is_not_learnt(load, column, good, bad):
    data = load(answers(column, good, bad, None, good))
    assert learnt(data) == [0, 2, 3]
    assert f"1: {column.lower()} is " in data.summary and "not read" not in data.summary


def test_a_verdict_counts_in_every_sft_layout_and_far_down_the_file(load):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    for row in (
        {"messages": turns},
        {"text": "qa"},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
    ):
        data = load([row] * 60 + [row | {"is_good": False}])
        assert len(data.train) == 60 and "1: is_good is false" in data.summary
    late = [{"messages": turns}] * 60 + [{"messages": turns, "label": 0}]
    assert "row 61: field 'label' may be a class" in error_of(lambda: load(late))


def classified(column, responses, labels):
    pairs = list(zip(responses, labels, strict=True)) * 2
    return [{"prompt": "q", "response": response, column: x} for response, x in pairs]


@pytest.mark.parametrize(
    "rows",
    [
        answers("label", 0, 1, 2, 3),
        answers("label", "sport", "news"),
        classified("label", ["Sad", "Calm", "Glad"], ["negative", "neutral", "positive"]),
        [{"text": "a review", "label": x} for x in (0, 1)],
        answers("loss", 0.0, 1.37),
        answers("rating", 0, 1),
        answers("correct", "A", "B"),
        answers("rejected", "True.", "Paris", "Rome"),
    ],
)
def test_a_column_that_plainly_is_no_flag_leaves_every_row_in(load, notes, rows):
    assert len(load(rows).train) == len(rows) and not notes()


@pytest.mark.parametrize(
    "rows",
    [
        answers("label", 1, 0),
        answers("label", "positive", "negative"),
        classified("label", ["It is spam.", "It is ham."], [True, False]),
        classified("is_correct", ["Yes, it is.", "No, it isn't."], [1, 0]),
        [{"text": "a mail", "label": x} for x in (True, False)],
    ],
)
def test_a_label_that_may_be_a_class_is_refused_until_a_setting_decides(load, rows):
    column = list(rows[0])[-1]
    as_verdict, as_class = f"data.columns.label={column}", f"data.ignore_columns={column}"
    message = error_of(lambda: load(rows))
    assert as_verdict in message and as_class in message
    assert len(load(rows, as_verdict).train) == len(rows) // 2
    assert len(load(rows, as_class).train) == len(rows)


def test_a_named_label_has_only_known_values(load):
    assert learnt(load(answers("ok", "no", "yes"), "data.columns.label=ok")) == [1]
    message = error_of(lambda: load(answers("ok", "yes", "meh"), "data.columns.label=ok"))
    assert "row 2: field 'ok' must be true or false" in message


def test_weights_are_refused_unless_they_are_all_alike(load):
    rows = answers("weight", 1, 0.1)
    assert "row 2: field 'weight' is 0.1, but rows can't be" in error_of(lambda: load(rows))
    assert learnt(load(rows, "data.ignore_columns=[weight]")) == [0, 1]
    assert learnt(load(answers("weight", "5 kg", "2 kg"))) == [0, 1]
    weighted = [{"prompt": "q", "chosen": "a", "rejected": "b", "weight": x} for x in (0, 1)]
    assert pairs(load(weighted, kind="pairs")) == [FIRST]


def test_rl_leaves_such_columns_to_the_reward(load, notes):
    rows = [{"prompt": "q", "label": False, "weight": 0.5}]
    assert prompts(load(rows, kind="prompts")) == ["q"] and not notes()


@pytest.mark.parametrize(
    ("sides", "first", "second", "tie"),
    [
        ("response_a response_b", "A", "b", "Tie"),
        ("response_a response_b", "model_a", "Model B", "tie (bothbad)"),
        ("response_a response_b", "left", "RIGHT", "both_bad"),
        ("response_a response_b", "[[A]]", "[[B>A]]", "A=B"),
        ("output_a output_b", "Output (a)", "B is better", "no preference"),
        ("answer_1 answer_2", "Answer 1", "answer_2", "equal"),
        ("response1 response2", "a", "second", "draw"),
        ("response_0 response_1", 0, 1.0, 0.5),
        ("response_0 response_1", "0E+00", "1,00", "**Tie**"),
        ("response1 response2", 1, 2, "tie"),
        ("left right", "leftvote", "right", "tievote"),
        ("response_left response_right", "left", "right", "neither"),
    ],
)
def test_spellings_of_a_winner(load, notes, sides, first, second, tie):
    data = load(votes(sides, first, second, tie), kind="pairs")
    assert pairs(data) == [FIRST, SECOND] and "1: tie" in data.summary and not notes()


def test_a_winner_that_is_a_model_or_the_text_itself(load):
    row = {"prompt": "q", "response_a": "a!", "response_b": "Both!", "model_a": "x", "model_b": "y"}
    data = load([row | {"winner": "x"}, row | {"winner": "Both!"}], kind="pairs")
    assert [chosen for chosen, _ in pairs(data)] == ["qa!<eos>", "qBoth!<eos>"]


@pytest.mark.parametrize(
    ("sides", "values", "setting"),
    [
        ("response1 response2", (1, 2, 0), "[1,2,0]"),
        ("response1 response2", (0, 1), "[0,1]"),
        ("response_0 response_1", (0, 1, 2), "[0,1,2]"),
        ("response_0 response_1", (1, 2), "[1,2]"),
        ("response_a response_b", ("0", "1", "2"), "[0,1,2]"),
        ("response_a response_b", (1, 2), "[1,2]"),
    ],
)
def test_numbers_with_two_readings_are_refused(load, sides, values, setting):
    # The value that raises the doubt comes after the rows by which the layout is recognised.
    rows = votes(sides, *[values[0]] * 60, *values[1:])
    message = error_of(lambda: load(rows, kind="pairs"))
    assert f"set data.winners={setting}" in message and f"{values[0]} in 60" in message
    assert pairs(load(rows, f"data.winners={setting}", kind="pairs")) == [FIRST] * 60 + [SECOND]


def test_the_setting_gives_either_reading(load, tmp_path):
    rows = votes("response_1 response_2", *[0, 1] * 40, *[2] * 5)
    file = tiny.write_rows(tmp_path / "d.jsonl", rows)
    assert pairs(load(file, "data.winners=[0,1,2]", kind="pairs")) == [FIRST, SECOND] * 40
    assert pairs(load(f"{{path:{file},winners:[1,0,2]}}", kind="pairs")) == [SECOND, FIRST] * 40
    for values, setting in (((-1, 1), "[-1,1,0]"), ((True, False), "[true,false]")):
        rows = votes("response_a response_b", *values)
        assert "[FIRST,SECOND,TIE]" in error_of(lambda x=rows: load(x, kind="pairs"))
        assert pairs(load(rows, f"data.winners={setting}", kind="pairs")) == [FIRST, SECOND]


def test_winners_that_cannot_be_honoured_are_refused(load):
    rows = votes("response_a response_b", "a")
    assert "must be x, y or tie" in error_of(lambda: load(rows, "data.winners=[x,y]"))
    assert "names a value twice" in error_of(lambda: load(rows, "data.winners=[a,A]"))
    assert "has no effect" in error_of(lambda: load(answers("id", 1), "data.winners=[0,1]"))


@pytest.mark.parametrize(
    "names", ["winner_model_a winner_model_b", "winner_a winner_b", "score_a score_b"]
)
def test_a_column_for_each_side(load, names):
    row = {"prompt": "q", "response_a": "a", "response_b": "b"}
    marks = [(1, 0), ("FALSE", "TRUE"), (0, 0)]
    data = load([row | dict(zip(names.split(), x, strict=True)) for x in marks], kind="pairs")
    assert pairs(data) == [FIRST, SECOND] and "1: tie" in data.summary


def test_turns_that_are_json_lists_in_cells(load):
    one = {"prompt": '["q"]', "response_a": '["a"]', "response_b": '["b"]', "winner": "b"}
    two = {"prompt": '["q","r"]', "response_a": '["x","a"]', "response_b": '["y","b"]'}
    data = load([one, one | two], kind="pairs")
    turns = "User: q\n\nAssistant: {}<eos>\n\nUser: r\n\nAssistant: {}<eos>"
    assert pairs(data)[1] == (turns.format("y", "b"), turns.format("x", "a"))
    assert pairs(load([one], kind="pairs")) == [SECOND]


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"output": ["a", "b", "c"]}, ["data.columns.responses=output"]),
        ({"output": '["a", "b", "c"]'}, ["data.columns.responses=output"]),
        (
            {"x": ["b", "c", "a"], "y": [2, 3, 1]},
            ["data.columns.responses=x", "data.columns.ranks=y"],
        ),
        (
            {"answers": [{"answer": x, "rank": n} for x, n in zip("cab", (3, 1, 2), strict=True)]},
            [],
        ),
        ({"completions": [{"response": x, "score": -ord(x)} for x in "cab"]}, []),
    ],
)
def test_rankings(load, fields, settings):
    rows = [{"instruction": "q", **fields}]
    expected = [(f"q{x}<eos>", f"q{y}<eos>") for x, y in ("ab", "ac", "bc")]
    assert pairs(load(rows, *settings, kind="pairs")) == expected
    assert demonstrations(load(rows, *settings)) == ["q«a<eos>»"]


def test_a_list_is_not_taken_as_ranked_without_being_told(load):
    row = {"prompt": "q", "output": ["a", "b"]}
    assert "set data.columns.responses=output" in error_of(lambda: load([row], kind="pairs"))
    rows, setting = [row | {"ranking": [1, 0]}], "data.columns.responses=output"
    assert "data.columns.ranks=ranking" in error_of(lambda: load(rows, setting, kind="pairs"))


@pytest.mark.parametrize("column", ["is_bad", "is_rejected", "rejected", "exclude"])
def test_a_mapped_label_whose_name_says_bad(load, column):
    rows, setting = (
        answers(column, False, True, 0, "yes", "good", "bad"),
        f"data.columns.label={column}",
    )
    assert learnt(load(rows, setting)) == [0, 2, 4]
    assert load(rows, setting, kind="labelled responses").train.verdicts.tolist() == [1, 0] * 3
    assert "must be true or false" in error_of(lambda: load(answers(column, "meh"), setting))


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("label", ("good", "bad", "unsure")),
        ("label", (1, 0, 2)),
        ("is_correct", (1, 0, "unsure")),
        ("quality", ("good", "poor")),
        ("skip", (True, False, "maybe")),
        ("exclude", ("", "duplicate")),
        ("train", (0, 1, 2)),
        ("rejected", (True, False, "maybe")),
    ],
)
def test_an_unclear_value_among_flags_is_refused(load, column, values):
    rows = answers(column, *values)
    assert f"has the unclear value {values[-1]}." in error_of(lambda: load(rows))
    assert len(load(rows, f"data.ignore_columns={column}").train) == len(rows)


@pytest.mark.parametrize(("column", "values"), [("is_correct", "ja nein"), ("correct", "N Y")])
def test_flags_in_other_words_are_refused(load, column, values):
    message = error_of(lambda: load(answers(column, *values.split())))
    assert f"has the unclear value {', '.join(values.lower().split())}." in message


@pytest.mark.parametrize(("column", "value"), [("skip", True), ("weight", 0), ("loss", False)])
@pytest.mark.parametrize("before", [1, 60])
def test_a_flag_leaves_a_prompt_out(load, column, value, before):
    rows = [{"prompt": "q"}] * before + [{"prompt": "r", column: value}]
    assert prompts(load(rows, kind="prompts")) == ["q"] * before
    assert len(load(rows, f"data.ignore_columns={column}", kind="prompts").train) == len(rows)


def test_a_weight_that_may_be_a_tasks_number_is_refused_in_rl(load):
    rows = [{"prompt": "q", "weight": x} for x in (0, 3, 7)]
    assert "data.ignore_columns=weight" in error_of(lambda: load(rows, kind="prompts"))


@pytest.mark.parametrize(
    ("row", "kind", "setting"),
    [
        (
            {"problem": "q", "solution": "So 4.", "answer": "4"},
            "sft",
            "data.columns.response=solution",
        ),
        (
            {"prompt": "q", "response": "a", "completion": "b"},
            "sft",
            "data.columns.response=response",
        ),
        ({"prompt": "q", "input": "i"}, "prompts", "data.ignore_columns=input"),
        ({"question": "q", "choices": ["a", "b"]}, "prompts", "data.ignore_columns=choices"),
        ({"question": "q", "choices": {"text": ["a"]}}, "prompts", "data.ignore_columns=choices"),
        ({"question": "q", "options": [3, 4]}, "prompts", "data.ignore_columns=options"),
        (
            {"instruction": "i", "input": "x", "context": "c"},
            "prompts",
            r"data.prompt_template={context}\n\n{instruction}\n\n{input}",
        ),
        (
            {"instruction": "i", "question": "q"},
            "prompts",
            r"data.prompt_template={question}\n\n{instruction}",
        ),
        (
            {"prompt": "q", "response": "a", "score": 1, "rating": 5},
            "regression",
            "data.columns.score=rating",
        ),
        (votes("left right", "a")[0] | {"winner": "b"}, "pairs", "data.columns.winner=label"),
        (
            answers("label", 1)[0] | {"correct": 0},
            "labelled responses",
            "data.columns.label=correct",
        ),
    ],
)
def test_two_columns_for_one_part_are_refused_until_a_setting_decides(load, row, kind, setting):
    assert setting in error_of(lambda: load([row], "data.skip_bad_rows=true", kind=kind))
    assert len(load([row], setting, kind=kind).train) == 1


@pytest.mark.parametrize(
    "more", [{"answer": "4"}, {"output": "a"}, {"question": "the  sum"}, {"context": ""}]
)
def test_a_column_that_adds_nothing_or_is_the_ground_truth_is_no_rival(load, more):
    rows = [{"prompt": "Find the sum", "response": "a"} | more]
    assert demonstrations(load(rows)) == ["Find the sum«a<eos>»"]


@pytest.mark.parametrize(
    "mark", [{"finished": False}, {"finish_reason": "length"}, {"finish_reason": "MAX_TOKENS"}]
)
def test_no_stop_is_trained_after_a_response_that_was_cut_off(load, mark):
    row = {"prompt": "q", "response": "a"}
    assert demonstrations(load([row | mark, row | {"finished": True}])) == ["q«a»", "q«a<eos>»"]
    ignoring = "data.ignore_columns=[finished,finish_reason]"
    assert demonstrations(load([row | mark], ignoring)) == ["q«a<eos>»"]
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    pair |= {f"rejected_{name}": value for name, value in mark.items()}
    assert pairs(load([pair], kind="response pairs")) == [("qa<eos>", "qb")]
