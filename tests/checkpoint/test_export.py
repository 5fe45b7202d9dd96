import copy
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors import SafetensorError
from safetensors.torch import save_file

import rlhf
from rlhf.batch import Sequences
from rlhf.checkpoint.card import model_card
from rlhf.checkpoint.portable import make_portable
from rlhf.cli import main
from tests.checkpoint.test_foreign_code import edit, seal
from tests.support import tiny
from tests.support.allocations import peak_bytes
from tests.support.policies import ROWS, stock_logprobs
from tests.support.ranks import error_of, on_ranks, opened, train, train_all


def load(kind, folder):
    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "opt", "gemma2", "mixtral"])
def test_a_zero3_export_is_the_model_that_was_trained(world, tmp_path, family):
    with opened("sft", world.settings("sft", tmp_path, *tiny.ALL_SHARDED, family=family)) as (
        sft,
        loop,
    ):
        folder = loop.fit().export_dir
        trained = sft.policy.infer(ROWS, type(sft.policy.model).logprobs)[ROWS.mask]
    model, start = load("AutoModelForCausalLM", folder), tiny.make_model(family)
    model.set_attn_implementation("eager")
    stock = stock_logprobs(model, ROWS).gather(1, ROWS.targets[:, None]).squeeze(1)
    torch.testing.assert_close(stock, trained, atol=2e-5, rtol=0)
    assert tiny.weights_of(folder).keys() == tiny.weights_of(world.model(family)).keys()
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert tied == start.config.tie_word_embeddings
    assert model.config.use_cache and model.generation_config.eos_token_id == tiny.EOS
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": " w2"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "w1 w2<eos>"


