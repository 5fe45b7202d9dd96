"""`rollout.partial`: unfinished episodes go on under newer weights, and a resume is exact."""

import itertools

import pytest
import torch

import rlhf
from rlhf.config.load import to_yaml
from rlhf.metrics import Clock
from rlhf.planning import choose
from rlhf.sampler.runner import ModelRunner
from tests.support import agents, reference, tiny
from tests.support.cuda import counters, on_virtual_gpus
from tests.support.ranks import error_of, on_ranks, opened, train, train_all

STOPS = f"rollout.stop_tokens=[{','.join(tiny.WORDS[10:18])}]"
PARTIAL = ["rollout.partial=2", "rollout.max_new_tokens=30", STOPS, "train.batch_size=3"]
REWARD = "reward.fn=tests.support.tiny:sum_of_ids"


def settings(world, trainer, run, *more):
    reward = [] if trainer == "distill" else [REWARD]
    return world.settings(trainer, run, *PARTIAL, *reward, "train.steps=4", *more)


def agent_settings(folder, run, *more):
    if not (folder / "agent").exists():
        agents.save_agent(folder / "agent", calls=())
    own = [f"data.train={tiny.write_rows(folder / 'rows.jsonl', agents.rows())}", "train.steps=4"]
    own += ["env.factory=tests.support.agents:Jittery", "rollout.partial=2", "train.batch_size=3"]
    own += [f"reward.fn={__file__}:of_environment", "checkpoint.every=2", "grpo.samples=2"]
    return agents.settings("grpo", folder / "agent", folder / run, *own, *more)


def of_environment(environments, responses, number):
    assert [x.turns for x in environments] == [1 + x % 3 for x in number]  # each is its own
    return agents.last_turn_length(responses)


def resuming(folder, step=2):
    return [f"resume={folder}/whole/checkpoints/step-{step}", f"output_dir={folder}/resumed"]


