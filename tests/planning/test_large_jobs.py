"""What `rlhf doctor` plans for long rows and large policies, with no settings but the job's."""

import json

import pytest

from rlhf.cli import main
from tests.planning.shapes import config_folder

GRPO = "--trainer grpo reward.fn=tests.support.tiny:sum_of_ids"


@pytest.fixture
def plan_of(tmp_path, capsys):
    def plan(shape, words):
        folder = config_folder(tmp_path, shape, max_position_embeddings=2**20)
        main(["doctor", str(folder), "--memory", "80", "--json", *words.split()])
        return json.loads(capsys.readouterr().out)["plan"]

    return plan


def test_qlora_grpo_at_256k_tokens_fits_one_card(plan_of):
    job = f"{GRPO} --gpus 1 lora.rank=16 model.quantize=nf4"
    job += f" data.max_length={2**18 - 8192} rollout.max_new_tokens=8192"
    plan = plan_of("qwen3-8b", job)
    assert plan["fits"] and plan["offload_activations"]
    assert plan["host_gib"] >= 36 * 4096 * 4 * 2**18 / 2**30  # each block's input, in fp32
    assert "GiB of CPU memory" in " ".join(plan["summary"])
    plan = plan_of("qwen3-8b", f"{job} model.offload_activations=false")
    assert not plan["fits"] and "fit with model.offload_activations=null" in plan["summary"][-1]


def test_sft_at_a_million_tokens_fits_eight_cards(plan_of):
    plan = plan_of("qwen3-8b", f"--trainer sft --gpus 8 data.max_length={2**20}")
    assert plan["fits"] and plan["sequence_parallel"] == 8 and plan["host_gib"] == 72


@pytest.mark.parametrize(
    ("shape", "more"), [("llama-70b", "--gpus 8 lora.rank=16"), ("qwen3-32b", "--gpus 16")]
)
def test_a_large_policy_samples_with_tensor_parallelism(plan_of, shape, more):
    plan = plan_of(shape, f"{GRPO} {more}")
    assert plan["fits"] and plan["tensor_parallel"] > 1


def test_the_exact_mode_rules_that_out_and_the_plan_says_what_it_costs(plan_of):
    plan = plan_of("llama-70b", f"{GRPO} --gpus 8 lora.rank=16 env.tools=[math:sqrt]")
    assert plan["tensor_parallel"] == 1 and "numerics.exact=false" in " ".join(plan["summary"])
