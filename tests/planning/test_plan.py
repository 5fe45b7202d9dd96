"""What the plan chooses, keeps and refuses."""

import json
import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

import rlhf
from rlhf.config.sections import OptimizerConfig
from rlhf.engine.ranks import Ranks, join
from rlhf.models.loading.source import Source, find_model
from rlhf.planning import advice, estimate
from rlhf.planning.choose import choose
from rlhf.planning.estimate import fits
from rlhf.planning.hardware import GIB, Hardware
from rlhf.planning.models import ModelUse
from rlhf.planning.plan import assess, plan_run
from rlhf.planning.timing import seconds_by_phase
from rlhf.planning.workload import Workload
from tests.planning.shapes import config_folder
from tests.support import tiny
from tests.support.cuda import counters, install, on_virtual_gpus
from tests.support.policies import wrap

ALONE = Ranks(0, 1, torch.device("cpu"), None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = config_folder(tmp_path_factory.mktemp("shapes"), "qwen2.5-1.5b")
    return find_model("model.path", str(folder), False)


def config_of(*settings):
    return rlhf.load_config("ppo", ["model.path=m", *settings])


def ppo_models(source):
    return [
        ModelUse("policy", source, "language", optimizer=OptimizerConfig(), samples=True),
        ModelUse("reference", source, "language"),
        ModelUse("critic", source, "score", optimizer=OptimizerConfig()),
    ]


def workload_of(source, ranks, *settings):
    return Workload.of(config_of(*settings), ppo_models(source), torch.bfloat16, ranks, 1024)


def cards_of(workload):
    """From 160 GiB down to 2."""
    return [Hardware.nominal(workload.ranks, 160 * 0.93**step) for step in range(60)]


def seconds_of(workload, card, choices):
    return sum(seconds_by_phase(workload, card, choices).values())


@pytest.mark.parametrize("rates", [Hardware.nominal(4, x).rates for x in (24, 80)], ids=str)
def test_auto_is_as_fast_as_any_setting_that_fits_and_slows_only_as_memory_shrinks(source, rates):
    workload, times, shardings = workload_of(source, 4), [], set()
    named = [f"deepspeed={x}" for x in ("zero0", "zero1", "zero2", "zero3", "zero3_offload")]
    named += [f"model.gradient_checkpointing={x}" for x in ("true", "false")]
    others = [replace(workload, config=config_of(x)) for x in named]
    for card in (replace(x, rates=rates) for x in cards_of(workload)[::3]):
        choices = choose(workload, card)
        possible = [(x, y) for x in others if fits(x, card, y := choose(x, card))]
        assert fits(workload, card, choices) or not possible
        if possible:
            times.append(seconds_of(workload, card, choices))
            assert times[-1] <= min(seconds_of(x, card, y) for x, y in possible)
            shardings.add((choices.deepspeed.stage, choices.deepspeed.offload_optimizer))
    assert times == sorted(times) and shardings >= {(2, False), (3, False), (3, True)}


def test_only_auto_gives_the_frozen_models_a_stage_of_their_own(source):
    card = Hardware.nominal(8, 28)
    auto = choose(workload_of(source, 8, "train.batch_size=512"), card)
    assert (auto.deepspeed.stage, auto.frozen_stage) == (2, 3)
    named = workload_of(source, 8, "train.batch_size=512", "deepspeed=zero2")
    assert choose(named, card).frozen_stage is None


def test_one_gpu_offloads_its_gradient_too_if_that_does_not_fit(source):
    workload = workload_of(source, 1, "deepspeed=zero2", "deepspeed.offload_optimizer=true")
    large, small = Hardware.nominal(1, 80), Hardware.nominal(1, 20)
    assert choose(workload, large).reduces_once(1)
    assert fits(workload, small, choices := choose(workload, small))
    assert not fits(workload, small, replace(choices, accumulate_locally=True))


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        ("deepspeed.stage=2", "stage", 2),
        ("deepspeed=zero1", "stage", 1),
        ("deepspeed.stage=3", "offload_optimizer", False),
        ("deepspeed.offload_optimizer=false", "offload_optimizer", False),
        ("deepspeed.offload_optimizer=true", "offload_optimizer", True),
        ("deepspeed.offload_parameters=false", "offload_parameters", False),
        ("model.gradient_checkpointing=false", "gradient_checkpointing", False),
        ("model.gradient_checkpointing=true", "gradient_checkpointing", True),
        ("train.micro_batch_tokens=3000", "micro_batch_tokens", 3000),
        ("deepspeed=zero3 rollout.gather=true", "gather_for_rollout", True),
        ("deepspeed=zero3 rollout.gather=false", "gather_for_rollout", False),
    ],
)
def test_what_the_user_set_holds_on_any_card(source, settings, name, value):
    workload = workload_of(source, 4, *settings.split())
    plans = [assess(workload, x, choose(workload, x)).to_json() for x in cards_of(workload)[::4]]
    assert {plan[name] for plan in plans} == {value}
    assert {plan["fits"] for plan in plans} == {True, False}


