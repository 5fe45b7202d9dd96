"""Turn what a reward function returned into scores. Each framework has its own form for it."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from rlhf.errors import RLHFError
from rlhf.rewards.scores import RewardInput, Score

_LARGEST = 1e30  # leaves room in fp32 for sums


class CallLog:
    """Collects what a function logs during one call, through TRL's `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = {}
        self.columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: Any) -> None:
        """Log one number for the call. Several under one name are averaged."""
        if _is_number(number := float(value)):
            self.metrics.setdefault(str(name), []).append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """Log a value of any type for each response."""
        self.columns.setdefault(str(column), []).extend(map(_to_json_value, values))


def parse_scores(
    name: str,
    returned: Any,
    inputs: Sequence[RewardInput],
    call_log: CallLog | None = None,
    tokenizations: Callable[[RewardInput], Iterable[list[int]]] = lambda _: (),
) -> list[Score]:
    """A score for each input, from what the reward `name` returned and logged.

    `tokenizations` gives the ids, other than the sampled ones, that per-token rewards may be for.
    """
    call_log = call_log or CallLog()
    values, returned_extras = _split_off_extras(returned, len(inputs))
    if not isinstance(values, list) or len(values) != len(inputs):
        got = f"{len(values)} scores" if isinstance(values, list) else repr(values)[:80]
        raise RLHFError(
            f"The reward {name} returned {got} for {len(inputs)} responses, the first of them to "
            f"{inputs[0].origin}."
        )
    for column, logged in call_log.columns.items():
        if len(logged) != len(inputs):
            raise RLHFError(
                f"The reward {name} gave log_extra {len(logged)} values of {column!r} for "
                f"{len(inputs)} responses."
            )
    metrics = {key: statistics.fmean(numbers) for key, numbers in call_log.metrics.items()}
    scores = []
    for row, (value, item) in enumerate(zip(values, inputs, strict=True)):
        if isinstance(value, Score):  # from a built-in reward
            scores.append(value)
            continue
        annotations = {column: logged[row] for column, logged in call_log.columns.items()}
        extras = annotations | metrics | {key: x[row] for key, x in returned_extras.items()}
        if isinstance(value, Mapping) and "score" in value:  # verl
            extras |= {key: _to_python(x) for key, x in value.items()}
            value = extras.pop("score")
        numbers = {str(key): float(x) for key, x in extras.items() if _is_number(x)}
        value = _checked(name, value, item)
        if isinstance(value, list):
            value = _by_sampled_token(name, value, item, tokenizations(item))
        scores.append(Score(value, numbers, annotations))
    return scores


def _split_off_extras(returned: Any, count: int) -> tuple[Any, dict[str, list[Any]]]:
    """The rewards, and the values that are only logged, with `count` of them under each name."""
    extras: Mapping[str, Any] = {}
    if isinstance(returned, Mapping) and "rewards" in returned:  # OpenRLHF
        extras = {"scores": returned.get("scores"), **(returned.get("extra_logs") or {})}
        returned = returned["rewards"]
    elif isinstance(returned, Mapping) and returned:  # trlX's metric_fn, which has no reward
        extras, returned = returned, [None] * count
    values = _to_python(returned)
    if isinstance(values, int | float) and count == 1:
        values = [values]
    by_response = {}
    for key, extra in extras.items():
        extra = _to_python(extra)
        is_list = isinstance(extra, list) and len(extra) == count
        by_response[key] = extra if is_list else [extra] * count
    return values, by_response


def _checked(name: str, value: Any, item: RewardInput) -> float | list[float] | None:
    """One response's reward: a number, a number for each token, or None."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None:
        return None
    if _is_number(value):
        return float(value)
    if isinstance(value, list) and all(map(_is_number, value)):
        return value
    problem = "not a finite number"
    if isinstance(value, float) and math.isfinite(value):
        problem = f"which is beyond the limit of {_LARGEST:g}"
    raise RLHFError(f"The reward {name} returned {value!r:.80}, {problem}, for {item.description}.")


def _by_sampled_token(
    name: str, rewards: list[float], item: RewardInput, tokenizations: Iterable[list[int]]
) -> np.ndarray:
    """The rewards are for the first tokenization of their length, or else for the sampled ids."""
    sampled = item.ids.tolist()
    ids = next((x for x in (*tokenizations, sampled, sampled[:-1]) if len(x) == len(rewards)), None)
    if ids is None:
        raise RLHFError(
            f"The reward {name} returned {len(rewards)} per-token rewards for the {len(sampled)} "
            f"tokens of {item.description}. Its parameter response_ids has those tokens."
        )
    places = np.arange(len(ids))
    if ids != sampled[: len(ids)]:
        # Where a stretch of text was sampled as fewer tokens, its last one takes the surplus.
        for _, start, end, first, last in SequenceMatcher(None, ids, sampled).get_opcodes():
            places[start:end] = np.arange(first, first + end - start).clip(max=max(last - 1, 0))
    return np.bincount(places, rewards, len(sampled)).astype(np.float32)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST  # False for NaN


def _to_python(value: Any) -> Any:
    """Tensors and arrays, at any depth, as lists and numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_to_python(x) for x in value] if isinstance(value, list | tuple) else value


def _to_json_value(value: Any) -> Any:
    value = _to_python(value)
    if isinstance(value, list):
        return [_to_json_value(x) for x in value]
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(x) for key, x in value.items()}
    return value if value is None or _is_number(value) else str(value)
