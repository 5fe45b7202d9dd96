"""Choose the checkpoint to continue from, and check that the run can continue from it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.checkpoint.manifest import (
    NAME,
    Damaged,
    Manifest,
    checkpoints_in,
    first_damage,
    read_manifest,
)
from rlhf.checkpoint.upgrade import read_state
from rlhf.config.completeness import DRIVE, missing_function, note_driven
from rlhf.config.load import read_saved
from rlhf.config.schema import Config, DPOConfig, ExtensibleConfig, SamplingConfig, flatten
from rlhf.engine.ranks import Ranks
from rlhf.errors import RLHFError

log = logging.getLogger(__name__)

# Settings that can't change on resuming, each with what it determines.
_FIXED = {
    # The rows that a step trains on follow from these and the step's number.
    **dict.fromkeys(("seed", "train.batch_size", "data.shuffle"), "the order of the data"),
    **dict.fromkeys(
        (
            *("lora.rank", "lora.alpha", "lora.targets", "lora.untrained_tokens"),
            *("model.revision", "model.top_layers", "model.quantize", "critic.shared"),
            "model.train_vision",
        ),
        "what the saved weights mean",
    ),
    "optimizer.kind": "what the optimizer's saved state means",
}
# Prefixes of the settings that may change without a warning. They either don't affect training, or
# name a model or data whose content `check_input` compares.
_FREE = (
    *("output_dir", "resume", "logger", "wandb.", "eval.", "checkpoint.", "export.", "deepspeed."),
    *("train.max_minutes", "train.timeout", "lora.export"),
    *("train.check_memory", "model.gradient_checkpointing", "model.offload_activations"),
    "rollout.tensor_parallel",
    *("data.train", "model.path", "model.tokenizer", "teacher.path"),
)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    state: dict[str, Any]  # all but the tensors: each `Stateful` part's dict, by the part's name


def find_checkpoint(resume: str, run: Path, ranks: Ranks) -> Checkpoint | None:
    """Find the checkpoint to resume from, and verify its checksums. Collective.

    `resume` is a checkpoint's folder, or a run's, to take its newest undamaged checkpoint. "auto"
    looks in `run`, and gives None if there is no checkpoint yet.
    """
    named = run if resume == "auto" else Path(resume).expanduser()
    if (named / NAME).exists() or named.parent.name == "checkpoints":
        return _verified(named, ranks)
    for folder in ranks.gather(checkpoints_in(named))[0]:
        try:
            return _verified(folder, ranks)
        except Damaged as damage:
            log.warning("Skipping a damaged checkpoint. %s", damage)
    if resume != "auto":
        problem = "it holds no whole checkpoint" if named.exists() else "no such folder"
        raise RLHFError(f"resume={resume}: {problem}.")
    log.info("%s holds no whole checkpoint, so the run starts from the beginning.", run)
    return None


def continue_settings(checkpoint: Checkpoint, config: Config, is_driven: bool) -> None:
    """Fill in what `config` leaves to the checkpoint. Refuse some changes, and warn of others."""
    if checkpoint.manifest.trainer != config.trainer:
        raise RLHFError(f"{checkpoint.folder} is from a {checkpoint.manifest.trainer} run.")
    before = flatten(read_saved(config.trainer, checkpoint.folder / "config.yaml"))
    refusal = f"Cannot resume from {checkpoint.folder}:"
    if isinstance(config, SamplingConfig) and config.rollout.max_new_tokens is None:
        config.rollout.max_new_tokens = before["rollout.max_new_tokens"]
    if isinstance(config, DPOConfig) and config.dpo.loss == before["dpo.loss"]:
        config.dpo.beta = config.dpo.beta or before["dpo.beta"]
    if isinstance(config, ExtensibleConfig) and (had := before["from_python"]):
        if DRIVE in had and not is_driven:
            raise RLHFError(
                f"{refusal} that run's program gave drive() its own {' and '.join(had[DRIVE])}. "
                "Resume it with drive(). To start anew from its weights, use rlhf export."
            )
        if problem := missing_function(had, config, config.from_python):
            raise RLHFError(f"{refusal} that run {problem}")
        note_driven(config, had.get(DRIVE, ()))
    for key, value in flatten(config).items():
        if value != before[key] and key in _FIXED:
            raise RLHFError(
                f"{refusal} {key} was {before[key]} and is now {value}, which changes "
                f"{_FIXED[key]}."
            )
        if value != before[key] and not key.startswith(_FREE):
            log.warning("%s was %s, and is %s from here on.", key, before[key], value)


def check_input(checkpoint: Checkpoint, name: str, digest: str) -> None:
    """Refuse to resume if the model or data that the setting `name` gives has changed."""
    if checkpoint.manifest.inputs.get(name, digest) != digest:
        raise RLHFError(
            f"Cannot resume from {checkpoint.folder}: {name} is not what that run was started with "
            f"(see its config.yaml). To start anew from its weights, use rlhf export."
        )


def _verified(folder: Path, ranks: Ranks) -> Checkpoint:
    damage = None
    with ranks.together():
        try:
            manifest = read_manifest(folder)
            share = list(manifest.files.items())[ranks.rank :: ranks.size]
            damage = first_damage(folder, dict(share))
        except Damaged as error:
            damage = str(error)
    if damage := next(filter(None, ranks.gather(damage)), None):
        raise Damaged(damage)
    return Checkpoint(folder, manifest, read_state(folder, manifest))