def test_offloading_needs_the_hosts_memory(source):
    workload, card = workload_of(source, 1), Hardware.nominal(1, 24)
    assert choose(workload, card).deepspeed.offload_optimizer
    small_host = replace(card, host_free=8 * GIB)
    assert advice.is_hopeless(workload, small_host, choose(workload, small_host))
    workload = workload_of(source, 1, "deepspeed=zero3_offload")
    message = advice.shortage(workload, small_host, choose(workload, small_host))
    assert "GiB of CPU memory for each GPU, and 8.0 GiB are free" in message


def test_every_remedy_makes_the_job_fit(source):
    settings = ["deepspeed=zero2", "model.gradient_checkpointing=false"]
    workload, card = workload_of(source, 2, *settings), Hardware.nominal(2, 33)
    assert not fits(workload, card, choose(workload, card))
    *changes, gpus = advice.remedies(workload, card)
    assert changes[0].endswith("deepspeed=auto") and changes[1] == "lora.rank=16"
    remedied = [workload_of(source, 2, *settings, *change.split()) for change in changes[:2]]
    remedied.append(workload_of(source, int(gpus.removesuffix(" GPUs")), *settings))
    assert all(fits(other, card, choose(other, card)) for other in remedied)


def test_a_cpu_keeps_fixed_budgets_and_says_nothing(source, notes):
    plan = plan_run(config_of(), ppo_models(source), ALONE, 1024, None)
    assert (plan.deepspeed.stage, plan.micro_batch_tokens, plan.cache_bytes) == (2, 1024, 2**31)
    assert plan.fits and not plan.gradient_checkpointing and not notes


def _plans_on_gpus(source):
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("rlhf").addHandler(handler)
    logging.getLogger("rlhf").setLevel(logging.INFO)

    def plan(gib, *settings, saved=None, row=1024):
        install(gpus=1, memory=gib * GIB)
        return plan_run(config_of(*settings), ppo_models(source), join(), row, saved).to_json()

    # Both ranks are on one card, so each has half of it.
    first = json.loads(json.dumps(plan(160)))
    assert first["made_for"]["device_gib"] == 80 and first["micro_batch_tokens"] >= 4096
    assert said[0].startswith("Memory plan for 2 x 80 GiB: ZeRO stage 2") and len(said) == 1
    assert counters.peak == 0

    lowered = first | {"micro_batch_tokens": 300, "cache_bytes": 10**8}
    with mock.patch("rlhf.planning.hardware.free_bytes", return_value=(150 - join().rank) * GIB):
        resumed = plan(160, "optimizer.lr=1", saved=lowered)
    assert (resumed["micro_batch_tokens"], resumed["cache_bytes"]) == (300, 10**8)
    assert first["keep_graphs"] and plan(160, saved=first)["keep_graphs"]
    assert not plan(160, saved=first | {"keep_graphs": False})["keep_graphs"]
    assert plan(120, saved=lowered) == plan(120)
    assert plan(160, "deepspeed=zero3", saved=lowered)["stage"] == 3

    with pytest.raises(rlhf.RLHFError, match=r"does not fit 2 x 24 GiB.*train\.check_memory=false"):
        plan(48, "deepspeed=zero2")
    assert not plan(48, "deepspeed=zero2", "train.check_memory=false")["fits"]
    # A prompt that is too long is a reason to refuse. A response may end before its limit.
    with pytest.raises(rlhf.RLHFError, match=r"rows of up to [\d,]+ tokens \(see data.max_length"):
        plan(100, "deepspeed=zero2", row=2_000_000)
    assert not plan(100, "deepspeed=zero2", "rollout.max_new_tokens=1999900", row=2_000_000)["fits"]
    assert "may not fit" in said[-1]
    return resumed


