"""Responses that are labelled good or bad, as KTO reads them."""

import pytest

from rlhf.cli import main
from rlhf.data.mismatched import Mismatched
from tests.support import views
from tests.support.ranks import error_of

KIND = "labelled responses"
GOOD_AND_BAD = [("Q«a<eos>»", True), ("Q«b<eos>»", False)]


def labelled(data):
    return list(zip(views.demonstrations(data), data.train.verdicts.tolist(), strict=True))


def two_rows(column, first, second):
    return [{"prompt": "Q", "completion": x, column: y} for x, y in (("a", first), ("b", second))]


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (two_rows("label", True, False), []),
        (two_rows("Is Correct", "1", "0"), []),
        (two_rows("rating", "👍", "Thumbs down"), []),
        (two_rows("is_bad", False, True), []),
        (two_rows("ok", 1, -1), ["data.columns.label=ok"]),
        ([x | {"label": 7} for x in two_rows("kto_tag", 1, 0)], ["data.ignore_columns=label"]),
        ([{"prompt": "Q", "chosen": "a", "rejected": "b"}], []),
        ([{"prompt": "Q", "response_0": "a", "response_1": "b", "label": 0}], []),
        ([{"prompt": "Q", "responses": ["a", "c", "b"], "scores": [3, 2, 1]}], []),
    ],
)
def test_each_form_gives_a_good_and_a_bad_response(load, rows, settings):
    assert labelled(load(rows, *settings, kind=KIND)) == GOOD_AND_BAD


def test_only_the_last_answer_of_a_conversation_is_judged(load):
    roles = zip(["user", "assistant"] * 2, "abcd", strict=True)
    rows = [{"messages": [{"role": role, "content": x} for role, x in roles], "kto_tag": False}]
    shown = "User: a\n\nAssistant: b<eos>\n\nUser: c\n\nAssistant:« d<eos>»"
    assert labelled(load(rows, kind=KIND)) == [(shown, False)]


def test_what_is_left_out_is_counted(load):
    rows = [
        {"prompt": "Q", "responses": responses, "scores": scores, "skip": skip}
        for responses, scores, skip in [
            (["a", "c", "b"], [3, 2, 1], False),
            (["a", "b"], [1, 1], False),
            (["a", "a"], [2, 1], False),
            (["a", "b"], [2, 1], True),
        ]
    ]
    data = load(rows, kind=KIND)
    assert labelled(data) == GOOD_AND_BAD
    for line in ("1: tie", "1: equal responses", "1: skip is true", "between the best and the"):
        assert line in data.summary


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (two_rows("rating", 5, 1), [], "no field says if the response is good or bad"),
        (two_rows("label", True, None), [], "row 2: field 'label' must be true or false"),
        (two_rows("label", 1, 2), [], "row 2: field 'label' must be true or false"),
        ([{"text": "a", "label": True}], [], "expected the fields prompt, completion and label"),
        (
            [{"prompt": "Q", "chosen": "a", "rejected": "b", "ok": True}],
            ["data.columns.label=ok"],
            "data.columns.label has no effect",
        ),
    ],
)
def test_a_row_without_a_clear_label_is_refused(load, rows, settings, message):
    assert message in error_of(lambda: load(rows, *settings, kind=KIND))


def test_a_mismatched_response_comes_from_another_prompt_and_keeps_to_the_limit(load):
    rows = [{"prompt": x, "chosen": f"{x[0]}+", "rejected": f"{x[0]}-"} for x in ("A", "B", "Ccc")]
    data = load(rows, kind=KIND)
    found = Mismatched(data.train, [range(6)], limit=5).sequences([0, 1, 2, 5])
    shown = [
        views.marked(data.chat.tokenizer, x.ids.tolist(), x.response_mask.tolist())
        for x in (found[[row]] for row in range(4))
    ]
    assert shown == ["A«C+<eos>»", "A«C-<eos>»", "B«A+<eos>»", "Ccc«B-»"]


@pytest.mark.parametrize("prompts", ["ABC", "AAA"])
def test_a_row_that_is_alone_in_its_batch_has_another_as_its_partner(load, prompts):
    data = load([{"prompt": x, "completion": "a", "label": True} for x in prompts], kind=KIND)
    assert Mismatched(data.train, [[0, 1], [2]], limit=9).partners.tolist()[2] == 0


def test_rlhf_data_shows_the_labels(world, capsys):
    settings = [f"model.path={world.model()}", f"data.train={world.data['dpo']}"]
    assert main(["data", "kto", *settings]) == 0
    shown = capsys.readouterr().out
    assert "line 1, good" in shown and "line 1, bad" in shown
