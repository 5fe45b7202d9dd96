"""Which environments and results are accepted, and what the errors say about the others."""

import asyncio
import math

import numpy as np
import pytest
import torch

from rlhf.environments.interface import EnvironmentFailed, Reply
from rlhf.errors import RLHFError
from tests.environments.episodes import calling, say, start, task
from tests.environments.samples import Counter, Guess, returning


@pytest.mark.parametrize("reward", [True, 1, np.float32(1), np.array([1.0]), torch.tensor(1.0)])
def test_a_reward_may_be_any_kind_of_number(make_spec, reward):
    reply = say(start(make_spec(factory=returning(step=(None, reward, np.True_))))[0], "a")
    assert reply == Reply(reward=1.0, done=True) and type(reply.reward) is float


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        *[(("a", x, False), "a finite number") for x in (math.nan, -math.inf, None, "1", 10**400)],
        (("a", torch.ones(2), False), "a finite number"),
        (("a", False, 0.5), "True or False as done, not 0.5"),
        ((None, 0, False), "as its observation text, or a list of messages"),
        (([{"content": "a"}], 0, False), "as its observation text"),
        (("a", 0, False, False, None), "a dict as info"),
        (("a", 0), r"\(observation, reward, done\), not \('a', 0\)"),
        ("abc", "if it is a tool"),
    ],
)
def test_a_result_of_the_wrong_shape_says_what_was_expected(make_spec, result, expected):
    session, _ = start(make_spec(factory=returning(step=result)))
    with pytest.raises(EnvironmentFailed, match=f"Fixed.step must return .*{expected}"):
        say(session, "a")


def test_an_exception_has_the_users_own_traceback(make_spec, threads):
    class Broken:
        def reset(self, column):
            return {}[column] if column else None

        async def step(self, text):
            await asyncio.sleep(0)
            raise TimeoutError("the server is away")

    spec = make_spec(factory=Broken, threads=threads)
    with pytest.raises(EnvironmentFailed, match=r"(?s)^Broken.reset raised.*KeyError: 'a'") as sync:
        start(spec, column="a")
    with pytest.raises(EnvironmentFailed, match="raise TimeoutError") as awaited:
        start(spec, column="")[0].step(calling("unknown")).result()
    for failure in (sync, awaited):
        assert str(failure.value).count("File ") == 1 and __file__ in str(failure.value)


class NoMethods:
    def run(self): ...


class TwoArguments:
    def step(self, text, turn): ...


class Undocumented:
    def reset(self): ...

    def helper(self): ...


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Guess(), "each episode needs its own. Pass the class"),
        ({"a": Guess}, "pass a function that takes the column"),
        (3, "must be a class or a function"),
        (NoMethods, "NoMethods is no environment"),
        (lambda: NoMethods(), "NoMethods is no environment"),
        (lambda: Guess, "must return an object"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (TwoArguments, "step must take one argument"),
        (Undocumented, "helper needs a docstring.*\n.* underscore"),
    ],
)
def test_an_unusable_environment_is_refused_at_the_start(make_spec, factory, message):
    with pytest.raises(RLHFError, match=message):
        make_spec(factory=factory)


def test_a_tool_and_a_method_cant_share_a_name(make_spec):
    with pytest.raises(RLHFError, match="rules is both a tool and a method of Counter"):
        make_spec([Counter.rules], Counter)


def test_one_bad_row_does_not_stop_the_start(make_spec):
    spec = make_spec(factory=lambda number: Guess() if 1 / number else None)
    spec.check_data({"number"}, task(number=0))
    assert spec.gives_rewards and say(start(spec, number=1)[0], "1").done
