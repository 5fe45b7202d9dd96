"""What numeric_match and math_match have in common."""

import json
import os
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.rewards import math_match, maths, numeric_match

FRAMES = [
    "{}",
    "So it is $\\boxed{{{}}}$, after 2 steps.",
    "We add 3 and 4.\n#### {}",
    "<think>Perhaps \\boxed{{7}}.</think><answer>{}</answer> That took 2 steps.",
    "Perhaps \\boxed{{7}}. No.\n**Answer:** {}",
    "We add 3 and 4. The answer is {} metres, as step 2 shows.",
    "We add 3 and 4, so we get {}.",
]


@pytest.fixture(scope="module", params=[numeric_match, math_match])
def check(request):
    yield request.param
    while maths._checkers:
        maths._checkers.popitem()[1]._worker.close()


def forms(value):
    """The ways to write a decimal."""
    top, bottom = abs(value).as_integer_ratio()
    digits, exponent = f"{abs(value):e}".split("e")
    unsigned = [f"{abs(value):f}", f"{abs(value):,f}", f"{top}/{bottom}", f"{abs(value):e}"]
    unsigned += [f"\\frac{{{top}}}{{{bottom}}}", f"{digits} \\times 10^{{{int(exponent)}}}"]
    return [sign + text for text in unsigned for sign in (("-", "−") if value < 0 else ("",))]


@given(st.integers(-(10**7), 10**7), st.integers(-12, 6), st.data())
def test_a_value_in_any_form_matches_itself_and_no_other(check, digits, exponent, data):
    value = Decimal(digits).scaleb(exponent)
    others = {-value, value * 10, value + Decimal(1).scaleb(exponent), Decimal(0)} - {value}
    other = data.draw(st.sampled_from(sorted(others)))
    response = data.draw(st.sampled_from(FRAMES)).format(data.draw(st.sampled_from(forms(value))))
    answers = [data.draw(st.sampled_from([x, float(x), *forms(x)])) for x in (value, other)]
    assert check([response] * 2, answers) == [1, 0]
    assert check([response], answers[:1], finished=[False]) == [0]


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("<think>It could be \\boxed{12}. No.</think>It is 15.", 15, 12),
        ("It could be \\boxed{12}. No.</think>It is 15.", 15, 12),
        ("<think>Perhaps \\boxed{12}. Once more, since", None, 12),
        ('<tool_call>{"name": "f", "arguments": {"x": 12}}</tool_call>', None, 12),
        ("It is \\boxed{12", None, 12),
        ("Perhaps \\boxed{12}. No, it is \\boxed{15}.", 15, 12),
        ("\\boxed{12} or \\boxed{15}", None, 15),
        ("Answer: She has 48 in April.\nSo she has 72.", 72, 48),
        ("Answer: 72\nThat took 3 steps.", 72, 3),
        ("**Final Answer:**\n- 72 clips", 72, -72),
        ("Answer: In 2 months she sold 72.", 72, 2),
        ("Answer:\n\n$$\n12\n$$", 12, 1),
        ("\\boxed{12}\nAnswer: twelve", 12, 1),
        ("\\boxed{2 million}", 2e6, 2),
        ("\\boxed{–1\\,000}", -1000, 1000),
        ("#### 48 + 24 = 72", 72, 48),
        ("<answer>\nx = 5\n</answer>", ["5"], [6]),
        ("\\boxed{- \\frac{1}{2}}", -0.5, 0.5),
        ("So x = - 5", -5, 5),
        ("\\boxed{5 \\text{ cm}^2}", 5, 25),
        ("\\boxed{\\$1,200}", 1200, 200),
        ("\\boxed{2n}", None, 2),
        ("\\boxed{2ab}", None, 2),
        ("\\boxed{n - 1}", None, 1),
        ("So it is n - 1", None, 1),
        ("\\boxed{x > 2}", None, 2),
        ("\\boxed{5!}", None, 5),
        ("So we get 5\\sqrt{2}.", None, 5),
        ("Answer: 5\\sqrt{2} metres", None, 5),
        ("So the answer is: 42\n\nAsk me for 1 more.", 42, 1),
        ("The final answer is 42. I checked it 2 times.", 42, 2),
        ("The answer is 12. Wait, I left out three. We get 15.", 15, 12),
        ("We test whether the answer is 12. That fails, and we get 15.", 15, 12),
        ("Answer: 42 apples\nI took 3 steps.", 42, 3),
        ("Answer: 1 and 3", None, 1),
        ("<answer>42</answer> is in <answer> tags.", 42, 4),
        ("It is 1 1/2 cups.", 1.5, 0.5),
        ("It is 9.8 m/s^2.", 9.8, 2),
        ("3 × 10⁻⁸", 3e-8, 3),
        ("6.02 x 10^23", "6.02e23", 23),
        ("It is **- 3**.", -3, 3),
        ("\\boxed{{-}3}", -3, 3),
        ("答案是-42", -42, 42),
        ("\\boxed{3 xy}", None, 3),
        ("\\boxed{exp(3)}", None, 3),
    ],
)
def test_only_the_stated_answer_counts(check, response, right, wrong):
    assert check([response], [wrong]) == [0]
    assert right is None or check([response], [right]) == [1]


def test_a_gold_solution_of_gsm8k_scores_1_and_none_that_is_cut_off(check):
    if not (folder := os.getenv("RLHF_PUBLIC_DATA")):
        pytest.skip("RLHF_PUBLIC_DATA is not set")
    lines = (Path(folder) / "gsm8k/test.jsonl").read_text().splitlines()
    gold = [json.loads(line)["answer"] for line in lines]
    assert set(check(gold, gold)) == {1}
    cut = [text.rpartition("####")[0] for text in gold]
    assert set(check(cut, gold, finished=[False] * len(cut))) == {0}
