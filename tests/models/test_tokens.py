"""Tokens that are new to a model, or that it never learnt."""

import peft
import pytest
import sentencepiece
import torch
import transformers

from rlhf.batch import Sequences
from rlhf.config.sections import LoRAConfig
from rlhf.models.install.options import BodyOptions
from rlhf.models.loading.source import find_model
from rlhf.models.loading.vocabulary import untrained_tokens
from rlhf.models.policy import Policy
from rlhf.models.tuning.parts import Tuning
from tests.cuda.observing import on_tuned_path
from tests.support import tiny
from tests.support.ranks import on_ranks, train, train_all

NEW = len(tiny.WORDS)
IDS = torch.tensor([[6, NEW, 7, NEW + 1, 0]])


def with_new_tokens(folder, model):
    tokenizer = tiny.word_tokenizer()
    tokenizer.add_tokens(["<new>", "<other>"], special_tokens=True)
    return tiny.save_model(folder, model, tokenizer)


@pytest.mark.parametrize("family", ["gptj", "gemma2"])  # untied with a bias; tied and scaled
def test_token_rows_get_the_gradient_that_full_training_gives_them(tmp_path, family):
    source = find_model(
        "model.path", str(tiny.save_model(tmp_path, tiny.make_model(family))), False
    )
    source = source.with_vocab_size(NEW + 2)
    options = BodyOptions(torch.device("cpu"), tuning=Tuning(1, LoRAConfig(), 0))
    policy = Policy.load(source, options, torch.float32)
    with torch.no_grad():
        policy.calibrate()
    rows = Sequences.of(IDS.tolist(), [[False, True, True, True, True]])
    (-policy.likelihoods(rows).mean()).backward()

    stock = source.load(transformers.AutoModelForCausalLM, torch.float32)
    stock.set_attn_implementation("eager")
    stock(IDS, labels=IDS).loss.backward()
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        ours, theirs = (getattr(x, layer)() for x in (policy.module, stock))
        torch.testing.assert_close(ours.token_rows[0], theirs.weight[:NEW].mean(0))
        torch.testing.assert_close(ours.token_rows.grad, theirs.weight.grad[NEW:])


def test_a_token_is_untrained_if_a_row_of_it_is_empty_or_has_a_twin():
    model = tiny.make_model("qwen2", pad_token_id=1)
    with torch.no_grad():
        model.lm_head.weight[5] = model.lm_head.weight[60] * 1.001
        model.model.embed_tokens.weight[7] *= 1e-9
    assert untrained_tokens(model, range(10)) == [5, 7]


@pytest.mark.slow
def test_lora_learns_a_terminator_whose_row_equals_unused_ones(world, tmp_path, notes):
    model = tiny.make_model("qwen2")
    with torch.no_grad():
        model.lm_head.weight[40:] = model.lm_head.weight[tiny.EOS].clone()
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "w1", "response": " w2"}])
    more = [f"model.path={tiny.save_model(tmp_path / 'start', model)}", f"data.train={data}"]
    more += [f"model.tokenizer={world.model()}", "lora.rank=4", "optimizer.lr=3e-2"]
    train("sft", world.settings("sft", tmp_path / "run", *more, "train.steps=15"))
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf")
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "run/adapter")
    ids = torch.tensor([tiny.ids_of("w1 w2")])
    assert merged(ids).logits[0, -1].softmax(0)[tiny.EOS] > 0.5  # at most 1/25 with its twins
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
    assert any("has never learnt <eos>" in note for note in notes)


@pytest.mark.slow
def test_new_tokens_are_learnt_alike_on_two_zero3_ranks(world, tmp_path):
    """With experts, and in a second stage that starts from the first one's adapter."""
    model = tiny.make_model("mixtral", tie_word_embeddings=True, output_router_logits=True)
    start = with_new_tokens(tmp_path / "start", model)
    rows = [{"prompt": f"w{i} <new>", "response": f" <other> w{i}"} for i in range(6)]
    common = [f"model.path={start}", f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"]
    common += ["optimizer.eps=1e-3", "optimizer.lr=1e-2"]
    second = [f"model.path={tmp_path / 'one/lora/adapter'}", "lora.rank=1", "kl.coef=0.1"]
    second += ["reward.fn=tests.support.tiny:sum_of_ids"]
    ways = {"full": ("sft", []), "lora": ("sft", ["lora.rank=2"]), "second": ("grpo", second)}

    def jobs(place, *more):
        return [
            (trainer, world.settings(trainer, tmp_path / place / way, *common, *own, *more))
            for way, (trainer, own) in ways.items()
        ]

    train_all(jobs("one", "deepspeed=zero0"))
    on_ranks(2, train_all, jobs("two", *tiny.ALL_SHARDED))
    for way in ways:
        one, two = (tiny.weights_of(tmp_path / x / way / "hf") for x in ("one", "two"))
        torch.testing.assert_close(two, one, atol=1e-5, rtol=0)
        first, other = one["model.embed_tokens.weight"][NEW:]
        assert (first - other).abs().max() > 1e-3  # they started equal
    kl = [line["kl"] for line in tiny.metrics_of(tmp_path / "two/second")]
    assert kl[0] == 0 != kl[1]
    for way in ("lora", "second"):
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "two" / way / "adapter")
        merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "two" / way / "hf")
        torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits, atol=1e-5, rtol=0)


def test_a_pad_token_beyond_the_embeddings_is_not_exported_as_the_pad(world, tmp_path):
    tokenizer = tiny.word_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<filler>"})
    start = tiny.save_model(tmp_path / "start", tiny.make_model(), tokenizer)
    export = train(
        "reward", world.settings("reward", tmp_path / "r", f"model.path={start}")
    ).export_dir
    model = transformers.AutoModelForSequenceClassification.from_pretrained(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    batch = tokenizer(["w1 w2 w3 <eos>", "w1 <eos>"], padding=True, return_tensors="pt")
    alone = model(torch.tensor([tiny.ids_of("w1 <eos>")])).logits
    torch.testing.assert_close(model(**batch).logits[1:], alone)
    assert model.config.vocab_size == NEW


def test_a_llama_folder_with_only_a_sentencepiece_model_loads(tmp_path):
    tiny.make_model().save_pretrained(tmp_path)
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat on the mat", "a dog ran to the log"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=40,
            minloglevel=2,
        )
    tokenizer = find_model("model.path", str(tmp_path), False).tokenizer()
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    text = "the dog sat on a cat"
    assert tokenizer.encode(text, add_special_tokens=False) == own.encode(text)


@pytest.mark.slow
@pytest.mark.parametrize("zero", ["zero2", "zero3"])
def test_token_rows_and_experts_train_in_bf16_on_a_virtual_gpu(world, tmp_path, zero):
    model = tiny.make_model("mixtral", output_router_logits=True)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "w1 <new>"}, {"prompt": "<other>"}])
    more = [f"model.path={with_new_tokens(tmp_path / 'start', model)}", f"data.train={rows}"]
    more += ["lora.rank=2", "precision=bf16", f"deepspeed={zero}", "kl.coef=0.1"]
    more += ["reward.fn=tests.support.tiny:sum_of_ids", "model.gradient_checkpointing=true"]
    settings = world.settings("grpo", tmp_path / "run", *more)
    on_tuned_path(1, train, "grpo", settings, samples=True)
    first, second = tiny.metrics_of(tmp_path / "run")
    assert first["kl"] == 0 != second["kl"] and second["router_loss"] > 1
    adapter = tiny.weights_of(tmp_path / "run/adapter")
    assert all(x.any() for x in adapter.values())
    assert sum("trainable_tokens" in name for name in adapter) == 2
