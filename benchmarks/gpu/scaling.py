"""Long rows on one card, rows and a policy that are split over two ranks, and the optimizers."""

import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import inputs
from benchmarks.gpu.session import Session, Skipped, require
from rlhf.kernels.sizes import GPU_SIZES
from tests.support import tiny

_MOST_ROUNDINGS = 8  # in the difference of two updates, as in the precision matrix
_MOST_GAP = 16 * inputs.UNIT_ROUNDOFF["bf16"]
_SECONDS_FOR_256K = 1800
_TILES = 4  # in a row


def check_long_rows(session: Session) -> None:
    """Only a real card can show a race between the copies' stream and the model's."""
    model = inputs.save_model(session.folder / "model", session.scale.large)
    found = session.run(_with_and_without_offload, model, _TILES * session.scale.row)
    session.figures |= found
    _require_same_update(found["update_error"], "offloading")
    require(found["offloaded_gib"] < found["checkpointed_gib"], "offloading saved no memory")


def check_longest_row(session: Session) -> None:
    """One step of GRPO with NF4 and LoRA, as the plan arranges it."""
    shape, tokens = session.scale.longest
    if shape.layers > session.scale.large.layers and session.seconds < _SECONDS_FOR_256K:
        raise Skipped(f"it needs --time-limit {_SECONDS_FOR_256K}, and 200 GiB of CPU memory")
    heads = {"num_attention_heads": shape.width // 128, "head_dim": 128}
    heads["num_key_value_heads"] = max(shape.width // 512, 1)
    model = inputs.save_model(
        session.folder / "model", shape, "qwen3", **heads, max_position_embeddings=tokens
    )
    found = session.run(_qlora_step, model, tokens)
    session.figures |= found
    require(found["sampler_gap"] <= _MOST_GAP, "the sampler's log-probs are off")


def check_parallel(session: Session) -> None:
    """With two cards this runs over NCCL, and the decode steps' sums are inside CUDA graphs."""
    model = inputs.save_model(session.folder / "model", inputs.SMALL, num_key_value_heads=2)
    found = session.run(_split, model, ranks=2, cards=min(session.gpus, 2))
    session.figures |= found
    _require_same_update(found["update_error"], "sequence parallelism")
    require(found["sampler_gap"] <= _MOST_GAP, "the split policy's log-probs are off")


def check_optimizers(session: Session) -> None:
    session.figures |= session.run(_losses, inputs.save_model(session.folder / "m", inputs.SMALL))
    for kind, (first, *_, last) in session.figures.items():
        require(last < 0.9 * first, f"{kind} did not learn")


def _require_same_update(error: float, feature: str) -> None:
    limit = _MOST_ROUNDINGS * inputs.UNIT_ROUNDOFF["bf16"]
    require(error <= limit, f"{feature} changed the update by {error:.1%}")


def _sft_step(model: Path, name: str, rows: Any, *settings: str) -> Path:
    own = ["precision=bf16", "train.steps=1", *inputs.LINEAR_UPDATE, "optimizer.lr=0.01", *settings]
    return inputs.trainer("sft", model, model.with_name(name), rows, *own).fit().export_dir


def _with_and_without_offload(model: Path, tokens: int) -> dict[str, float]:
    GPU_SIZES.tile_tokens = tokens // _TILES
    GPU_SIZES.logit_chunk //= 64  # or the head would decide the peak
    rows = [{"prompt": inputs.text(tokens - 9, x), "response": inputs.text(8, x)} for x in range(2)]
    figures, exports = {}, []
    for name in ("checkpointed", "offloaded"):
        settings = [f"model.offload_activations={name == 'offloaded'}", "train.batch_size=2"]
        settings += ["model.gradient_checkpointing=true", "lora.rank=8"]
        torch.cuda.reset_peak_memory_stats()
        exports.append(_sft_step(model, name, rows, *settings))
        figures[f"{name}_gib"] = torch.cuda.max_memory_allocated() / 2**30
    return figures | {"update_error": inputs.update_error(exports[1], exports[0], model)}


def _qlora_step(model: Path, tokens: int) -> dict[str, float]:
    settings = ["lora.rank=16", "model.quantize=nf4", "lora.export=adapter", "grpo.samples=2"]
    settings += ["train.steps=1", "train.batch_size=1", "rollout.max_new_tokens=16"]
    out, rows = model.with_name("run"), [{"prompt": inputs.text(tokens - 16, 0)}]
    settings.append("checkpoint.every=1")
    inputs.trainer("grpo", model, out, rows, *settings, reward=tiny.sum_of_ids).fit()
    plan = json.loads((out / "checkpoints/step-1/state.json").read_text())["plan"]
    return {
        "planned_gib": plan["peak_gib"],
        "planned_host_gib": plan["host_gib"],
        "allocated_gib": torch.cuda.max_memory_allocated() / 2**30,
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        "sampler_gap": inputs.column(out, "precision/sampler_gap")[0],
    }


def _split(model: Path) -> dict[str, float]:
    rows = inputs.mixed_rows()
    whole, split = (
        _sft_step(model, f"sequence-{x}", rows, f"deepspeed.sequence_parallel={x}") for x in (1, 2)
    )
    settings = ["deepspeed=zero3", "rollout.tensor_parallel=2", "precision=bf16", "train.steps=2"]
    settings += ["rollout.max_new_tokens=4", "grpo.samples=2", "train.batch_size=2"]
    out = model.with_name("tensor")
    inputs.trainer("grpo", model, out, rows, *settings, reward=tiny.sum_of_ids).fit()
    return {
        "update_error": inputs.update_error(split, whole, model),
        "sampler_gap": max(inputs.column(out, "precision/sampler_gap")),
    }


def _losses(model: Path) -> dict[str, Any]:
    figures = {}
    rows = [{"prompt": inputs.text(3, x), "response": inputs.text(6, x)} for x in range(8)]
    for kind in ("adamw_8bit", "muon"):
        settings = [f"optimizer.kind={kind}", "optimizer.lr=3e-3", "train.steps=4"]
        inputs.trainer("sft", model, model.with_name(kind), rows, *settings).fit()
        figures[kind] = inputs.column(model.with_name(kind), "loss")
    return figures
