"""What is trained on a tree of calls, against fp64 arithmetic on what its agent saw over HTTP."""

import json

import pytest
import torch

from rlhf.metrics import Clock
from rlhf.sampler.runner import ModelRunner
from rlhf.trainers.rl.trainer import Selection
from tests.support import agents, endpoint, reference, tiny
from tests.support.ranks import opened

KL_COEF, FAST = 0.3, "numerics.exact=false"


def open_run(trainer, model, data, run, *more):
    more = [f"data.train={data}", endpoint.BY_ROW, *reference.GENTLE, f"kl.coef={KL_COEF}", *more]
    more += ["grpo.samples=2"] * (trainer == "grpo")
    return opened(trainer, endpoint.settings(trainer, model, run, *more))


def play(rl, seen, step=1, rows=range(4)):
    seen.clear()
    rollout = rl.actor.rollout(rl.data.train.prompts(rows), step)
    assert not rollout.failed and len(seen) == len(rollout)
    return rollout


def update(rl, rollout, step=1):
    return rl.finish_step(Selection(rollout, rl.actor.score(rollout)), step, Clock()).all_metrics()


def calls_of(seen):
    return [call for talk in seen for call in talk.calls]


def rows_of(sequences):
    masks = sequences.response_mask.split(sequences.sizes)
    return [(ids, mask.tolist()) for ids, mask in zip(sequences.tolist(), masks, strict=True)]


def assert_same_numbers(found, exact):
    """In any order."""
    found, exact = (x.detach().double().sort().values for x in (found, exact))
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=0)


def assert_metrics(found, expected):
    expected = {name: x.item() for name, x in expected.items()}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("family", "precision"), [("llama", "bf16"), ("bloom", "fp32")])
def test_each_token_is_trained_once_as_it_was_sampled(data, tmp_path, seen, family, precision):
    model, is_exact = endpoint.save_model(tmp_path / "model", family), family == "llama"
    more = [f"precision={precision}", f"numerics.exact={is_exact}"]
    with open_run("grpo", model, data, tmp_path / "run", *more) as (rl, _):
        assert rl.actor.policy.model.body.is_packed == is_exact
        rollout = play(rl, seen)
        recomputed, metrics = rl.actor.logprobs(rollout.sequences), update(rl, rollout)

    continued = [call for call in calls_of(seen) if call.parent]
    assert all(x.prompt[: len(x.parent.ids)] == x.parent.ids for x in continued)
    assert any(x.parent.reply.get("reasoning_content") for x in continued)
    assert sorted(rows_of(rollout.sequences)) == sorted(x for y in seen for x in y.branches())
    lengths = [sum(len(call.written) for call in talk.calls) for talk in seen]
    assert sorted(rollout.response_lengths.tolist()) == sorted(lengths)
    assert metrics["response/length"] == pytest.approx(sum(lengths) / len(seen))
    assert metrics["reward/mean"] == pytest.approx(sum(x.reward for x in seen) / len(seen))

    shown = [x for call in calls_of(seen) for x in call.logprobs]
    assert sorted(rollout.logprobs.tolist()) == sorted(shown)
    gap = 0 if is_exact else 1e-4
    torch.testing.assert_close(recomputed, rollout.logprobs, atol=gap, rtol=0)
    assert metrics["precision/sampler_gap_max"] <= gap


@pytest.mark.parametrize(
    ("kind", "average", "more"),
    [
        ("grpo", "token", [FAST]),
        ("grpo", "sequence", ["train.micro_batch_size=5"]),
        ("rloo", "sequence", [FAST]),
        ("reinforce_pp", "token", [FAST]),
    ],
)
def test_grpo_matches_the_reference(model, data, tmp_path, seen, kind, average, more):
    policy, start = (reference.prepare(tiny.weights_of(model)) for _ in range(2))
    take_step = reference.gentle_optimizer(policy)
    more = [f"grpo.advantage={kind}", f"ppo.average={average}", *more]
    with open_run("grpo", model, data, tmp_path, *more) as (rl, _):
        for step in (1, 2):  # the KL is 0 in the first
            found = update(rl, play(rl, seen, step, [step - 1, step + 1]), step)
            rows = [(x, ([y.prompt for y in x.calls], [y.written for y in x.calls])) for x in seen]
            if kind == "reinforce_pp":  # its returns are a branch's
                rows = [(talk, row) for talk in seen for row in talk.branches()]
            talks, rows = zip(*rows, strict=True)
            scores, groups = [x.reward for x in talks], [x.number for x in talks]
            loss, expected = reference.grpo(
                policy, policy, start, rows, scores, groups, kind, KL_COEF, average
            )
            assert_metrics(found, expected | {"kl": expected["kl"] * len(rows) / len(seen)})
            assert found["precision/sampler_gap_max"] <= (1e-4 if FAST in more else 0)
            take_step(loss)
        assert abs(found["kl"]) > 1e-3
        reference.assert_close(dict(rl.actor.policy.saver.weights()), policy)


