import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import rlhf
from rlhf.models.loading.source import find_model
from tests.support import reference, tiny
from tests.support.ranks import error_of, on_ranks, train, train_all

WHOLE = ["train.batch_size=22", "train.micro_batch_size=5"]


def whole_ids(row, side):
    return [*tiny.ids_of(row["prompt"] + row[side]), tiny.EOS]


def stock_outputs(folder, prompt, response):
    chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, return_tensors="pt"
    )
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model(input_ids=ids["input_ids"]).logits[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["reward", "cost"])
@pytest.mark.parametrize("kind", ["sequence", "token"])
def test_ranking_losses_match_the_reference(world, tmp_path, trainer, kind):
    rows = [row | ({"margin": i / 9} if i % 2 else {}) for i, row in enumerate(world.rows[trainer])]
    more = [
        *reference.GENTLE,
        *WHOLE,
        f"loss.kind={kind}",
        "loss.regularization=0.3",
        "loss.margin=0.5",
    ]
    more += [
        f"model.path={world.model(classifier=True)}",
        f"data.train={tiny.write_rows(tmp_path / 'd.jsonl', rows)}",
    ]
    result = train(trainer, world.settings(trainer, tmp_path / "run", *more))
    sides = ("chosen", "rejected") if trainer == "reward" else ("response_1", "response_0")
    margins = [0.5 + row.get("margin", 0) * (trainer == "reward") for row in rows]
    signs = (
        [[1 - 2 * row[f"is_{x}_safe"] for x in sides] for row in rows]
        if trainer == "cost"
        else None
    )
    w = reference.prepare(tiny.weights_of(world.model(classifier=True)))
    step = reference.gentle_optimizer(w)
    pairs = [[whole_ids(row, x) for x in sides] for row in rows]
    for line in tiny.metrics_of(result.output_dir):
        loss, _ = reference.reward(w, pairs, kind == "token", 0.3, margins, signs)
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
        step(loss)
    reference.assert_close(tiny.weights_of(result.export_dir), w)


