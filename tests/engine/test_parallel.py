"""Sequence parallelism and tensor-parallel sampling, on real ranks.

`benchmarks/parallelism.py` runs every trainer at both stages, on two ranks and on four.
"""

import itertools
import json
import math
from unittest import mock

import pytest
import torch

import rlhf
from rlhf.models.install.tensor_parallel import TensorSplit
from rlhf.models.sequence_parallel import dealt_heads
from rlhf.planning import choose
from rlhf.rollout.play import Player
from rlhf.sampler.runner import ModelRunner
from tests.cuda.observing import on_tuned_path
from tests.support import tiny
from tests.support.cuda import counters
from tests.support.parallel import Case, differences
from tests.support.ranks import error_of, on_ranks, opened, train, train_all

# With the default, AdamW can blow the last bits of a tiny gradient up to a hundredth of a step.
EPS = "optimizer.eps=1e-4"
LORA = (EPS, "lora.rank=2")


def test_each_rank_gets_the_key_heads_of_its_query_heads():
    for keys, per_key, ranks in itertools.product(range(1, 7), range(1, 6), range(2, 9)):
        heads = keys * per_key
        of_queries, of_keys = (torch.tensor(dealt_heads(heads, x, ranks)) for x in (heads, keys))
        assert of_queries[:heads].tolist() == list(range(heads))
        assert len(of_queries) == ranks * math.ceil(heads / ranks) and len(of_keys) % ranks == 0
        seen = of_keys.repeat_interleave(len(of_queries) // len(of_keys))  # as attention pairs them
        assert torch.equal(seen[:heads], of_queries[:heads] // per_key)


def assert_like_one_rank(cases, ranks, world, folder):
    found = differences(cases, ranks, world, folder)
    assert {case: x for case, x in found.items() if x == "samples" or x > 1e-5} == {}


@pytest.mark.slow
def test_two_ranks_give_the_result_of_one(world, tmp_path):
    cases = [
        Case("sft", 2, 2, more=(EPS, "model.router_loss_coef=0.1"), family="mixtral"),
        Case("reward", 3, 2, more=(EPS,), family="gpt_oss", tiles=True),
        Case("dpo", 2, 2, more=(EPS,), family="bamba"),
        Case("ppo", 2, 2, 2, (*LORA, "critic.shared=true", "rollout.top_k=5"), "gpt_neox"),
        Case("grpo", 3, 2, 2, LORA, "qwen3_next", tiles=True),
        # No input of the first block needs a gradient.
        Case("sft", 3, more=(*LORA, "lora.targets=[gate_up_proj]"), family="mixtral"),
    ]
    assert_like_one_rank(cases, 2, world, tmp_path)


@pytest.mark.slow
def test_four_ranks_give_the_result_of_one_also_with_heads_that_they_dont_divide(world, tmp_path):
    odd = tiny.make_model("mistral", hidden_size=36, num_attention_heads=9, num_key_value_heads=3)
    model = f"model.path={tiny.save_model(tmp_path / 'odd', odd)}"
    cases = [Case("grpo", 2, 2, 4, (EPS,)), Case("dpo", 2, 4, more=(EPS, model))]
    assert_like_one_rank(cases, 4, world, tmp_path)


def _resume_and_refuse(jobs, refused):
    train_all(jobs)
    return [error_of(train, *job) for job in refused]


@pytest.mark.slow
def test_a_run_resumes_with_other_degrees_and_what_cannot_be_split_is_refused(world, tmp_path):
    def job(name, *more, family="llama"):
        own = [EPS, "reward.fn=tests.support.tiny:sum_of_ids", "checkpoint.every=1", *more]
        return "grpo", world.settings("grpo", tmp_path / name, *own, family=family)

    sequence, tensor = "deepspeed.sequence_parallel", "rollout.tensor_parallel"
    resume = f"resume={tmp_path / 'first/checkpoints/step-1'}"
    jobs = [job("first", f"{sequence}=2"), job("second", f"{tensor}=2", resume)]
    refusals = {
        f"{sequence}=3 must divide the number of ranks": job("a", f"{sequence}=3"),
        "a bloom model: it has attention code of its own": job(
            "b", f"{sequence}=2", family="bloom"
        ),
        "a gpt2 model: transformers' tp_plan doesn't": job("c", f"{tensor}=2", family="gpt2"),
    }
    messages = on_ranks(2, _resume_and_refuse, jobs, list(refusals.values()))[0]
    assert [x for x, found in zip(refusals, messages, strict=True) if x not in found] == []
    plans = [tmp_path / x / "checkpoints/step-2/state.json" for x in ("first", "second")]
    plans = [json.loads(file.read_text())["plan"] for file in plans]
    assert [(x["sequence_parallel"], x["tensor_parallel"]) for x in plans] == [(2, 1), (1, 2)]
    weights = [tiny.weights_of(tmp_path / x / "hf") for x in ("first", "second")]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def _with_faults(sampling, planned, overflowing):
    """Errors that only one rank may be there to see, and degrees that the plan chose in vain."""
    messages = []
    with mock.patch.object(ModelRunner, "prefill", side_effect=rlhf.RLHFError("a bad image")):
        messages.append(error_of(train, *sampling[0]))  # one rank has no episode
    with mock.patch.object(Player, "play", side_effect=OSError(5, "a bad disk")):
        messages.append(error_of(train, *sampling[1]))
    with (
        mock.patch.object(choose, "sequence_degrees", return_value=[2]),
        mock.patch.object(choose, "tensor_degrees", return_value=[2]),
    ):
        is_done = train(*planned).export_dir.exists()
    return [*messages, is_done, error_of(train, *overflowing)]


@pytest.mark.slow
def test_faults_end_all_ranks_with_their_cause_and_a_plans_choice_is_given_up(world, tmp_path):
    one = ["rollout.tensor_parallel=2", "train.batch_size=1", "train.timeout=20"]
    sampling = [("ppo", world.settings("ppo", tmp_path / x, *one)) for x in "ab"]
    planned = "grpo", world.settings("grpo", tmp_path / "c", "deepspeed=zero3", family="bloom")
    model = tiny.make_model()
    model.model.layers[1].mlp.down_proj.weight.data *= 1e5
    more = [f"model.path={tiny.save_model(tmp_path / 'model', model)}", "precision=fp16"]
    more += ["deepspeed.sequence_parallel=2", "numerics.max_skipped_steps=1"]
    overflowing = "sft", world.settings("sft", tmp_path / "d", *more)
    for image, disk, is_done, overflow in on_ranks(2, _with_faults, sampling, planned, overflowing):
        assert (image, disk, is_done) == ("a bad image", "a bad disk.", True)
        assert "layers.1.mlp.down_proj" in overflow


def test_weights_of_single_heads_rule_tensor_parallelism_out_before_any_loads():
    assert TensorSplit(tiny.make_model("cohere").model, 2).problem is None
    assert "heads" in TensorSplit(tiny.make_model("cohere", use_qk_norm=True).model, 2).problem


@pytest.mark.parametrize(
    "other", ["numerics.exact=true", "model.quantize=nf4", "model.fast_paths=false"]
)
def test_settings_that_rule_tensor_parallelism_out(other):
    settings = ["model.path=m", "lora.rank=2", "rollout.tensor_parallel=2", other]
    message = error_of(rlhf.load_config, "grpo", settings)
    assert "rollout.tensor_parallel" in message and other.partition("=")[0] in message


def _rollouts(jobs):
    """For each job: the bytes sent in each decode step, and the share of the weights held."""
    found, launch = [], ModelRunner._launch

    def watched(runner, requests):
        before, captures = counters.collective_bytes.total(), counters.captures
        steps = launch(runner, requests)
        if counters.captures == captures:
            sent.add((counters.collective_bytes.total() - before) / steps)
        held.add(sum(x.numel() for x in runner.policy.module.parameters()))
        return steps

    ModelRunner._launch = watched
    for job in jobs:
        sent, held, captures = set(), set(), []
        with opened(*job) as (trainer, _):
            for step in (1, 2):
                gap = trainer.step([0, 1], step).metrics["precision/sampler_gap"]
                captures.append(counters.captures)
            graphs = list(trainer.actor.collector._runner.graphs._capture._made)
        assert gap < 0.1 and captures[0] == captures[1]  # the graphs are kept
        assert graphs and not any(graph._tape for graph in graphs)  # until the run ends
        found.append((sent, held))
    return found


@pytest.mark.slow
def test_a_decode_step_sends_only_activations_and_no_rank_holds_the_policy(world, tmp_path):
    jobs, sizes = [], []
    for width in (64, 640):
        model = tiny.make_model(intermediate_size=width, hidden_size=64, eos_token_id=None)
        more = [f"model.path={tiny.save_model(tmp_path / str(width), model)}", "precision=bf16"]
        more += ["deepspeed=zero3", "rollout.tensor_parallel=2", "deepspeed.sequence_parallel=2"]
        more += ["numerics.fp32_attention=false", "train.batch_size=2", "rollout.max_new_tokens=3"]
        jobs.append(("grpo", world.settings("grpo", tmp_path / f"run-{width}", *more)))
        sizes.append(model.num_parameters())
    narrow, wide = on_tuned_path(2, _rollouts, jobs, samples=True).result
    # Four rows. Two blocks add up two fp32 states each, and a row's token goes to the other rank.
    assert narrow[0] == wide[0] == {4 * (2 * 2 * 64 * 4 + 20)}
    assert all(max(held) < 0.6 * x for (_, held), x in zip((narrow, wide), sizes, strict=True))
