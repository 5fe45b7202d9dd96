"""Gather the findings on a model, as plain data and as a table."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from rlhf.config.schema import Config
from rlhf.doctor import numerics
from rlhf.doctor.machine import check_machine
from rlhf.doctor.memory import COMPARED_TOKENS, examine_memory, planned_hardware
from rlhf.engine.memory import free_bytes
from rlhf.errors import RLHFError
from rlhf.models.classes import build_skeleton
from rlhf.models.loading.source import Source
from rlhf.models.policy import require_policy
from rlhf.tracking.terminal import format_table

_NO_WEIGHTS = "The folder has no weights, so the checks of precision and tokenizer are left out."
_ERROR_COLUMNS = {
    "stock": "stock",
    "fp32_logits": "fp32 logits",
    "fp32_residual": "and residual",
    "fp32_attention": "and attention",
    "default": "by default",
}


def examine(
    source: Source, config: Config, gpus: int | None, gib: float | None, texts: list[str] | None
) -> dict[str, Any]:
    """All findings, as `rlhf doctor --json` prints them.

    For `gpus` and `gib`, see `planned_hardware`. Without `texts`, precision is measured on a few
    built-in sentences.
    """
    require_policy(source)
    skeleton = build_skeleton(source.language_model_class, source.config, source.trust_remote_code)
    parameters = sum(p.numel() for p in skeleton.parameters())
    hardware = planned_hardware(gpus, gib)  # while the GPU is still empty
    gpu = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if _has_weights(source):
        device = gpu if 5 * parameters < free_bytes(gpu) else torch.device("cpu")
        precision = _examine_precision(source, config, texts, device)
    elif texts is not None:
        raise RLHFError(f"--texts needs the model's weights, and {source.path} has none.")
    else:
        precision = dict.fromkeys(("logprob_error", "error_source", "activations", "recommended"))
        precision["left_out"] = _NO_WEIGHTS
    errors = (precision["logprob_error"] or {}).get(config.precision.replace("auto", "bf16"), {})
    memory = examine_memory(source, config, hardware, errors.get("needs_fp32_attention", False))
    return {
        "model": source.path,
        "parameters": parameters,
        **precision,
        **memory,
        "machine": check_machine(gpu),
    }


def as_table(findings: dict[str, Any]) -> str:
    """What `examine` found, as text for a terminal."""
    memory = findings["memory"]
    estimates = [[name, f"{gib:.1f}"] for name, gib in memory["gib_per_gpu"].items()]
    checks = [
        [name, "ok" if check["ok"] else "no", check["detail"]]
        for name, check in findings["machine"].items()
    ]
    lines = [
        f"{findings['model']}: {findings['parameters']:,} parameters",
        "",
        *([findings["left_out"]] if findings["left_out"] else _precision_lines(findings)),
        "",
        *findings["plan"]["summary"],
        "",
        f"Estimated GiB per GPU for {memory['trainer']} on {memory['gpus']} (--trainer, --gpus), "
        f"with passes of {COMPARED_TOKENS:,} tokens",
        format_table(estimates, right=[1], indent=2),
        "",
        "This machine",
        format_table(checks, indent=2),
    ]
    return "\n".join(lines)


def _has_weights(source: Source) -> bool:
    folder = Path(source.stored.path)
    is_on_the_hub = not folder.is_dir()
    return is_on_the_hub or any([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def _examine_precision(
    source: Source, config: Config, texts: list[str] | None, device: torch.device
) -> dict[str, Any]:
    texts = numerics.TEXTS if texts is None else texts or [""]
    sequences = numerics.tokenize(source, texts, config.model.tokenizer)
    activations = numerics.largest_activations(source, sequences, device)
    errors = {x: numerics.logprob_errors(source, sequences, x, device) for x in ("bf16", "fp16")}
    where, setting = numerics.main_source(errors["bf16"])
    precision, reason = numerics.recommend(errors, activations)
    return {
        "logprob_error": {name: asdict(x) | {"default": x.default} for name, x in errors.items()},
        "error_source": {"where": where, "setting": setting},
        "activations": asdict(activations) | {"fit_fp16": activations.fit_fp16},
        "recommended": {"precision": precision, "reason": reason},
        "left_out": None,
    }


def _precision_lines(findings: dict[str, Any]) -> list[str]:
    activations = findings["activations"]
    share = activations["largest"] / numerics.FP16_LIMIT
    errors = [["", *_ERROR_COLUMNS.values()]]
    for dtype, by_way in findings["logprob_error"].items():
        figures = (by_way[way] for way in _ERROR_COLUMNS)
        errors.append([dtype, *("-" if error is None else f"{error:.3g}" for error in figures)])
    cause = findings["error_source"]
    lines = [
        "Mean log-prob error against fp32, in nats",
        format_table(errors, right=[1, 2, 3, 4, 5], indent=2),
        f"With fp32 logits, bf16's error comes mainly from rounding {cause['where']}. "
        f"{cause['setting']} removes that.",
        "",
        f"Largest activation: {activations['largest']:,.0f} in {activations['layer']}, "
        f"{share:.1%} of fp16's limit",
    ]
    if activations["first_above_fp16"]:
        lines.append(f"fp16 will overflow, first in {activations['first_above_fp16']}")
    recommended = findings["recommended"]
    lines.append(
        f"Recommended: precision={recommended['precision']}, since {recommended['reason']}"
    )
    return lines