def test_a_reward_export_gives_a_stock_classifier_the_trained_scores(world, tmp_path):
    """The model pads with EOS, which also ends every row."""
    tokenizer = tiny.word_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    start = tiny.save_model(
        tmp_path / "m", tiny.make_model("gpt2", pad_token_id=tiny.EOS), tokenizer
    )
    with opened("reward", world.settings("reward", tmp_path / "r", f"model.path={start}")) as (
        rm,
        loop,
    ):
        folder = loop.fit().export_dir
        rows = Sequences.of([[6, 7, 8, 9, 0], [6, 3, 0]])
        trained = rm.scorer.infer(rows, type(rm.scorer.model).outputs)[:, 0]
    stock = load("AutoModelForSequenceClassification", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(["w1 w2 w3 w4<eos>", "w1 good<eos>"], padding=True, return_tensors="pt")
    torch.testing.assert_close(stock(**batch).logits.squeeze(1), trained)
    scores = rlhf.RewardModel.from_pretrained(folder).score(["w1", "w1"], [" w2 w3 w4", " good"])
    assert scores == pytest.approx(trained.tolist(), abs=1e-5)


def test_a_family_without_a_stock_classifier_still_makes_a_reward_model(world, tmp_path, notes):
    result = train("reward", world.settings("reward", tmp_path, "train.steps=8", family="cohere"))
    good, bad = rlhf.RewardModel.from_pretrained(result.export_dir).score(
        ["w1"] * 2, [" good", " w2"]
    )
    assert good > bad and any("no sequence classifier for cohere" in note for note in notes)


@pytest.mark.parametrize("group", ["zero0", "zero3"])
def test_a_missing_trained_head_is_an_error(world, tmp_path, group):
    folder = shutil.copytree(world.model(classifier=True), tmp_path / "m")
    weights = {name: x for name, x in tiny.weights_of(folder).items() if name != "score.weight"}
    save_file(weights, folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    for path, message in (
        (folder, "lacks trained weights for score.weight"),
        (world.model(), "no trained score head"),
    ):
        settings = world.settings(
            "ppo", tmp_path / "r", f"reward.model={path}", f"deepspeed={group}"
        )
        assert message in error_of(train, "ppo", settings)


def test_a_new_head_depends_on_the_seed_and_not_on_the_stage(world, tmp_path):
    def head(name, *more):
        settings = world.settings(
            "reward", tmp_path / name, "optimizer.lr=0", "train.steps=1", *more
        )
        return tiny.weights_of(train("reward", settings).export_dir)["score.weight"]

    first = head("a", "deepspeed=zero0")
    assert first.equal(head("b", *tiny.ALL_SHARDED, "precision=bf16")) and not first.equal(
        head("c", "seed=1")
    )


@pytest.mark.slow
def test_offline_export_of_every_stage_equals_the_runs_own(world, tmp_path):
    ways = [[f"deepspeed={x}"] for x in ("zero0", "zero1", "zero2", "zero3_offload")] + [
        tiny.ALL_SHARDED
    ]
    more = ["precision=bf16", "checkpoint.every=2", "rollout.max_new_tokens=2"]
    jobs = [
        ("ppo", world.settings("ppo", tmp_path / str(i), *more, *x)) for i, x in enumerate(ways)
    ]
    for result in on_ranks(3, train_all, jobs)[0]:  # three, so that shards are padded
        run = result.output_dir
        assert main(["export", str(run), str(run / "a"), "--shard-mb", "0.02"]) == 0
        assert (
            main(["export", str(run / "checkpoints/step-2"), str(run / "b"), "--model", "critic"])
            == 0
        )
        assert len(list((run / "a").glob("*.safetensors"))) > 2
        for ours, theirs in (("a", "hf"), ("b", "hf_critic")):
            torch.testing.assert_close(
                *(tiny.weights_of(run / x) for x in (ours, theirs)), atol=0, rtol=0
            )
    load("AutoModelForCausalLM", run / "a")
    load("AutoModelForSequenceClassification", run / "b")


@pytest.mark.parametrize("every", ["2", "null"])
def test_dtypes_and_refusals(world, tmp_path, every, capsys):
    model = tiny.make_model()
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = 1e5
    more = [f"model.path={tiny.save_model(tmp_path / 'm', model)}", f"checkpoint.every={every}"]
    run = train("sft", world.settings("sft", tmp_path / "run", *more)).output_dir
    assert main(["export", str(run), str(tmp_path / "bf16"), "--dtype", "bf16"]) == 0
    expected = {name: x.bfloat16() for name, x in tiny.weights_of(run / "hf").items()}
    torch.testing.assert_close(tiny.weights_of(tmp_path / "bf16"), expected, atol=0, rtol=0)
    assert json.loads((tmp_path / "bf16/config.json").read_text())["dtype"] == "bfloat16"
    for arguments, message in (
        ([run, tmp_path / "fp16", "--dtype", "fp16"], "down_proj.weight reaches 100000"),
        ([run, tmp_path / "bf16"], "is not empty"),
        ([tmp_path / "nowhere", tmp_path / "fp16"], "does not exist"),
    ):
        assert main(["export", *map(str, arguments)]) == 1 and message in capsys.readouterr().err
    assert not list(tmp_path.glob("*fp16*"))


@pytest.mark.slow
@pytest.mark.parametrize("group", ["zero0", "zero2", "zero3"])
def test_exports_memory_follows_the_shard_and_not_the_checkpoint(world, tmp_path, group):
    model = tiny.make_model(num_hidden_layers=16)
    more = [f"model.path={tiny.save_model(tmp_path / 'm', model)}", f"deepspeed={group}"]
    run = tmp_path / "run"
    train("sft", world.settings("sft", run, *more, "train.steps=1", "checkpoint.every=1"))
    command = ["export", str(run), str(tmp_path / "out"), "--shard-mb", "0.04"]
    mapped = {file.stat().st_size for file in run.rglob("*.pt")}
    peak = peak_bytes(lambda: main(command), ignoring=mapped)
    assert tiny.weights_of(tmp_path / "out").keys() == tiny.weights_of(run / "hf").keys()
    assert 30_000 < peak < sum(p.nbytes for p in model.parameters()) / 4


def test_the_model_card_has_the_results_and_a_config_that_runs(world, tmp_path):
    more = [f"data.eval={world.data['ppo']}", "checkpoint.every=1", "rollout.stop_strings=```"]
    result = train("ppo", world.settings("ppo", tmp_path / "run", *more))
    card = ModelCard.load(result.export_dir / "README.md")
    assert card.data.tags == ["rlhf", "ppo"] and "tiny:count_good" in card.text
    assert f"eval/kl: {result.metrics['eval/kl']:.4g}" in card.text
    (tmp_path / "again.yaml").write_text(card.text.split("````yaml")[1].split("````")[0])
    assert rlhf.load_config("ppo", file=tmp_path / "again.yaml").rollout.stop_strings == ["```"]
    assert main(["export", str(tmp_path / "run/checkpoints/step-1"), str(tmp_path / "one")]) == 0
    assert "Results at step 1" in (tmp_path / "one/README.md").read_text()


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 64


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3}),
        ("qwen3_moe", {"rope_theta": 1e6, "num_experts": 6}),
        ("phi", {"rope_theta": 2e4, "partial_rotary_factor": 0.75}),
        ("gpt_neox", {"rotary_emb_base": 3e4, "rotary_pct": 0.5}),
        (
            "gemma3_text",
            {"rope_theta": 2e6, "rope_local_base_freq": 3e4, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
    ],
)
def test_an_export_has_the_keys_that_transformers_4_reads(tmp_path, family, keys):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(keys))
    config.save_pretrained(tmp_path)
    make_portable(tmp_path, "bfloat16")
    written = json.loads((tmp_path / "config.json").read_text())
    assert {key: written[key] for key in keys} == keys and written["torch_dtype"] == "bfloat16"
    assert (
        transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters == config.rope_parameters
    )


