"""SmolVLM learns a task that needs the image, and its GRPO step is timed beside TRL's.

    python -m benchmarks.images sft [--shuffled] [SETTING ...]
    python -m benchmarks.images grpo [--shuffled] [SETTING ...]
    python -m benchmarks.images speed

A picture has a shape on a background, in two of four colours. The question doesn't say that the
background's is wanted. With `--shuffled`, the training rows get each other's pictures.
The held-out pictures are scored greedily: as they are, and shuffled too.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import rlhf
from benchmarks.peers import trl_folder
from rlhf.cli import main as command
from rlhf.trainers.api import AnyTrainer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = {"green": (0, 150, 0), "red": (210, 0, 0), "yellow": (225, 225, 0), "blue": (0, 0, 210)}
QUESTION = "Name the colour."
EDGE, NEW_TOKENS = 256, 4
COMMON = ["data.image_args={do_image_splitting:false}", "precision=fp32"]
SETTINGS = {
    "sft": ["train.steps=16", "train.batch_size=8", "optimizer.lr=2e-5"],
    "grpo": ["train.steps=24", "train.batch_size=8", "optimizer.lr=1e-5", "grpo.samples=8"],
}
TIMED_STEPS, TIMED_PROMPTS, KL_COEF = 2, 1, 0.04


def is_right(completions: list[Any], colour: list[str], **_: Any) -> list[float]:
    texts = (x if isinstance(x, str) else x[-1]["content"] for x in completions)
    return [float(x.strip(" .").lower() == own) for x, own in zip(texts, colour, strict=True)]


def draw(folder: Path, name: str, count: int) -> list[dict[str, Any]]:
    chance, rows, names = random.Random(name), [], list(COLOURS)
    for number in range(count):
        colour = names[number % len(names)]
        other = chance.choice([x for x in names if x != colour])
        behind, fill = (
            tuple(x + chance.randint(0, 30) for x in COLOURS[y]) for y in (colour, other)
        )
        picture = Image.new("RGB", (EDGE, EDGE), behind)
        size, pen = chance.randint(90, 150), ImageDraw.Draw(picture)
        left, top = (chance.randint(10, EDGE - size - 10) for _ in range(2))
        chance.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), fill)
        picture.save(path := folder / f"{name}-{number}.png")
        row = {"prompt": QUESTION, "response": f"{colour.title()}.", "colour": colour}
        rows.append(row | {"image": str(path)})
    return rows


def shuffled(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each answer gets each background equally often, which few rows would not do by chance."""
    size = len(COLOURS)
    others = [rows[x - x % size + (x + x // size) % size] for x in range(len(rows))]
    return [row | {"image": other["image"]} for row, other in zip(rows, others, strict=True)]


def evaluate(trained: Path, held_out: Path) -> None:
    """It prints the first and the trained model's accuracy, for each of the two sources."""
    words = [MODEL, str(trained), "--data", str(held_out), "--reward", "benchmarks.images:is_right"]
    command(
        ["eval", *words, *COMMON, "rollout.temperature=0", f"rollout.max_new_tokens={NEW_TOKENS}"]
    )


def train(trainer: str, rows: list[dict[str, Any]], run: Path, *more: str) -> None:
    settings = [f"model.path={MODEL}", f"output_dir={run}", "checkpoint.every=null", *COMMON]
    if trainer == "grpo":
        settings += ["reward.fn=benchmarks.images:is_right", f"rollout.max_new_tokens={NEW_TOKENS}"]
    config = rlhf.load_config(trainer, [*settings, *SETTINGS[trainer], *more])
    AnyTrainer(config, train_data=rows).fit()


def learn(trainer: str, folder: Path, shuffles: bool, settings: list[str]) -> None:
    rows, held_out = draw(folder, "train", 32), draw(folder, "held-out", 48)
    both = [x | {"data_source": "held out"} for x in held_out]
    both += [x | {"data_source": "shuffled"} for x in shuffled(held_out)]
    (file := folder / "held-out.jsonl").write_text("".join(json.dumps(x) + "\n" for x in both))
    start = time.monotonic()
    train(trainer, shuffled(rows) if shuffles else rows, folder / "run", *settings)
    print(f"Training took {time.monotonic() - start:.0f} s.")
    evaluate(folder / "run" / "hf", file)


def time_ours(folder: Path) -> float:
    """No picture comes twice, so each step runs the encoder."""
    more = [f"train.steps={TIMED_STEPS}", f"train.batch_size={TIMED_PROMPTS}", f"kl.coef={KL_COEF}"]
    train("grpo", draw(folder, "timed", TIMED_STEPS * TIMED_PROMPTS), folder / "run", *more)
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    return statistics.median(json.loads(line)["time/step"] for line in lines[1:])


def time_trl(folder: Path, rows_a_pass: int) -> float:
    """With the encoder frozen, as ours is."""
    import datasets
    import torch
    import transformers
    import trl

    from benchmarks.speed.peer import Stopwatch

    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(
        MODEL, padding_side="left", do_image_splitting=False
    )
    rows = [
        {"prompt": [{"role": "user", "content": QUESTION}], "colour": x["colour"]}
        | {"image": Image.open(x["image"])}
        for x in draw(folder, "timed", TIMED_STEPS * TIMED_PROMPTS)
    ]
    config = trl.GRPOConfig(
        str(folder / "trl"),
        max_steps=TIMED_STEPS,
        beta=KL_COEF,
        num_generations=8,
        max_completion_length=NEW_TOKENS,
        per_device_train_batch_size=rows_a_pass,
        gradient_accumulation_steps=8 * TIMED_PROMPTS // rows_a_pass,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    data, watch = datasets.Dataset.from_list(rows), Stopwatch()
    trl.GRPOTrainer(
        model, is_right, config, data, processing_class=processor, callbacks=[watch]
    ).train()
    return statistics.median(b - a for a, b in itertools.pairwise(watch.moments[1:]))


def speed(folder: Path) -> None:
    path = os.pathsep.join([str(trl_folder("1.21.0", folder)), str(Path.cwd())])
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_DISABLE_TELEMETRY": "1"}
    peers = []
    for rows in (8, 4):
        run = [sys.executable, "-m", "benchmarks.images", "trl", str(rows)]
        done = subprocess.run(run, env=environment, stdout=subprocess.PIPE, text=True, check=True)
        peers.append(float(done.stdout.splitlines()[-1]))
        print(f"TRL, {rows} rows a pass: {peers[-1]:.1f} s")
    ours = time_ours(folder)
    print(f"rlhf: {ours:.1f} s, {min(peers) / ours:.1f} x TRL")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["sft", "grpo", "speed", "trl"])
    parser.add_argument("--shuffled", action="store_true")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.job == "speed":
            speed(Path(scratch))
        elif options.job == "trl":
            print(time_trl(Path(scratch), int(options.settings[0])))
        else:
            learn(options.job, Path(scratch), options.shuffled, options.settings)


if __name__ == "__main__":
    main()
