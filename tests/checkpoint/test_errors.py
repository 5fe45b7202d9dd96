"""An error saves the last whole step, and the run resumes from there as if it had not happened."""

import json
import os
from contextlib import suppress

import pytest

import rlhf
from rlhf.cli import main
from rlhf.engine import ranks
from rlhf.engine.optimizers.adamw import GatedAdamW
from tests.rewards.test_judge import failure, server  # noqa: F401
from tests.support import tiny
from tests.support.kills import assert_same_run
from tests.support.ranks import error_of, on_ranks, train

STATEFUL = ["kl.coef=0.1", "kl.target=0.1", "grpo.advantage=rloo", "reward.scale=running"]


class Program(rlhf.Callback):
    """Its part that is named `place` raises in step 2, on the last rank."""

    def __init__(self, place=None):
        self.place, self.step = place, 1

    def reach(self, place):
        is_last_rank = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
        if (place, self.step) == (self.place, 2) and is_last_rank:
            raise ConnectionError("it is down")

    def reward(self, response_ids):
        self.reach("reward")
        return tiny.sum_of_ids(response_ids)

    def metric(self, responses):
        self.reach("evaluation")
        return tiny.count_good(responses)

    def loss(self, logprobs, advantages):
        self.reach("loss")  # the step has changed the scores' statistics by now
        return -advantages * logprobs

    def on_step(self, info):
        self.reach("callback")
        info.metrics["mine"] = info.metrics.get("mine", 0) + 1

    def on_evaluate(self, info):
        self.step = info.step + 1

    def train(self, world, folder, *more, drives=False):
        own = ["train.steps=3", "reward.fn=null", "resume=auto", "eval.every=1", *STATEFUL, *more]
        config = rlhf.load_config("grpo", world.settings("grpo", folder, *own))
        given = {"metrics": self.metric, "policy_loss": self.loss, "callbacks": [self]}
        trainer = rlhf.GRPOTrainer(config, self.reward, eval_data=world.rows["ppo"][:2], **given)
        if not drives:
            return trainer.fit()
        with trainer.drive() as run:
            while not run.done:
                rollout = run.rollout()
                self.reach("block")
                run.update(rollout)
        return run.result


def saved_steps(run):
    return sorted(int(x.name[5:]) for x in run.glob("checkpoints/step-?"))


def break_and_resume(world, folder, place, *more):
    """Returns the error, and the steps that were saved."""
    with pytest.raises((rlhf.RLHFError, ConnectionError), match="it is down") as caught:
        Program(place).train(world, folder, *more, drives=place == "block")
    saved = ranks.join().gather(saved_steps(folder))[0]
    Program().train(world, folder, *more)
    return caught.type, saved


@pytest.fixture(scope="module")
def unbroken(world, tmp_path_factory):
    return Program().train(world, tmp_path_factory.mktemp("unbroken")).output_dir


@pytest.mark.parametrize(
    ("place", "error", "step"),
    [
        ("loss", rlhf.RLHFError, 1),
        ("evaluation", rlhf.RLHFError, 2),
        ("block", ConnectionError, 1),
    ],
)
def test_the_last_whole_step_is_saved(world, unbroken, tmp_path, place, error, step):
    assert break_and_resume(world, tmp_path, place) == (error, [step])
    assert_same_run(tmp_path, unbroken)


def test_rollouts_that_are_ahead_are_saved_too(world, tmp_path):
    Program().train(world, tmp_path / "a", "rollout.ahead=1")
    assert break_and_resume(world, tmp_path / "b", "loss", "rollout.ahead=1")[1] == [1]
    assert_same_run(tmp_path / "b", tmp_path / "a")


def break_everywhere(world, folder):
    Program().train(world, folder / "unbroken", "deepspeed=zero2")
    places = ("reward", "callback", "block")
    return {x: break_and_resume(world, folder / x, x, "deepspeed=zero2") for x in places}


@pytest.mark.slow
def test_an_error_on_one_rank_makes_all_save(world, tmp_path):
    world.model()
    ours, theirs = rlhf.RLHFError, ConnectionError
    assert on_ranks(2, break_everywhere, world, tmp_path) == [
        {"reward": (ours, [1]), "callback": (ours, [2]), "block": (ours, [1])},
        {"reward": (ours, [1]), "callback": (theirs, [2]), "block": (theirs, [1])},
    ]
    for place in ("reward", "callback", "block"):
        assert_same_run(tmp_path / place, tmp_path / "unbroken")


@pytest.mark.parametrize("failing_call", [3, 4])
def test_weights_from_the_middle_of_a_step_are_not_saved(
    world, tmp_path, monkeypatch, failing_call
):
    """Step 2 has the optimizer's calls 3 and 4."""
    calls, step = [], GatedAdamW.step

    def failing(self, *arguments):
        calls.append(step(self, *arguments))
        if len(calls) == failing_call:
            raise rlhf.RLHFError("it broke")

    monkeypatch.setattr(GatedAdamW, "step", failing)
    assert "it broke" in error_of(Program().train, world, tmp_path, "ppo.minibatches=2")
    assert not saved_steps(tmp_path)