@pytest.mark.slow
def test_on_gpus_it_is_shown_kept_and_enforced(tmp_path):
    source = find_model("model.path", str(config_folder(tmp_path, "shallow-1.5b")), False)
    first, second = on_virtual_gpus(2, _plans_on_gpus, source, gpus=1)
    assert first == second


def _size_of(config, **use):
    source = Source("model.path", "m", config, False)
    uses = [ModelUse("policy", source, "language", optimizer=OptimizerConfig(), **use)]
    return Workload.of(config_of(), uses, torch.bfloat16, 1, 128)


def test_the_advice_on_kernels_is_passed_on_as_one_note():
    logging.Logger.warning_once.cache_clear()  # an earlier test may have run such a model
    workload = _size_of(transformers.AutoConfig.for_model("jamba"), samples=True)
    with mock.patch("importlib.metadata.distributions", return_value=[]):
        note = advice.missing_kernels(workload)
    assert "pip install " in note and "causal_conv1d" in note
    assert advice.missing_kernels(_size_of(tiny.make_model().config)) is None
    # Its sampler has no budget of bytes, so the plan limits its rows.
    small_cache = replace(
        choose(workload, Hardware.nominal(1, 800)), cache_bytes=workload.cache_for(5)
    )
    assert assess(workload, Hardware.nominal(1, 800), small_cache).rollout_rows == 5


@pytest.mark.parametrize("family", tiny.ARCHITECTURES)
def test_each_family_is_traced_and_its_cache_is_the_real_one(family):
    model = tiny.make_model(family).to(torch.bfloat16)
    with mock.patch("rlhf.planning.activations._typical_block", side_effect=AssertionError):
        measured = _size_of(model.config, samples=True).models[0].activations
    with torch.no_grad():
        cache = model(torch.zeros((1, 1), dtype=torch.long), use_cache=True).past_key_values
    real = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert measured.cache == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_a_hybrids_cache_and_states_are_the_samplers(family):
    model = tiny.make_model(family)
    with mock.patch("rlhf.planning.activations._typical_block", side_effect=AssertionError):
        size = _size_of(model.config, samples=True).models[0]
        found = size.activations.cache, size.activations.state
    real = wrap(model, dtype=torch.bfloat16).installed
    assert size.is_packed
    assert found == pytest.approx((real.cache_bytes_per_token, real.state_bytes_per_row), rel=0.02)


def test_a_model_that_cannot_be_traced_gets_a_typical_figure(source):
    traced = _size_of(source.config, samples=True).models[0].activations
    with mock.patch("rlhf.planning.activations._trace", side_effect=NotImplementedError):
        typical = _size_of(source.config, samples=True).models[0].activations
    assert typical.kept == pytest.approx(traced.kept, rel=0.1) and typical.cache == traced.cache