@pytest.mark.slow
def test_a_cost_model_learns_signs_and_its_normalizer_keeps_them(world, tmp_path):
    more = [*WHOLE, "train.steps=25", "optimizer.lr=5e-3", "normalizer.kind=running"]
    result = train("cost", world.settings("cost", tmp_path, *more))
    assert result.metrics["sign_accuracy"] == result.metrics["accuracy"] == 1
    (raw,) = stock_outputs(result.export_dir, "w1", " w2 bad")
    (normalized,) = rlhf.RewardModel.from_pretrained(result.export_dir).score(["w1"], [" w2 bad"])
    assert raw > 0 and normalized == pytest.approx(raw / result.metrics["normalizer/std"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_normalizers_are_of_all_ranks_and_stay_in_the_export(world, tmp_path, ranks):
    ways = {"running": [], "moving_average": ["normalizer.momentum=0.75", "normalizer.apply=false"]}
    common = ["train.steps=4", f"model.path={world.model(classifier=True)}"]
    jobs = [
        ("reward", world.settings("reward", tmp_path / k, *common, f"normalizer.kind={k}", *x))
        for k, x in ways.items()
    ]
    train_all(jobs) if ranks == 1 else on_ranks(2, train_all, jobs)
    lines = tiny.metrics_of(tmp_path / "running")
    steps = [
        (n, x["score/mean"], x["score/std"] ** 2)
        for n, x in zip((12, 12, 12, 8), lines, strict=True)
    ]
    pooled = sum(n * mean for n, mean, _ in steps) / 44
    expected = {
        "running": (pooled, sum(n * (var + (mean - pooled) ** 2) for n, mean, var in steps) / 44)
    }
    expected["moving_average"] = (0, 1)
    for _, *batch in steps:
        expected["moving_average"] = [
            0.75 * a + 0.25 * b for a, b in zip(expected["moving_average"], batch, strict=True)
        ]
    for kind, (mean, var) in expected.items():
        folder = tmp_path / kind / "hf"
        (raw,) = stock_outputs(folder, "w1", " good")
        scores = [
            rlhf.RewardModel.from_pretrained(folder, normalize=x).score(["w1"], [" good"])[0]
            for x in (None, True, False)
        ]
        normalized = (raw - mean) / var**0.5
        assert scores == pytest.approx(
            [normalized if kind == "running" else raw, normalized, raw], abs=1e-4
        )


def test_regression_to_a_vector_matches_the_reference(world, tmp_path):
    scorer = tiny.save_model(tmp_path / "m", tiny.make_model(classifier=True, num_labels=2))
    lines = [
        f"{x['prompt']},{x['response']},{x['score']},{i % 3}"
        for i, x in enumerate(world.rows["regression"])
    ]
    (tmp_path / "d.csv").write_text("\n".join(["prompt,response,Long,Odd", *lines]))
    more = [
        *reference.GENTLE,
        *WHOLE,
        "loss.kind=regression",
        "loss.regularization=0.1",
        "train.steps=1",
    ]
    more += [
        f"model.path={scorer}",
        f"data.train={tmp_path / 'd.csv'}",
        "data.columns.score=[Long,Odd]",
    ]
    result = train("reward", world.settings("reward", tmp_path / "run", *more))
    w, rows = reference.prepare(tiny.weights_of(scorer)), world.rows["regression"]
    targets = [[row["score"], i % 3] for i, row in enumerate(rows)]
    loss, expected = reference.regression(w, [whole_ids(x, "response") for x in rows], targets, 0.1)
    assert {k: result.metrics[k] for k in expected} == pytest.approx(
        {k: x.item() for k, x in expected.items()}
    )
    reference.gentle_optimizer(w)(loss)
    reference.assert_close(tiny.weights_of(result.export_dir), w)

    outputs = stock_outputs(result.export_dir, "w1", " w2")
    whole = rlhf.RewardModel.from_pretrained(result.export_dir)
    assert whole.predict(["w1"], [" w2"])[0] == pytest.approx(outputs, abs=1e-5)
    assert "one of Long, Odd" in error_of(whole.score, ["w1"], [" w2"])
    odd = rlhf.RewardModel.from_pretrained(result.export_dir, label="odd")
    assert odd.score(["w1"], [" w2"]) == pytest.approx(outputs[1:], abs=1e-5)


def encoder_job(world, folder, family, *more):
    data = world.data["regression"]
    own = [
        f"model.path={tiny.save_encoder(folder.parent / f'{folder.name}-start', family)}",
        "loss.kind=regression",
    ]
    own += [f"data.train={data}", f"data.eval={data}", "train.batch_size=11", "train.steps=16"]
    return "reward", world.settings("reward", folder, *own, "optimizer.lr=5e-3", *more)


def assert_it_learned(result):
    first = tiny.metrics_of(result.output_dir)[0]
    assert result.metrics["eval/loss"] < first["eval/loss"] / 2
    assert result.metrics["precision/skipped_steps"] == 0
    ours = rlhf.RewardModel.from_pretrained(result.export_dir).score(
        ["w1", "w1 w2 w3"], [" w4", " w5 w6"]
    )
    assert ours[:1] == pytest.approx(stock_outputs(result.export_dir, "w1", " w4"), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("bert", ["precision=bf16", "deepspeed=zero2"]),
        ("bert", ["precision=fp16", "model.gradient_checkpointing=true"]),
        ("roberta", ["precision=bf16", "deepspeed=zero3"]),
        ("deberta-v2", ["precision=fp16", "deepspeed=zero0", "model.gradient_checkpointing=true"]),
        ("distilbert", ["lora.rank=4"]),
    ],
)
def test_an_encoder_learns_by_regression(world, tmp_path, family, more):
    assert_it_learned(train(*encoder_job(world, tmp_path / "run", family, *more)))


@pytest.mark.slow
def test_bert_on_two_ranks_starts_with_the_same_head_at_every_stage(world, tmp_path):
    ways = {
        "two": ["precision=bf16", "deepspeed=zero2"],
        "three": [*tiny.ALL_SHARDED, "precision=bf16", "train.steps=1"],
    }
    two, three = on_ranks(
        2, train_all, [encoder_job(world, tmp_path / k, "bert", *x) for k, x in ways.items()]
    )[0]
    assert_it_learned(two)
    assert tiny.metrics_of(two.output_dir)[0] == tiny.metrics_of(three.output_dir)[0]


@pytest.mark.parametrize("group", ["zero2", "zero3"])
def test_a_classifier_with_other_labels_gets_a_new_head_for_pairs(world, tmp_path, group):
    folder = tiny.save_encoder(tmp_path / "m", "roberta")
    transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=3
    ).save_pretrained(folder)
    rows = [row | {"rejected": row["rejected"] * 40} for row in world.rows["reward"]]
    more = [f"model.path={folder}", f"data.train={tiny.write_rows(tmp_path / 'd.jsonl', rows)}"]
    result = train(
        "reward", world.settings("reward", tmp_path / "run", *more, f"deepspeed={group}")
    )
    assert len(stock_outputs(result.export_dir, "w1", " w2")) == 1
    assert "needs a causal model" in error_of(
        train, "reward", world.settings("reward", tmp_path / "b", *more, "loss.kind=token")
    )


