import json
import shutil
from unittest import mock

import pytest
import torch
import transformers

import rlhf
from rlhf.kernels.sizes import CPU_SIZES
from tests.support import matrix, reference, tiny
from tests.support.ranks import error_of, on_ranks, opened, train

# The responses then differ in length, so the ranks have different numbers of chunks.
UNEVEN = ["rollout.stop_tokens=[w1,w2,w3,w4,w5,w6,w7,w8]", "rollout.temperature=0.8"]


def sampled_in_training(settings):
    """Train, with chunks of three tokens. Returns the rows of each call of the collector."""
    rollouts = []
    with (
        mock.patch.object(CPU_SIZES, "logit_chunk", 2 * 3 * 72),
        opened("distill", settings) as both,
    ):
        trainer, loop = both
        collect = trainer.collector.collect
        trainer.collector.collect = lambda *args: rollouts.append(collect(*args)) or rollouts[-1]
        loop.fit()
    return list(map(matrix.sampled_rows, rollouts))


@pytest.mark.parametrize(
    ("ranks", "beta", "more"),
    [
        pytest.param(1, 1, ["rollout.top_k=9"], id="reverse"),
        pytest.param(1, 0, ["distill.divergence=forward_kl"], id="forward"),
        pytest.param(
            2,
            0.3,
            ["distill.divergence=jsd", "distill.beta=0.3", *tiny.ALL_SHARDED],
            id="jsd-two-zero3-ranks",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_matches_the_reference(world, tmp_path, ranks, beta, more):
    held_out = tiny.write_rows(tmp_path / "held-out.jsonl", world.rows["distill"][:7])
    more = [*more, *reference.GENTLE, *UNEVEN, f"data.eval={held_out}", "train.batch_size=5"]
    settings = world.settings("distill", tmp_path / "run", *more, "train.micro_batch_size=2")
    if ranks == 1:
        sampled = sampled_in_training(settings)
    else:
        sampled = on_ranks(ranks, sampled_in_training, settings)[0]

    student, teacher = map(reference.prepare, map(tiny.weights_of, (world.model(), world.teacher)))
    step = reference.gentle_optimizer(student)
    _, *lines = tiny.metrics_of(tmp_path / "run")
    for line, rows in zip(lines, sampled[2:4], strict=True):  # an evaluation has two batches
        loss, _ = reference.distill(student, teacher, rows, beta, temperature=0.8)
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
        step(loss)
    loss, _ = reference.distill(student, teacher, sampled[4] + sampled[5], beta, temperature=0.8)
    assert lines[-1]["eval/loss"] == pytest.approx(loss.item(), abs=1e-4)
    reference.assert_close(tiny.weights_of(tmp_path / "run/hf"), student)
    assert len(tiny.read_rows(tmp_path / "run/samples.jsonl")) == 10
    assert f"teacher: {world.teacher}" in (tmp_path / "run/hf/README.md").read_text()


def test_what_follows_a_padding_id_that_the_teacher_lacks_has_no_loss(world, tmp_path):
    """The roles are swapped, so that the student has the larger head."""
    more = [f"model.path={world.teacher}", f"teacher.path={world.model()}", "train.steps=1"]
    (rows,) = sampled_in_training(world.settings("distill", tmp_path, *more, "train.batch_size=22"))

    def up_to_padding(ids):
        return ids[: next((t + 1 for t, token in enumerate(ids) if token >= 64), None)]

    cut = [(prompt, up_to_padding(response)) for prompt, response in rows]
    assert cut != rows
    student, teacher = map(reference.prepare, map(tiny.weights_of, (world.teacher, world.model())))
    loss, _ = reference.distill(student, teacher, cut)
    assert tiny.metrics_of(tmp_path)[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_with_lora_under_zero3_in_fp16_it_nears_the_teacher(world, tmp_path):
    more = ["lora.rank=8", "precision=fp16", *tiny.ALL_SHARDED, "optimizer.lr=2e-2"]
    more += [f"data.eval={world.data['distill']}", "train.batch_size=22", "train.steps=5"]
    config = rlhf.load_config("distill", world.settings("distill", tmp_path, *more))
    last = rlhf.DistillTrainer(config).fit().metrics
    assert last["eval/loss"] < 0.9 * tiny.metrics_of(tmp_path)[0]["eval/loss"]
    assert last["precision/skipped_steps"] == 0 and (tmp_path / "adapter").is_dir()


def test_a_teacher_that_overflows_is_named(world, tmp_path):
    teacher = tiny.make_model()
    with torch.no_grad():
        teacher.model.layers[1].mlp.up_proj.weight *= 1e5
    more = [f"teacher.path={tiny.save_model(tmp_path / 'teacher', teacher)}", "precision=fp16"]
    message = error_of(train, "distill", world.settings("distill", tmp_path / "run", *more))
    assert "the teacher produced non-finite numbers" in message and "layers.1.mlp" in message


SWAPPED = [*tiny.WORDS[:3], "bad", "good", *tiny.WORDS[5:]]


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({}, SWAPPED, "'bad' has id 3 in the teacher and id 4 in the student"),
        ({"vocab_size": 72}, [*tiny.WORDS, "new"], "'new' has id 64 in the teacher and no id in"),
        ({"vocab_size": 60}, tiny.WORDS, "'w55' has no id in the teacher"),
        ({"max_position_embeddings": 8}, tiny.WORDS, "holds 8 tokens"),
        ({"classifier": True}, tiny.WORDS, "not a language model"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(world, tmp_path, changes, words, message):
    model, tokenizer = tiny.make_model(**changes), tiny.word_tokenizer(words)
    teacher = f"teacher.path={tiny.save_model(tmp_path / 'teacher', model, tokenizer)}"
    settings = world.settings("distill", tmp_path / "run", teacher)
    assert message in error_of(train, "distill", settings)


def test_the_student_takes_on_its_teachers_stop_token_and_its_names_for_spare_rows(world, tmp_path):
    words = tiny.word_tokenizer()
    words.add_tokens(["<think>", "<end>"], special_tokens=True)
    teacher = tiny.make_model(vocab_size=72, eos_token_id=65)
    teacher = tiny.save_model(tmp_path / "teacher", teacher, words)
    more = [f"model.path={world.teacher}", f"teacher.path={teacher}", "train.steps=1"]
    with opened("distill", world.settings("distill", tmp_path / "run", *more)) as (trainer, loop):
        assert trainer.collector._spec.params.stop_ids == [tiny.EOS, 65]
        export = loop.fit().export_dir
    assert json.loads((export / "generation_config.json").read_text())["eos_token_id"] == [0, 65]
    assert transformers.AutoTokenizer.from_pretrained(export).get_vocab() == words.get_vocab()

    swapped = [f"model.path={teacher}", f"teacher.path={world.teacher}", "train.steps=1"]
    train("distill", world.settings("distill", tmp_path / "swapped", *swapped))
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "w1 <think>"}])
    settings = world.settings("distill", tmp_path / "no", *swapped, f"data.train={prompts}")
    assert "'<think>' has no id in the teacher" in error_of(train, "distill", settings)


def test_a_run_does_not_resume_with_another_teacher(world, tmp_path):
    teacher = shutil.copytree(world.teacher, tmp_path / "teacher")
    more = [f"teacher.path={teacher}", "checkpoint.every=1", "train.steps=1", "resume=auto"]
    settings = world.settings("distill", tmp_path / "run", *more)
    train("distill", settings)
    tiny.save_model(teacher, tiny.make_model(seed=5))
    assert "teacher.path is not what that run" in error_of(train, "distill", settings)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("teacher.path=null", "Set teacher.path"),
        ("kl.coef=0.1", "not of distill"),
        ("reward.fn=my.py:score", "not of distill"),
        ("env.tools=[my.py:search]", "not of distill"),
        ("distill.beta=0.2", "no effect without distill.divergence=jsd"),
        ("rollout.gather=false", "no effect without deepspeed=zero3"),
        ("rollout.ahead=1", "no effect in distillation"),
        ("numerics.exact=true", "no effect in distillation"),
        ("data.truncate_response=false", "no effect in distillation"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(world, tmp_path, setting, message):
    assert message in error_of(train, "distill", world.settings("distill", tmp_path, setting))
