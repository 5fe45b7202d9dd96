"""The rules by which a run reads its data. A resumed run keeps those that it started with.

A new run has them all, and refuses an input that has several readings. `checkpoint/upgrade.py`
has the rules of earlier releases.
"""

from collections.abc import Collection, Sequence
from enum import StrEnum, auto
from typing import Any, TypeVar

from rlhf.errors import RLHFError

_T = TypeVar("_T")


class Rule(StrEnum):
    """A rule that some release did not have."""

    FLAGS = auto()  # a label, a loss flag or a weight can leave a row out
    TURN_LISTS = auto()  # a cell may list one party's turns
    CONVERSATIONS = auto()  # no `context` replaces one, and `system` and `history` go before it
    PROMPT_FLAGS = auto()  # a flag can leave out a prompt, too
    ROW_CHECKS = auto()  # a single row is refused if it has two readings
    CUT_OFF = auto()  # no stop is trained after a response that was cut off
    TRAJECTORIES = auto()  # compared conversations may part before their last turn
    JSON_SPLITS = auto()  # a JSON object's lists may be splits
    FEATURES = auto()  # a data set's transform and the names of its classes count
    FINISHED = auto()  # a reward's `finished` and `final_answers` are not columns
    TOOL_TEMPLATE = auto()  # a row with tools gets the chat template named tool_use
    GROUND_TRUTH = auto()  # a reference answer is refused if it has two readings
    SHARE_BY_SOURCE = auto()  # `data.eval_share` is taken from each source
    IMAGES = auto()  # they are read, and a model that sees them renders text as its processor does


class Rules:
    """The rules of a new run.

    Attributes:
        lacks: The rules that don't apply.
        default_limit: The most tokens in a row if no setting says. None is all the model holds.
        unread_files: A pattern for the names of a folder's files that are not taken for data.
    """

    lacks: frozenset[Rule] = frozenset()
    default_limit: int | None = None
    unread_files: str = r"readme.*\.txt|licen[cs]e([-.].*)?\.txt|dataset_infos?\.json"

    def has(self, rule: Rule) -> bool:
        return rule not in self.lacks

    def choose(self, readings: Sequence[_T], doubt: str | None) -> _T:
        """The first reading, unless there is a `doubt`: the message that refuses the input."""
        if doubt:
            raise RLHFError(doubt)
        return readings[0]

    def cells(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row as rewards and environments get it."""
        return row

    def numbered_winners(
        self, endings: tuple[str, str], numbers: Collection[str], doubt: str
    ) -> tuple[str, ...]:
        """`data.winners` for a column whose `numbers` are not the responses' columns' `endings`."""
        raise RLHFError(doubt)


TODAY = Rules()
