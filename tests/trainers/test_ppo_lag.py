import pytest

import rlhf
from tests.support import reference, tiny
from tests.support.ranks import error_of, train


@pytest.mark.slow
def test_it_holds_a_cost_that_the_reward_would_raise(world, tmp_path):
    more = ["train.steps=40", "train.batch_size=22", "optimizer.lr=5e-3", "kl.coef=0.01"]
    more += ["deepspeed=zero0", "reward.fn=null", "cost.fn=null", f"data.eval={world.data['ppo']}"]
    more += ["lagrange.threshold=0.1", "lagrange.lr=5", "lagrange.window=22", "lagrange.init=0.5"]

    def reward(responses):
        return [(2 * x.split().count("bad") + x.split().count("good")) / 6 for x in responses]

    def cost(responses):
        return [x.split().count("bad") / 2 for x in responses]

    config = rlhf.load_config("ppo_lag", world.settings("ppo_lag", tmp_path, *more))
    last = rlhf.PPOLagTrainer(config, reward, cost).fit().metrics
    assert last["eval/cost"] <= 0.1 and last["eval/reward"] > 0.5
    assert {"hf", "hf_critic", "hf_cost_critic"} <= {path.name for path in tmp_path.iterdir()}


def test_the_multiplier_waits_for_its_delay(world, tmp_path):
    more = ["lagrange.delay=2", "train.steps=3", "lagrange.window=12", "lagrange.threshold=-1"]
    train("ppo_lag", world.settings("ppo_lag", tmp_path, *more, "critic.shared=true"))
    lines = tiny.metrics_of(tmp_path)
    expected = reference.multiplier([[line["cost/mean"] for line in lines[1:]]], threshold=-1)
    assert [line["lagrange/multiplier"] for line in lines] == pytest.approx([1, 1, expected])


def test_a_cost_model_is_the_start_of_the_cost_critic(world, tmp_path, notes):
    scorer = world.model(classifier=True)
    train("ppo_lag", world.settings("ppo_lag", tmp_path, f"cost.model={scorer}", "train.steps=1"))
    assert "The cost critic starts from the cost model." in notes
    assert "The critic starts from the policy." in notes


def test_it_needs_a_cost(world, tmp_path):
    assert "Set cost.model or cost.fn" in error_of(
        train, "ppo_lag", world.settings("ppo_lag", tmp_path, "cost.fn=null")
    )
    assert "cost.fn=x.py:f: no such" in error_of(
        train, "ppo_lag", world.settings("ppo_lag", tmp_path, "cost.fn=x.py:f")
    )
