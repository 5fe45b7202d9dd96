"""LoRA, training only the top layers, and a value head on the policy."""

import shutil

import peft
import pytest
import torch
import transformers

import rlhf
from rlhf.cli import main
from rlhf.engine.patches import count_elements
from tests.support import reference, tiny
from tests.support.kills import assert_same_run
from tests.support.matrix import sampled_rows
from tests.support.ranks import error_of, on_ranks, opened, train, train_all

IDS = torch.tensor([[5, 6, 7, 3, 9]])
VARIED = "reward.fn=tests.support.tiny:sum_of_ids"


def stock(folder, trainer, **more):
    kind = "SequenceClassification" if trainer in ("reward", "cost") else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder, **more)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "family", "more"),
    [
        ("sft", "gpt2", ["deepspeed=zero0", "precision=bf16"]),
        ("reward", "llama", ["deepspeed=zero3", "precision=bf16"]),
        ("cost", "gpt_neox", ["deepspeed=zero1", "precision=fp16"]),
        ("dpo", "mixtral", ["lora.targets=[q_proj,v_proj]", "lora.alpha=3"]),
        ("ppo", "opt", [VARIED, "critic.shared=true"]),
        ("ppo_lag", "qwen3", [VARIED, "precision=bf16"]),
        ("grpo", "gptj", [VARIED, "kl.coef=0.1", "model.gradient_checkpointing=true"]),
    ],
)
def test_the_adapter_on_its_base_is_the_merged_model(world, tmp_path, trainer, family, more):
    more = ["lora.rank=2", "optimizer.lr=1e-2", f"model.tokenizer={world.model()}", *more]
    result = train(trainer, world.settings(trainer, tmp_path, *more, family=family))
    merged, report = stock(result.export_dir, trainer, output_loading_info=True)
    base = stock(world.model(family), trainer, num_labels=1)
    before = base.base_model(IDS).last_hidden_state
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(adapted(input_ids=IDS).logits, merged(IDS).logits, atol=1e-5, rtol=0)
    assert not any(report.values()) and not torch.allclose(
        merged.base_model(IDS).last_hidden_state, before, atol=1e-3
    )
    assert merged.get_input_embeddings().weight.equal(base.get_input_embeddings().weight)
    if trainer in tiny.RL:
        first, second = (line["kl"] for line in tiny.metrics_of(tmp_path))
        assert first == 0 != second


def test_the_merged_model_is_the_one_that_was_trained(world, tmp_path):
    more = ["lora.rank=2", "optimizer.lr=1e-2", f"data.eval={world.data['sft']}"]
    trained = train("sft", world.settings("sft", tmp_path / "a", *more, family="gpt2"))
    train(
        "sft", world.settings("sft", tmp_path / "b", more[-1], f"model.path={trained.export_dir}")
    )
    assert tiny.metrics_of(tmp_path / "b")[0]["eval/loss"] == pytest.approx(
        trained.metrics["eval/loss"]
    )


@pytest.mark.parametrize("tuning", ["lora.rank=2", "model.top_layers=1"])
def test_the_reference_is_the_start_and_shares_the_frozen_weights(world, tmp_path, tuning):
    more = [
        tuning,
        VARIED,
        "optimizer.lr=1e-2",
        "critic.shared=true",
        "deepspeed=zero0",
        "precision=fp32",
    ]
    start = reference.prepare(tiny.weights_of(world.model()))
    with opened("ppo", world.settings("ppo", tmp_path, *more)) as (ppo, loop):
        loop.fit()
        rollout = ppo.actor.rollout(ppo.data.train.prompts(range(3)), 9)
        expected = torch.cat(
            [reference.token_scores(start, *row)[0] for row in sampled_rows(rollout)]
        )
        now, then = (
            read(rollout.sequences).double()
            for read in (ppo.actor.logprobs, ppo.actor.reference_logprobs)
        )
        torch.testing.assert_close(then, expected, atol=1e-5, rtol=0)
        assert (now - then).abs().max() > 0.05
        (engine,) = loop._trainer.runtime.engines
        assert count_elements(engine.model.module) < 1.5 * sum(x.numel() for x in start.values())


def test_only_the_top_layers_and_a_shared_value_head_train_as_in_the_reference(world, tmp_path):
    more = [
        *reference.GENTLE,
        "model.top_layers=1",
        "critic.shared=true",
        "ppo.value_coef=0.5",
        VARIED,
    ]
    policy, start = (reference.prepare(tiny.weights_of(world.model())) for _ in range(2))
    with rlhf.PPOTrainer(
        rlhf.load_config("ppo", world.settings("ppo", tmp_path, *more))
    ).drive() as run:
        head = run._actor.policy.model.module.value_head.weight.detach().cpu()
        critic = policy | reference.prepare({"score.weight": head})
        step = reference.gentle_optimizer(
            {k: x for k, x in critic.items() if "layers.1" in k or "score" in k}
        )
        while not run.done:
            rollout = run.rollout()
            rows = sampled_rows(rollout._rollout)
            parts, _ = reference.experience(policy, start, critic, rows, run.score(rollout), 0.05)
            *losses, _ = reference.ppo(policy, critic, rows, parts, value_coef=0.5)
            assert run.update(rollout)["loss"] == pytest.approx(sum(losses).item(), abs=1e-5)
            step(sum(losses))
    reference.assert_close(tiny.weights_of(run.result.export_dir), policy)
    assert not (tmp_path / "hf_critic").exists()