def test_an_error_in_a_later_minibatch_saves_under_another_name(world, tmp_path, notes):
    class LateFailure(Program):
        calls = 0

        def loss(self, logprobs, advantages):
            self.calls += self.step == 2
            return super().loss(logprobs, advantages) if self.calls > 1 else -advantages * logprobs

    more = ["ppo.minibatches=2", "train.micro_batch_size=6"]
    assert "it is down" in error_of(LateFailure("loss").train, world, tmp_path, *more)
    (folder,) = (tmp_path / "checkpoints").iterdir()
    assert folder.name == "within-step-2" and f"resume={folder} " in notes[-1]
    Program().train(world, tmp_path, *more, f"resume={folder}")
    assert [line["step"] for line in tiny.metrics_of(tmp_path)] == [0, 1, 2, 3]
    state = json.loads((tmp_path / "checkpoints/step-3/state.json").read_text())
    assert state["policy"]["version"] == 2 + 1 + 2 + 2


def error_in_step_2(world, folder, after_step, *more, **given):
    config = rlhf.load_config("grpo", world.settings("grpo", folder, "train.batch_size=2", *more))
    return error_of(rlhf.GRPOTrainer(config, callbacks=[after_step], **given).fit)


def test_a_judge_that_goes_down_saves(world, tmp_path, server):  # noqa: F811
    def revoke(_):
        server.script += [failure("the key is revoked", 401)] * 9

    server.judge = lambda _: "Score: 5"
    assert "401" in error_in_step_2(world, tmp_path, revoke, *server.settings)
    assert saved_steps(tmp_path) == [1]


def test_an_environment_that_goes_down_saves(world, tmp_path):
    is_down = []

    class Environment:
        def step(self, response):
            if is_down:
                raise ConnectionError("it is down")
            return None, len(response), True

    assert "it is down" in error_in_step_2(world, tmp_path, is_down.append, environment=Environment)
    assert saved_steps(tmp_path) == [1]


def test_a_failed_export_saves_a_run_that_has_no_checkpoints(world, tmp_path):
    model = tiny.make_model()
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = 1e5
    more = [f"model.path={tiny.save_model(tmp_path / 'm', model)}", "export.dtype=fp16"]
    assert "cannot hold" in error_of(train, "sft", world.settings("sft", tmp_path / "run", *more))
    assert saved_steps(tmp_path / "run") == [2]
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "hf")]) == 0


def test_an_error_deletes_no_older_checkpoint(world, tmp_path):
    def fail_in_step_3(info):
        assert info.step < 3

    more = ["train.steps=4", "checkpoint.every=2", "checkpoint.keep=1"]
    config = rlhf.load_config("sft", world.settings("sft", tmp_path, *more))
    with suppress(AssertionError):
        rlhf.SFTTrainer(config, callbacks=[fail_in_step_3]).fit()
    assert saved_steps(tmp_path) == [2, 3]


def test_a_resume_needs_the_functions_that_the_run_had(world, tmp_path, notes):
    def centred(rewards):
        return rewards - rewards.mean()

    def fit(config, **functions):
        return rlhf.GRPOTrainer(config, **functions).fit()

    settings = world.settings("grpo", tmp_path, "checkpoint.every=1", "resume=auto")
    first = rlhf.load_config("grpo", [*settings, "train.steps=1"])
    fit(first, advantage=centred, policy_loss=Program().loss)
    for text in ((tmp_path / x).read_text() for x in ("config.yaml", "hf/README.md")):
        assert "advantage: centred (from Python)" in text and "loss: loss (from Python)" in text
    stored = rlhf.load_config("grpo", ["train.steps=2"], file=tmp_path / "config.yaml")
    stored.resume = "auto"
    for config in (stored, rlhf.load_config("grpo", settings)):
        message = error_of(lambda config=config: fit(config, policy_loss=Program().loss))
        assert "had advantage=centred from Python" in message and "grpo.advantage" in message
    fit(stored, advantage=lambda rewards: rewards, policy_loss=Program().loss)
    assert any("['centred']" in note and "['<lambda>']" in note for note in notes)


def test_a_stored_config_needs_each_of_its_rewards(world, tmp_path):
    settings = world.settings("ppo", tmp_path, "from_python={reward:[a,b]}")
    rlhf.PPOTrainer(rlhf.load_config("ppo", settings))  # reward.fn takes their place
    config = rlhf.load_config("ppo", [*settings, "reward.fn=null"])
    rlhf.PPOTrainer(config, {"a": tiny.count_good, "b": (tiny.sum_of_ids, 0.5)})
    assert "had reward=a, b from Python" in error_of(rlhf.PPOTrainer, config, [tiny.count_good])
