"""Save a model or a tokenizer that a program has passed as an object into the run's folder.

The run then reads that copy like any other model. So the program's object never changes, ZeRO-3 can
shard the weights as they load, and a resume or a later export finds the weights that it began with.
"""

import copy
import hashlib
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import transformers

from rlhf.checkpoint import files
from rlhf.checkpoint.blueprint import write_generation_config
from rlhf.checkpoint.manifest import checkpoints_in, size_and_checksum
from rlhf.config.sections import ModelConfig
from rlhf.errors import RLHFError, first_line
from rlhf.models.classes import build_skeleton
from rlhf.models.loading.source import PROCESSOR_FILES, find_model
from rlhf.tracking.ownership import FolderRecord

FOLDER = "start"  # in the run's folder


def check_objects(settings: ModelConfig, model: Any, tokenizer: Any) -> None:
    """Refuse what would not be the same once it is saved and loaded. Either object may be None."""
    if tokenizer is not None and not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise RLHFError(
            f"tokenizer= takes a transformers tokenizer, and got a {type(tokenizer).__name__}. A "
            "path goes into model.tokenizer, and a processor has its own as `.tokenizer`."
        )
    if model is None:
        return
    if settings.revision:
        raise RLHFError("model.revision has no effect on a model that is loaded already.")
    if hasattr(model, "peft_config"):
        raise RLHFError(
            "model= has peft's adapters. Pass the model without them, and set lora.rank. To go on "
            "from a trained adapter, save it and name it in model.path."
        )
    if not isinstance(model, transformers.PreTrainedModel):
        raise RLHFError(
            f"model= takes a transformers model, and got a {type(model).__name__}. A folder or a "
            "hub id goes into model.path."
        )
    if getattr(model.config, "quantization_config", None):
        raise RLHFError("model= is quantized. Pass the original, and set model.quantize=nf4.")
    stock = _require_stock_layers("model=", model, settings.trust_remote_code)
    trainable = {name for name, x in stock.named_parameters() if x.requires_grad}
    if len({x.requires_grad for name, x in model.named_parameters() if name in trainable}) > 1:
        raise RLHFError(
            "model= has some frozen weights, which a run would train all the same. Unfreeze them, "
            "and choose what is trained with lora.rank or model.top_layers."
        )


def check_classifier(argument: str, model: Any, trust_remote_code: bool) -> None:
    """The same for a reward. `argument` names it in messages, as "reward=" does."""
    if hasattr(model, "peft_config"):
        raise RLHFError(
            f"{argument} has peft's adapters. Merge them, or save them and name their folder in "
            f"{_setting_for(argument)}."
        )
    if getattr(model.config, "quantization_config", None):
        raise RLHFError(f"{argument} is quantized. Pass the original, or a function that calls it.")
    _require_stock_layers(argument, model, trust_remote_code)


def tokenizer_of(argument: str, model: Any, trust_remote_code: bool) -> Any:
    """The tokenizer in the folder or the hub repository that `model` was loaded from."""
    if path := model.name_or_path:
        with suppress(RLHFError):
            return find_model("model", path, trust_remote_code).tokenizer()
    form = "tokenizer= too" if argument == "model=" else f"{argument}(model, tokenizer)"
    raise RLHFError(f"Pass {form}: there is no tokenizer where {argument} was loaded from.")


def save_objects(
    argument: str,
    run: Path,
    model: Any,
    tokenizer: Any,
    check: Callable[[str], None],
    cleanup: ExitStack,
) -> Path:
    """Save those that are not None into one folder under `run`, and return that.

    The folder is named after its content, so a resume finds it again and nothing is overwritten.
    `check` may refuse the weights by their digest. `cleanup` deletes a copy that no step has used.
    """
    draft = files.draft_of(run / FOLDER)
    try:
        with files.writing(run / FOLDER):
            files.start_draft(draft)
            if model is not None:
                _save_model(argument, model, draft)
            if tokenizer is not None:
                copy.deepcopy(tokenizer).save_pretrained(draft)
            sums = {str(x): size_and_checksum(draft / x) for x in files.files_in(draft)}
            if model is not None:
                check(_digest([x for name, x in sums.items() if name.endswith(".safetensors")]))
            folder = run / FOLDER / _digest(sums)[:12]
            if not folder.exists():
                for name in sums:
                    files.sync(draft / name)
                folder.parent.mkdir(exist_ok=True)
                draft.rename(folder)
                cleanup.callback(_delete_if_unused, folder, run)
            return folder
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _require_stock_layers(argument: str, model: Any, trust_remote_code: bool) -> Any:
    """Only the config and the weights are saved, so compare with a model built from the config.

    Returns that model, which has no weights.
    """
    kind = type(model)
    if model.is_remote_code() and not trust_remote_code:
        raise RLHFError(f"{argument} needs its own code. Set model.trust_remote_code=true.")
    if kind is not getattr(transformers, kind.__name__, None) and not model.is_remote_code():
        raise RLHFError(
            f"{argument} is a {kind.__name__}, which transformers can't load from a folder. Call "
            "its register_for_auto_class(), and set model.trust_remote_code=true."
        )
    stock = build_skeleton(kind, model.config, trust_remote_code=False)
    expected, found = ({name: type(x) for name, x in y.named_modules()} for y in (stock, model))
    for name in (*found, *expected):
        if found.get(name) is not expected.get(name):
            raise RLHFError(
                f"{argument} differs at {name} from the {kind.__name__} that its config describes. "
                "Only the config and the weights would reach the run."
            )
    if any(x.is_meta for x in model.parameters()):
        raise RLHFError(
            f"{argument} has weights that are not in memory. Name it in {_setting_for(argument)} "
            "instead."
        )
    return stock


def _setting_for(argument: str) -> str:
    return "model.path" if argument == "model=" else argument.replace("=", ".model")


def _save_model(argument: str, model: Any, folder: Path) -> None:
    twin = copy.copy(model)  # it shares the weights
    twin.config = copy.deepcopy(model.config)  # save_pretrained changes this
    if model.can_generate():
        # save_pretrained refuses combinations that published checkpoints do contain.
        twin.generation_config = transformers.GenerationConfig()
    try:
        twin.save_pretrained(folder, max_shard_size="2GB")
    except (ValueError, RuntimeError) as error:
        raise RLHFError(f"transformers cannot save {argument}: {first_line(error)}") from None
    if model.can_generate():
        write_generation_config(folder, model)
    if hasattr(model.config, "vision_config") and model.name_or_path:
        with suppress(RLHFError):  # an image is then refused, for lack of a processor
            source = find_model("model", model.name_or_path, False)
            for file in filter(None, map(source.file, PROCESSOR_FILES)):
                shutil.copyfile(file, folder / file.name)


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _delete_if_unused(folder: Path, run: Path) -> None:
    if not FolderRecord(run).files and not checkpoints_in(run):
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # it holds another copy
            folder.parent.rmdir()
