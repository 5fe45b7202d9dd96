"""The plan's peak and its counts of work, against a real run's on the virtual device."""

import itertools
from dataclasses import replace

import pytest
import torch

from rlhf.kernels.sizes import GPU_SIZES
from rlhf.planning import plan as planning
from tests.support import long_rows, tiny, vision
from tests.support.cuda import install, on_virtual_gpus
from tests.support.plans import UNSAVED, ZERO3, run

pytestmark = pytest.mark.slow

ROW, ROWS_A_PASS = 128, 3
# At this size, a model's state and its activations are each a large part of the peak.
_SIZES = {"vocab_size": 1024, "hidden_size": 128, "num_hidden_layers": 4, "num_key_value_heads": 2}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MODELS = {
    "dense": ("llama", {"intermediate_size": 512, "tie_word_embeddings": True}),
    "vocabulary": (
        "llama",
        {"intermediate_size": 256, "vocab_size": 16384, "tie_word_embeddings": False},
    ),
    "experts": (
        "qwen3_moe",
        {"moe_intermediate_size": 64, "num_experts": 8, "num_experts_per_tok": 2}
        | {"num_hidden_layers": 2},
    ),
    "hybrid": ("qwen3_5_text", {"intermediate_size": 384} | _LINEAR_ATTENTION),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The models, and data whose rows are as long as their limit."""
    folder = tmp_path_factory.mktemp("accuracy")
    for kind, (family, shape) in MODELS.items():
        model = tiny.make_model(family, initializer_range=0.02, **_SIZES | shape)
        tiny.save_model(folder / kind, model.to(torch.bfloat16))

    scorer = tiny.make_model("llama", classifier=True, **_SIZES | MODELS["dense"][1])
    tiny.save_model(folder / "scorer", scorer.to(torch.bfloat16))

    def words(count, row):
        return "".join(f" w{(row + place * place) % 59}" for place in range(count))

    rows = range(4 * ROWS_A_PASS)
    data = {
        "sft": [{"prompt": words(1, i), "response": words(ROW - 2, i)} for i in rows],
        "short": [{"prompt": words(1, i), "response": words(6, i)} for i in rows],
        "reward": [
            {"prompt": words(1, i), "chosen": words(ROW - 2, i), "rejected": words(ROW - 2, i + 1)}
            for i in rows
        ],
        "ppo": [{"prompt": words(ROW - 4, i)} for i in rows],
        "grpo": [{"prompt": words(30, i)} for i in rows],
        "distill": [{"prompt": words(2, i)} for i in rows],
    }
    for name, content in data.items():
        tiny.write_rows(folder / f"{name}.jsonl", content)
    return folder


def settings(folder, trainer, kind, *more):
    """Two steps, so that the optimizer's state exists, of two passes on each of two ranks."""
    common = [f"model.path={folder / kind}", f"model.tokenizer={folder / 'dense'}"]
    common += [f"data.train={folder / trainer}.jsonl", f"data.max_length={ROW}", "train.steps=2"]
    common += [
        f"train.batch_size={4 * ROWS_A_PASS}",
        f"train.micro_batch_tokens={ROW * ROWS_A_PASS}",
    ]
    if trainer == "ppo":
        common += [f"data.max_length={ROW - 4}", "rollout.max_new_tokens=4"]
        common.append(f"reward.model={folder / 'scorer'}")
    if trainer == "grpo":
        common += ["data.max_length=30", "rollout.max_new_tokens=4", "grpo.samples=4"]
        common += ["train.batch_size=4", "kl.coef=0.1", "reward.fn=tests.support.tiny:sum_of_ids"]
    if trainer == "distill":
        common += ["data.max_length=2", "rollout.max_new_tokens=8", "distill.divergence=jsd"]
        common.append(f"teacher.path={folder / kind}")
    # Finding out that these models don't need it would take an eighth of each run.
    return trainer, [*common, "numerics.fp32_attention=false", *more]


def run_all(cases, output, logits_in_a_chunk=None):
    if logits_in_a_chunk:
        GPU_SIZES.logit_chunk = logits_in_a_chunk
    return [run(*case, output / str(index)) for index, case in enumerate(cases.values())]


def run_on_cards(cards, trainer, overrides, output):
    plans = []
    for mib, more in cards.items():
        install(memory=int(mib * 2**20))
        plans.append(run(trainer, [*overrides, *more], output / str(mib)))
    return plans


def check(names, plans_by_rank, unchecked=()):
    """A plan is for the rank that has the most. `pytest -rP` shows the ratios."""
    ratios = {
        (name, figure): round(min(plan["ratios"][figure] for plan in plans), 3)
        for name, *plans in zip(names, *plans_by_rank, strict=True)
        for figure in plans[0]["ratios"]
    }
    print("planned / measured:", *ratios.items(), sep="\n")
    checked = {key: ratio for key, ratio in ratios.items() if key not in unchecked}
    assert checked == dict.fromkeys(checked, pytest.approx(1, abs=0.15))


@pytest.mark.parametrize("kind", ["dense", "experts", "hybrid"])
def test_stages_2_and_3_with_and_without_lora_and_checkpointing(folder, tmp_path, kind):
    """Both ranks have the same shapes, so only the first runs. The next test has two, and saves."""
    stages = {"2": ["deepspeed=zero2"], "3": ZERO3}
    tunings = {"full": [], "lora": ["lora.rank=8"]}
    passes = {"plain": [], "checkpointing": ["model.gradient_checkpointing=true"]}
    cases = {
        f"{x} {y} {z}": settings(folder, "sft", kind, *stages[x], *tunings[y], *passes[z], UNSAVED)
        for x, y, z in itertools.product(stages, tunings, passes)
    }
    check(cases, on_virtual_gpus(1, run_all, cases, tmp_path, fake_ranks=2))


def test_other_trainers_and_stages(folder, tmp_path):
    short = [f"data.train={folder / 'short.jsonl'}", "data.max_length=8"]
    short.append("train.micro_batch_tokens=24")
    cases = {
        "ppo": settings(folder, "ppo", "dense", *ZERO3),
        "reward": settings(folder, "reward", "dense", "deepspeed=zero1"),
        "fp32": settings(folder, "sft", "dense", "deepspeed=zero0", "precision=fp32"),
        "offload": settings(folder, "sft", "dense", *ZERO3[1:], "deepspeed=zero3_offload"),
        "nf4": settings(folder, "sft", "dense", "lora.rank=8", "model.quantize=nf4", *short),
        "distill": settings(folder, "distill", "vocabulary", *ZERO3, "lora.rank=8"),
        "state only": settings(folder, "sft", "dense", *ZERO3, *short),
    }
    check(cases, on_virtual_gpus(2, run_all, cases, tmp_path))


def _with_stages(stages, case, output):
    choose, plans = planning.choose, []
    for stage, frozen_stage in stages:

        def forced(*args, stage=stage, frozen_stage=frozen_stage):
            choices = choose(*args)
            changes = {"accumulate_locally": stage == 2, "gather_for_rollout": stage == 3}
            zero = replace(choices.deepspeed, stage=stage)
            return replace(choices, deepspeed=zero, frozen_stage=frozen_stage, **changes)

        planning.choose = forced
        plans.append(run(*case, output / str(stage)))
    return plans


def test_shared_prompts_and_a_reference_at_another_stage_than_the_policy(folder, tmp_path):
    stages, case = [(2, 3), (3, 2)], settings(folder, "grpo", "dense", *ZERO3)
    plans = on_virtual_gpus(2, _with_stages, stages, case, tmp_path)
    # The peak is planned for rows that share nothing.
    check(stages, plans, unchecked=[(x, "peak") for x in stages])
    first, second = (tiny.metrics_of(tmp_path / stage) for stage in "23")
    assert first[0]["kl"] == second[0]["kl"] == 0


def test_one_rank_with_a_head_in_chunks_and_with_the_plain_sampler(folder, tmp_path):
    offloaded = ["deepspeed=zero2", "deepspeed.offload_optimizer=true"]
    top = ["model.top_layers=1", "critic.shared=true"]
    cases = {
        "head": settings(folder, "sft", "vocabulary", "train.batch_size=6"),
        "offload": settings(folder, "sft", "dense", *offloaded, "train.batch_size=6"),
        "rollout": settings(folder, "ppo", "hybrid", *top, "model.fast_paths=false"),
        "states": settings(folder, "ppo", "hybrid", *top),
    }
    check(cases, on_virtual_gpus(1, run_all, cases, tmp_path, 2**21))


def test_a_frozen_and_a_trained_vision_encoder(tmp_path):
    """The encoder takes most of the memory here, and none of the counted work."""
    tower = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 3}
    model = vision.save_vlm(tmp_path / "model", "idefics3", **tower, image_size=64)
    rows = [{"prompt": "a", "response": "b", "image": f"{x}.png"} for x in range(4)]
    for number, row in enumerate(rows):
        vision.noise(number, 32, 32).save(tmp_path / row["image"])
    common = [f"model.path={model}", f"data.train={tiny.write_rows(tmp_path / 'd.jsonl', rows)}"]
    common += ["train.steps=2", "train.batch_size=4", "numerics.fp32_attention=false", UNSAVED]
    common.append("data.image_args={size:{longest_edge:128},max_image_size:{longest_edge:64}}")
    trained = [*common, "model.train_vision=true"]
    cases = {
        "frozen": ("sft", [*common, *ZERO3, "train.micro_batch_size=1"]),
        "trained": ("sft", [*trained, *ZERO3, "model.gradient_checkpointing=false"]),
        "checkpointing": ("sft", [*trained, "model.gradient_checkpointing=true"]),
    }
    plans = on_virtual_gpus(1, run_all, cases, tmp_path, fake_ranks=2)
    check(cases, plans, unchecked=list(itertools.product(cases, ["matmul", "sent"])))


