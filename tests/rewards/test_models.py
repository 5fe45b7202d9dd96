import pytest
import torch

import rlhf
from tests.support import tiny
from tests.support.ranks import error_of, train


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "num_labels": 2, "pad_token_id": 2}
    model = tiny.make_model(
        "bert", True, intermediate_size=48, max_position_embeddings=16, **labels
    )
    return model, tiny.save_model(tmp_path_factory.mktemp("bert"), model)


def positive(model, text):
    ids = tiny.word_tokenizer()(text, return_tensors="pt")["input_ids"][:, -16:]
    return model(ids).logits.softmax(1)[0, 1].item()


def test_a_stock_classifier_gives_its_labels_probability(bert, notes):
    model, folder = bert
    texts = [" good", " w1 w2 bad", " w3" * 30 + " good"]
    expected = [positive(model, f"w5{text}") for text in texts]
    assert rlhf.RewardModel.from_pretrained(folder).score(["w5"] * 3, texts) == pytest.approx(
        expected, abs=1e-5
    )
    assert any("only the last 16 tokens" in note for note in notes)
    negative = rlhf.RewardModel.from_pretrained(folder, label="negative", precision="bf16")
    (score,) = negative(["w5"], texts[:1])
    assert (
        score == pytest.approx(1 - expected[0], abs=0.03)
        and score != torch.tensor(score).bfloat16().item()
    )
    assert "NEGATIVE, POSITIVE" in error_of(
        lambda: rlhf.RewardModel.from_pretrained(folder, label="x")
    )


def test_a_stock_classifier_in_a_sharded_run(world, bert, tmp_path):
    model, folder = bert
    train("ppo", world.settings("ppo", tmp_path, f"reward.model={folder}", *tiny.ALL_SHARDED))
    for sample in tiny.read_rows(tmp_path / "samples.jsonl"):
        assert sample["reward"] == pytest.approx(
            positive(model, sample["prompt"] + sample["response"]), abs=1e-5
        )
