import pytest

import rlhf
from rlhf.data.order import Order
from tests.support import reference, tiny
from tests.support.ranks import error_of, on_ranks, train

SETTINGS = ["kto.beta=0.4", "kto.good_weight=1.5", "kto.bad_weight=0.7", "train.batch_size=12"]


@pytest.mark.slow
def test_it_matches_the_reference_on_two_ranks_in_micro_batches(world, tmp_path):
    """The third step begins a second epoch, in which each row keeps its partner."""
    more = [*reference.GENTLE, *SETTINGS, "train.steps=3", f"data.eval={world.data['kto']}"]
    on_ranks(2, train, "kto", world.settings("kto", tmp_path, *more, "train.micro_batch_size=2"))

    policy, start = (reference.prepare(tiny.weights_of(world.model())) for _ in range(2))
    step, order = reference.gentle_optimizer(policy), Order(22, 12, 0)

    def expected(rows, first_epoch):
        labelled = tiny.labelled_rows(world.rows["kto"], rows, first_epoch)
        loss, logged = reference.kto(policy, start, labelled, 0.4, (1.5, 0.7))
        return loss, pytest.approx({name: x.item() for name, x in logged.items()}, abs=1e-4)

    _, *lines = tiny.metrics_of(tmp_path)
    for line in lines:
        loss, logged = expected(order.batch(line["step"]), [order.batch(1), order.batch(2)])
        assert {name: line[name] for name in logged.expected} == logged
        step(loss)
    assert max(line["kto/reference_point"] for line in lines) > 0.05  # so it was not just clipped
    _, logged = expected(range(22), [range(22)])
    assert {name: lines[-1][f"eval/{name}"] for name in logged.expected} == logged
    assert "eval/accuracy" not in lines[-1]
    reference.assert_close(tiny.weights_of(tmp_path / "hf"), policy)


def test_on_pairs_in_bf16_with_lora_it_starts_at_one_half_and_learns(world, tmp_path):
    pairs = [f"data.{use}={world.data['dpo']}" for use in ("train", "eval")]
    more = [*pairs, "precision=bf16", "lora.rank=4", "optimizer.lr=1e-2", "train.batch_size=44"]
    last = train("kto", world.settings("kto", tmp_path, *more, "train.steps=4")).metrics
    before, first, *_ = tiny.metrics_of(tmp_path)
    assert before["eval/loss"] == first["loss"] == 0.5 and before["eval/accuracy"] == 0
    assert last["eval/accuracy"] == 1 and last["eval/kto/good_reward"] > 0
    assert last["eval/kto/bad_reward"] < 0


@pytest.mark.parametrize(
    ("good", "warning"), [(2, "kto.good_weight=3 would balance"), (0, "Check the labels")]
)
def test_lopsided_labels_get_a_warning(world, tmp_path, notes, good, warning):
    rows = [row | {"label": index < good} for index, row in enumerate(world.rows["sft"][:8])]
    more = ["data.train=null", "train.steps=1", "train.batch_size=8"]
    config = rlhf.load_config("kto", world.settings("kto", tmp_path, *more))
    metrics = rlhf.KTOTrainer(config, train_data=rows).fit().metrics
    assert any(warning in note for note in notes)
    assert ("margin" in metrics) == ("kto/good_reward" in metrics) == (good > 0)


def test_a_batch_of_one_is_refused():
    assert "raise train.batch_size" in error_of(rlhf.load_config, "kto", ["train.batch_size=1"])


def test_a_full_disk_names_the_file_of_the_reference_logprobs(world, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("rlhf.trainers.supervised.references.save", full)
    message = error_of(lambda: train("kto", world.settings("kto", tmp_path)))
    assert f"{tmp_path}/reference_logprobs.safetensors: No space left" in message