def _on_a_t4(cases, output):
    torch.cuda.get_device_capability = lambda *_: (7, 5)
    return run_all(cases, output)


def test_a_card_without_flash_attention_or_triton(folder, tmp_path):
    cases = {x: settings(folder, x, "dense", "precision=fp16", *ZERO3) for x in ("sft", "ppo")}
    plans = on_virtual_gpus(2, _on_a_t4, cases, tmp_path)
    check(cases, plans)
    assert (
        min(plan["ratios"]["peak"] for rank in plans for plan in rank) > 0.94
    )  # the plan's margin


def test_a_smaller_card_gets_a_more_frugal_plan_that_really_fits(folder, tmp_path):
    plain = ["deepspeed=zero2", "model.gradient_checkpointing=false"]
    cards = {26.8: plain, 20: plain[:1], 13: []}  # by their MiB
    plans = on_virtual_gpus(2, run_on_cards, cards, *settings(folder, "sft", "dense"), tmp_path)
    check(cards, plans)
    keys = ("fits", "stage", "accumulate_locally", "gradient_checkpointing", "offload_optimizer")
    assert [tuple(plan[key] for key in keys) for plan in plans[0]] == [
        (True, 2, False, False, False),
        (True, 2, True, True, False),
        (True, 2, True, True, True),
    ]


def test_long_rows_at_two_lengths(tmp_path):
    """`benchmarks/long_rows.py` runs each feature by itself, and with 32 layers."""
    # Stage 3 would keep most of two blocks gathered, and send less than is planned.
    deep, shallow = (long_rows.save_model(tmp_path, layers, width=128) for layers in (4, 2))
    cases = [(deep, "sequence, tiles, offload, ZeRO-3", length) for length in (100, 1000)]
    cases += [(shallow, "tensor", 200), (shallow, "8-bit AdamW", 100), (shallow, "Muon", 100)]
    jobs = [long_rows.job(*case) for case in cases]
    check(cases, on_virtual_gpus(2, long_rows.run_in_tiles, jobs, 256, tmp_path))
