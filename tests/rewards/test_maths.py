import importlib.util
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from rlhf.rewards import math_match, maths, numeric_match
from tests.support.ranks import error_of

pytestmark = pytest.mark.slow

ENDLESS = r"\boxed{9^{9^{9^{9}}}}"


@pytest.fixture(scope="module", autouse=True)
def _end_the_worker():
    yield
    maths._checkers.popitem()[1]._worker.close()


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        (r"So it is $\boxed{\sqrt{12}}$.", r"2\sqrt{3}", 1),
        (r"So it is $\boxed{2}$.", r"2\sqrt{3}", 0),
        (r"2\sqrt{3}", "2", 0),
        (r"2\sqrt{3}.", r"$\sqrt{12}$", 1),
        ("The answer is 0.5.", r"\frac{1}{2}", 1),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
        (r"\boxed{\{3, 1\}}", r"We find \boxed{\{1, 3\}} in 2 steps.", 1),
        (r"\boxed{[1, 2)}", "[1, 2]", 0),
        (r"\boxed{5}", r"5 \text{ square feet}", 1),
        ("With $x = 5$, she has 72.\n#### 72", "48 + 24 = <<48+24=72>>72 for $5\n#### 72", 1),
        ("#### Step 1\nShe has 1,200 clips.", "#### 1,200", 1),
        ("It costs $18.", "$18", 1),
        ("It is 5", "The answer is 5.", 1),
        (r"\boxed{10^{-7}}", 1e-07, 1),
        ("-3", -3, 1),
        (r"\boxed{1}, \boxed{2}, \boxed{3}", 3, 0),
        ("We add the roots.\nAnswer: 5\\sqrt{2}", r"\sqrt{50}", 1),
        (r"So we get 5\sqrt{2} metres.", r"\sqrt{50}", 1),
        (r"\boxed{1} and \boxed{3}", "1, 3", 1),
        (r"\boxed{0.333333}", r"\frac{1}{3}", 1),
        (r"\boxed{0.1234567}", "0.1234568", 0),
        (r"\boxed{(0, 1)}", "(0.0000004, 1)", 0),
        (r"\boxed{10^{-20}}", "10^{-21}", 0),
        (r"\boxed{50\%}", "50", 1),
        (r"\boxed{50\%}", "0.5", 1),
        ("It's 12 o'clock", 12, 1),
        (r"\boxed{2t}", "2", 0),
        ("Answer: 50%", "50", 1),
        ("0.3", 0.1 + 0.2, 1),
        (r"\boxed{on}", "no", 0),
        (r"\boxed{\text{Listen}}", "silent", 0),
        (r"\boxed{BAC}", r"\text{ABC}", 0),
        ("3 is odd, so the answer is No.", "no", 1),
        (r"\boxed{yx}", "xy", 1),
        (r"\boxed{zyx}", "xyz", 1),
        (ENDLESS, ENDLESS, 1),
        (r"\boxed{\text{(B)}}", "B", 1),
        (r"\boxed{\frac{1}{4}}", ["$0.25$"], 1),
        ("I don't know", 0, 0),
        ("", 0, 0),
        ("\\boxed{\\frac{\ud83d", 1, 0),
    ],
)
def test_answers_are_compared_by_their_meaning(response, answer, expected):
    assert math_match([response], [answer]) == [expected]


@pytest.mark.parametrize("answer", [None, "", "nobody knows that", float("nan"), [1, 2], []])
def test_a_bad_answer_is_an_error(answer):
    with pytest.raises(ValueError, match="the answer"):
        math_match(["1"], [answer])


@pytest.mark.parametrize("limit", ["_SECONDS", "_SECONDS_UNTIL_KILLED"])
def test_an_endless_check_ends_also_off_the_main_thread(monkeypatch, limit):
    monkeypatch.setattr(maths, "log", mock.Mock())
    maths.checker()._has_logged_timeout = False
    with ThreadPoolExecutor(1) as thread:
        with monkeypatch.context() as patch:
            patch.setattr(maths, "_SECONDS", 1000)
            patch.setattr(maths, "_SECONDS_UNTIL_KILLED", 1000)
            patch.setattr(maths, limit, 1)
            assert thread.submit(math_match, [ENDLESS], ["1"]).result(120) == [0]
        assert thread.submit(math_match, ["2^0"], ["1"]).result(120) == [1]
    assert "too long to check" in maths.log.warning.call_args.args[0]


def test_it_works_in_a_reward_worker(score):
    def boxed(responses):
        return math_match([r"\boxed{\sqrt{4}}"], [responses[0].count("good")])

    assert score(boxed, "reward.workers=1").tolist() == [1, 0]


def test_a_daemon_process_can_call_it_and_then_exits():
    context = multiprocessing.get_context("fork")
    process = context.Process(target=math_match, args=[["2^0"], ["1"]], daemon=True)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_a_missing_extra_is_named_at_set_up(score, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda x, *more: None if x == "math_verify" else find(x, *more)
    )
    monkeypatch.setattr("rlhf.job.Job.make_runtime", None)
    assert "pip install math-verify" in error_of(score, None, "reward.fn=rlhf.rewards:math_match")


@pytest.mark.parametrize("reward", [numeric_match, math_match])
@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("It costs $10 000.", 10000, 0),
        ("\\boxed{1 250 000}", 1250000, 1),
        ("So 1 100/300", "4/3", 100),
    ],
)
def test_spaces_may_separate_thousands(reward, response, right, wrong):
    assert reward([response] * 2, [right, wrong]) == [1, 0]


def test_another_base_and_a_denied_number_do_not_match():
    responses = ["\\boxed{52_8}", "\\boxed{52_{9}}", "The answer is not 3."]
    assert math_match(responses, ["52_9", "52_9", 3]) == [0, 1, 0]
    assert math_match(["The answer is 4, not 3."] * 2, [4, 3]) == [1, 0]