def assert_resumed_run_is_the_same(folder):
    whole, resumed = (tiny.metrics_of(folder / run) for run in ("whole", "resumed"))
    assert resumed == whole[-2:] and '"request"' in state_of(folder / "whole")
    weights = [tiny.weights_of(folder / run / "hf") for run in ("whole", "resumed")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def state_of(run):
    return (run / "checkpoints/step-2/state.json").read_text()


def responses_of(run):
    return [(x["prompt"], x["response"]) for x in tiny.read_rows(run / "samples.jsonl")]


@pytest.mark.parametrize(
    "more", ["rollout.top_k=30", "model.fast_paths=false", "rollout.batch_size=4"]
)
def test_with_weights_that_stay_the_episodes_are_those_of_a_run_on_policy(world, tmp_path, more):
    stops = [f"{x} {y}" for x in tiny.WORDS[18:40] for y in tiny.WORDS[18:28]]  # two tokens each
    both = [more, "optimizer.lr=0", "train.steps=6", f"rollout.stop_strings={stops}"]
    for limit in (0, 4):
        run = tmp_path / str(limit)
        train("grpo", settings(world, "grpo", run, *both, f"rollout.partial={limit}"))
    on_policy, carried = responses_of(tmp_path / "0"), responses_of(tmp_path / "4")
    assert carried != on_policy and sorted(carried) == sorted(on_policy)
    assert any(response.endswith(tuple(stops)) for _, response in carried)


def test_episodes_that_do_not_fit_wait_and_none_is_lost_to_a_lack_of_memory(
    world, tmp_path, monkeypatch, notes
):
    more = ["optimizer.lr=0", "train.steps=2", "train.batch_size=8", "rollout.stop_tokens=[]"]
    train("grpo", settings(world, "grpo", tmp_path / "roomy", *more))
    prefills, calls, prefill, decode = (
        [],
        itertools.count(),
        ModelRunner.prefill,
        ModelRunner.decode,
    )

    def counting(runner, requests):
        prefills.extend(requests)
        return prefill(runner, requests)

    def failing_once(runner, requests):
        if next(calls) == 30:
            raise MemoryError
        return decode(runner, requests)

    monkeypatch.setattr(ModelRunner, "prefill", counting)
    monkeypatch.setattr(ModelRunner, "decode", failing_once)
    monkeypatch.setattr(choose, "CPU_CACHE_BYTES", 2**15)  # for a quarter of a step's episodes
    train("grpo", settings(world, "grpo", tmp_path / "tight", *more))
    assert sum("Out of memory" in note for note in notes) == 1
    assert sorted(responses_of(tmp_path / "tight")) == sorted(responses_of(tmp_path / "roomy"))
    assert len(prefills) < 2.5 * 32  # of 32 episodes, which would have one in every round


def test_the_metrics_count_decode_steps_and_live_rows(world, tmp_path):
    for more in ("model.fast_paths=true", "model.fast_paths=false"):
        overrides = settings(world, "grpo", tmp_path / more, more, "rollout.partial=0")
        with opened("grpo", overrides) as (grpo, _):
            rollout = grpo.actor.rollout(grpo.data.train.prompts(range(3)), 1)
        decoded = (rollout.response_lengths - 1).tolist()  # a prefill pass draws the first token
        assert rollout.decode_counts.metrics() == {
            "rollout/decode_steps": max(decoded),
            "rollout/occupancy": sum(decoded) / (6 * max(decoded)),
        }


@pytest.mark.parametrize(
    ("trainer", "loss", "cap"),
    [("grpo", "clip", None), ("grpo", "cispo", 1.05), ("grpo", "gspo", 2), ("ppo", "clip", 2)],
)
def test_losses_on_mixed_versions_match_fp64(world, tmp_path, trainer, loss, cap):
    scorer, more = world.model(classifier=True), [f"ppo.loss={loss}", "kl.coef=0.3"]
    more += [f"ppo.importance_cap={cap or 'null'}"] * (cap != 2)  # the default
    more += [f"critic.init={scorer}"] if trainer == "ppo" else ["ppo.average=sequence"]
    policy, start, critic = (
        reference.prepare(tiny.weights_of(x)) for x in (world.model(), world.model(), scorer)
    )
    take_step, history, mixed = reference.gentle_optimizer(policy, critic), [], 0
    with opened(trainer, settings(world, trainer, tmp_path, *reference.GENTLE, *more)) as (
        rl,
        loop,
    ):
        for step in range(1, 5):
            history.append({name: x.detach().clone() for name, x in policy.items()})
            loop.step = step - 1
            selection = rl.sample(loop.begin_step(), step, Clock())
            found, rollout = (
                rl.finish_step(selection, step, Clock()).all_metrics(),
                selection.rollout,
            )
            rows = [(x.ids.tolist(), x.response_mask.tolist()) for x in rollout]
            sampled = [
                torch.stack([reference.token_scores(w, *row)[0] for w in history]).gather(
                    0, x.versions.long()[None]
                )[0]
                for x, row in zip(rollout, rows, strict=True)
            ]
            assert torch.cat(sampled).float().allclose(rollout.logprobs, atol=1e-4)
            mixed += sum(len(x.versions.unique()) > 1 for x in rollout)
            scores = tiny.sum_of_ids([x.response_ids.tolist() for x in rollout])
            if trainer == "ppo":
                parts, _ = reference.experience(policy, start, critic, rows, scores, 0.3)
                weights = (torch.cat([x[0] for x in parts]) - torch.cat(sampled)).exp().clamp(max=2)
                expected = sum(reference.ppo(policy, critic, rows, parts, weights=weights)[:2])
            else:
                options = {"objective": loss, "sampled": sampled, "cap": cap, "beta": 0.3}
                expected, _ = reference.grpo(
                    policy, policy, start, rows, scores, 2, average="sequence", **options
                )
            take_step(expected)
            assert found["loss"] == pytest.approx(expected.item(), abs=1e-4)
            lags = step - 1 - rollout.versions
            assert found["rollout/lag"] == lags.double().mean() and lags.max() <= 2
            assert found.get("precision/sampler_gap_max", 0) < 1e-4
        reference.assert_close(dict(rl.actor.policy.saver.weights()), policy)
    assert mixed


@pytest.mark.parametrize(
    ("trainer", "more"),
    [
        ("grpo", ["rollout.top_p=0.9", "rollout.ahead=1", "grpo.drop_flat_groups=true"]),
        ("ppo_lag", ["precision=bf16", "data.eval_share=0.1", "eval.every=3"]),
        ("distill", []),
    ],
)
def test_a_resumed_run_is_the_same(world, tmp_path, trainer, more):
    overrides = settings(world, trainer, tmp_path / "whole", "checkpoint.every=2", *more)
    train_all([(trainer, overrides), (trainer, [*overrides, *resuming(tmp_path)])])
    assert_resumed_run_is_the_same(tmp_path)


def test_a_run_that_is_resumed_without_it_trains_on_what_it_has_started(world, tmp_path):
    overrides = settings(world, "grpo", tmp_path / "whole", "checkpoint.every=2", "optimizer.lr=0")
    train("grpo", overrides)
    train("grpo", [*overrides, *resuming(tmp_path), "rollout.partial=0"])
    assert sorted(responses_of(tmp_path / "resumed")) == sorted(
        responses_of(tmp_path / "whole")[12:]
    )


class Changing(agents.Counting):
    """Never answers the same twice."""

    calls = itertools.count()

    def reset(self, number):
        return f"{super().reset(number)} Call {next(self.calls)}."


def test_environments_are_rebuilt_or_else_their_episodes_are_sampled_anew(tmp_path, notes):
    train("grpo", agent_settings(tmp_path, "whole"))
    train("grpo", agent_settings(tmp_path, "whole", *resuming(tmp_path)))
    assert_resumed_run_is_the_same(tmp_path)
    assert not any("sampled anew" in note for note in notes)
    more = [resuming(tmp_path)[0], f"env.factory={__file__}:Changing"]
    train("grpo", agent_settings(tmp_path, "changed", *more))
    assert sum("sampled anew" in note for note in notes) == 1
    assert tiny.metrics_of(tmp_path / "changed")[0]["rollout/lag"] == 0


@pytest.mark.slow
def test_two_zero3_ranks_resume_exactly_and_give_the_result_of_one(world, tmp_path):
    plain, split, turns = tmp_path / "plain", tmp_path / "split", tmp_path / "turns"
    turns.mkdir()
    parallel = ["rollout.tensor_parallel=2", "checkpoint.every=2"]
    sharded = [*tiny.ALL_SHARDED, "rollout.gather=false", "checkpoint.every=2"]
    shared = ["rollout.max_new_tokens=12", "optimizer.lr=1e-4"]
    runs = {
        plain: settings(world, "grpo", plain / "whole", *shared, *sharded),
        split: settings(world, "grpo", split / "whole", *shared, *parallel),
        turns: agent_settings(turns, "whole", "optimizer.lr=1e-4", "deepspeed=zero3"),
    }
    jobs = [("grpo", [*x, *more]) for at, x in runs.items() for more in ([], resuming(at))]
    on_ranks(2, train_all, jobs)
    train("grpo", settings(world, "grpo", plain / "one", *shared))
    (split / "one").symlink_to(plain / "one")
    train("grpo", agent_settings(turns, "one", "optimizer.lr=1e-4"))
    for folder in runs:
        assert_resumed_run_is_the_same(folder)
        assert responses_of(folder / "one") == responses_of(folder / "whole")
        weights = [tiny.weights_of(folder / run / "hf") for run in ("one", "whole")]
        torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


def _replays(overrides):
    train("grpo", overrides)
    return counters.replays


@pytest.mark.slow
def test_it_decodes_with_graphs_on_a_gpu(world, tmp_path):
    more = ["train.steps=3", "rollout.max_new_tokens=12", "optimizer.lr=0.03"]
    assert on_virtual_gpus(1, _replays, settings(world, "grpo", tmp_path, *more))[0]
    steps = tiny.metrics_of(tmp_path)
    assert any(x["rollout/lag"] for x in steps)
    assert max(x.get("precision/sampler_gap_max", 0) for x in steps) < 1e-4


def test_a_programs_own_loop_resumes_it_as_fit_does(world, tmp_path):
    whole = settings(world, "grpo", tmp_path / "whole", "checkpoint.every=2")
    train("grpo", whole)
    with rlhf.GRPOTrainer(rlhf.load_config("grpo", [*whole, *resuming(tmp_path)])).drive() as run:
        assert "can't take others" in error_of(run.rollout, ["w1"])
        while not run.done:
            rollout = run.rollout()
            assert rollout.columns == [world.rows["grpo"][row] for row in rollout.rows]
            run.update(rollout)
    assert_resumed_run_is_the_same(tmp_path)


def test_its_default_cap_also_applies_on_top_of_a_runs_config(tmp_path):
    def cap_with(saved, *overrides):
        (tmp_path / "config.yaml").write_text(to_yaml(rlhf.load_config("grpo", saved)))
        return rlhf.load_config("grpo", overrides, file=tmp_path / "config.yaml").ppo.importance_cap

    uncapped = ["rollout.partial=4", "ppo.importance_cap=null"]
    assert cap_with([], "rollout.partial=4") == 2
    assert cap_with(["ppo.importance_cap=3"], "rollout.partial=4") == 3
    assert cap_with([], *uncapped) is cap_with(uncapped, "rollout.partial=4") is None