@pytest.mark.parametrize("zero", ["deepspeed=zero2", "deepspeed=zero3"])
def test_graphs_are_kept_where_that_is_faster_and_fits_in_every_phase(source, zero):
    workload = workload_of(source, 4, zero, "train.batch_size=256")
    small = workload_of(source, 4, zero, "train.batch_size=256", "train.micro_batch_tokens=512")
    outcomes = set()
    for card in cards_of(workload)[:36:2]:
        choices, chosen = choose(workload, card), choose(small, card)
        outcomes.add(choices.keep_graphs)
        # What smaller passes save is not spent on graphs.
        assert not chosen.keep_graphs or fits(small, card, replace(chosen, micro_batch_tokens=4096))
        if not choices.keep_graphs:
            continue
        without = replace(choices, keep_graphs=False)
        assert fits(workload, card, choices)
        assert seconds_of(workload, card, choices) < seconds_of(workload, card, without)
        phases = [estimate.bytes_by_phase(workload, x) for x in (choices, without)]
        weights = 2 * workload.samplers[0].parameters * (choices.deepspeed.stage == 3)
        for phase in ("inference", "update", "optimizer"):
            added = phases[0][phase] - phases[1][phase]
            assert added == pytest.approx(workload.cache_for(64) + weights)
    assert outcomes == {True, False}


def test_lora_is_merged_for_rollouts_where_the_copy_fits_and_may_be_used(source):
    card, workload = Hardware.nominal(4, 80), workload_of(source, 4, "lora.rank=8")
    choices = choose(workload, card)
    assert choices.merge_adapters
    plain = replace(choices, merge_adapters=False)
    merged, unmerged = (estimate.bytes_by_phase(workload, x)["rollout"] for x in (choices, plain))
    assert merged - unmerged == pytest.approx(2 * 1.31e9, rel=0.01)  # all but the embedding
    assert not choose(workload, Hardware.nominal(4, 4)).merge_adapters
    for setting in ("numerics.exact=true", "model.quantize=nf4"):
        assert not choose(workload_of(source, 4, "lora.rank=8", setting), card).merge_adapters


def test_nothing_is_kept_for_a_rollout_that_has_no_graphs(source):
    card = Hardware.nominal(4, 800)
    assert choose(workload_of(source, 4, "deepspeed=zero3"), card).keep_graphs
    for settings in (["deepspeed=zero3", "rollout.gather=false"], ["model.fast_paths=false"]):
        assert not choose(workload_of(source, 4, *settings), card).keep_graphs


def test_inference_gets_larger_passes_unless_the_user_has_set_a_limit(source):
    workload, card = workload_of(source, 4, "train.batch_size=256"), Hardware.nominal(4, 40)
    choices = choose(workload, card)
    assert choices.inference_tokens > choices.micro_batch_tokens and fits(workload, card, choices)
    same = replace(choices, inference_tokens=None)
    larger, plain = (estimate.bytes_by_phase(workload, x) for x in (choices, same))
    assert larger.pop("inference") > plain.pop("inference") and larger == plain
    limited = workload_of(source, 4, "train.batch_size=256", "train.micro_batch_tokens=512")
    assert choose(limited, card).inference_tokens is None


def test_a_long_prompt_gets_room_for_its_samples_and_the_estimate_counts_them(source):
    settings = ["model.path=m", "rollout.max_new_tokens=1000", "deepspeed.sequence_parallel=1"]
    config = rlhf.load_config("grpo", settings)
    workload = Workload.of(config, ppo_models(source)[:1], torch.bfloat16, 4, 33000)
    card = Hardware.nominal(4, 80)
    choices = choose(workload, card)
    assert choices.micro_batch_tokens < 32000 + config.samples * 1000 <= choices.tree_tokens
    one_row = estimate.bytes_by_phase(workload, choices)["update"]
    assert one_row < assess(workload, card, choices).gib["update"] * GIB * 0.99 < card.usable