@pytest.mark.slow
def test_on_two_zero3_ranks_it_learns_the_same_and_resumes(world, tmp_path):
    common = [
        VARIED,
        "train.steps=3",
        "checkpoint.every=2",
        "optimizer.eps=1e-3",
        "optimizer.lr=1e-2",
    ]
    common += ["model.gradient_checkpointing=true", "ptx.coef=0.1", f"ptx.data={world.data['sft']}"]
    ways = {"lora": ["lora.rank=3"], "top": ["model.top_layers=1", "critic.shared=true"]}

    def jobs(place, *more):
        return [
            ("ppo", world.settings("ppo", tmp_path / place / k, *common, *x, *more))
            for k, x in ways.items()
        ]

    train_all(jobs("one", "deepspeed=zero0"))
    on_ranks(2, train_all, jobs("two", *tiny.ALL_SHARDED))
    for place in ("again", "moved"):
        shutil.copytree(
            tmp_path / "two", tmp_path / place, ignore=shutil.ignore_patterns("hf*", "step-3")
        )
    on_ranks(2, train_all, jobs("again", *tiny.ALL_SHARDED, "resume=auto"))
    train_all(jobs("moved", "deepspeed=zero2", "resume=auto"))
    for way in ways:
        assert_same_run(tmp_path / "again" / way, tmp_path / "two" / way)
        for place in ("two", "moved"):
            torch.testing.assert_close(
                *(tiny.weights_of(tmp_path / x / way / "hf") for x in (place, "one")),
                atol=1e-5,
                rtol=0,
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [["deepspeed=zero0"], ["deepspeed=zero0", "precision=bf16"], ["deepspeed=zero2"]]
)
def test_a_checkpoint_holds_no_frozen_weight_and_still_resumes_and_exports(
    world, tmp_path, more, capsys
):
    base = tiny.save_model(tmp_path / "base", tiny.make_model(vocab_size=2000))
    more = [f"model.path={base}", "lora.rank=1", "lora.targets=q_proj", "checkpoint.every=1", *more]
    train("sft", world.settings("sft", tmp_path / "a", *more))
    size = sum(path.stat().st_size for path in tmp_path.glob("a/checkpoints/step-1/policy/zero/*"))
    assert size < (base / "model.safetensors").stat().st_size / 8
    run = shutil.copytree(
        tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("hf", "step-2")
    )
    assert "lora.alpha was" in error_of(
        train, "sft", world.settings("sft", run, *more, "resume=auto", "lora.alpha=9")
    )
    train("sft", world.settings("sft", run, *more, "resume=auto"))
    assert_same_run(run, tmp_path / "a")

    moved = base.rename(tmp_path / "moved")
    assert main(["export", str(run), str(tmp_path / "hf")]) == 1
    assert main(["export", str(run), str(tmp_path / "hf"), "--base", str(world.model())]) == 1
    assert capsys.readouterr().err.count("--base PATH") == 2
    assert main(["export", str(run), str(tmp_path / "hf"), "--base", str(moved)]) == 0
    assert main(["export", str(run), str(tmp_path / "adapter"), "--adapter"]) == 0
    for name in ("hf", "adapter"):
        torch.testing.assert_close(
            *(tiny.weights_of(x / name) for x in (tmp_path, run)), atol=0, rtol=0
        )


@pytest.mark.parametrize(("choice", "folder"), [("adapter", "adapter"), ("merged", "hf")])
def test_one_of_the_two_exports(world, tmp_path, choice, folder):
    result = train("sft", world.settings("sft", tmp_path, "lora.rank=1", f"lora.export={choice}"))
    assert (
        [path for path in tmp_path.iterdir() if path.is_dir()]
        == [result.export_dir]
        == [tmp_path / folder]
    )
    assert stock(result.export_dir, "sft")(IDS).logits.shape == (1, 5, 64)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            ["lora.rank=2", "lora.targets=[q_proj,c_attn]"],
            "c_attn: the blocks' linear layers are q_proj, k_proj",
        ),
        (["model.top_layers=3"], "has 2"),
        (["lora.rank=2", "model.top_layers=1"], "not both"),
        (["lora.alpha=2"], "no effect without lora.rank"),
    ],
)
def test_what_cannot_be_done_is_refused(world, tmp_path, more, message):
    assert message in error_of(train, "sft", world.settings("sft", tmp_path, *more))
