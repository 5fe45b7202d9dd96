"""Jobs whose memory goes to long rows, for the virtual device."""

from dataclasses import replace

import torch

from rlhf.kernels.sizes import GPU_SIZES
from rlhf.planning import plan as planning
from tests.support import tiny
from tests.support.plans import UNSAVED, ZERO3, run

OFFLOADED = ["model.offload_activations=true"]
CHECKPOINTED = ["model.gradient_checkpointing=true", "model.offload_activations=false"]
LORA = ["lora.rank=4"]
# By name: the trainer, the ranks and the settings.
FEATURES = {
    "checkpointing": ("sft", 1, [*CHECKPOINTED, *LORA]),
    "tiles and offload": ("sft", 1, [*OFFLOADED, *LORA]),
    "tiles and offload, in full": ("sft", 1, OFFLOADED),
    "checkpointing, GRPO in NF4": ("grpo", 1, [*CHECKPOINTED, *LORA, "model.quantize=nf4"]),
    "tiles and offload, GRPO in NF4": ("grpo", 1, [*OFFLOADED, *LORA, "model.quantize=nf4"]),
    "sequence": ("sft", 2, ["deepspeed.sequence_parallel=2", "deepspeed=zero2"]),
    "sequence, tiles, offload, ZeRO-3": (
        "sft",
        2,
        ["deepspeed.sequence_parallel=2", *OFFLOADED, *ZERO3],
    ),
    "sequence, tiles, offload, ZeRO-3, LoRA": (
        "sft",
        2,
        ["deepspeed.sequence_parallel=2", *OFFLOADED, *ZERO3, *LORA],
    ),
    "tensor": ("grpo", 2, ["rollout.tensor_parallel=2", *OFFLOADED, *LORA, *ZERO3]),
    "8-bit AdamW": ("sft", 2, ["optimizer.kind=adamw_8bit", *CHECKPOINTED, "deepspeed=zero2"]),
    "Muon": ("sft", 2, ["optimizer.kind=muon", *CHECKPOINTED, "deepspeed=zero2"]),
}


def save_model(folder, layers, width):
    """With the proportions of Qwen3-8B."""
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    shape |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": width // 8}
    model = tiny.make_model("llama", **shape, initializer_range=0.02, max_position_embeddings=2**16)
    return tiny.save_model(folder / f"model-{layers}-{width}", model.to(torch.bfloat16))


def job(model, feature, length):
    """Each rank has one row of `length` tokens, or a group of two responses to one."""
    trainer, ranks, more = FEATURES[feature]
    settings = [f"model.path={model}", "train.steps=2", f"train.batch_size={ranks}", UNSAVED]
    settings += ["numerics.fp32_attention=false", "train.micro_batch_tokens=1"]
    prompt, response = (1, length - 2) if trainer == "sft" else (length - 4, 0)
    if trainer == "grpo":
        settings += ["rollout.max_new_tokens=4", "grpo.samples=2", "rollout.batch_size=1"]
        settings.append("reward.fn=tests.support.tiny:sum_of_ids")
    rows = [
        {"prompt": f" w{x}" * prompt} | ({"response": " w9" * response} if response else {})
        for x in range(ranks)
    ]
    data = tiny.write_rows(model.parent / f"{trainer}-{ranks}-{length}.jsonl", rows)
    return trainer, [*settings, f"data.train={data}", *more]


def run_in_tiles(jobs, tile, output):
    """As with really long rows: each has several tiles, and no room is left to keep a KV cache."""
    choose = planning.choose
    planning.choose = lambda *args: replace(choose(*args), keep_graphs=False)
    GPU_SIZES.tile_tokens = GPU_SIZES.prefill_tokens = tile
    GPU_SIZES.logit_chunk = tile * len(tiny.WORDS)
    return [run(*x, output / str(index)) for index, x in enumerate(jobs)]
