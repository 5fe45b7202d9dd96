"""Find a row's reference answer, for the parameters `ground_truth` and `labels` of a reward."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from rlhf.errors import RLHFError, did_you_mean
from rlhf.rewards.scores import RewardInput
from rlhf.values import canonical

_PLAIN = ("ground_truth", "reward_model")  # columns that can mean nothing else
_POSSIBLE = ("labels", "label", "answer")
_NONE = "none"
_WORKED_SOLUTION = re.compile(r"\S\s*\n####|[^\W\d_]{2} [^\W\d_]{2}.{0,200}?\\boxed\b", re.DOTALL)


class GroundTruth:
    """Where one reward finds its reference answers.

    Attributes:
        column: The one that the settings name, if they do.
        is_settled: They do, or the data has a column that may hold it.
    """

    def __init__(
        self, reward: str, setting: str | None, columns: Collection[str], takes_first: bool
    ) -> None:
        """With `takes_first`, the first possible column is taken whole, and nothing is refused."""
        self._reward, self._takes_first = reward, takes_first
        self.column = setting and canonical(setting)
        names = set(map(canonical, columns))
        if self.column and self.column not in {*names, _NONE}:
            hint = did_you_mean(self.column, names)
            raise RLHFError(f"reward.ground_truth={setting} is no data column.{hint}")
        self.is_settled = bool(self.column or names & {*_PLAIN, *_POSSIBLE})

    def require_no_other_column(self, parameter: str, columns: Collection[str]) -> None:
        """For a function that would get empty text, though one of `columns` may be meant."""
        if columns and not self.is_settled and not self._takes_first:
            raise RLHFError(
                f"The reward {self._reward} reads {parameter!r}, which could be empty or one of "
                f"the columns {', '.join(sorted(columns))}. Set reward.ground_truth to that "
                f"column, or to {_NONE}."
            )

    def of(self, item: RewardInput, parameter: str) -> Any:
        """None if the row has none. Raises RLHFError if that has two readings."""
        row = item.canonical_columns
        if self.column:
            return _unpacked(row, self.column)
        found = [name for name in (parameter, *_PLAIN, *_POSSIBLE) if row.get(name) is not None]
        if not found:
            return None
        first, value = found[0], _unpacked(row, found[0])
        if first in (parameter, *_PLAIN) or self._takes_first:
            return value
        start = f"{item.origin}: the {parameter} of the reward {self._reward} could be"
        if other := next((name for name in found if row[name] != value), None):
            raise RLHFError(
                f"{start} the column {first!r} or {other!r}. Set reward.ground_truth to one."
            )
        if isinstance(value, str) and _WORKED_SOLUTION.search(value):
            raise RLHFError(
                f"{start} the whole worked solution in the column {first!r}, or only its final "
                f"answer. For the whole, set reward.ground_truth={first}. For the final answer, "
                "put that into a column 'ground_truth'."
            )
        return value


def _unpacked(row: Mapping[str, Any], column: str) -> Any:
    """verl's data has the ground truth inside its column `reward_model`."""
    value = row.get(column)
    return (
        value.get("ground_truth") if column == "reward_model" and isinstance(value, dict) else value
    )
