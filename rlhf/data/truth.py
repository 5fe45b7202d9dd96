"""Find a row's reference answer, for a reward or an environment that has its own name for it."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from rlhf.data.rules import Rule, Rules
from rlhf.errors import RLHFError, did_you_mean
from rlhf.values import canonical

_PLAIN = ("ground_truth", "reward_model")  # columns that can mean nothing else
_POSSIBLE = ("labels", "label", "answer")
_FOR_TEMPLATE = {"prompt", "messages", "system", "tools", "chat_template_kwargs"}
_NONE = "none"
_WORKED_SOLUTION = re.compile(r"\S\s*\n####|[^\W\d_]{2} [^\W\d_]{2}.{0,200}?\\boxed\b", re.DOTALL)


class GroundTruth:
    """Where one reward or environment finds its reference answers.

    Attributes:
        column: The one that the settings name, if they do.
        is_settled: They do, or the data has a column that may hold it.
    """

    def __init__(
        self, reader: str, key: str, column: str | None, columns: Collection[str], rules: Rules
    ) -> None:
        """`reader` names the reward or the environment, and the setting `key` gives `column`."""
        self._reader, self._key, self._guesses = reader, key, not rules.has(Rule.GROUND_TRUTH)
        self.column, self._columns = column and canonical(column), set(map(canonical, columns))
        if self.column and self.column not in {*self._columns, _NONE}:
            hint = did_you_mean(self.column, self._columns)
            raise RLHFError(f"{key}={column} is no data column.{hint}")
        self.is_settled = bool(self.column or self._columns & {*_PLAIN, *_POSSIBLE})

    def require_no_other_column(self, name: str) -> None:
        """For a reader that would get empty text, though some column may be meant."""
        others = self._columns - _FOR_TEMPLATE
        if others and not self.is_settled and not self._guesses:
            raise RLHFError(
                f"The {name} of {self._reader} could be empty or one of the columns "
                f"{', '.join(sorted(others))}. Set {self._key} to that column, or to {_NONE}."
            )

    def of(self, columns: Mapping[str, Any], name: str, origin: str) -> Any:
        """What the reader gets as `name`, or None. Raises RLHFError if that has two readings."""
        row = {canonical(column): value for column, value in columns.items()}
        if isinstance(row.get("reward_model"), dict):  # as in verl's data
            row["reward_model"] = row["reward_model"].get("ground_truth")
        if self.column:
            return row.get(self.column)
        found = [column for column in (name, *_PLAIN, *_POSSIBLE) if row.get(column) is not None]
        if not found:
            return None
        first, value = found[0], row[found[0]]
        if first in _PLAIN or self._guesses:
            return value
        start = f"{origin}: the {name} of {self._reader} could be"
        if other := next((column for column in found if str(row[column]) != str(value)), None):
            raise RLHFError(f"{start} the column {first!r} or {other!r}. Set {self._key} to one.")
        if first != name and isinstance(value, str) and _WORKED_SOLUTION.search(value):
            raise RLHFError(
                f"{start} the whole worked solution in the column {first!r}, or only its final "
                f"answer. For the whole, set {self._key}={first}. For the final answer, put that "
                "into a column 'ground_truth'."
            )
        return value
