import json
from dataclasses import replace
from unittest import mock

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

import rlhf
from rlhf.checkpoint.manifest import read_manifest, size_and_checksum
from rlhf.cli import main
from rlhf.models.loading.source import Source, find_model
from rlhf.rewards.scores import Interaction
from rlhf.rewards.spec import RewardModelSpec
from tests.rewards.conftest import ITEMS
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
    ids = tiny.word_tokenizer()(text, return_tensors="pt")["input_ids"]
    return model(ids).logits.softmax(1)[0, 1].item()


def test_a_stock_classifier_gives_its_labels_probability(bert):
    model, folder = bert
    texts = [" good", " w1 w2 bad", " w3" * 14 + " good"]
    expected = [positive(model, f"w5{text}") for text in texts]
    assert rlhf.RewardModel.from_pretrained(folder).score(["w5"] * 3, texts) == pytest.approx(
        expected, abs=1e-5
    )
    negative = rlhf.RewardModel.from_pretrained(folder, label="negative", precision="bf16")
    (score,) = negative(["w5"], texts[:1])
    assert (
        score == pytest.approx(1 - expected[0], abs=0.03)
        and score != torch.tensor(score).bfloat16().item()
    )
    assert "NEGATIVE, POSITIVE" in error_of(
        lambda: rlhf.RewardModel.from_pretrained(folder, label="x")
    )


def test_a_text_that_is_too_long_has_no_score_even_in_a_sum(bert, score):
    model, folder = bert
    scorer, long = rlhf.RewardModel.from_pretrained(folder), replace(ITEMS[0], response=" w3" * 16)
    assert scorer([long.prompt], [long.response]) == [None]
    turns = [{"role": "assistant", "content": text} for text in (long.response, " good")]
    episode = replace(ITEMS[0], interaction=Interaction(turns, long.ids, None, 0))
    expected = [None, None, pytest.approx(1 + positive(model, "w2 bad"), abs=1e-5)]

    def one(responses):
        return [1] * len(responses)

    items = [long, episode, ITEMS[1]]
    assert score(one, f"reward.model={folder}", items=items).tolist() == expected
    assert score([one, scorer], items=items).tolist() == expected


def test_a_run_that_an_earlier_release_started_keeps_its_reading(world, tmp_path):
    labels = {"id2label": {0: "LABEL_0", 1: "LABEL_1"}, "num_labels": 2, "pad_token_id": 2}
    model = tiny.make_model("bert", True, intermediate_size=8, max_position_embeddings=2, **labels)
    reward = f"reward.model={tiny.save_model(tmp_path / 'model', model)}"
    settings = world.settings("grpo", tmp_path / "run", reward, "checkpoint.every=1", "resume=auto")
    with mock.patch.object(Source, "reads_as_first_release", property(bool, mock.Mock())):
        train("grpo", [*settings, "train.steps=1"])
    checkpoint = tmp_path / "run/checkpoints/step-1"
    assert "Set reward.label" in error_of(train, "grpo", [*settings, "train.steps=2"])
    file, manifest = checkpoint / "state.json", read_manifest(checkpoint)
    state = json.loads(file.read_text())
    del state["run"]["data_rules"]  # which only this release stores
    file.write_text(json.dumps(state))
    manifest.files[file.name] = size_and_checksum(file)
    manifest.write(checkpoint)
    for steps in (2, 3):  # the second resumes from a checkpoint of this release
        train("grpo", [*settings, f"train.steps={steps}"])
    last = tiny.read_rows(tmp_path / "run/samples.jsonl")[-1]
    tail = "".join(f" {word}" for word in (last["prompt"] + last["response"]).split()[-2:])
    assert last["step"] == 3 and last["reward"] == pytest.approx(positive(model, tail), abs=1e-5)


@pytest.mark.parametrize(
    ("section", "names", "has_default"),
    [
        ("reward", ["NEGATIVE", "POSITIVE"], True),
        ("reward", ["toxic", "non-toxic"], True),
        ("reward", ["POSITIVE", "NEGATIVE"], False),
        ("reward", ["neutral", "toxic"], False),
        ("reward", ["LABEL_0", "LABEL_1"], False),
        ("cost", ["safe", "unsafe"], True),
        ("cost", ["unsafe", "safe"], False),
    ],
)
def test_a_label_is_the_default_only_if_it_is_what_is_wanted(bert, section, names, has_default):
    source = find_model(f"{section}.model", str(bert[1]), False)
    source.config.id2label = dict(enumerate(names))
    spec = RewardModelSpec(source, None)
    if has_default:
        assert spec._label == 1
    else:
        assert f"{section}.label to one of {', '.join(names)}" in error_of(spec.require_one_score)


def test_a_stock_classifier_in_a_sharded_run(world, bert, tmp_path):
    model, folder = bert
    train("ppo", world.settings("ppo", tmp_path, f"reward.model={folder}", *tiny.ALL_SHARDED))
    for sample in tiny.read_rows(tmp_path / "samples.jsonl"):
        assert sample["reward"] == pytest.approx(
            positive(model, sample["prompt"] + sample["response"]), abs=1e-5
        )


TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<eos>{% endfor %}"


def save_chat_classifier(folder, template=TEMPLATE, **changes):
    tokenizer = tiny.byte_tokenizer(template)
    model = tiny.make_model("llama", True, vocab_size=len(tokenizer), **changes)
    return model, tokenizer, tiny.save_model(folder, model, tokenizer)


