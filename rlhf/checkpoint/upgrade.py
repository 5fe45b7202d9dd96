"""Give the rest of the code today's form of a run that any release has stored.

When a stored form changes, the step from the old form goes here, and nowhere else.
tests/checkpoint/test_upgrade.py resumes what each release has stored.
This module imports nothing heavy, since `rlhf train` reads a folder's record before it loads torch.
"""

import base64
import json
import re
import struct
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

import yaml

from rlhf.checkpoint.manifest import (
    BLUEPRINT,
    NAME,
    SHAPES,
    STATE,
    Manifest,
    checkpoints_in,
    is_export_name,
)
from rlhf.data.rules import TODAY, Rule, Rules
from rlhf.errors import RLHFError
from rlhf.tracking.entries import LOGS
from rlhf.tracking.ownership import CONFIG, FolderRecord, has_own_form

if TYPE_CHECKING:
    from rlhf.data.prepare import Data

_T = TypeVar("_T")
_MOST_ATTEMPTS = 32  # at reading a stored run's data
_NOT_MODELS = (
    *("data.train", "ptx.data", "model.tokenizer"),
    *("model=", "reward=", "cost=", "commit of "),
)
_ADDED_TO_PLANS = {
    **dict.fromkeys(("frozen_stage", "tree_tokens")),
    **dict.fromkeys(("merge_adapters", "tiles", "offload_activations"), False),
    **dict.fromkeys(("sequence_parallel", "tensor_parallel"), 1),
}


def read_state(checkpoint: Path, manifest: Manifest) -> dict[str, Any]:
    """A checkpoint's state.json, with every entry that this release would have written."""
    state = json.loads((checkpoint / STATE).read_text())
    config = yaml.safe_load((checkpoint / CONFIG).read_bytes())
    models = [name for name in manifest.inputs if not name.startswith(_NOT_MODELS)]
    state.setdefault("kl_budget", {"last_kl": manifest.metrics.get("kl")})
    if state.setdefault("plan", None):
        state["plan"] = _ADDED_TO_PLANS | state["plan"]
    state.setdefault("teacher_stops", {"ids": []})  # a student stopped only at its own tokens
    state.setdefault("unlogged", None)
    for rollout in state.get("rollouts_ahead", {}).values():
        if "columns" not in rollout:  # in format 1, each episode has its own
            episodes = list(map(json.loads, rollout["episodes"]))
            rollout["columns"] = [json.dumps(x["columns"]) for x in episodes]
            rollout["episodes"] = [json.dumps(x | {"columns": i}) for i, x in enumerate(episodes)]
        if "decode_counts" not in rollout:
            rollout["decode_counts"] = []
            rollout["episodes"] = list(map(_with_versions, rollout["episodes"]))
        for terms in rollout["scores"].values():
            for scores in terms.values():
                scores[:] = [re.sub(r', "had_other_length": \w+', "", x) for x in scores]
    # A run from before the settings `numerics.exact` and `fp32_attention` goes on without both.
    plain = {"exact": False, "dtype": None, "fp32_attention": dict.fromkeys(models, False)}
    state.setdefault("numerics", plain).setdefault("tokens", 0)
    for name in manifest.models:
        state[name].setdefault("version", 0)
    if "kl" in state and "start" not in state["kl"]:
        state["kl"]["start"] = config["kl"]["coef"]
    state["run"].setdefault("today", datetime.now().isoformat())
    # Only runs that 91643e1 started have no commits among their inputs.
    old = [name for name in models if f"commit of {name}" not in manifest.inputs]
    if "sources" not in state["run"]:
        state["run"]["sources"] = {name: _as_91643e1_trained(checkpoint, manifest) for name in old}
    if config.get("lora", {}).get("targets"):
        for name in models:  # it may have named layers that a new run is refused
            fields = state["run"]["sources"].setdefault(name, {})
            fields.setdefault("lora_weights", _adapted_weights(checkpoint, manifest))
    if "data_rules" not in state["run"]:
        state["run"]["data_rules"] = "91643e1" if old else "0d0596d"
        for name in models:
            state["run"]["sources"].setdefault(name, {})["reads_as_first_release"] = True
    return state


def _with_versions(episode: str) -> str:
    """A stored episode, with the policy's version for each token, in place of one for them all."""
    fields = json.loads(episode)
    tokens = sum(turn["length"] for turn in fields["turns"])
    versions = struct.pack("=i", fields.pop("policy_version")) * tokens
    return json.dumps(fields | {"versions": base64.b64encode(versions).decode()})


def rules_of(release: str | None) -> Rules:
    """The rules of a run that `release` started. None is this one."""
    return TODAY if release is None else _RULES[release](())


def read_as_started(load: Callable[..., "Data"], release: str | None, digest: str | None) -> "Data":
    """Call `load(rules=...)` with the rules of the `release` that started a run. None is this one.

    Earlier releases guessed where an input had several readings. Their guess is found again by
    trying the readings until the rows have the checkpoint's `digest`. If none does, the data has
    changed, and the outcome is that of the first attempt.
    """
    if release is None:
        return load(rules=TODAY)
    make_rules = _RULES[release]
    untried: deque[tuple[int, ...]] = deque([()])
    for _ in range(_MOST_ATTEMPTS):
        rules = make_rules(untried.popleft())
        with suppress(RLHFError):
            data = load(rules=rules)
            if digest in (None, data.digest):
                return data
        untried += rules.other_picks()
        if not untried:
            break
    return load(rules=make_rules(()))


