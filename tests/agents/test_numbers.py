"""Episodes that a model really played over several turns, against the fp64 reference."""

import itertools

import pytest
import torch

from rlhf.metrics import Clock
from rlhf.trainers.rl.trainer import Selection
from tests.support import agents, reference, tiny
from tests.support.ranks import opened

KL_COEF = 0.3


def turn_rewards(episode, tokenizer):
    """[N] worked out from the ids alone: what `Counting` gives each turn that has no call."""
    rewards, ids, mask = [], episode.ids.tolist(), episode.response_mask.tolist()
    turn = []
    for position, (token, is_written) in enumerate(zip(ids, mask, strict=True)):
        if is_written:
            turn.append(token)
            rewards.append(0.0)
        if turn and (position + 1 == len(ids) or not mask[position + 1]):
            text = tokenizer.decode(turn, skip_special_tokens=True)
            rewards[-1] = 0.0 if "<tool_call>" in text else text.count("a") / 4
            turn = []
    rewards[-1] += agents.last_turn_length([text])[0]
    return torch.tensor(rewards, dtype=torch.float64)


@pytest.mark.parametrize("exact", ["auto", "false"])
@pytest.mark.parametrize("trainer", ["ppo", "grpo"])
def test_log_probs_and_losses_match_the_reference(agent, data, tmp_path, trainer, exact):
    scorer = agents.save_agent(tmp_path / "scorer", classifier=True)
    more = [*reference.GENTLE, f"kl.coef={KL_COEF}", f"data.train={data}", "data.template=tools"]
    more += ["train.micro_batch_size=2", f"numerics.exact={exact}"]
    if trainer == "ppo":
        more += [f"critic.init={scorer}", "ppo.gamma=0.9", "ppo.entropy_coef=0.1"]
    given = {"tools": [agents.add], "environment": agents.Counting}
    settings = agents.settings(trainer, agent, tmp_path / "run", *more)
    policy, start, critic = (reference.prepare(tiny.weights_of(x)) for x in (agent, agent, scorer))
    take_step = reference.gentle_optimizer(policy, critic)
    with opened(trainer, settings, reward=agents.last_turn_length, **given) as (rl, _):
        for step in (1, 2):
            rollout = rl.actor.rollout(rl.data.train.prompts(range(4)), step)
            assert max(len(episode.turns) for episode in rollout) == 3
            rows = [(x.ids.tolist(), x.response_mask.tolist()) for x in rollout]
            true = torch.cat([reference.token_scores(policy, *row)[0] for row in rows]).float()
            for found in (rollout.logprobs, rl.actor.logprobs(rollout.sequences)):
                torch.testing.assert_close(found, true.detach(), atol=5e-5, rtol=0)

            result = rl.finish_step(Selection(rollout, rl.actor.score(rollout)), step, Clock())
            rewards = [turn_rewards(episode, rl.data.chat.tokenizer) for episode in rollout]
            if trainer == "ppo":
                parts, expected = reference.experience(
                    policy, start, critic, rows, rewards, KL_COEF, gamma=0.9
                )
                *losses, logged = reference.ppo(policy, critic, rows, parts, entropy_coef=0.1)
                expected |= logged | {"loss": sum(losses)}
            else:
                groups = rollout.groups.tolist()
                _, expected = reference.grpo(
                    policy, policy, start, rows, rewards, groups, "grpo", KL_COEF, "token"
                )
            take_step(expected["loss"])
            expected = {name: x.item() for name, x in expected.items()}
            expected["response/length"] = sum(sum(mask) for _, mask in rows) / len(rows)
            found = result.all_metrics()
            assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
            assert found["precision/sampler_gap_max"] < 1e-4
        reference.assert_close(dict(rl.actor.policy.saver.weights()), policy)


def test_a_word_keeps_the_tokens_that_the_model_spelled_it_with(tmp_path, data):
    agent = agents.save_agent(tmp_path / "agent", calls=())
    settings = agents.settings("grpo", agent, tmp_path / "run", f"data.train={data}")
    with opened("grpo", settings, environment=agents.Counting) as (grpo, _):
        rollout = grpo.actor.rollout(grpo.data.train.prompts([2, 5] * 6), 1)
        tokenizer, recomputed = grpo.data.chat.tokenizer, grpo.actor.logprobs(rollout.sequences)
    a, b, word = tokenizer.convert_tokens_to_ids(["a", "b", agents.WORD])
    assert tokenizer("ab")["input_ids"] == [word]
    first_turns = [x.response_ids.tolist()[: x.turns[0].length] for x in rollout]
    assert any((a, b) in itertools.pairwise(ids) for ids in first_turns)
    for episode in rollout:
        assert len(episode.turns) == 3
        # Each observation spells "<eos>", and only the policy's turns have that token.
        assert episode.messages[2]["content"].endswith("<eos>")
        assert episode.response_mask[episode.ids == tiny.EOS].tolist() == [True] * 3
    torch.testing.assert_close(recomputed, rollout.logprobs, atol=1e-4, rtol=0)
