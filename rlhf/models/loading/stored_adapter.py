"""Read a LoRA adapter that peft or a run has saved, and merge it into its base model.

peft interprets the adapter, on a copy of the model whose weights take no memory. The real weights
then pass through that copy one layer at a time, so merging also works on a sharded model.
"""

import copy
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine.memory import full_shape
from rlhf.errors import RLHFError
from rlhf.libraries import import_peft
from rlhf.models.classes import (
    build_skeleton,
    classifier_class,
    is_multimodal,
    language_model_class,
    name_of,
    text_body,
)
from rlhf.models.loading.hub import find_file
from rlhf.models.loading.vocabulary import token_layers
from rlhf.models.nf4 import MERGED_FROM_NF4, Factors, rounded_weight
from rlhf.models.weights import gathered

ADAPTER = "default"  # peft's name for a model's only adapter
PEFT_PREFIX = "base_model.model."  # of every name in an adapter's file
PEFT_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # it holds whole rows, not differences
MERGED_CONFIG = "merged_config.json"  # in a run's adapter: the config of the merged model
TRAINED_ON = "trained_on.json"  # in a run's adapter: a `TrainedOn`

# Other initializations, such as PiSSA, change the base's weights too.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# peft turns a variant of LoRA on with `use_NAME` or `NAME_config`. These merge by adding to the
# base's weights as they are stored, or matter only in training. Any other is refused.
_PLAIN_VARIANTS = (
    *("use_dora", "use_rslora", "use_bdlora", "velora_config", "monteclora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    *("megatron_config", "runtime_config"),
)
_UNREAD = ("layer_replication", "lora_bias", "alora_invocation_tokens")
_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass
class TrainedOn:
    """What a run knows of its adapter's base, beyond the name in peft's config."""

    digest: str | None = None  # the base's `weights_digest`
    nf4_weights: Sequence[str] = ()  # those that the run held in 4 bits


class StoredAdapter:
    """An adapter that fits its base model. Weights are named as in the model that it was made on.

    Attributes:
        config: transformers' config of the merged model.
        file: The file of the adapter's weights.
        whole: Weights that replace the base's, such as a score head or resized embeddings.
        token_rows: For an embedding or head, some tokens' ids and the rows that replace theirs.
        nf4_weights: The base's weights that are rounded to 4 bits first, as they were in training.
    """

    def __init__(
        self, name: str, path: str, commit: str | None, base_config: Any, trust_remote_code: bool
    ) -> None:
        """`name` is for messages. `path` and `commit` say where the adapter's files are."""
        peft = import_peft()
        self._name = name
        settings = peft.PeftConfig.from_pretrained(path, revision=commit)
        self._require_plain_lora(settings, _read_json(path, commit, "adapter_config.json"))
        trained_on = TrainedOn(**_read_json(path, commit, TRAINED_ON))
        self._base_digest, self.nf4_weights = trained_on.digest, trained_on.nf4_weights
        file = find_file(path, commit, "adapter_model.safetensors")
        file = file or find_file(path, commit, "adapter_model.bin")
        if file is None:
            raise RLHFError(f"{name} has an adapter_config.json, but no adapter_model.safetensors.")
        from transformers.modeling_utils import load_state_dict

        self.file = file
        factors, self.whole, self.token_rows = _sort_tensors(
            load_state_dict(str(file), weights_only=True), settings.trainable_token_indices
        )

        self.config = copy.deepcopy(base_config)
        if self.nf4_weights:
            setattr(self.config, MERGED_FROM_NF4, True)
        names = base_config.architectures or ()
        is_scorer = settings.task_type == "SEQ_CLS" or any("Classification" in x for x in names)
        class_of = classifier_class if is_scorer else language_model_class
        skeleton = build_skeleton(class_of(self.config), self.config, trust_remote_code)
        if is_multimodal(self.config) and _is_for_text_only_class(skeleton, factors):
            text = self.config.get_text_config()
            skeleton = build_skeleton(class_of(text), text, trust_remote_code)
        self._body_name = name_of(skeleton, text_body(skeleton))
        self._token_weights = [f"{name_of(skeleton, x)}.weight" for x in token_layers(skeleton)]
        if is_scorer:
            self._describe_head(skeleton, find_file(path, commit, MERGED_CONFIG))
        self._fit_vocabulary()
        self._layers = self._load_factors(skeleton, settings, factors)
        self._untied = self._unties_embeddings(settings)
        if self._untied:
            self.config.tie_word_embeddings = False
            self.config.get_text_config().tie_word_embeddings = False

    def rename(self, name: str, module: Any) -> str:
        """What the adapter's weight `name` is called in `module`, which may be of another class."""
        if not name.startswith(f"{self._body_name}."):
            return name
        return name_of(module, text_body(module)) + name.removeprefix(self._body_name)

    @torch.no_grad()
    def merge_into(self, module: Any, digest: str, keep_fp32: bool) -> set[str]:
        """Change the weights of `module`, the base model. Collective under ZeRO-3.

        Args:
            digest: The base's `weights_digest`.
            keep_fp32: Leave the changed weights in fp32, in place of the dtype that they had.

        Returns:
            The names of the weights that were replaced, and so needed no value from the base.
        """
        weights = dict(module.named_parameters(remove_duplicate=False))
        self._require_own_base(module, weights, digest)
        replaced, rounded = set(), set(self.nf4_weights)
        if self._untied and len(token_layers(module)) == 2:
            embedding, head = (layer.weight for layer in token_layers(module))
            with gathered(embedding, head):
                head.copy_(embedding)
            replaced.add(self._token_weights[1])
        for name in dict.fromkeys(
            [*self.whole, *self._layers, *self.token_rows, *self.nf4_weights]
        ):
            own_name = self.rename(name, module)
            if own_name not in weights:  # such as the language head, in a critic
                continue
            weight = weights[own_name]
            if name in self.whole and self.whole[name].shape != full_shape(weight):
                raise RLHFError(f"{self._name} does not fit its base model: see its {name}.")
            with gathered(weight):
                layer = module.get_submodule(own_name.rpartition(".")[0])
                value = self._merged(name, rounded_weight(layer) if name in rounded else weight)
                if keep_fp32:
                    weight.data = value
                else:
                    weight.copy_(value)
            if name in self.whole:
                replaced.add(own_name)
        return replaced

    def factors(self) -> dict[str, Factors] | None:
        """For each adapted weight, `down` [E, rank, inputs] and `up` [E, outputs, rank].

        The update is up @ down. E is the number of experts, or 1. The result is None if the adapter
        is more than such products on linear layers, as DoRA is.
        """
        found = {}
        for name, layer in self._layers.items():
            is_plain = not layer.lora_variant and not layer.lora_bias[ADAPTER]
            if not is_plain or ADAPTER not in layer.lora_A or name in self._token_weights:
                return None
            experts = getattr(layer, "num_experts", 1)
            down = layer.lora_A[ADAPTER].weight.detach().unflatten(0, (experts, -1))
            up = layer.lora_B[ADAPTER].weight.detach().unflatten(1, (-1, experts)).permute(2, 0, 1)
            found[name] = down, up * layer.scaling[ADAPTER]
        return found

    def _merged(self, name: str, weight: Tensor) -> Tensor:
        """The weight `name` with the adapter's changes, in fp32 on the CPU."""
        value = self.whole.get(name, weight).detach().to("cpu", torch.float32, copy=True)
        if layer := self._layers.get(name):
            stand_in = layer.get_base_layer().get_parameter(name.rpartition(".")[2])
            empty, stand_in.data = stand_in.data, value
            layer.merge()
            layer.merged_adapters.clear()  # so that the next model can be merged too
            value, stand_in.data = stand_in.data, empty
        if name in self.token_rows:
            ids, rows = self.token_rows[name]
            value[ids] = rows.float()
        return value

    def _require_own_base(self, module: Any, weights: dict[str, Any], digest: str) -> None:
        base = module.name_or_path
        if self._base_digest not in (None, digest):
            raise RLHFError(
                f"{self._name} was trained on other weights than its base, {base}, holds now. Name "
                "the right base in its adapter_config.json. If only the base's files have changed, "
                f"and not its weights, delete the adapter's {TRAINED_ON}."
            )
        for name in self._layers if getattr(module, "is_quantized", False) else ():
            weight = weights.get(self.rename(name, module))
            if weight is None or weight.dtype not in _PLAIN_DTYPES:
                raise RLHFError(
                    f"{self._name} can't be merged into its base, {base}, which is stored "
                    "quantized. Name the original model in its adapter_config.json."
                )

    def _require_plain_lora(self, settings: Any, stored: dict[str, Any]) -> None:
        """`stored` is the config's file. It may have keys that this release of peft ignores."""
        variants = [key for key in stored if key.startswith("use_") or key.endswith("_config")]
        unread = [x for x in (*variants, *_UNREAD) if stored.get(x) and x not in _PLAIN_VARIANTS]
        if settings.peft_type != "LORA":
            problem = f"it is a {settings.peft_type.value} adapter, and only LoRA is read"
        elif settings.init_lora_weights not in _PLAIN_INITS:
            problem = f"its init_lora_weights={settings.init_lora_weights} changes the base model"
        elif unread:
            problem = f"its {unread[0]} makes it more than an update of the base's weights"
        else:
            return
        raise RLHFError(f"{self._name}: {problem}. Merge it with peft, and name the merged model.")

    def _describe_head(self, skeleton: Any, merged_config: Path | None) -> None:
        """peft saves a score head, but not its labels. A run's own adapter has them on file."""
        self.config.architectures = [type(skeleton).__name__]
        last_layer = [name for name, x in skeleton.named_modules() if type(x) is nn.Linear][-1]
        head = self.whole.get(f"{last_layer}.weight")
        if head is not None and len(head) != self.config.num_labels:
            self.config.num_labels = len(head)
        if merged_config:
            keys = ("id2label", "label2id", "problem_type", "score_type", "score_normalizer")
            merged = type(self.config).from_dict(json.loads(merged_config.read_bytes()))
            for key in (*keys, "score_bias"):
                if hasattr(merged, key):
                    setattr(self.config, key, getattr(merged, key))
            self.config.get_text_config().pad_token_id = merged.get_text_config().pad_token_id

    def _fit_vocabulary(self) -> None:
        """Grow the config's vocabulary to cover the tokens that the adapter has rows for."""
        text = self.config.get_text_config()
        sizes = [len(self.whole[name]) for name in self._token_weights if name in self.whole]
        sizes += [max(ids) + 1 for ids, _ in self.token_rows.values()]
        text.vocab_size = max([text.vocab_size, *sizes])
        # Embeddings that were resized to a smaller tokenizer leave the base's last rows alone.
        for name in self._token_weights:
            if name in self.whole and len(self.whole[name]) < text.vocab_size:
                rows = self.whole.pop(name)
                self.token_rows.setdefault(name, (list(range(len(rows))), rows))

    def _load_factors(
        self, skeleton: Any, settings: Any, factors: dict[str, Tensor]
    ) -> dict[str, Any]:
        """Have peft load the `factors` into `skeleton`. Returns its layers by weight name."""
        peft = import_peft()
        vocab_size = self.config.get_text_config().vocab_size
        if vocab_size > skeleton.config.get_text_config().vocab_size:
            with torch.device("meta"):
                skeleton.resize_token_embeddings(vocab_size, mean_resizing=False)
        names = {}
        for prefix, part in skeleton.named_modules():
            for name, weight in list(part.named_parameters(recurse=False)):
                empty = torch.zeros(()).expand(weight.shape)  # on the CPU, yet without memory
                part.register_parameter(name, nn.Parameter(empty))
                names[part.get_parameter(name)] = f"{prefix}.{name}"
        unknown = sorted({*self.whole, *self.token_rows} - {*names.values(), "score.bias"})

        settings = copy.deepcopy(settings)
        settings.modules_to_save = settings.trainable_token_indices = None
        settings.ensure_weight_tying, settings.init_lora_weights = False, True
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            peft.inject_adapter_in_model(settings, skeleton, ADAPTER)
            report = peft.set_peft_model_state_dict(skeleton, factors, ADAPTER)
        unknown += report.unexpected_keys
        missing = [key for key in report.missing_keys if ".lora_" in key]
        if unknown or missing:
            problem = f"has no place for {unknown[0]}" if unknown else f"also needs {missing[0]}"
            raise RLHFError(f"{self._name} does not fit its base model, which {problem}.")
        layers = {}
        for layer in skeleton.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                own_name = getattr(layer, "parameter_name", "weight")
                layers[names[layer.get_base_layer().get_parameter(own_name)]] = layer
        return layers

    def _unties_embeddings(self, settings: Any) -> bool:
        """Whether the base ties its embedding and head, and the adapter trained them apart."""
        is_tied = getattr(self.config, "tie_word_embeddings", False)
        if not is_tied or len(self._token_weights) < 2:
            return False
        embedding, head = self._token_weights
        if embedding in self._layers or head in self._layers:
            return True
        if embedding in self.whole and head in self.whole:
            return not self.whole[embedding].equal(self.whole[head])
        copied = tuple(f"{name}.weight" for name in settings.modules_to_save or ())
        is_copied = embedding.endswith(copied) or head.endswith(copied)
        return is_copied and not settings.ensure_weight_tying


def _read_json(path: str, commit: str | None, name: str) -> dict[str, Any]:
    file = find_file(path, commit, name)
    return json.loads(file.read_bytes()) if file else {}


def _is_for_text_only_class(whole: Any, factors: dict[str, Tensor]) -> bool:
    """Whether the adapter's names lack the level that a multimodal class has for its text model."""
    body = text_body(whole)
    if body is whole.base_model:
        return False
    prefixes = tuple(f"{PEFT_PREFIX}model.{name}." for name, _ in body.named_children())
    return any(key.startswith(prefixes) for key in factors)


def _sort_tensors(
    tensors: dict[str, Tensor], token_ids: list[int] | dict[str, list[int]] | None
) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, tuple[list[int], Tensor]]]:
    """Split an adapter's file into LoRA's factors, whole weights, and rows of single tokens."""
    factors, whole, token_rows = {}, {}, {}
    ids_by_layer = token_ids if isinstance(token_ids, dict) else {"": token_ids or []}
    for key, tensor in tensors.items():
        name = key.removeprefix(PEFT_PREFIX)
        if ".lora_" in name:
            factors[key] = tensor
        elif name.endswith(PEFT_TOKEN_ROWS):
            layer = name.removesuffix(PEFT_TOKEN_ROWS)
            ids = next(ids for end, ids in ids_by_layer.items() if layer.endswith(end))
            token_rows[f"{layer}.weight"] = ids, tensor
        else:
            whole[name.replace(".token_adapter.", ".").replace(".base_layer.", ".")] = tensor
    return factors, whole, token_rows
