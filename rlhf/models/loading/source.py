"""Find a model, read its config and tokenizer, and load its weights."""

import copy
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from rlhf.errors import RLHFError, did_you_mean
from rlhf.libraries import has_bitsandbytes, hub_kernels_only_if_asked, import_bitsandbytes
from rlhf.models.classes import (
    build_skeleton,
    classifier_class,
    is_multimodal,
    language_model_class,
)
from rlhf.models.fp32_weights import fp32_names, within_block
from rlhf.models.loading.hub import find_file, reading, resolve_commit
from rlhf.models.loading.prediction_layers import read_prediction_layers
from rlhf.models.loading.stored_adapter import StoredAdapter
from rlhf.models.loading.vocabulary import grow_embeddings
from rlhf.models.nf4 import Factors
from rlhf.models.positions import context_length

# Methods that transformers can undo as it loads. On a GPU it would keep these weights packed.
_DEQUANTIZED = ("fp8", "mxfp8", "mxfp4")
# How a multimodal model prepares images and sound. An export carries these files on.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


@dataclass(frozen=True)
class Source:
    """Where a model comes from, and its config. No weights are in memory until `load`.

    Attributes:
        setting: The config key that named the model, for messages.
        path: A folder, or an id on the Hugging Face hub. It holds a model or a LoRA adapter.
        config: transformers' config of the model, as `load` returns it.
        commit: For a model on the hub, the commit that all its files are read from.
        base: The model on disk, if `load` changes it: by merging an adapter, or by adding tokens.
        adapter: The adapter that is merged into `base`.
        added_tokens: Those of the tokenizer's added tokens that the run's data uses, by id.
        as_causal_lm: Load it with AutoModelForCausalLM, and freeze no encoder that it has.
        keeps_vocabulary: Add no embeddings, and under LoRA train none.
        reads_as_first_release: As a reward model, it takes the second label, joins the two texts
            and cuts what is too long, where it would otherwise be refused or give no score. As a
            policy, it takes a tokenizer with other ids.
        export: If `path` is a checkpoint, the temporary export that its files are read from.
        lora_weights: If there are any, LoRA adapts the weights with these names, and no others.
    """

    setting: str
    path: str
    config: Any
    trust_remote_code: bool
    commit: str | None = None
    base: "Source | None" = None
    adapter: StoredAdapter | None = None
    added_tokens: Mapping[int, str] = field(default_factory=dict)
    as_causal_lm: bool = False
    keeps_vocabulary: bool = False
    reads_as_first_release: bool = False
    export: str | None = None
    lora_weights: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.setting}={self.path}"

    @property
    def stored(self) -> "Source":
        """The whole model on disk: this one, or the one that it is made from."""
        return self.base or self

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that holds the weights without rounding."""
        return torch.float32 if self.adapter else self.config.dtype

    @property
    def context(self) -> int | None:
        """The context length in tokens, or None if the model has no limit."""
        return context_length(self.config)

    @property
    def vocab_size(self) -> int:
        """The number of tokens that the loaded model has embeddings for."""
        return self.config.get_text_config().vocab_size

    @property
    def quantization(self) -> str | None:
        """The method that the stored weights are quantized by, such as "gptq", if they are."""
        settings = getattr(self.config, "quantization_config", None)
        # The oldest such checkpoints name no method.
        return dict(settings).get("quant_method", "bitsandbytes") if settings else None

    @property
    def is_classifier(self) -> bool:
        names = self.config.architectures or ()
        return bool(self.foreign_head) or any("ForSequenceClassification" in x for x in names)

    @property
    def foreign_head(self) -> str | None:
        """The name of the score head in a reward model that safe-rlhf or OpenRLHF saved."""
        if self.is_safe_rlhf:
            return "score_head"
        # A model that was made from one of OpenRLHF's keeps the key, but has a stock class.
        names = "".join(self.config.architectures or ())
        is_stock = re.search("ForSequenceClassification|ForCausalLM|LMHead|Generation", names)
        return None if is_stock else getattr(self.config, "value_head_prefix", None)

    @property
    def is_safe_rlhf(self) -> bool:
        """Whether this is a reward or cost model that the safe-rlhf library saved."""
        return any(name.endswith("ForScore") for name in self.config.architectures or ())

    @property
    def is_encoder(self) -> bool:
        known = self.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return known and not self.config.is_encoder_decoder

    @property
    def is_causal(self) -> bool:
        # Encoders such as BERT have a causal class too, but were trained bidirectionally.
        kind = self.config.model_type
        remote = "AutoModelForCausalLM" in getattr(self.config, "auto_map", {})
        known = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not self.config.is_encoder_decoder
        if remote or is_multimodal(self.config):
            return True
        return known and not self.is_encoder

    @property
    def language_model_class(self) -> Any:
        """The class to `load` it as, if it is to give logits."""
        if self.as_causal_lm:
            return transformers.AutoModelForCausalLM
        return language_model_class(self.config)

    def fp32_weights(self, dtype: torch.dtype) -> set[str]:
        """The names, `within_block`, of the weights that are not to be rounded to `dtype`."""
        if dtype == torch.float32 or not self.is_causal:
            return set()
        cls = classifier_class(self.config) if self.is_classifier else self.language_model_class
        skeleton = build_skeleton(cls, self.config, self.trust_remote_code, dtype)
        return set(map(within_block, fp32_names(skeleton, dtype)))

    def with_vocab_size(self, size: int) -> "Source":
        """The same model, whose embeddings grow to at least `size` tokens as it loads."""
        if size <= self.vocab_size:
            return self
        config = copy.deepcopy(self.config)
        config.get_text_config().vocab_size = size
        return replace(self, config=config, base=self.stored)

    def digest(self) -> str:
        """A hash of the architecture and a sample of the weights, to notice a swapped model."""
        shape = self.config.model_type, self.vocab_size, self.config.get_text_config().hidden_size
        salt = repr(shape)
        if self.adapter:
            salt += self.stored.digest()
            return _sample_digest([self.adapter.file], salt)
        if not Path(self.path).is_dir():  # its weights may not be downloaded yet
            return hashlib.sha256(repr((shape, self.path)).encode()).hexdigest()
        return self.weights_digest(salt)

    def weights_digest(self, salt: str = "") -> str:
        """A hash of 64 samples of each weight file. A hub model must be downloaded already."""
        if self.adapter:
            return _sample_digest([self.adapter.file], self.stored.weights_digest(salt))
        folder = self._folder
        files = list(folder.glob("*.safetensors")) or list(folder.glob("pytorch_model*.bin"))
        return _sample_digest(files, salt)

    def merged_factors(self, module: Any) -> dict[str, Factors]:
        """LoRA's factors that `load` has merged into `module`, by the weight's name there."""
        if self.adapter is None:
            return {}
        factors = self.adapter.factors() or {}
        return {self.adapter.rename(name, module): x for name, x in factors.items()}

    def require_causal(self) -> None:
        if not self.is_causal:
            raise RLHFError(f"{self}: {self.config.model_type} is not a causal language model.")

    def file(self, name: str) -> Path | None:
        """One of the model's files, or None. An adapter's own file wins over its base's."""
        with reading(self.setting, self.path, name):
            own = find_file(self.export or self.path, self.commit, name)
        if own is None and self.adapter:
            return self.stored.file(name)
        return own

    def tokenizer(self, elsewhere: str | None = None) -> Any:
        """The model's tokenizer, or the one in the folder or hub repository `elsewhere`."""
        setting, path = self.setting, self.path
        options: dict[str, Any] = {"revision": self.commit}
        if elsewhere and _expanded(elsewhere) != self.path:
            setting, path, options = "model.tokenizer", elsewhere, {}
        elif self.adapter:
            if not find_file(self.path, self.commit, "tokenizer_config.json"):
                return self.stored.tokenizer()
            options["config"] = self.config
        place = self.export if self.export and path == self.path else _expanded(path)
        with reading(setting, path, "tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                place, trust_remote_code=self.trust_remote_code, **options
            )
        # Where it finds no files, transformers builds an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise RLHFError(f"{setting}={path} has no tokenizer. Name one with model.tokenizer.")
        if path != self.path and not self.reads_as_first_release:
            self._require_same_ids(tokenizer.get_vocab(), path)
        return tokenizer

    def generation_config(self) -> Any:
        if file := self.file("generation_config.json"):
            with reading(self.setting, self.path, file.name):
                return transformers.GenerationConfig.from_pretrained(file.parent)
        return transformers.GenerationConfig.from_model_config(self.config)

    def tensors(self, *prefixes: str) -> dict[str, torch.Tensor]:
        """Read the tensors whose names start with `prefixes`. A pickle's code is never run."""
        from transformers.modeling_utils import load_state_dict

        if self.adapter:
            own = {k: x.clone() for k, x in self.adapter.whole.items() if k.startswith(prefixes)}
            return own or self.stored.tensors(*prefixes)
        found: dict[str, torch.Tensor] = {}
        with reading(self.setting, self.path, "weights"):
            for stem in ("model.safetensors", "pytorch_model.bin"):
                files = {stem}
                if index := self.file(f"{stem}.index.json"):
                    places = json.loads(index.read_text())["weight_map"]
                    files = {file for name, file in places.items() if name.startswith(prefixes)}
                elif not self.file(stem):
                    continue
                for file in files:
                    stored = load_state_dict(str(self.file(file)), weights_only=True)
                    found |= {k: x.clone() for k, x in stored.items() if k.startswith(prefixes)}
                break
        return found

    def load(
        self,
        cls: Any,
        dtype: torch.dtype | str,
        fill_missing: Callable[[Any, str], bool] = lambda *_: False,
    ) -> Any:
        """Load the model. It stays in eval mode, also in training, so that it has no dropout.

        Args:
            dtype: The dtype of its weights, or "auto" for one that rounds none of them.
            fill_missing: Called with the model and the name of each weight that the checkpoint
                lacks. It returns True if the caller provides that weight. Otherwise the model is
                refused, because the weight would be random.
        """
        if self.quantization == "bitsandbytes" and has_bitsandbytes():
            import_bitsandbytes()  # before transformers does
        stored = self.stored
        config = copy.deepcopy(self.config)
        if self.quantization in _DEQUANTIZED:
            config.quantization_config = {**config.quantization_config, "dequantize": True}
        if self.base:
            config.get_text_config().vocab_size = stored.vocab_size
        if self.adapter and self.adapter.nf4_weights and dtype not in ("auto", stored.dtype):
            dtype = torch.float32  # rounding twice would give other 4-bit values than the run had
        with reading(self.setting, self.path, "weights"), hub_kernels_only_if_asked() as asked:
            model, report = cls.from_pretrained(
                stored.export or stored.path,
                revision=stored.commit,
                config=config,
                dtype=dtype,
                trust_remote_code=self.trust_remote_code,
                use_kernels=asked,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
            absent = {*report["missing_keys"], *(item[0] for item in report["mismatched_keys"])}
            if self.adapter:
                if self.quantization == "bitsandbytes":
                    model = model.dequantize()
                grow_embeddings(model, self.adapter.config.get_text_config().vocab_size)
                absent -= self.adapter.merge_into(model, stored.weights_digest(), dtype == "auto")
            if self.base:
                grow_embeddings(model, self.vocab_size)
            if model.can_generate() and not self.quantization:  # those would be packed
                layers = read_prediction_layers(stored._folder, stored.config, self.vocab_size)
                model.prediction_layers = layers
        lacking = [name for name in sorted(absent) if not fill_missing(model, name)]
        if lacking:
            more = f" and {len(lacking) - 3} more" if len(lacking) > 3 else ""
            raise RLHFError(f"{self} lacks trained weights for {', '.join(lacking[:3])}{more}.")
        if model.config.get_text_config() is not model.config:
            model.processor_files = list(filter(None, map(self.file, PROCESSOR_FILES)))
        return model.eval()

    @property
    def _folder(self) -> Path:
        """Where a whole model's files are. For a model on the hub, that is in the cache."""
        config_file = self.file("config.json")
        assert config_file is not None
        return config_file.parent

    def _require_same_ids(self, given: dict[str, int], path: str) -> None:
        """Another tokenizer may add tokens or rename them, but may not move any."""
        try:
            tokenizer = self.tokenizer()
        except RLHFError:  # the model has none to compare with
            return
        files = ("tokenizer_config.json", "tokenizer.json", *tokenizer.vocab_files_names.values())
        # Without files, some families' classes make up a few tokens.
        own = tokenizer.get_vocab() if any(map(self.file, files)) else {}
        if moved := [token for token, index in own.items() if given.get(token, index) != index]:
            token = min(moved, key=own.__getitem__)
            raise RLHFError(
                f"model.tokenizer={path} gives {token!r} the id {given[token]}, and the tokenizer "
                f"of {self} gives it {own[token]}, so the model would read other tokens. Leave "
                "model.tokenizer out. If the model's own is the wrong one, replace its files."
            )


def find_model(
    setting: str, path: str, trust_remote_code: bool, revision: str | None = None
) -> Source:
    """Read the config of a model or a LoRA adapter, in a folder or on the hub at `revision`."""
    path = _expanded(path)
    _check_folder(setting, path, revision)
    with reading(setting, path, "config"):
        commit = None if Path(path).is_dir() else resolve_commit(path, revision)
        if adapter_config := find_file(path, commit, "adapter_config.json"):
            return _find_adapter(setting, path, commit, adapter_config, trust_remote_code)
        config = transformers.AutoConfig.from_pretrained(
            path, revision=commit, trust_remote_code=trust_remote_code
        )
        text = config.get_text_config()
    if not hasattr(text, "vocab_size") or not hasattr(text, "hidden_size"):
        raise RLHFError(
            f"{setting}={path}: {config.model_type} is not supported, because its config gives no "
            "vocabulary size or no hidden size."
        )
    source = Source(setting, path, config, trust_remote_code, commit)
    if source.foreign_head:
        config.num_labels, config.problem_type = getattr(config, "score_dim", 1), "regression"
    return source


def set_verbosity(verbose: bool) -> None:
    """Silence transformers unless `verbose`: it warns of every new head, on every rank."""
    settings = transformers.utils.logging
    settings.set_verbosity(settings.WARNING if verbose else settings.ERROR)
    (settings.enable_progress_bar if verbose else settings.disable_progress_bar)()


def _check_folder(setting: str, path: str, revision: str | None) -> None:
    folder = Path(path)
    if not folder.exists():
        if path.count("/") > 1 or path.startswith(("/", ".")):
            hint = did_you_mean(path, map(str, folder.parent.glob("*")))
            raise RLHFError(f"{setting}={path}: no such folder.{hint}")
        return
    if not folder.is_dir():
        raise RLHFError(f"{setting}={path} is a file. Name the folder that holds the model.")
    for export in (folder / "hf" / "config.json", folder / "adapter" / "adapter_config.json"):
        if export.is_file() and not (folder / "config.json").is_file():
            raise RLHFError(f"{setting}={path} is a run. Its model is in {export.parent}.")
    if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        if (folder / "checkpoints").is_dir():
            raise RLHFError(
                f"{setting}={path} is a run without an export. `rlhf export` makes one. The "
                f"commands eval, generate and score also take {folder / 'checkpoints'}/step-N."
            )
        raise RLHFError(f"{setting}={path}: this folder has no config.json.")
    if revision:
        raise RLHFError(f"model.revision is for a model on the hub, and {path} is a folder.")


def _find_adapter(
    setting: str, path: str, commit: str | None, config_file: Path, trust_remote_code: bool
) -> Source:
    settings = json.loads(config_file.read_text(encoding="utf-8"))
    base_path = settings.get("base_model_name_or_path")
    about = f"{setting}={path} is a LoRA adapter"
    if not base_path:
        raise RLHFError(f"{about}, and {config_file} has no base_model_name_or_path.")
    if (Path(base_path) / "adapter_config.json").exists():
        raise RLHFError(f"{about}, and so is its base, {base_path}. Merge that one first.")
    revision = None if Path(base_path).exists() else settings.get("revision")
    try:
        base = find_model("base_model_name_or_path", base_path, trust_remote_code, revision)
    except RLHFError as error:
        raise RLHFError(f"{about}, and its base cannot be read. {config_file}: {error}") from None
    with reading(setting, path, "adapter"):
        adapter = StoredAdapter(f"{setting}={path}", path, commit, base.config, trust_remote_code)
    return Source(setting, path, adapter.config, trust_remote_code, commit, base, adapter)


def _sample_digest(files: list[Path], salt: str) -> str:
    digest = hashlib.sha256(salt.encode())
    for file in sorted(files):
        size = file.stat().st_size
        with file.open("rb") as content:
            for offset in range(0, size, size // 64 + 1):
                content.seek(offset)
                digest.update(content.read(4096))
    return digest.hexdigest()


def _expanded(path: str) -> str:
    return str(Path(path).expanduser()) if path.startswith("~") else path
