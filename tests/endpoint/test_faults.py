"""An agent's fault ends its own episode, with a reason. The run goes on, and no key is written."""

import asyncio
import itertools
import logging
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

import rlhf
from rlhf.episodes import EndReason
from rlhf.sampler.paged import PagedSampler
from rlhf.trainers.rl.trainer import RLTrainer
from tests.support import agents, endpoint, tiny
from tests.support.endpoint import Refused, Talk, send, user
from tests.support.processes import hanging_command, wait_until_ended
from tests.support.ranks import error_of, opened

HELLO = {"model": "policy", "messages": [user("Hello.")], "max_tokens": 1}
JUNK = ["1", [1.0], {"reward": 1}, float("nan"), float("inf")]


def after_a_call(then):
    def act(talk):
        talk.ask("Hello.", max_tokens=None)
        return then(talk)

    return act


def raises(talk):
    raise ValueError(f"Incorrect key {talk.key} for {talk.base_url}")


def hangs(talk):
    while True:
        time.sleep(0.01)


def is_refused_forever(talk):
    while True:
        status, _ = send(talk.base_url, talk.key, HELLO | {"top_k": 3})
        talk.refusals = getattr(talk, "refusals", 0) + (status == 400)


def calls_forever(talk):
    try:
        for index in itertools.count():
            talk.choices([user(f"Call {index}.")], max_tokens=1, n=10)
    except Refused as error:
        talk.error = error.args
        raise


def raises_at_a_cut_off_reply(talk):
    while talk.ask("Hello.", max_tokens=1).finish_reason != "length":
        pass
    raise ValueError("That is no JSON.")


ACTS = {
    "good": after_a_call(lambda talk: 2),
    "bad": after_a_call(lambda talk: -3.0),
    "raises": after_a_call(raises),
    "exits": after_a_call(lambda talk: sys.exit(talk.key)),
    "returns its key": after_a_call(lambda talk: talk.key),
    "never calls": lambda talk: 1.0,
    "hangs": after_a_call(hangs),
    "waits for a child": after_a_call(
        lambda talk: subprocess.run(hanging_command(talk.folder / "pids"), shell=True)
    ),
    "is refused forever": after_a_call(is_refused_forever),
    "calls forever": calls_forever,
    "overflows": after_a_call(lambda talk: talk.ask("x" * 5000)),
    "is cut off": raises_at_a_cut_off_reply,
    "says its key": lambda talk: len(talk.ask(f"My key is {talk.key}.").written),
    **{f"returns {x}": after_a_call(lambda talk, x=x: x) for x in JUNK},
}


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    """One step, with a row for each act."""
    folder, talks, notes, rollouts = tmp_path_factory.mktemp("run"), {}, [], []

    def agent(base_url, api_key, shape):
        talk = talks[shape] = Talk(base_url, api_key)
        talk.folder = folder
        return ACTS[shape](talk)

    def noting(trainer, selection, *rest, finish_step=RLTrainer.finish_step):
        rollouts.append(selection.rollout)
        return finish_step(trainer, selection, *rest)

    data = endpoint.write_rows(folder / "rows.jsonl", list(ACTS))
    more = [f"data.train={data}", f"train.batch_size={len(ACTS)}", "train.steps=1"]
    more += ["env.timeout=1.5", "checkpoint.every=1", "numerics.exact=false"]
    handler = logging.Handler()
    handler.emit = lambda record: notes.append(handler.format(record))
    loggers = [logging.getLogger(), logging.getLogger("rlhf")]
    with pytest.MonkeyPatch.context() as patch:
        for logger in loggers:
            patch.setattr(logger, "handlers", [*logger.handlers, handler])
        patch.setattr(RLTrainer, "finish_step", noting)
        config = rlhf.load_config("ppo", endpoint.settings("ppo", model, folder / "run", *more))
        metrics = rlhf.PPOTrainer(config, agent=agent).fit().metrics
    (rollout,), names = rollouts, list(ACTS)
    return SimpleNamespace(
        folder=folder,
        talks=talks,
        notes="\n".join(notes),
        metrics=metrics,
        kept={names[x.row]: x for x in rollout},
        failed={names[int(x.origin.split()[-1]) - 1]: x for x in rollout.failed},
        rewards={
            names[x["row"]]: x["reward"] for x in tiny.read_rows(folder / "run/samples.jsonl")
        },
    )


def test_a_fault_leaves_out_its_own_episode(run):
    errors = ["raises", "exits", "returns its key", "never calls", "is refused forever"]
    expected = dict.fromkeys([*errors, *(f"returns {x}" for x in JUNK)], EndReason.ERROR)
    expected |= dict.fromkeys(["hangs", "waits for a child"], EndReason.TIMEOUT)
    assert {name: x.end_reason for name, x in run.failed.items()} == expected
    assert "ValueError: Incorrect key" in run.failed["raises"].problem
    for reason in (EndReason.ERROR, EndReason.TIMEOUT):
        share = list(expected.values()).count(reason) / len(ACTS)
        assert run.metrics[f"env/end/{reason}"] == pytest.approx(share)
    assert "left out" in run.notes and run.metrics["grad_norm"] > 0
    assert run.talks["is refused forever"].refusals in (99, 100)  # it may not get to count the last
    assert "top_k=3" in run.failed["is refused forever"].problem
    wait_until_ended(run.folder / "pids")