def test_ppo_matches_the_reference(model, data, tmp_path, seen):
    scorer = endpoint.save_model(tmp_path / "scorer", classifier=True)
    policy, start, critic = (reference.prepare(tiny.weights_of(x)) for x in (model, model, scorer))
    take_step = reference.gentle_optimizer(policy, critic)
    more = [f"critic.init={scorer}", "ppo.gamma=0.9", "ppo.entropy_coef=0.1", FAST]
    more += ["train.micro_batch_size=3"]
    with open_run("ppo", model, data, tmp_path / "run", *more) as (rl, _):
        train, trained = rl.learner.train, []
        rl.learner.train = lambda first, *rest: trained.append(first) or train(first, *rest)
        for step in (1, 2):
            found = update(rl, play(rl, seen, step), step)
            rows, scores = zip(*((x, y.reward) for y in seen for x in y.branches()), strict=True)
            parts, expected = reference.experience(
                policy, start, critic, rows, scores, KL_COEF, gamma=0.9
            )
            names = ["sampler_logprobs", "values", "advantages", "returns"]
            for name, column in zip(names, zip(*parts, strict=True), strict=True):
                assert_same_numbers(getattr(trained[-1], name), torch.cat(column))
            *losses, logged = reference.ppo(policy, critic, rows, parts, entropy_coef=0.1)
            logged |= {"loss": sum(losses), "kl": expected["kl"] * len(rows) / len(seen)}
            assert_metrics(found, expected | logged)
            take_step(sum(losses))
        reference.assert_close(dict(rl.actor.policy.saver.weights()), policy)


def test_what_calls_share_is_computed_once(model, data, tmp_path, seen, monkeypatch):
    prefill, prefilled, computed = ModelRunner.prefill, [], []

    def counted(*args):
        prefilled.append(prefill(*args))
        return prefilled[-1]

    def count(_, inputs):
        computed.append(inputs[0].numel() * torch.is_grad_enabled())

    monkeypatch.setattr(ModelRunner, "prefill", counted)
    with open_run("grpo", model, data, tmp_path) as (rl, _):
        rl.actor.policy.model.body.module.get_input_embeddings().register_forward_pre_hook(count)
        for row, shape in enumerate(endpoint.TREES):
            prefilled.clear(), computed.clear()
            update(rl, play(rl, seen, row + 1, [row]), row + 1)
            calls = calls_of(seen)
            distinct = {tuple(x.ids[: end + 1]) for x in calls for end in range(len(x.ids))}
            assert len(distinct) <= sum(computed) <= 1.2 * len(distinct), shape
            assert sum(len(x.ids) for x in calls) > 1.5 * len(distinct)
            if shape in ("appended", "summarized"):
                # A reply's last token has not been through the model yet.
                new = [len(x.prompt) - (len(x.parent.ids) - 1 if x.parent else 0) for x in calls]
                assert 0 < sum(prefilled) <= sum(new), shape


def calling_add(base_url, api_key, prompt):
    talk, messages = endpoint.Talk(base_url, api_key), [endpoint.user(prompt)]
    for _ in range(3):
        (call,) = talk.choices(messages, tools=endpoint.TOOLS, max_tokens=None)
        messages = [*messages, call.reply]
        for wanted in call.reply.get("tool_calls") or ():
            result = agents.add(**json.loads(wanted["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": wanted["id"], "content": str(result)})
        if call.finish_reason != "tool_calls":
            return


def test_an_agent_that_appends_trains_on_the_very_ids_of_tools(data, tmp_path):
    model = agents.save_agent(tmp_path / "model", calls=list(agents.CALLS.values())[:2])
    rollouts = []
    for given in ({"tools": [agents.add]}, {"agent": calling_add}):
        more = [f"data.train={data}", "data.template=tools"]
        settings = agents.settings("grpo", model, tmp_path / str(len(rollouts)), *more)
        with opened("grpo", settings, reward=tiny.sum_of_ids, **given) as (rl, _):
            rollouts.append(rl.actor.rollout(rl.data.train.prompts(range(4)), 1))
    with_tools, with_agent = rollouts
    assert max(len(episode.calls) for episode in with_agent) == 3
    assert all(episode.calls is None for episode in with_tools)
    assert rows_of(with_agent.sequences) == rows_of(with_tools.sequences)
    assert with_agent.logprobs.equal(with_tools.logprobs)
