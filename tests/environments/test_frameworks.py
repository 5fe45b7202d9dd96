"""Classes written to each framework's contract, as its own environments are."""

from functools import partial

import pytest
import torch

from rlhf.environments.interface import EnvironmentFailed, Opening, Reply
from tests.environments.episodes import call, say, start, task
from tests.environments.samples import SYSTEM, AsyncGuess, Counter, user
from tests.support.ranks import error_of


@pytest.mark.parametrize("factory", [Counter, lambda: Counter(), lambda goal: Counter()])
def test_trls_contract(make_spec, threads, factory):
    spec = make_spec(factory=factory, threads=threads)
    spec.check_data({"goal"}, task(goal=1))
    assert spec.has_tools and spec.gives_rewards and spec.definitions is None
    session, opening = start(spec, [user("Hi.")], goal=3)
    other, _ = start(spec, goal=3)
    assert opening.prompt == [user("Hi. Count to 3.")]
    parameters = {x["function"]["name"]: x["function"]["parameters"] for x in opening.tools}
    assert {name: list(x["properties"]) for name, x in parameters.items()} == {
        "increment": ["step"],
        "rules": [],
        "step": ["direction"],
    }
    assert call(session, "increment", step=3) == ("3", 0)
    assert call(session, "step", direction="up") == ("went up", 0)
    assert call(session, "rules") == ("none", 0)
    for name in ("_cheat", "get_reward", "reset", "close", "secret", "limit", "__init__"):
        assert f"There is no tool '{name}'" in call(other, name)[0]
    assert say(session, "Done.") == Reply(done=True)
    assert [x.final_reward().result() for x in (session, other)] == [1.0, 0.0]


def test_a_close_that_takes_arguments_is_a_tool(make_spec, notes):
    class House(Counter):
        def close(self, door: str) -> str:
            """Close a door."""
            return f"{door} is shut"

    session, _ = start(make_spec(factory=House), goal=1)
    assert call(session, "close", door="A") == ("A is shut", 0)
    session.close().result()
    assert not notes


def test_without_get_reward_an_environment_gives_none(make_spec):
    class Silent(Counter):
        get_reward = None

    spec = make_spec(factory=Silent)
    assert not spec.gives_rewards and start(spec, goal=1)[0].final_reward().result() is None


def test_a_return_type_saves_making_an_environment_at_the_start(make_spec):
    def make(goal) -> "Counter":
        raise AssertionError

    assert make_spec(factory=make).has_tools


def test_tools_that_appear_only_in_a_later_row_are_not_ignored(make_spec):
    spec = make_spec(factory=lambda goal: Counter() if goal else AsyncGuess())
    spec.check_data({"goal", "number"}, task(goal=0))
    with pytest.raises(EnvironmentFailed, match="return type: -> Counter"):
        start(spec, goal=1)


class Board:
    """GEM's."""

    def reset(self, seed=None, **kwargs):
        assert not kwargs
        return f"Game {seed}.", {"suffix": "Your move."}

    def step(self, action):
        return f"You played {action}.", 0.5, "win" in action, "late" in action, {"suffix": "Again."}

    def sample_random_action(self): ...

    def get_reward(self):
        raise AssertionError


def test_gems_contract(make_spec):
    spec = make_spec(factory=lambda: Board())
    assert start(spec, "Play.")[1].prompt == "Play.\n\nGame 7.\nYour move."
    session, opening = start(spec, "", level=1)
    assert opening == Opening("Game 7.\nYour move.")
    assert say(session, "a") == Reply([user("You played a.\nAgain.")], reward=0.5)
    ends = [say(session, text) for text in ("win", "late", "win late")]
    assert [(x.done, x.truncated) for x in ends] == [(True, False), (True, True), (True, False)]
    assert session.final_reward().result() is None


class Quiz:
    """SkyRL's."""

    def __init__(self, env_config, extras):
        self.answer, self.max_turns = extras["reward_spec"]["ground_truth"], extras["max_turns"]
        self.praise = env_config.get("praise", 1)

    def init(self, prompt):
        prompt.insert(0, SYSTEM)
        return prompt, {}

    def step(self, action):
        done = action == self.answer
        observations = [] if done else [user("No.")]
        return {"observations": observations, "reward": done * self.praise, "done": done}


@pytest.mark.parametrize(
    ("factory", "praise"), [(Quiz, 1), (partial(Quiz, env_config={"praise": 2}), 2)]
)
def test_skyrls_contract(make_spec, factory, praise):
    spec, row = make_spec(factory=factory, max_turns=4), {"reward_spec": {"ground_truth": "4"}}
    spec.check_data(row, task(**row))
    session, opening = start(spec, **row)
    assert opening.prompt == [SYSTEM, user("Hi.")] and session.environment.max_turns == 4
    assert say(session, "3") == Reply([user("No.")], reward=0.0)
    assert say(session, "4") == Reply([], reward=praise, done=True)
    assert start(spec, extra_info={"max_turns": 2}, **row)[0].environment.max_turns == 2


class Agent:
    """OpenRLHF's."""

    def __init__(self, *args, **kwargs):
        self.seen = []

    async def reset(self, states, **kwargs):
        return {"observation": states["observation"] + "Think:"}

    async def step(self, states, **kwargs):
        self.seen.append(states["observation_text"])
        done = states["action_text"] == states["label"]
        if states["action_text"] == "stop":
            states["sampling_params"].stop = ["</answer>"]
        return {
            "rewards": torch.tensor([float(done)]),
            "scores": torch.tensor([9.0]),
            "environment_feedback": "<user>No.<assistant>",
            "done": done,
            "sampling_params": states["sampling_params"],
        }


def test_openrlhfs_contract(make_spec, threads):
    spec = make_spec(factory=Agent, threads=threads)
    spec.check_data({"label"}, task())
    session, opening = start(spec, label="4")
    assert opening.raw_text == opening.prompt == "<user>Hi.<assistant>Think:"
    assert say(session, "3") == Reply(raw_text="<user>No.<assistant>", reward=0.0)
    assert say(session, "4") == Reply(raw_text="<user>No.<assistant>", reward=1.0, done=True)
    assert session.environment.seen == [
        opening.raw_text,
        f"{opening.raw_text}3<user>No.<assistant>",
    ]


def test_openrlhfs_label_is_not_guessed(make_spec):
    def label(row, factory=Agent, **settings):
        spec = make_spec(factory=factory, **settings)
        spec.check_data(row, task(**row))
        return say(start(spec, **row)[0], "4").reward

    class Generous:
        def step(self, states):
            return {"rewards": 2, "environment_feedback": "", "done": True}

    assert label({"answer": "4"}) == label({"reward_model": {"ground_truth": "4"}}) == 1
    for row in ({"label": 1, "answer": "4"}, {"answer": "So\n#### 4"}, {"target": "4"}):
        assert "env.ground_truth" in error_of(label, row)
        assert label(row, Generous) == 2
    assert label({"label": 1, "target": "4"}, ground_truth="target") == 1
    assert label({"target": "4"}, ground_truth="none") == 0
    later_row = {"label": 1, "answer": "4"}
    assert "'label' or 'answer'" in error_of(make_spec(factory=Agent).check_label, "", later_row)
    assert "no effect" in error_of(lambda: make_spec(ground_truth="target"))


def test_sampling_settings_that_an_environment_changes_are_said_to_be_unused(make_spec, notes):
    session, _ = start(make_spec(factory=Agent))
    say(session, "3")
    assert not notes
    say(session, "stop")
    assert "sampling_params are not used" in notes[0]
