"""Images in trainers, commands, environments and rewards."""

import json
import string
from unittest import mock

import pytest
import torch
import transformers
from PIL import Image

import rlhf
from rlhf.chat.calls.syntax import Call
from rlhf.chat.messages import to_messages
from rlhf.cli import main
from rlhf.environments.interface import EnvironmentFailed
from rlhf.environments.tools import Tool
from rlhf.images.processor import ImageProcessor
from rlhf.images.table import images_in
from rlhf.rewards.server import Server
from tests.support import agents, endpoint, tiny, vision
from tests.support.kills import assert_same_run, logged_steps, wait_for
from tests.support.parallel import train_in_small_tiles
from tests.support.ranks import Job, on_ranks, opened, train, train_all

SLIDES = ("env.factory=tests.support.vision:Slides", "rollout.max_new_tokens=90")
SLIDES += (f"rollout.stop_strings=[{','.join(string.ascii_letters)}]",)  # which end a turn soon


def test_sft_has_the_stock_loss_and_its_export_loads_with_its_processor(gallery, tmp_path):
    """A step later, stock transformers gives the next step's loss from the export."""
    more = ["data.image_args={do_image_splitting:false}", "optimizer.schedule=constant"]
    more += ["model.train_vision=true", "train.batch_size=8"]
    for steps in (1, 2):
        train(*gallery.settings("sft", tmp_path / str(steps), *more, f"train.steps={steps}"))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "1" / "hf")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "1" / "hf")
    assert not processor.image_processor.do_image_splitting
    losses = []
    for row in tiny.read_rows(gallery.data["sft"]):
        images = [Image.open(gallery.folder / row["image"])] if "image" in row else None
        parts = [{"type": "image"}] * bool(images) + [{"type": "text", "text": row["prompt"]}]
        messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "ab"}]
        inputs = processor(
            text=processor.apply_chat_template(messages), images=images, return_tensors="pt"
        )
        logits = model(**inputs).logits[0, -4:-1]
        losses.append(torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, -3:]))
    assert tiny.metrics_of(tmp_path / "2")[-1]["loss"] == pytest.approx(
        sum(losses).item() / 8, abs=1e-5
    )
    before, after = map(tiny.weights_of, (gallery.model("idefics3"), tmp_path / "1" / "hf"))
    assert all(not before[x].equal(after[x]) for x in before if "patch_embedding" in x)


@pytest.fixture(scope="module")
def reward_model(gallery, tmp_path_factory):
    run = tmp_path_factory.mktemp("reward") / "run"
    train(*gallery.settings("reward", run, f"data.eval={gallery.data['reward']}", family="gemma3"))
    return run / "hf"


def test_a_reward_model_scores_an_image_as_the_stock_classifier_does(reward_model, gallery):
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(reward_model)
    processor = transformers.AutoProcessor.from_pretrained(reward_model)
    prompts = [
        [
            {
                "role": "user",
                "content": [{"type": "image", "image": x}, {"type": "text", "text": "?"}],
            }
        ]
        for x in (vision.noise(0), vision.noise(1))
    ]
    found = rlhf.RewardModel.from_pretrained(reward_model).score(prompts, ["ab", "ab"])
    for prompt, score in zip(prompts, found, strict=True):
        text = processor.apply_chat_template([*prompt, {"role": "assistant", "content": "ab"}])
        inputs = processor(
            text=text, images=[prompt[0]["content"][0]["image"]], return_tensors="pt"
        )
        assert score == pytest.approx(stock(**inputs).logits.item(), abs=1e-5)
    assert abs(found[0] - found[1]) > 1e-3


def test_a_frozen_encoder_runs_once_an_image_for_all_of_ppos_models(
    reward_model, gallery, tmp_path
):
    """The reward model is of another family, so it encodes each image itself."""
    job = gallery.settings(
        "ppo",
        tmp_path,
        f"reward.model={reward_model}",
        "ppo.epochs=2",
        f"critic.init={gallery.model('llava')}",
        family="llava",
    )
    with mock.patch.object(
        ImageProcessor, "tensors", autospec=True, side_effect=ImageProcessor.tensors
    ) as read:
        train(*job)
    images = [call.args[1] for call in read.call_args_list]
    assert len(images) == len({x.key for x in images}) == 4
    assert (tmp_path / "report.html").read_text().count('<img src="data:image/png') == 2


