"""Add to an export's configs what transformers 4.57 needs in order to read them as 5.x does.

transformers 5 renamed several keys. Version 4 ignores the new names and silently uses its defaults,
and so do other tools that were written for it. This works on the files, so it applies to the
blueprint in any checkpoint.
"""

import json
from pathlib import Path
from typing import Any

import transformers

from rlhf.models.loading.source import PROCESSOR_FILES

Json = dict[str, Any]


def make_portable(folder: Path, dtype: str) -> None:
    """Rewrite the configs in `folder`. `dtype` names that of the weights, as in "bfloat16"."""
    config = _read(folder / "config.json")
    config["dtype"] = dtype
    _add_old_keys(config, dtype)
    _write(folder / "config.json", config)
    if (folder / "tokenizer_config.json").exists():
        _write(folder / "tokenizer_config.json", _portable_tokenizer(folder))


def _add_old_keys(config: Json, dtype: str) -> None:
    if "dtype" in config:
        config["dtype"] = config["torch_dtype"] = dtype
    model_type = config.get("model_type", "")
    if rope := config.get("rope_parameters"):
        config.update(_old_rope_keys(rope, model_type))
    if model_type in transformers.CONFIG_MAPPING:
        # A renamed key lives on as an alias, as Qwen3's num_experts does for num_local_experts.
        for alias, name in transformers.CONFIG_MAPPING[model_type].attribute_map.items():
            if name in config and "expert" in alias:
                config.setdefault(alias, config[name])
    if "tie_word_embeddings" in config and config.get("text_config"):  # version 4 looks there
        config["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
    if config.get("time_step_limit") == [0.0, {"__float__": "Infinity"}]:
        del config["time_step_limit"]  # it is the default, in a form that version 4 can't read
    if model_type == "granitemoehybrid" and config.get("layer_types"):
        old_names = {"linear_attention": "mamba", "full_attention": "attention"}
        config["layer_types"] = [old_names.get(kind, kind) for kind in config["layer_types"]]
    for name, part in config.items():
        if name.endswith("_config") and isinstance(part, dict):  # as of a multimodal model
            _add_old_keys(part, dtype)


def _old_rope_keys(rope: Json, model_type: str) -> Json:
    if "rope_theta" not in rope:  # each kind of layer has its own
        if not model_type.startswith(("gemma3", "olmo3", "modernbert")):
            return {}  # other such families are newer than version 4
        full, sliding = rope.get("full_attention") or {}, rope.get("sliding_attention") or {}
        if model_type.startswith("modernbert"):
            thetas = {"global_rope_theta": full, "local_rope_theta": sliding}
            return {name: x["rope_theta"] for name, x in thetas.items() if x}
        keys = _old_rope_keys(full or sliding, model_type)
        if model_type.startswith("gemma3") and sliding:
            keys["rope_local_base_freq"] = sliding["rope_theta"]
        return keys

    scaling = dict(rope)
    keys = {
        name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope
    }
    if model_type.startswith("gpt_neox"):
        keys["rotary_emb_base"] = keys["rope_theta"]
        keys["rotary_pct"] = keys.get("partial_rotary_factor", 1.0)
    if model_type == "phi3" and scaling.get("rope_type") == "longrope":
        # Version 4 accepts exactly these three keys, and takes the rest from the config itself.
        factors = {name: scaling[name] for name in ("short_factor", "long_factor")}
        if scaling.keys() <= {*factors, "rope_type", "type", "original_max_position_embeddings"}:
            scaling = {"type": "longrope", **factors}
    if scaling != {"rope_type": "default"}:
        keys["rope_scaling"] = scaling
    return keys


def _portable_tokenizer(folder: Path) -> Json:
    config = _read(folder / "tokenizer_config.json")
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 takes only a dict there
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    cls = getattr(transformers, config.get("tokenizer_class", ""), None)
    if cls is None or "auto_map" in config or not (folder / "tokenizer.json").exists():
        return config
    # Version 4's classes rebuild parts of tokenizer.json from their own defaults, such as whether
    # to add BOS. The generic class uses the file as it is. A processor insists on its own class.
    has_processor = any((folder / name).exists() for name in PROCESSOR_FILES)
    if not has_processor or cls is transformers.TokenizersBackend:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    for name in ("model_input_names", "padding_side"):
        config.setdefault(name, getattr(cls, name))
    return config


def _read(file: Path) -> Json:
    return json.loads(file.read_text(encoding="utf-8"))


def _write(file: Path, content: Json) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
