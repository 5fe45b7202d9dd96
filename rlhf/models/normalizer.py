"""The statistics that a reward or cost model keeps of its own scores."""

from dataclasses import dataclass

from rlhf.errors import RLHFError
from rlhf.models.loading.source import Source
from rlhf.objectives.scores import Moments


@dataclass
class Normalizer(Moments):
    """The scores' moments, and whether to apply them. Exports store it as `score_normalizer`."""

    apply: bool = True


def stored_normalizer(source: Source) -> Normalizer | None:
    """The normalizer of one of our exports, safe-rlhf's or OpenRLHF's, if there is one."""
    config = source.config
    if source.foreign_head and hasattr(config, "mean") and hasattr(config, "std"):
        apply = bool(getattr(config, "normalize_reward", False))
        return Normalizer(1, config.mean, config.std**2, apply)
    if not source.is_safe_rlhf:
        stored = getattr(config, "score_normalizer", None)
        return Normalizer(**stored) if stored else None
    apply = bool(getattr(config, "do_normalize", False))
    tensors = source.tensors("normalizer.")
    parts = [tensors.get(f"normalizer.{name}") for name in ("count", "mean", "var")]
    numbers = [part.item() for part in parts if part is not None and part.numel() == 1]
    if len(numbers) == len(parts):
        count, mean, var = numbers
        return Normalizer(count, mean, var, apply)
    if apply:
        raise RLHFError(f"{source} is set to normalize, and holds no statistics of a single score.")
    return None


def is_cost_model(source: Source) -> bool:
    return getattr(source.config, "score_type", None) == "cost"