def test_the_commands_read_images_and_what_generate_writes_is_data(
    reward_model, gallery, world, tmp_path, capsys
):
    def run(*words):
        code = main([*map(str, words), "precision=fp32"])
        assert code == 0, capsys.readouterr().err

    model, made = gallery.model("qwen3_5"), tmp_path / "made.jsonl"
    common = ["--data", gallery.data["ppo"], "--reward", reward_model, "rollout.max_new_tokens=3"]
    run("generate", model, "--out", made, *common)
    run("score", reward_model, "--data", made, "--out", tmp_path / "scored.jsonl")
    rows, scored = tiny.read_rows(made), tiny.read_rows(tmp_path / "scored.jsonl")
    assert rows[0]["prompt"][0]["content"][0] == {
        "type": "image",
        "image": str(gallery.folder / "0.png"),
    }
    assert [x["reward"] for x in scored] == pytest.approx([x["reward"] for x in rows], abs=1e-5)
    run("eval", model, "--out", tmp_path / "answers.jsonl", *common)
    assert tiny.read_rows(tmp_path / "answers.jsonl")[0]["prompt"] == rows[0]["prompt"]
    capsys.readouterr()
    run("eval", reward_model, "--data", gallery.data["reward"], "--json")
    trained = tiny.metrics_of(reward_model.parent)[-1]["eval/accuracy"]
    assert json.loads(capsys.readouterr().out)["models"][0]["accuracy"]["value"] == trained
    assert main(["score", str(world.model(classifier=True)), "--data", str(made)]) == 1
    assert "A reward model is given an image" in capsys.readouterr().err


def test_rewards_get_images_in_their_own_form(gallery, tmp_path):
    seen, sent = [], []

    def reward(prompts, image, images, **_):
        seen.extend(zip(prompts, image, images, strict=True))
        return [0.0] * len(prompts)

    async def post(_, request):
        sent.append(json.dumps(request))
        reply = {"message": {"content": "Score: 5"}, "finish_reason": "stop"}
        return {"rewards": [0] * len(request.get("prompts", ())), "choices": [reply]}, b""

    config = rlhf.load_config(
        *gallery.settings("grpo", tmp_path, "train.steps=1", "reward.fn=null")
    )
    rlhf.GRPOTrainer(config, reward=reward).fit()
    (prompt, image, images), expected = seen[0], vision.noise(0, 16).tobytes()
    assert prompt == "<image>What?" and image.tobytes() == images[0].tobytes() == expected
    assert seen[-1] == ("And 0?", None, [])
    with mock.patch.object(Server, "post", post):
        train(
            *gallery.settings(
                "grpo", tmp_path / "url", "train.steps=1", "reward.url=http://127.0.0.1:9"
            )
        )
        judge = rlhf.rewards.LLMJudge("Is it good?", "m", url="http://127.0.0.1:9/v1")
        judge([[{"role": "user", "content": [{"type": "image", "image": image}]}]], ["a"])
    assert "data:image/png;base64," in sent[0] and "data:image/png;base64," in sent[-1]
    assert not any("\\ufdd0" in request for request in sent)


def look(a: int, b: int):
    """Look."""
    return [{"type": "image", "image": vision.noise(a % 9)}, {"type": "text", "text": "Here."}]


def test_a_result_that_only_tells_of_an_image_stays_text():
    def answer(result):
        call = Call("look", {"a": 1, "b": 2})
        return Tool(look).run(lambda a, b: result, call, lambda _, bound: bound())["content"]

    for result in [
        {"image": "ubuntu:22.04"},
        [{"type": "image", "id": 3}],
        [{"type": "image", "url": "http://127.0.0.1:9/a.png"}],
    ]:
        assert answer(result) == str(result)
        (in_data,) = to_messages({"role": "tool", "content": result}, "messages")
        assert json.loads(in_data["content"]) == result
    with pytest.raises(EnvironmentFailed, match="a list of texts and images"):
        answer({"screenshot": vision.noise(0)})


