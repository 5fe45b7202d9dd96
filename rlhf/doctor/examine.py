"""Gather the findings on a model, as plain data and as a table."""

from dataclasses import asdict
from typing import Any

import torch
import transformers

from rlhf.config.sections import DeepSpeedConfig
from rlhf.doctor import numerics
from rlhf.doctor.machine import check_machine
from rlhf.engine.memory import GPU_RESERVE, Footprint, free_bytes
from rlhf.models.policy import require_policy
from rlhf.models.source import Source
from rlhf.precision.dtypes import DTYPES

MICRO_BATCH_TOKENS = 2048
# Models that are trained, and frozen; all are taken to have this model's size.
_MODELS = {"ppo": (2, 2), "ppo_lag": (3, 3), "grpo": (1, 2)}
_GROUPS = {
    **{f"zero{stage}": DeepSpeedConfig(stage=stage) for stage in (0, 1, 2, 3)},
    "zero3_offload": DeepSpeedConfig(stage=3, offload_optimizer=True, offload_parameters=True),
}


def examine(source: Source, trainer: str, gpus: int | None, texts: list[str]) -> dict[str, Any]:
    require_policy(source)
    with torch.device("meta"):
        remote = source.trust_remote_code
        skeleton = transformers.AutoModelForCausalLM.from_config(
            source.config, trust_remote_code=remote
        )
    footprint = Footprint.of(source.config, sum(p.numel() for p in skeleton.parameters()))
    gpu = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = gpu if 5 * footprint.parameters < free_bytes(gpu) else torch.device("cpu")

    sequences = numerics.tokenize(source, texts)
    activations = numerics.largest_activations(source, sequences, device)
    errors = {x: numerics.logprob_errors(source, sequences, x, device) for x in ("bf16", "fp16")}
    precision, reason = numerics.recommend(errors, activations)
    gpus = gpus or max(torch.cuda.device_count(), 1)
    return {
        "model": source.path,
        "parameters": footprint.parameters,
        "logprob_error": {name: asdict(error) for name, error in errors.items()},
        "activations": asdict(activations) | {"fit_fp16": activations.fit_fp16},
        "recommended": {"precision": precision, "reason": reason},
        "memory": {
            "trainer": trainer,
            "gpus": gpus,
            "gib_per_gpu": _memory(footprint, DTYPES[precision], trainer, gpus),
        },
        "machine": {name: asdict(check) for name, check in check_machine(gpu).items()},
    }


def as_table(findings: dict[str, Any]) -> str:
    activations, memory = findings["activations"], findings["memory"]
    share = activations["largest"] / numerics.FP16_LIMIT
    lines = [
        f"{findings['model']}: {findings['parameters']:,} parameters",
        "",
        "Mean log-prob error against fp32, in nats",
        f"  {'':6}{'stock':>12}{'fp32 logits':>14}{'and residual':>15}",
        *(
            f"  {name:6}{x['stock']:12.3g}{x['fp32_logits']:14.3g}{x['fp32_residual']:15.3g}"
            for name, x in findings["logprob_error"].items()
        ),
        "",
        f"Largest activation: {activations['largest']:,.0f} in {activations['layer']}, "
        f"{share:.1%} of fp16's limit",
    ]
    if activations["first_above_fp16"]:
        lines.append(f"fp16 will overflow, first in {activations['first_above_fp16']}")
    lines += [
        "Recommended: precision={precision}, since {reason}".format(**findings["recommended"]),
        "",
        f"Estimated GiB a GPU for {memory['trainer']} on {memory['gpus']} (--trainer, --gpus), "
        f"with passes of {MICRO_BATCH_TOKENS:,} tokens",
        *(f"  {name:15}{gib:8.1f}" for name, gib in memory["gib_per_gpu"].items()),
        "",
        "This machine",
        *(
            f"  {name:11}{'ok' if check['ok'] else 'no':4}{check['detail']}"
            for name, check in findings["machine"].items()
        ),
    ]
    return "\n".join(lines)


def _memory(model: Footprint, dtype: torch.dtype, trainer: str, gpus: int) -> dict[str, float]:
    trained, frozen = _MODELS.get(trainer, (1, 0))
    passes = GPU_RESERVE + MICRO_BATCH_TOKENS * model.activations(dtype, checkpointing=False)
    totals = {
        name: passes
        + (trained + frozen) * model.weights(dtype, zero, gpus)
        + trained * (model.masters(dtype, zero, gpus) + model.training_state(zero, gpus))
        for name, zero in _GROUPS.items()
    }
    return {name: round(total / 2**30, 1) for name, total in totals.items()}
