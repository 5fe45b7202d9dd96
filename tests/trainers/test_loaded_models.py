"""`model=` and `tokenizer=`: objects that a program has loaded already."""

import copy
import inspect
import os

import pytest
import torch
import transformers

import rlhf
from rlhf.cli import main
from rlhf.libraries import import_peft
from rlhf.trainers.api import AnyTrainer
from tests.support import tiny
from tests.support.ranks import error_of, on_ranks, train


def config_of(world, trainer, folder, *more):
    return rlhf.load_config(trainer, world.settings(trainer, folder, "model.path=null", *more))


def assert_same_weights(one, other):
    assert tiny.weights_of(one)
    torch.testing.assert_close(tiny.weights_of(one), tiny.weights_of(other), atol=0, rtol=0)


def test_every_trainer_hands_them_to_the_run(world, tmp_path, monkeypatch):
    def start_from(_, *objects):
        raise rlhf.RLHFError(str(objects == (model, tokenizer)))

    monkeypatch.setattr("rlhf.run.Run.start_from", start_from)
    model, tokenizer = tiny.make_model(), tiny.word_tokenizer()
    classes = [x for name in rlhf.__all__ if inspect.isclass(x := getattr(rlhf, name))]
    classes = [x for x in classes if issubclass(x, AnyTrainer)]
    assert len(classes) == len(tiny.TRAINERS)
    for kind in classes:
        config = config_of(world, kind._name, tmp_path / kind._name)
        assert error_of(kind(config, model=model, tokenizer=tokenizer).fit) == "True"


def test_an_object_trains_as_its_folder_does_and_stays_as_it_is(world, tmp_path):
    more = ["reward.fn=tests.support.tiny:sum_of_ids"]
    by_path = train("ppo", world.settings("ppo", tmp_path / "path", *more))
    model = transformers.AutoModelForCausalLM.from_pretrained(world.model()).train()
    model.generation_config.temperature = 0.5  # save_pretrained refuses this without do_sample
    before = copy.deepcopy(model)
    result = rlhf.PPOTrainer(config_of(world, "ppo", tmp_path / "object", *more), model=model).fit()
    assert_same_weights(result.export_dir, by_path.export_dir)
    assert transformers.GenerationConfig.from_pretrained(result.export_dir).temperature == 0.5
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert model.training and model.config.to_dict() == before.config.to_dict()


def test_changes_in_memory_reach_a_resume_and_every_export(world, tmp_path):
    def changed():
        model = transformers.AutoModelForCausalLM.from_pretrained(world.model())
        model.model.norm.weight.data += 1
        return model

    def fit(model, *more):
        more = ("lora.rank=2", "checkpoint.every=1", "resume=auto", *more)
        config = config_of(world, "sft", run, *more)
        return rlhf.SFTTrainer(config, model=model, tokenizer=tiny.word_tokenizer()).fit()

    run = tmp_path / "run"
    fit(changed(), "train.steps=1")
    other = changed()
    other.model.layers[1].mlp.up_proj.weight.data[7, 7] += 1e-3
    assert "model= is not what that run was started with" in error_of(fit, other)
    fit(changed())
    (start,) = (run / "start").iterdir()
    assert tiny.weights_of(run / "hf")["model.norm.weight"].equal(changed().model.norm.weight)

    # None of these needs the program or its object.
    again = ["train", "sft", "--config", str(run / "config.yaml"), f"output_dir={tmp_path / 'cli'}"]
    assert main([*again, f"resume={run / 'checkpoints/step-1'}"]) == 0
    assert_same_weights(tmp_path / "cli/hf", run / "hf")
    assert main(["export", str(run), str(tmp_path / "exported")]) == 0
    assert_same_weights(tmp_path / "exported", run / "hf")
    adapted = import_peft().AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    assert adapted.name_or_path == str(start)
    assert adapted.get_base_model().model.norm.weight.equal(changed().model.norm.weight)


def test_a_tokenizer_alone_is_used_and_exported(world, tmp_path):
    tokenizer = tiny.word_tokenizer()
    tokenizer.add_tokens(["new"])
    config = rlhf.load_config("sft", world.settings("sft", tmp_path, "data.train=null"))
    rows = [{"prompt": "w1", "response": " new"}]
    export = rlhf.SFTTrainer(config, tokenizer=tokenizer, train_data=rows).fit().export_dir
    assert "new" in transformers.AutoTokenizer.from_pretrained(export).get_vocab()
    assert transformers.AutoConfig.from_pretrained(export).vocab_size == len(tiny.WORDS) + 1


def _fit_own_model(config):
    model = tiny.make_model(seed=int(os.environ["RANK"]))
    rlhf.SFTTrainer(config, model=model, tokenizer=tiny.word_tokenizer()).fit()


@pytest.mark.slow
def test_the_main_ranks_object_is_sharded_over_all(world, tmp_path):
    more = [*tiny.ALL_SHARDED, "optimizer.lr=0", "train.steps=1"]
    on_ranks(2, _fit_own_model, config_of(world, "sft", tmp_path, *more))
    assert_same_weights(tmp_path / "hf", world.model())


def test_what_a_copy_would_lose_is_refused(world, tmp_path):
    def refusal(model, *more, **others):
        config = config_of(world, "sft", tmp_path / "run", *more)
        return error_of(lambda: rlhf.SFTTrainer(config, model=model, **others).fit())

    class Own(transformers.LlamaForCausalLM):
        pass

    peft, model = import_peft(), tiny.make_model()
    patched, frozen = tiny.make_model(), tiny.make_model()
    patched.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    frozen.model.norm.requires_grad_(False)
    assert "differs at model.layers.1.mlp.act_fn" in refusal(patched)
    assert "some frozen weights" in refusal(frozen)
    assert "is a Own" in refusal(Own(model.config))
    assert "peft's adapters" in refusal(peft.get_peft_model(tiny.make_model(), peft.LoraConfig()))
    assert "not in memory" in refusal(tiny.make_model().to("meta"))
    assert "goes into model.path" in refusal("gpt2")
    assert "takes a transformers tokenizer" in refusal(model, tokenizer="gpt2")
    assert "Pass tokenizer= too" in refusal(model)
    assert "model.revision has no effect" in refusal(model, "model.revision=v1")
    assert "model.path is set, and is also" in refusal(model, "model.path=other")
    tokenizer = tiny.word_tokenizer()
    assert "model.tokenizer is set" in refusal(model, "model.tokenizer=x", tokenizer=tokenizer)
    config = rlhf.load_config("sft", ["train.batch_size=16"])
    config.seed = 1
    rlhf.SFTTrainer(config, model=model, train_data=[])
    assert config == rlhf.load_config("sft", ["model.path=null", "train.batch_size=16", "seed=1"])
    # A start that fails leaves no copy behind.
    assert "absent" in refusal(model, f"data.train={tmp_path}/absent.jsonl", tokenizer=tokenizer)
    assert not (tmp_path / "run").exists()