def test_a_tool_and_an_agent_can_show_the_policy_an_image(tmp_path):
    def forward(base_url, api_key, prompt):
        def ask(messages):
            return endpoint.send(base_url, api_key, {"model": "policy", "messages": messages})

        path = {"type": "image_url", "image_url": {"url": str(tmp_path / "a.png")}}
        assert ask([{"role": "user", "content": [path]}])[0] == 400
        return float(ask(prompt)[0] == 200)

    call = agents.CALLS["sum"].replace("add", "look")
    folder, tokenizer = vision.save_vlm(tmp_path / "model", "llava"), vision.vlm_tokenizer("llava")
    tokenizer.add_tokens([call])
    model = vision.make_vlm("llava")
    model.get_input_embeddings().weight.data[:, 0] = 20
    model.lm_head.weight.data[[tokenizer.convert_tokens_to_ids(call), tiny.EOS], 0] = 5
    tiny.save_model(folder, model, tokenizer)
    vision.noise(7).save(tmp_path / "a.png")
    rows = [{"prompt": "What?", "image": str(tmp_path / "a.png")}]
    for name, arguments, more in [
        ("tool", {"tools": [look], "reward": vision.by_image}, ["data.template=tools"]),
        ("agent", {"agent": forward}, []),
    ]:
        settings = agents.settings("grpo", folder, tmp_path / name, "train.batch_size=1", *more)
        settings += [
            "grpo.samples=12",
            "numerics.exact=true",
            "data.max_length=900",
            "rollout.max_new_tokens=90",
        ]
        with opened(
            "grpo",
            [*settings, f"data.train={tiny.write_rows(tmp_path / 'd.jsonl', rows)}"],
            **arguments,
        ) as (trainer, _):
            rollout = trainer.actor.rollout(trainer.actor.data.train.prompts([0]), 1, 0)
            assert trainer.step([0], 1).metrics["precision/sampler_gap_max"] == 0
            shown = {x.file.open().tobytes() for x in images_in(rollout.sequences.ids)}
        assert shown == {vision.noise(x).tobytes() for x in ([7, 1] if name == "tool" else [7])}


@pytest.mark.slow
def test_two_sharded_ranks_give_the_one_rank_result_though_one_has_no_image(gallery, tmp_path):
    cases = [
        ("sft", "qwen3_vl", "model.train_vision=true"),
        ("reward", "idefics3"),
        ("dpo", "gemma3", "model.train_vision=true"),
        ("kto", "llava", "lora.rank=2"),
        ("ppo", "smolvlm", "model.train_vision=true", "model.gradient_checkpointing=true"),
        ("grpo", "qwen3_5", *SLIDES, "numerics.exact=true", "kl.coef=0.1"),
    ]

    def jobs(ranks, *sharding):
        return [
            gallery.settings(name, tmp_path / f"{name}{ranks}", *more, *sharding, family=family)
            for name, family, *more in cases
        ]

    on_ranks(2, train_all, jobs(2, *tiny.ALL_SHARDED))
    train_all(jobs(1))
    assert tiny.metrics_of(tmp_path / "grpo2")[-1]["env/turns"] > 1.5
    for name, *_ in cases:
        found, expected = (tiny.weights_of(tmp_path / f"{name}{x}" / "hf") for x in (2, 1))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0, msg=name)


@pytest.mark.slow
def test_split_rows_tiles_chunks_and_a_split_policy_give_the_one_rank_result(gallery, tmp_path):
    """An image's tokens lie on both ranks, and only one rank's environment has read an image."""
    cases = {"gemma3": ["model.train_vision=true"], "qwen3_vl": [*SLIDES, "numerics.exact=false"]}
    split = ["deepspeed.sequence_parallel=2", "rollout.tensor_parallel=2"]

    def jobs(name, *more):
        return [
            gallery.settings("grpo", tmp_path / name / x, *own, "train.steps=1", *more, family=x)
            for x, own in cases.items()
        ]

    on_ranks(2, train_in_small_tiles, jobs("two", *split, "model.offload_activations=true"))
    train_all(jobs("one"))
    for family in cases:
        found, expected = (tiny.weights_of(tmp_path / x / family / "hf") for x in ("two", "one"))
        assert tiny.metrics_of(tmp_path / "two" / family)[0]["grad_norm"] > 0.01
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0, msg=family)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit_with_an_environments_images(gallery, tmp_path):
    def job(*more):
        own = [*SLIDES, "numerics.exact=true", "rollout.ahead=1", "checkpoint.every=1"]
        return gallery.settings("grpo", run, *own, "train.steps=4", *more, family="qwen3_5")

    run = tmp_path / "run"  # the logs name its images
    Job(1, train, *job()).results()
    run.rename(tmp_path / "whole")
    killed = Job(1, train, *job())
    wait_for(lambda: logged_steps(run) >= 2, killed)
    killed.kill()
    assert list(run.glob("checkpoints/step-*")) and not (run / "hf").exists()
    Job(1, train, *job("resume=auto")).results()
    assert_same_run(run, tmp_path / "whole")
    assert tiny.metrics_of(run)[-1]["env/turns"] > 1.5
