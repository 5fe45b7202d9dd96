"""Give the rest of the code today's form of a run that any release has stored.

When a stored form changes, the step from the old form goes here, and nowhere else.
tests/checkpoint/test_upgrade.py resumes what each release has stored.
This module imports nothing heavy, since `rlhf train` reads a folder's record before it loads torch.
"""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from rlhf.checkpoint.manifest import BLUEPRINT, SHAPES, STATE, Manifest, checkpoints_in
from rlhf.tracking.entries import LOGS
from rlhf.tracking.ownership import CONFIG, FolderRecord, has_own_form

_NOT_MODELS = ("data.train", "ptx.data", "model.tokenizer", "model=", "commit of ")


def read_state(checkpoint: Path, manifest: Manifest) -> dict[str, Any]:
    """A checkpoint's state.json, with every entry that this release would have written."""
    state = json.loads((checkpoint / STATE).read_text())
    models = [name for name in manifest.inputs if not name.startswith(_NOT_MODELS)]
    state.setdefault("kl_budget", {"last_kl": manifest.metrics.get("kl")})
    state.setdefault("plan", None)
    state.setdefault("teacher_stops", {"ids": []})  # a student stopped only at its own tokens
    state.setdefault("unlogged", None)
    for rollout in state.get("rollouts_ahead", {}).values():
        if "columns" not in rollout:  # in format 1, each episode has its own
            episodes = list(map(json.loads, rollout["episodes"]))
            rollout["columns"] = [json.dumps(x["columns"]) for x in episodes]
            rollout["episodes"] = [json.dumps(x | {"columns": i}) for i, x in enumerate(episodes)]
    # A run from before the settings `numerics.exact` and `fp32_attention` goes on without both.
    plain = {"exact": False, "dtype": None, "fp32_attention": dict.fromkeys(models, False)}
    state.setdefault("numerics", plain).setdefault("tokens", 0)
    for name in manifest.models:
        state[name].setdefault("version", 0)
    if "kl" in state and "start" not in state["kl"]:
        state["kl"]["start"] = yaml.safe_load((checkpoint / CONFIG).read_bytes())["kl"]["coef"]
    state["run"].setdefault("today", datetime.now().isoformat())
    if "sources" not in state["run"]:
        # Only runs that 91643e1 started have no commits among their inputs.
        old = [name for name in models if f"commit of {name}" not in manifest.inputs]
        state["run"]["sources"] = {name: _as_91643e1_trained(checkpoint, manifest) for name in old}
    return state


def base_options(exported_type: str, base_type: str) -> dict[str, Any]:
    """Fields of `Source` that load a run's frozen base as the class that the run trained.

    The arguments are the `model_type` of the checkpoint's blueprint, and of the base. They differ
    where 91643e1 trained the text-only class of a multimodal model.
    """
    return {"as_causal_lm": exported_type != base_type}


def complete_record(record: FolderRecord) -> None:
    """For a folder in which a run has been, fill in the record that 91643e1 did not keep."""
    folder = record.folder
    if not record.was_stored:
        record.files = {name: None for name in (CONFIG, *LOGS) if has_own_form(folder / name)}
    if record.run_id is None and "metrics.jsonl" in record.files:
        for checkpoint in checkpoints_in(folder):
            with suppress(OSError, ValueError, KeyError):  # a damaged one, which resuming skips
                record.run_id = json.loads((checkpoint / STATE).read_text())["run"]["id"]
                record.path = str(folder.resolve())
                return


def _as_91643e1_trained(checkpoint: Path, manifest: Manifest) -> dict[str, Any]:
    """Fields of `Source` that select the weights which the checkpoint holds.

    That release froze no encoder of a multimodal model, and added no tokens. Its LoRA chose layers
    by other rules, such as no experts, so the layers are read from the checkpoint.
    """
    adapted = {
        f"{name.partition('.lora_A.')[0]}.weight"
        for model in manifest.models
        for name in json.loads((checkpoint / model / BLUEPRINT / SHAPES).read_text())
        if ".lora_A." in name
    }
    return {"as_causal_lm": True, "keeps_vocabulary": True, "lora_weights": sorted(adapted)}