class _Rules0d0596d(Rules):
    lacks = frozenset({
        *(Rule.PROMPT_FLAGS, Rule.ROW_CHECKS, Rule.CUT_OFF),
        *(Rule.TRAJECTORIES, Rule.JSON_SPLITS, Rule.FEATURES),
        *(Rule.FINISHED, Rule.TOOL_TEMPLATE, Rule.GROUND_TRUTH, Rule.SHARE_BY_SOURCE),
        Rule.IMAGES,
    })  # fmt: skip
    default_limit = 2048
    unread_files = r"(readme|licen[cs]e|dataset_info).*|.*\.zip"

    def __init__(self, picks: tuple[int, ...]) -> None:
        """`picks` has the index of the reading to take at each choice. Later ones take 0."""
        self._picks = picks
        self._sizes: list[int] = []  # of each choice so far
        self._taken: list[Any] = []

    def choose(self, readings: Sequence[_T], doubt: str | None) -> _T:
        if len(readings) == 1:
            return readings[0]
        # The digest doesn't cover held-out rows, so those are read as the training rows were.
        ordered = sorted(readings, key=lambda reading: reading not in self._taken)
        number = len(self._sizes)
        self._sizes.append(len(readings))
        self._taken.append(ordered[self._picks[number] if number < len(self._picks) else 0])
        return self._taken[-1]

    def other_picks(self) -> list[tuple[int, ...]]:
        """The picks that differ from those taken in one later choice."""
        return [
            (*self._picks, *[0] * skipped, index)
            for skipped, size in enumerate(self._sizes[len(self._picks) :])
            for index in range(1, size)
        ]

    def cells(self, row: dict[str, Any]) -> dict[str, Any]:
        return _as_text(row)

    def numbered_winners(
        self, endings: tuple[str, str], numbers: Collection[str], doubt: str
    ) -> tuple[str, ...]:
        """A reversed pair has the same digest, so this reading can't be found by trying."""
        found = set(numbers)
        if endings == ("1", "2") and found & {"0", "1", "2"} != {"0", "1"}:
            return ("1", "2", "0")
        if found == {"1"} or not found <= {"0", "1", "2"}:
            return endings
        return ("0", "1", "2") if "0" in found else ("1", "2")


class _Rules91643e1(_Rules0d0596d):
    lacks = _Rules0d0596d.lacks | {Rule.FLAGS, Rule.TURN_LISTS, Rule.CONVERSATIONS}

    def numbered_winners(
        self, endings: tuple[str, str], numbers: Collection[str], doubt: str
    ) -> tuple[str, ...]:
        return ("1", "2", "0") if endings == ("1", "2") else endings


_RULES = {"0d0596d": _Rules0d0596d, "91643e1": _Rules91643e1}


def read_base(file: Path) -> dict[str, Any]:
    """The fields of `FrozenBase` in a blueprint's base.json."""
    fields = json.loads(file.read_text())
    fields.pop("trust_remote_code", None)  # in format 1, a checkpoint could grant that
    return fields


def _as_text(value: Any) -> Any:
    """`value` with text in place of the bytes, dates and such in it."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_as_text, value))
    is_typed = isinstance(value, bytes | date | time | timedelta | Decimal | UUID)
    return str(value) if is_typed else value


def base_options(exported_type: str, base_type: str) -> dict[str, Any]:
    """Fields of `Source` that load a run's frozen base as the class that the run trained.

    The arguments are the `model_type` of the checkpoint's blueprint, and of the base. They differ
    where 91643e1 trained the text-only class of a multimodal model.
    """
    return {"as_causal_lm": exported_type != base_type}


def metrics_show_turns(card: Path, model: Path) -> bool:
    """Whether the run that made `model`, an export or a checkpoint, played with tools.

    0d0596d did not record the tools or the environment of a program. Only its metrics show them.
    """
    files = [card, model / NAME]
    if is_export_name(model.name):
        files += [model.parent / NAME, model.parent / "metrics.jsonl"]
    for file in filter(Path.is_file, files):
        with file.open("rb") as content:
            if b"env/turns" in content.read(2**16):
                return True
    return False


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
    adapted = _adapted_weights(checkpoint, manifest)
    return {"as_causal_lm": True, "keeps_vocabulary": True, "lora_weights": adapted}


def _adapted_weights(checkpoint: Path, manifest: Manifest) -> list[str]:
    """The linear layers' weights and the stacks of experts that have LoRA's factors."""
    weights = {
        re.sub(r"\.lora_A\.\w+|_lora_down$", "", name)
        for model in manifest.models
        for name in json.loads((checkpoint / model / BLUEPRINT / SHAPES).read_text())
        if ".lora_A." in name or name.endswith("_lora_down")
    }
    return sorted(weights)
