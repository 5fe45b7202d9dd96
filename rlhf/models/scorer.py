"""Models that give numbers: reward models, critics and stock classifiers."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rlhf.batch import Sequences, prefix_mask
from rlhf.errors import RLHFError
from rlhf.models.body import Body
from rlhf.models.classes import classifier_class, refusing_on_failure
from rlhf.models.install.options import BodyOptions
from rlhf.models.install.setup import Installed, install_in_encoder
from rlhf.models.loading.source import Source
from rlhf.models.score_head import NewHead, ScoreHead
from rlhf.models.tuning.parts import tune
from rlhf.precision.dtypes import to_device


class Scorer:
    """A causal model with a linear head on every token."""

    def __init__(self, module: Any, options: BodyOptions) -> None:
        self.module, self.body = module, Body(module, options)

    @property
    def installed(self) -> Installed:
        return self.body.installed

    @classmethod
    def load(
        cls, source: Source, options: BodyOptions, dtype: torch.dtype, new: NewHead | None = None
    ) -> "Scorer":
        is_new = new is not None and not has_head(source, new.outputs)
        # The stock class has no place for a foreign head, or for a bias that came from there.
        is_foreign = source.foreign_head or getattr(source.config, "score_bias", False)
        module = source.load(
            classifier_class(source.config),
            dtype,
            lambda _, name: bool(is_new or is_foreign) and name.startswith("score."),
        )
        stock = getattr(module, "score", None)
        if not isinstance(stock, nn.Linear):
            raise RLHFError(
                f"{type(module).__name__} is not supported: it has no linear score head."
            )
        if new and is_new:
            module.score = new.make(stock.in_features, stock.bias is not None)
        else:
            module.score = (
                _stored_head(source) if is_foreign else ScoreHead(stock.weight, stock.bias)
            )
        if is_foreign:
            module.config.score_bias = module.score.bias is not None
        if new:
            new.write_to_config(module)
        with refusing_on_failure(source.config, "being prepared"):
            tune(module, source, options.tuning, ["score"])
            return cls(module, options)

    def outputs(self, sequences: Sequences) -> Tensor:
        """[B, labels] the head's outputs at each row's last token."""
        return self._scores(sequences, sequences.ends)

    def token_scores(self, sequences: Sequences, at: Tensor) -> Tensor:
        """The scores at the tokens `sequences.ids[at]`, in the shape of `at`."""
        return self._scores(sequences, at.flatten()).view(at.shape)

    def values(self, sequences: Sequences) -> Tensor:
        """[B, R] the value of the state in which each response token was chosen."""
        return sequences.pad(self._scores(sequences, sequences.predictors).squeeze(1))

    def calibrate(self) -> None:
        with refusing_on_failure(self.module.config, "running on a few tokens", self.body.dtype):
            self.body.calibrate()

    def _scores(self, sequences: Sequences, at: Tensor) -> Tensor:
        states = self.body.states(sequences, at)
        return states.joined(self.module.score(states.hidden))


class Classifier:
    """Any other sequence classifier, such as BERT, through its own forward pass."""

    installed: Installed  # by `calibrate`

    def __init__(self, module: Any, options: BodyOptions) -> None:
        self.module, self._options = module, options
        name, last = _last_layer(module)
        if last.out_features == module.config.num_labels:
            module.set_submodule(name, ScoreHead(last.weight, last.bias))

    @classmethod
    def load(
        cls, source: Source, options: BodyOptions, dtype: torch.dtype, new: NewHead | None = None
    ) -> "Classifier":
        def fill_missing(module: Any, name: str) -> bool:
            owner = name.rpartition(".")[0]
            layer = module.get_submodule(owner)
            in_head = any(f"{owner}.".startswith(f"{head}.") for head in _heads(module))
            if new is None or not in_head:
                return False
            if isinstance(layer, nn.Linear):  # a norm's initial weights are not random
                new.reinitialize(layer, owner)
            return True

        kind = transformers.AutoModelForSequenceClassification
        module = source.load(kind, dtype, fill_missing)
        if new and not has_head(source, new.outputs):
            name, last = _last_layer(module)
            last.out_features = new.outputs
            new.reinitialize(last, name)
        if new:
            new.write_to_config(module)
        tune(module, source, options.tuning, _heads(module))
        return cls(module, options)

    def outputs(self, sequences: Sequences, token_types: Tensor | None = None) -> Tensor:
        """[B, labels] the logits. `token_types` [T] says which text of a pair each token is in."""
        real = prefix_mask(sequences.lengths)
        padding = torch.full(real.shape, self.module.config.pad_token_id or 0)
        inputs = {
            "input_ids": padding.masked_scatter(real, sequences.ids),
            "attention_mask": real.long(),
        }
        if token_types is not None:
            inputs["token_type_ids"] = torch.zeros_like(padding).masked_scatter(real, token_types)
        device = self._options.device
        return self.module(**{name: to_device(x, device) for name, x in inputs.items()}).logits

    def calibrate(self) -> None:
        self.installed = install_in_encoder(self.module, self._options)


def load_scorer(
    source: Source, options: BodyOptions, dtype: torch.dtype, new: NewHead | None = None
) -> Scorer | Classifier:
    """For training, `new` is the head to give a model that has none with as many outputs."""
    return (Scorer if source.is_causal else Classifier).load(source, options, dtype, new)


def has_head(source: Source, outputs: int = 1) -> bool:
    """Whether the checkpoint holds a trained score head with this many outputs."""
    return source.is_classifier and source.config.num_labels == outputs


def _stored_head(source: Source) -> ScoreHead:
    stored = source.tensors(f"{source.foreign_head or 'score'}.", "score.")
    parts = {name.rpartition(".")[2]: nn.Parameter(x.float()) for name, x in stored.items()}
    if "weight" not in parts:
        raise RLHFError(f"{source} lacks trained weights for its score head.")
    return ScoreHead(parts["weight"], parts.get("bias"))


def _last_layer(module: Any) -> tuple[str, nn.Linear]:
    return [item for item in module.named_modules() if type(item[1]) is nn.Linear][-1]


def _heads(module: Any) -> list[str]:
    """The names of the modules with weights that follow an encoder's last block."""
    above = [name for name, part in module.named_children() if part is not module.base_model]
    if getattr(module.base_model, "pooler", None):
        above.append(f"{module.base_model_prefix}.pooler")
    return [name for name in above if list(module.get_submodule(name).parameters())]