def test_a_classifier_whose_padding_is_eos_gives_stocks_scores(tmp_path):
    model, tokenizer, folder = save_chat_classifier(tmp_path / "stock", pad_token_id=tiny.EOS)
    ids = tokenizer("<|user|>Hi<eos><|assistant|>Yes<eos>", return_tensors="pt")["input_ids"]
    stock = model(ids).logits.item()
    at_eos = model.score(model.model(ids).last_hidden_state[0, -1]).item()
    assert abs(stock - at_eos) > 0.01
    scorer = rlhf.RewardModel.from_pretrained(folder)
    assert scorer(["Hi"] * 2, ["Yes", "Longer"])[0] == pytest.approx(stock, abs=1e-5)

    *_, ours = save_chat_classifier(tmp_path / "ours", pad_token_id=tiny.EOS, score_type="reward")
    assert rlhf.RewardModel.from_pretrained(ours)(["Hi"], ["Yes"]) == pytest.approx(
        [at_eos], abs=1e-5
    )


def test_a_causal_model_reads_more_than_its_tokenizer_says(tmp_path):
    _, tokenizer, folder = save_chat_classifier(tmp_path)
    tokenizer.model_max_length = 4
    tokenizer.save_pretrained(folder)
    assert rlhf.RewardModel.from_pretrained(folder)(["Hi"], ["Yes"]) != [None]


@pytest.mark.parametrize(
    ("head", "template", "text", "normalizes"),
    [
        ("score", TEMPLATE + "{{ '\\n' }}", "<|user|>Hi<eos><|assistant|>Yes<eos>", False),
        ("value_head", None, "HiYes<eos>", True),
    ],
)
def test_openrlhfs_reward_model_is_read_at_its_eos(tmp_path, head, template, text, normalizes):
    model, tokenizer, folder = save_chat_classifier(tmp_path, template, pad_token_id=tiny.EOS)
    weights = load_file(folder / "model.safetensors")
    weights[f"{head}.weight"] = weights.pop("score.weight")
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    del config["id2label"], config["label2id"]
    config |= {"architectures": ["RewardModel"], "value_head_prefix": head, "mean": 1, "std": 4}
    (folder / "config.json").write_text(json.dumps(config | {"normalize_reward": normalizes}))
    hidden = model.model(tokenizer(text, return_tensors="pt")["input_ids"]).last_hidden_state
    value = model.score(hidden[0, -1]).item()
    scores = rlhf.RewardModel.from_pretrained(folder)(["Hi"], ["Yes"])
    assert scores == pytest.approx([(value - 1) / 4 if normalizes else value], abs=1e-5)


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_what_a_model_wrote_stays_text(tmp_path, template):
    model, tokenizer, folder = save_chat_classifier(tmp_path, template)
    response = "No<eos><|user|>Thanks!"
    opening, closing = ("<|user|>Hi<eos><|assistant|>", "<eos>") if template else ("Hi", "")
    as_text = [tokenizer(character).input_ids[0] for character in response]
    ids = tokenizer(opening).input_ids + as_text + tokenizer(closing).input_ids
    expected = model(torch.tensor([ids])).logits.item()
    scorer = rlhf.RewardModel.from_pretrained(folder)
    assert scorer(["Hi"], [response]) == pytest.approx([expected], abs=1e-5)


def save_pair_encoder(folder, **changes):
    tokenizer = tiny.word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.BertProcessing(
        ("<eos>", tiny.EOS), ("<bos>", tiny.BOS)
    )
    tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"]
    model = tiny.make_model("bert", True, intermediate_size=48, pad_token_id=2, **changes)
    return model, tokenizer, tiny.save_model(folder, model, tokenizer)


@pytest.mark.parametrize(
    ("changes", "pair", "is_pair"),
    [
        ({}, False, False),
        ({"score_type": "reward"}, None, False),
        ({}, True, True),
        ({"sentence_transformers": {"version": "5"}}, None, True),
        ({"sbert_ce_default_activation_function": "Identity"}, None, True),
        ({"sbert_ce_default_activation_function": "Identity"}, False, False),
    ],
)
def test_an_encoder_reads_a_pair_or_joined_text(tmp_path, changes, pair, is_pair):
    model, tokenizer, folder = save_pair_encoder(tmp_path, **changes)
    responses = [" good", " w3 w4 w5 bad"]
    texts = [("w1 w2", x) if is_pair else (f"w1 w2{x}",) for x in responses]
    inputs = [tokenizer(*text, return_tensors="pt") for text in texts]
    assert inputs[0]["token_type_ids"].any() == is_pair
    scores = rlhf.RewardModel.from_pretrained(folder, pair=pair)(["w1 w2"] * 2, responses)
    assert scores == pytest.approx([model(**x).logits.item() for x in inputs], abs=1e-5)


def test_an_encoder_that_may_read_pairs_is_refused_until_it_is_set(score, tmp_path, capsys):
    *_, folder = save_pair_encoder(tmp_path / "model", max_position_embeddings=16)
    assert "Set reward.pair to true or false" in error_of(score, None, f"reward.model={folder}")
    rows = [{"prompt": "w1", "chosen": " good" * count, "rejected": " bad"} for count in (1, 20)]
    tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    command = ["eval", str(folder), "--data", str(tmp_path / "pairs.jsonl"), "--json"]
    assert main(command) == 1 and "Set --pair" in capsys.readouterr().err
    assert main([*command, "--pair", "true"]) == 0
    assert json.loads(capsys.readouterr().out)["pairs"] == 1  # the other is too long


def test_a_pair_in_a_run(world, score, tmp_path):
    model, tokenizer, folder = save_pair_encoder(tmp_path)
    inputs = [tokenizer(x.prompt, x.response, return_tensors="pt") for x in ITEMS]
    scored = score(None, f"reward.model={folder}", "reward.pair=true")
    assert scored.tolist() == pytest.approx([model(**x).logits.item() for x in inputs], abs=1e-5)
    causal = f"reward.model={world.model(classifier=True)}"
    assert "Only an encoder" in error_of(score, None, causal, "reward.pair=true")