def test_an_agent_that_fails_at_a_limit_is_kept_with_the_lowest_reward(run):
    status, error = run.talks["calls forever"].error
    assert (status, error["code"]) == (400, "max_turns_exceeded")
    assert len(run.kept["calls forever"].calls) == 100
    assert run.kept["calls forever"].end_reason is EndReason.MAX_TURNS
    assert run.kept["overflows"].end_reason is EndReason.LENGTH
    assert run.kept["is cut off"].end_reason is EndReason.TRUNCATED
    assert (run.rewards["good"], run.rewards["bad"]) == (2, -3)
    assert {run.rewards[x] for x in ("calls forever", "overflows", "is cut off")} == {-3}


def test_a_call_that_the_agent_leaves_behind_is_not_its_response(
    model, data, tmp_path, monkeypatch
):
    step, is_running, statuses = PagedSampler.step, threading.Event(), []

    def late(talk):
        statuses.extend(send(talk.base_url, talk.key, HELLO)[0] for _ in range(2))

    def held(sampler):
        is_running.set()
        thread.join(60)
        return step(sampler)

    def agent(base_url, api_key):
        nonlocal thread
        talk = Talk(base_url, api_key)
        talk.ask("In time.", max_tokens=None)
        monkeypatch.setattr(PagedSampler, "step", held)
        thread = threading.Thread(target=late, args=[talk])
        thread.start()
        return is_running.wait(60)

    thread, settings = None, endpoint.settings("ppo", model, tmp_path, f"data.train={data}")
    with opened("ppo", settings, agent=agent) as (rl, _):
        (episode,) = rl.actor.rollout(rl.data.train.prompts([0]), 1)
    assert statuses == [401, 401] and len(episode.calls) == 2
    assert episode.messages == [user("In time."), episode.calls[0]["reply"]] and episode.finished


def test_no_key_is_in_any_file_or_log(run):
    files = [x for x in (run.folder / "run").rglob("*") if x.is_file()]
    assert {"report.html", "samples.jsonl", "state.json"} <= {x.name for x in files}
    written = {x: x.read_bytes() for x in files}
    written |= {"log": run.notes.encode(), "problems": repr(run.failed).encode()}
    for name, talk in run.talks.items():
        assert not [x for x, text in written.items() if talk.key.encode() in text], name


def test_if_every_agent_fails_the_run_stops_with_its_traceback(model, tmp_path):
    keys = []

    def agent(base_url, api_key):
        keys.append(api_key)
        raises(Talk(base_url, api_key))

    config = rlhf.load_config("grpo", endpoint.settings("grpo", model, tmp_path))
    message = error_of(rlhf.GRPOTrainer(config, agent=agent, train_data=agents.rows()).fit)
    assert "in raises" in message and "Incorrect key" in message
    assert not any(key in message for key in keys)


def test_with_a_penalty_an_agent_that_hangs_is_kept(model, data, tmp_path):
    cancelled = []

    async def agent(base_url, api_key, number):
        await asyncio.to_thread(Talk(base_url, api_key).ask, "Hello.", max_tokens=None)
        try:
            await asyncio.sleep(9999 * number)
        finally:
            cancelled.append(number)
        return 2.0

    more = [f"data.train={data}", "env.timeout=1", "reward.unfinished_penalty=1"]
    with opened("ppo", endpoint.settings("ppo", model, tmp_path, *more), agent=agent) as (rl, _):
        rollout = rl.actor.rollout(rl.data.train.prompts([0, 1]), 1)
        assert [x.end_reason for x in rollout] == [EndReason.STOP, EndReason.TIMEOUT]
        assert rl.actor.score(rollout)["reward"].by_token.sum() == 2  # the other has 0
    assert sorted(cancelled) == [0, 1]


def test_threads_limits_how_many_agents_run_at_once(model, data, tmp_path):
    running, counts, pair = set(), [], threading.Barrier(2, timeout=60)

    def agent(base_url, api_key):
        running.add(api_key)
        pair.wait()
        Talk(base_url, api_key).ask("Hello.")
        counts.append(len(running))
        running.remove(api_key)
        return 1

    settings = endpoint.settings("grpo", model, tmp_path, f"data.train={data}", "env.threads=2")
    with opened("grpo", settings, agent=agent) as (rl, _):
        assert len(rl.actor.rollout(rl.data.train.prompts(range(4)), 1)) == 12
    assert max(counts) == 2
