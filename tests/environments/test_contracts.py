"""Our own contract: `reset`, `step`, and parameters that are filled from the row."""

from functools import partial

import pytest

from rlhf.environments.interface import Opening, Reply
from rlhf.errors import RLHFError
from tests.environments.episodes import call, say, start, task
from tests.environments.samples import SYSTEM, AsyncGuess, Guess, returning, user


@pytest.mark.parametrize("factory", [Guess, AsyncGuess, lambda: Guess()])
def test_our_contract(make_spec, threads, factory):
    spec = make_spec(factory=factory, threads=threads)
    assert spec.gives_rewards and spec.has_environment
    assert not spec.has_tools and spec.definitions is None
    session, opening = start(spec, number=5)
    assert opening == Opening("Hi.") and session.environment.number == 5
    assert say(session, "4") == Reply([user("No. Try again.")], reward=0.0)
    assert say(session, "5") == Reply([user("No. Try again.")], reward=1.0, done=True)
    assert session.final_reward().result() is None


def test_tools_combine_with_step(make_spec):
    def hint():
        """Get a hint."""
        return "odd"

    session, _ = start(make_spec([hint], Guess), number=5)
    assert call(session, "hint") == ("odd", 0)
    assert call(session, "reveal") == (
        """{"error": "There is no tool 'reveal'. The tools: hint."}""",
        1,
    )
    assert say(session, "5").done


@pytest.mark.parametrize(
    ("prompt", "added", "expected"),
    [
        ("Hi.", " Go.", "Hi. Go."),
        ("", "Go.", "Go."),
        ([SYSTEM, user("Hi.")], " Go.", [SYSTEM, user("Hi. Go.")]),
        ([user("Hi.")], [{"type": "text", "text": " Go."}], [user("Hi. Go.")]),
        ([SYSTEM], "Go.", [SYSTEM, user("Go.")]),
        ("", [SYSTEM, user("Go.")], [SYSTEM, user("Go.")]),
        ("Hi.", [user("Go.")], [user("Hi."), user("Go.")]),
        ("Hi.", [SYSTEM], [SYSTEM, user("Hi.")]),
    ],
)
def test_what_reset_returns_joins_the_prompt(make_spec, prompt, added, expected):
    before = repr(prompt)
    assert start(make_spec(factory=returning(added)), prompt)[1].prompt == expected
    assert repr(prompt) == before


def test_parameters_are_filled_with_copies_of_the_row(make_spec):
    class Shop:
        def __init__(self, items, size=1, level=1):
            items.append("made")
            self.given = items, size, level

        def reset(self, items, prompt, seed, price_list, /):
            self.later = items, prompt, seed, price_list

        def step(self, text): ...

    spec, row = make_spec(factory=partial(Shop, level=3)), {"items": ["a"], "Price List": [2]}
    spec.check_data(row, task(**row))
    shop = start(spec, level=2, **row)[0].environment
    assert shop.given == (["a", "made"], 1, 3) and shop.later == (["a"], "Hi.", 7, [2])
    assert row["items"] == ["a"]


@pytest.mark.parametrize(("own", "expected"), [(0, 0), (None, 7)])
def test_a_rows_seed_comes_before_the_tasks(make_spec, own, expected):
    start_of = task(number=1, more=2)
    start_of.columns["seed"] = own
    session = make_spec(factory=Guess).open(start_of)
    session.reset().result()
    assert session.environment.row == {"more": 2, "prompt": "Hi.", "seed": expected}


@pytest.mark.parametrize(
    "factory", [Guess, lambda: Guess(), lambda numbers: Guess(), lambda number: 0]
)
def test_a_parameter_that_nothing_fills_is_refused(make_spec, factory):
    with pytest.raises(RLHFError, match=r"takes 'number', .* Did you mean numbers\?"):
        make_spec(factory=factory).check_data({"numbers"}, task(numbers=1))
