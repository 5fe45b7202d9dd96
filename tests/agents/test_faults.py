"""What goes wrong between turns is seen by the model, or ends the episode with a reason."""

import itertools
import sqlite3
import threading

import pytest

import rlhf
from rlhf.chat.templates import TOOLS_IN_DIALOGUE
from rlhf.episodes import EndReason
from rlhf.rewards.scores import reward_inputs
from tests.support import agents, tiny
from tests.support.ranks import opened

TOOLS = "data.template=tools"


@pytest.fixture
def play(agent, data, tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def play(*more, model=agent, **given):
        settings = agents.settings("grpo", model, next(folders), f"data.train={data}", *more)
        given = {"reward": agents.last_turn_length} | given
        with opened("grpo", settings, **given) as (grpo, _):
            return grpo.actor.rollout(grpo.data.train.prompts(range(8)), 1)

    return play


def fit(agent, run, *more, trainer=rlhf.GRPOTrainer, **given):
    config = rlhf.load_config(trainer._name, agents.settings(trainer._name, agent, run, *more))
    return trainer(config, **{"train_data": agents.rows()} | given).fit()


class Endless:
    def reset(self):
        pass

    def step(self, text):
        return "Go on.", 1.0, False


def test_every_call_gets_its_result_and_errors_are_counted(play, tmp_path, notes):
    malformed = '<tool_call>{"name":"add",</tool_call>'
    model = agents.save_agent(tmp_path / "m", calls=[*agents.CALLS.values(), malformed])
    rollout = play(TOOLS, "rollout.max_new_tokens=1400", model=model, tools=[agents.add])
    tokenizer, seen = tiny.transformers.AutoTokenizer.from_pretrained(model), set()
    expected = dict(zip(agents.CALLS.values(), ["3", "34", "natural numbers", "nope"], strict=True))
    for episode in rollout:
        written = episode.response_ids.split([turn.length for turn in episode.turns])
        results = iter(x["content"] for x in episode.messages if x["role"] == "tool")
        for turn, ids in zip(episode.turns[:-1], written, strict=False):
            calls = [x for x in tokenizer.convert_ids_to_tokens(ids) if x.startswith("<tool_")]
            assert turn.calls == len(calls) > 0
            assert turn.errors == sum(expected.get(call) not in ("3", "34") for call in calls)
            for call in calls:
                result = next(results)
                assert expected.get(call, "error") in result
                assert result in tokenizer.decode(episode.ids[~episode.response_mask])
            seen.update([*calls, len(calls)])
        has_calls = episode.turns[-1].calls > 0
        assert episode.end_reason is (EndReason.MAX_TURNS if has_calls else EndReason.STOP)
    assert seen >= {*expected, malformed, 1, 2}
    assert "".join(notes).count("A tool call went wrong") == 1


def test_an_episode_that_ends_in_a_call_has_no_answer_and_a_template_may_open_reasoning(
    play, tmp_path
):
    rollout = play(TOOLS, tools=[agents.add])
    assert {x.finished for x in rollout} == {True, False}
    for item in reward_inputs(rollout):
        assert item.final_answer == (item.response.strip() if item.finished else "")

    template = tmp_path / "opens.jinja"
    template.write_text(TOOLS_IN_DIALOGUE.replace("'Assistant:'", "'Assistant: <think>'"))
    for episode in play(f"data.template={template}", "rollout.max_new_tokens=8"):
        assert episode.response.startswith("<think>") and episode.answer == ""
        assert episode.completion == [{"role": "assistant", "content": episode.response}]


def test_tools_raise_the_default_token_limit_and_a_resumed_run_keeps_its_own(agent, tmp_path):
    def limit_of(run, *more):
        settings = agents.settings("grpo", agent, tmp_path / run, TOOLS, "train.steps=1")
        config = rlhf.load_config("grpo", [*settings, "rollout.max_new_tokens=null", *more])
        rlhf.GRPOTrainer(
            config, agents.last_turn_length, train_data=agents.rows(), tools=[agents.add]
        ).fit()
        return rlhf.load_config("grpo", file=tmp_path / run / "config.yaml").rollout.new_tokens

    assert limit_of("a") == 2048 - 600  # all that the prompts leave
    assert limit_of("b", "rollout.max_new_tokens=9", "checkpoint.every=1") == 9
    assert limit_of("b", "resume=auto", "train.steps=2") == 9


def test_limits_end_an_episode_and_are_told_apart(play):
    for episode in play(environment=Endless):
        assert (episode.end_reason, len(episode.turns)) == (EndReason.MAX_TURNS, 3)
        assert [turn.reward for turn in episode.turns] == [1, 1, 1] and not episode.finished

    for episode in play("env.max_turns=50", "rollout.max_new_tokens=70", environment=Endless):
        assert episode.end_reason is EndReason.LENGTH
        assert len(episode.ids) - episode.response_mask.int().argmax() <= 70
        assert episode.response_mask[-1] and episode.messages[-1]["role"] in ("assistant", "user")

    rollout = play(TOOLS, "env.max_turn_tokens=2", tools=[agents.add])
    cut = [episode for episode in rollout if episode.ids[-1] != tiny.EOS]
    assert {episode.end_reason for episode in cut} == {EndReason.TURN_LENGTH}
    assert any("<tool_call>" in episode.response for episode in cut)
    assert all(episode.turns[-1].calls == 0 for episode in cut)


def test_a_huge_observation_is_bounded(play):
    class Talkative(Endless):
        def step(self, text):
            return "start" + "x" * 5_000_000 + "end", 0, False

    for episode in play("env.max_result_tokens=80", environment=Talkative):
        assert len(episode.turns) == 3
        observation = episode.messages[2]["content"]
        assert len(observation) <= 80 and observation[:5] + observation[-3:] == "startend"


def test_no_episode_waits_for_another(play):
    """The first row's environments answer only when all other episodes have ended."""
    others_closed, lock, counts = threading.Event(), threading.Lock(), []

    class Patient(Endless):
        def reset(self, number):
            self.number = number

        def step(self, text):
            assert self.number > 0 or others_closed.wait(20)
            return super().step(text)

        def close(self):
            with lock:
                counts.append(self.number)
                if len(counts) == 7 * 3:
                    others_closed.set()

    rollout = play(environment=Patient)
    assert len(rollout) == 24 and counts[-3:] == [0, 0, 0]


@pytest.mark.slow
def test_failures_and_timeouts_cost_only_their_episodes(agent, tmp_path, notes):
    released, made, closed = threading.Event(), [], []

    class Flaky(Endless):
        def reset(self, number):
            self.number = number
            made.append(self)
            if number == 0:
                raise KeyError("no such level")

        def step(self, text):
            if self.number == 1:
                released.wait(30)
            return 1 / (self.number - 2) and super().step(text)

        def close(self):
            closed.append(self)

    try:
        more = ["env.timeout=1", "train.steps=1", "train.batch_size=8"]
        metrics = fit(agent, tmp_path, *more, environment=Flaky).metrics
    finally:
        released.set()
    ends = {key.removeprefix("env/end/"): x for key, x in metrics.items() if "/end/" in key and x}
    assert ends == {"error": 2 / 8, "timeout": 1 / 8, "max_turns": 5 / 8}
    assert metrics["reward/environment"] == pytest.approx(3)
    assert len(tiny.read_rows(tmp_path / "samples.jsonl")) == 15
    assert "The environment failed in an episode" in "".join(notes) and "env.timeout" in "".join(
        notes
    )
    assert len(made) == 24 and sorted(map(id, closed)) == sorted(map(id, made))


@pytest.mark.slow
@pytest.mark.parametrize(("penalty", "kept"), [(0, 0), (1, 3)])
def test_a_timeout_is_no_way_around_a_negative_reward(play, penalty, kept):
    released = threading.Event()

    class Strict:
        def reset(self, number):
            self.number = number

        def step(self, text):
            if self.number == 0:
                released.wait(30)
            return "", 0, True

        def get_reward(self):
            if self.number == 1:
                released.wait(30)
            return -1

    try:
        rollout = play("env.timeout=1", f"reward.unfinished_penalty={penalty}", environment=Strict)
    finally:
        released.set()
    assert [x.turns[0].reward for x in rollout] == [-1] * (18 + kept)
    assert [x.end_reason for x in rollout].count(EndReason.TIMEOUT) == kept
    assert [x.end_reason for x in rollout.failed] == [EndReason.TIMEOUT] * (6 - kept)


def test_each_kind_of_failure_is_told_once(play, notes):
    class Faulty(Endless):
        def reset(self, number):
            self.number = number
            if number < 2:
                raise KeyError(number)

        def step(self, text):
            if self.number < 4:
                raise KeyError(self.number)
            return self.number if self.number < 6 else ("", 0, True)

    assert len(play(environment=Faulty).failed) == 18
    for kind in ("Faulty.reset raised", "Faulty.step raised", "Faulty.step must return"):
        assert "".join(notes).count(kind) == 1


def test_a_tool_that_the_row_does_not_list_is_not_run(agent, tmp_path):
    def wait() -> str:
        """Do nothing."""

    rows = [row | {"tools": ["wait"]} for row in agents.rows()]
    given = {"tools": [agents.add, wait], "reward": agents.last_turn_length, "train_data": rows}
    fit(agent, tmp_path, TOOLS, "train.steps=1", **given)
    messages = [x for line in tiny.read_rows(tmp_path / "samples.jsonl") for x in line["messages"]]
    results = {x["content"] for x in messages if x.get("name") == "add"}
    assert results == {"""{"error": "There is no tool 'add'. The tools: wait."}"""}


def test_an_environment_that_always_fails_stops_the_run(agent, tmp_path):
    closed = []

    class Broken(Endless):
        def step(self, text):
            return {}["missing"]

        def close(self):
            closed.append(self)

    with pytest.raises(rlhf.RLHFError, match=r'(?s)every episode.*return \{\}\["missing"\].*Key'):
        fit(agent, tmp_path, environment=Broken)
    assert len(closed) == 12


def test_environments_are_closed_when_a_reward_fails(agent, tmp_path):
    made, closed = [], []

    class Watched(Endless):
        def reset(self):
            made.append(self)

        def close(self):
            closed.append(self)

    def reward(environments):
        assert not closed and sorted(map(id, environments)) == sorted(map(id, made))
        raise ZeroDivisionError

    with pytest.raises(rlhf.RLHFError, match="ZeroDivisionError"):
        fit(agent, tmp_path, environment=Watched, reward=reward)
    assert len(closed) == len(made) == 12


def test_an_environment_that_holds_a_connection_trains_with_reward_workers(agent, tmp_path):
    class Database(Endless):
        def reset(self):
            self.connection = sqlite3.connect(":memory:")

    def turns(completions):
        return [sum(message["role"] == "assistant" for message in completions[0])]

    more = ["reward.workers=2", "train.steps=1"]
    metrics = fit(agent, tmp_path, *more, environment=Database, reward=turns).metrics
    assert metrics["reward/turns"] == 3 and metrics["reward/mean"] == 6


class OnlyTools:
    def reset(self, **row):
        pass

    def look(self) -> str:
        """Look around."""
        return "Nothing."


def test_a_template_that_hides_an_environments_tools_is_refused_at_the_start(agent, tmp_path):
    template = tmp_path / "calls_only.jinja"
    template.write_text("{% set tools = none %}" + TOOLS_IN_DIALOGUE)
    given = {"environment": OnlyTools, "reward": agents.last_turn_length}
    with pytest.raises(rlhf.RLHFError, match=r"^The chat template leaves out the tools"):
        fit(agent, tmp_path / "run", f"data.template={template}", **given)


@pytest.mark.parametrize(
    ("more", "given", "message"),
    [
        ([], {"reward": agents.last_turn_length}, "env.max_turns has no effect without env.tools"),
        ([], {"tools": [agents.add]}, "Set reward.model or reward.fn"),
        ([TOOLS], {"environment": OnlyTools}, "gives no rewards"),
        (["env.factory=a:b"], {"environment": Endless}, "env.factory is set, and is also an arg"),
        (["env.max_turn_tokens=601"], {"environment": Endless}, "bounds all turns together"),
        (["train.steps=null"], {"environment": Endless, "train_data": None}, "or train.steps"),
        ([], {"environment": Endless, "train_data": None}, "reset gave none"),
        (["data.max_length=30"], {"environment": agents.Counting}, "see data.max_length"),
        (
            ["data.template=plain"],
            {"tools": [agents.add], "reward": agents.last_turn_length},
            "data.template=tools",
        ),
    ],
)
def test_what_cannot_work_is_refused(agent, tmp_path, more, given, message):
    with pytest.raises(rlhf.RLHFError, match=message):
        fit(agent, tmp_path, *more, **given)
