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
        ("label", 1, 0),
        ("label", 1.0, -1.0),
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


def test_a_label_counts_in_every_sft_layout_and_far_down_the_file(load):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    for row in (
        {"messages": turns},
        {"text": "qa"},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
    ):
        data = load([row] * 60 + [row | {"label": False}])
        assert len(data.train) == 60 and "1: label is false" in data.summary


def test_labels_that_are_classes_leave_every_row_in(load, notes):
    assert learnt(load(answers("label", 0, 1, 2))) == [0, 1, 2]
    assert "training on the 1 of 3 rows whose 'label' is 0" in notes()
    assert len(load([{"text": "a review", "label": x} for x in (0, 1)]).train) == 2
    assert "data.columns.label=label" in notes()
    yes_or_no = [{"prompt": "q", "response": r, "label": r == "Yes."} for r in ("Yes.", "No.")]
    assert len(load(yes_or_no * 10).train) == 20
    assert len(load(yes_or_no).train) == 1  # two rows may agree by chance
    assert learnt(load(answers("loss", 0.0, 1.37))) == [0, 1]
    assert learnt(load(answers("rating", 0, 1))) == [0, 1]
    assert learnt(load(answers("label", "good", "bad", "so-so"))) == [0, 2]
    assert "1 of 3 rows whose 'label' is so_so, which is not a known word" in notes()


def test_the_reading_of_a_label_is_named_and_can_be_changed(load, notes):
    rows = answers("label", 1, 0, 0)
    assert learnt(load(rows)) == [0]
    warning = notes()
    assert "the 2 of 3 rows whose 'label' is 0" in warning and "ignore_columns=label" in warning
    data = load(rows, "data.ignore_columns=label")
    assert learnt(data) == [0, 1, 2] and "not read: label" in data.summary and not notes()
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
        ("response1 response2", (1, 2), "[1,2]"),
        ("response1 response2", (0, 1), "[0,1]"),
        ("response_0 response_1", (0, 1, 2), "[0,1,2]"),
        ("response_0 response_1", (1, 2), "[1,2]"),
        ("response_a response_b", ("0", "1", "2"), "[0,1,2]"),
        ("response_a response_b", (1, 2), "[1,2]"),
    ],
)
def test_numbers_with_two_readings_get_a_warning(load, notes, sides, values, setting):
    # The value that decides the reading comes after the rows by which the layout is recognised.
    rows = votes(sides, *[values[0]] * 60, *values[1:])
    assert pairs(load(rows, kind="pairs")) == [FIRST] * 60 + [SECOND]
    warning = notes()
    assert f"{values[0]} as {sides.split()[0]} wins (60 rows)" in warning
    assert f"which is data.winners={setting}" in warning
    assert pairs(load(rows, f"data.winners={setting}", kind="pairs"))[-1] == SECOND and not notes()


def test_the_setting_gives_the_other_reading(load, notes, tmp_path):
    rows = votes("response_1 response_2", *[0, 1] * 40, *[2] * 5)
    file = tiny.write_rows(tmp_path / "d.jsonl", rows)
    assert len(load(file, kind="pairs").train) == 45
    assert "such as data.winners=[0,1,2]" in notes()
    assert pairs(load(file, "data.winners=[0,1,2]", kind="pairs")) == [FIRST, SECOND] * 40
    assert pairs(load(f"{{path:{file},winners:[1,0,2]}}", kind="pairs")) == [SECOND, FIRST] * 40
    for values, setting in (((-1, 1), "[-1,1,0]"), ((True, False), "[true,false]")):
        rows = votes("response_a response_b", *values)
        assert "data.winners=[FIRST,SECOND,TIE]" in error_of(lambda x=rows: load(x, kind="pairs"))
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
    assert pairs(data) == [SECOND] and "1: the conversations differ" in data.summary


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
    ("column", "off", "on"),
    [("skip", True, False), ("exclude", "yes", "no"), ("train", 0, 1), ("rejected", True, False)],
)
def test_an_odd_value_does_not_switch_a_flag_off(load, notes, column, off, on):
    assert learnt(load(answers(column, off, on, "maybe"))) == [1, 2]
    assert f"training on the 1 of 3 rows whose {column!r} is maybe" in notes()


def test_a_flag_that_holds_counts_or_answers_leaves_rows_in(load, notes):
    assert learnt(load(answers("skip", 0, 1, 2, True))) == [0, 1, 2]
    assert "training on the 2 of 4 rows whose 'skip' is 1 or 2" in notes()
    assert learnt(load(answers("rejected", "True.", "Paris", "Rome"))) == [0, 1, 2]


@pytest.mark.parametrize(("column", "value"), [("skip", True), ("weight", 0), ("loss", False)])
@pytest.mark.parametrize("before", [1, 60])
def test_prompts_with_a_loss_flag_are_kept_with_one_warning(load, notes, column, value, before):
    rows = [{"prompt": "q"}] * before + [{"prompt": "q", column: x} for x in (value, value, "odd")]
    for _ in range(2):  # the second time, from the cache
        data = load(rows, kind="prompts")
        assert len(data.train) == len(rows) and f"not in the prompt: {column}" in data.summary
        (warning,) = notes().splitlines()
        assert f"keeping the 2 of {len(rows)} rows that {column!r} marks" in warning
    data = load(rows, f"data.ignore_columns={column}", kind="prompts")
    assert len(data.train) == len(rows) and not notes()