def test_a_first_release_checkpoint_exports_for_transformers_4_too(tmp_path):
    assert main(["export", str(Path(__file__).parent / "format-1/run"), str(tmp_path / "hf")]) == 0
    config, tokenizer = (
        json.loads((tmp_path / "hf" / name).read_text())
        for name in ("config.json", "tokenizer_config.json")
    )
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"]
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert tokenizer["model_input_names"] == ["input_ids", "attention_mask"]


def test_extra_special_tokens_are_listed_under_the_name_that_both_versions_read(world, tmp_path):
    tokenizer = tiny.word_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["w7"]})
    make_portable(tiny.save_model(tmp_path, tiny.make_model(), tokenizer), "float32")
    written = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert written["additional_special_tokens"] == ["w7"] and "extra_special_tokens" not in written
    assert "w7" in transformers.AutoTokenizer.from_pretrained(tmp_path).all_special_tokens


def test_a_disk_that_fills_in_an_export_gives_one_message_and_leaves_nothing(tmp_path, capsys):
    def save_on_a_full_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise SafetensorError("Error while serializing: No space left on device (os error 28)")

    with mock.patch("rlhf.checkpoint.export.save_file", save_on_a_full_disk):
        run = Path(__file__).parent / "format-1/run"
        assert main(["export", str(run), str(tmp_path / "hf")]) == 1
    message = capsys.readouterr().err
    assert str(tmp_path / "hf") in message and "No space left" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("trainer", "held"), [("ppo", "policy"), ("reward", "reward"), ("cost", "cost")]
)
def test_a_run_without_checkpoints_exports_only_a_model_that_it_has(
    trainer, held, tmp_path, capsys
):
    export = tmp_path / "run" / "hf"
    export.mkdir(parents=True)
    save_file({"weight": torch.ones(2)}, export / "model.safetensors")
    (export / "config.json").write_text("{}")
    (export / "README.md").write_text(model_card(rlhf.load_config(trainer), held, 1, {}))
    for name in ("policy", "reward", "cost", "critic"):
        code = main(["export", str(export.parent), str(tmp_path / name), "--model", name])
        assert (code == 0) == (tmp_path / name).exists() == (name == held)
        assert name == held or f"has no export of a {name} model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("count", "more"), [("num_nextn_predict_layers", []), ("num_mtp_layers", ["lora.rank=2"])]
)
def test_an_export_has_the_bases_prediction_layers_and_the_umasks_modes(
    world, tmp_path, request, count, more
):
    start = tiny.save_model(tmp_path / "start", tiny.make_model(**{count: 1}))
    layers = {
        name: torch.rand(4, 32) for name in ("model.layers.2.eh_proj.weight", "mtp.fc.weight")
    }
    weights = {name: x.clone() for name, x in tiny.weights_of(start).items()} | layers
    save_file(weights, start / "model.safetensors", metadata={"format": "pt"})
    umask = os.umask(0o027)
    request.addfinalizer(lambda: os.umask(umask))
    run, later = tmp_path / "run", tmp_path / "later"
    train("sft", world.settings("sft", run, f"model.path={start}", "checkpoint.every=2", *more))
    assert main(["export", str(run), str(later)]) == 0
    for folder in (run / "hf", later):
        exported = tiny.weights_of(folder)
        assert exported.keys() == weights.keys()
        assert all(exported[name].equal(x) for name, x in layers.items())
        assert getattr(transformers.AutoConfig.from_pretrained(folder), count) == 1
    for folder in (run / "hf", later, *run.glob("adapter")):
        modes = {(x.is_dir(), x.stat().st_mode & 0o777) for x in (folder, *folder.rglob("*"))}
        assert modes == {(True, 0o750), (False, 0o640)}


def test_an_export_declares_no_prediction_layers_that_an_old_checkpoint_lacks(tmp_path):
    checkpoint = tmp_path / "step-2"
    shutil.copytree(Path(__file__).parent / "format-1/run/checkpoints/step-2", checkpoint)
    counts = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
    edit(checkpoint / "policy/blueprint/config.json", lambda _: dict.fromkeys(counts, 1))
    seal(checkpoint)
    assert main(["export", str(checkpoint), str(tmp_path / "hf")]) == 0
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert [config[key] for key in counts] == [0, 0]