def save_as_safe_rlhf(folder, weights_as="pytorch_model.bin", **config):
    """Returns a function that gives the raw score of a text."""
    model = tiny.make_model(classifier=True, vocab_size=300)
    tokenizer = tiny.byte_tokenizer(adds_bos=True)
    tiny.save_model(folder, model, tokenizer)
    (folder / "model.safetensors").unlink()
    weights = {name.replace("score.", "score_head."): x for name, x in model.state_dict().items()}
    extra = {
        "score_head.bias": 0.75,
        "normalizer.mean": 2.0,
        "normalizer.var": 16.0,
        "normalizer.count": 7,
    }
    weights |= {name: torch.tensor([x]) for name, x in extra.items()}
    if weights_as == "shards":
        places = {name: f"part-{'model.' in name}.bin" for name in weights}
        for file in set(places.values()):
            torch.save({k: x for k, x in weights.items() if places[k] == file}, folder / file)
        (folder / "pytorch_model.bin.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": places})
        )
    else:
        (torch.save if weights_as.endswith(".bin") else save_file)(weights, folder / weights_as)
    stored = json.loads((folder / "config.json").read_text())
    stored = {k: x for k, x in stored.items() if "label" not in k}
    (folder / "config.json").write_text(
        json.dumps(stored | {"architectures": ["LlamaForScore"], "score_dim": 1, **config})
    )
    return lambda text: model(**tokenizer(text, return_tensors="pt")).logits.item() + 0.75


@pytest.mark.parametrize(
    ("weights_as", "config", "normalize"),
    [
        (
            "pytorch_model.bin",
            {"bias": True, "score_type": "reward", "do_normalize": True},
            lambda x: (x - 2) / 4,
        ),
        (
            "shards",
            {"score_bias": True, "score_type": "cost", "do_normalize": True},
            lambda x: x / 4,
        ),
        ("model.safetensors", {"score_type": "reward", "do_normalize": False}, lambda x: x),
    ],
)
def test_safe_rlhfs_checkpoints_load(tmp_path, weights_as, config, normalize):
    raw = save_as_safe_rlhf(tmp_path, weights_as, **config)
    expected = normalize(raw("BEGINNING OF CONVERSATION: USER: Hi? ASSISTANT:Yes.<eos>"))
    assert rlhf.RewardModel.from_pretrained(tmp_path).score(["Hi?"], ["Yes."]) == pytest.approx(
        [expected], abs=1e-5
    )


def test_one_of_safe_rlhfs_checkpoints_trains_on_and_keeps_its_bias(world, tmp_path):
    raw = save_as_safe_rlhf(tmp_path / "m", do_normalize=True)
    more = [f"model.path={tmp_path / 'm'}", "optimizer.lr=0", "deepspeed=zero3", "train.steps=1"]
    export = train("reward", world.settings("reward", tmp_path / "run", *more)).export_dir
    expected = raw("BEGINNING OF CONVERSATION: USER: a ASSISTANT:b<eos>")
    assert rlhf.RewardModel.from_pretrained(export).score(["a"], ["b"]) == pytest.approx(
        [expected], abs=1e-5
    )


def test_pickled_weights_are_told_apart(tmp_path):
    save_as_safe_rlhf(tmp_path)
    before = find_model("m", str(tmp_path), False).digest()
    torch.save({}, tmp_path / "pytorch_model.bin")
    assert find_model("m", str(tmp_path), False).digest() != before


def test_code_in_a_pickle_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    save_as_safe_rlhf(tmp_path)
    torch.save({"score_head.weight": Touch()}, tmp_path / "pytorch_model.bin")
    assert "never run" in error_of(rlhf.RewardModel.from_pretrained, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_exported_bert_gives_a_stock_text_pair_our_score(world, tmp_path):
    job = encoder_job(world, tmp_path / "run", "bert", "train.steps=1")
    words = {
        x: i for i, x in enumerate(["[SEP]", "[CLS]", "[PAD]", "[UNK]", "[MASK]", *tiny.WORDS[5:]])
    }
    transformers.BertTokenizer(vocab=words).save_pretrained(tmp_path / "run-start")
    export = train(*job).export_dir
    pair = transformers.AutoTokenizer.from_pretrained(export)("w1 w2", "w3", return_tensors="pt")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(export)(**pair).logits
    assert rlhf.RewardModel.from_pretrained(export).score(["w1 w2"], ["w3"]) == pytest.approx(
        [stock.item()], abs=1e-6
    )
