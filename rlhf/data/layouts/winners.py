"""Read the column that says which of two responses won."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.data.layouts.fields import Fields
from rlhf.data.rules import Rules
from rlhf.errors import BadRow
from rlhf.values import describe_value, spelling

FIRST, SECOND, TIE = 0, 1, 2
_SCORES = {FIRST: [1.0, 0.0], SECOND: [0.0, 1.0], TIE: [0.0, 0.0]}
_WORDS = {
    **dict.fromkeys(("a", "left", "first", "a>b", "a>>b", "b<a"), FIRST),
    **dict.fromkeys(("b", "right", "second", "b>a", "b>>a", "a<b"), SECOND),
}
_TIE = re.compile(r"(tie|draw|equal|same|both|neither|none|no_(pref|winner|diff)).*|a?=b?|0\.5")
# What people write around the name of a side, as in "Model A" and "response_1_is_better".
_NOUN = r"model|response|answer|output|completion|assistant|option|candidate|summary"
_SIDE = re.compile(
    rf"(?:(?P<noun>{_NOUN})_?)?\(?(?P<side>[ab012]|left|right|first|second)\)?(?:_(?:{_NOUN}))?"
    r"(?:_?(?:(?:is_)?(?:much_|slightly_)?(?:better|preferred)|wins?|won|vote))?"
)
_DIGITS = ("0", "1", "2")


@dataclass(frozen=True)
class WinnerColumn:
    """How the values of one winner column are read.

    Attributes:
        part: "winner", or "safer" for a cost model.
        sides: The names of the two responses' columns.
        values: The values that mean the first response, the second, and optionally a tie.
        is_set_by_user: Whether `values` is `data.winners`. Then the usual names of the sides are
            not read, since the user may have turned them around.
    """

    part: str
    sides: tuple[str, str]
    values: tuple[str, ...]
    is_set_by_user: bool

    def scores(self, row: Fields) -> list[float]:
        """The two responses' scores: 1 for the winner, and otherwise 0."""
        value = row[self.part]
        outcome = self._outcome(value, row)
        if outcome is not None:
            return _SCORES[outcome]
        first, second = self.values[:2] or _suffixes(self.sides)
        tie = self.values[TIE] if len(self.values) > TIE else "tie"
        raise BadRow(
            f"field {row.columns[self.part]!r} must be {first}, {second} or {tie}, not "
            f"{describe_value(value)}. Other values can be named: data.winners=[FIRST,SECOND,TIE]"
        )

    def _outcome(self, value: Any, row: Fields) -> int | None:
        said = spelling(value)
        if said in self.values:
            return self.values.index(said)
        if not self.is_set_by_user:
            outcome = _named_side(said, self.sides)
            if outcome is None and said not in _DIGITS:
                outcome = _quoted_side(value, self.sides, row)
            if outcome is not None:
                return outcome
        return TIE if _TIE.fullmatch(said) else None


def choose_winner_values(
    where: str, column: str, sides: tuple[str, str], counts: Mapping[str, int], rules: Rules
) -> tuple[str, ...]:
    """`WinnerColumn.values` for a column with these `counts` of its values in the whole source.

    Data sets disagree on what numbers mean, so they count only if the two columns end in them.
    """
    numbers, endings = sorted(x for x in counts if re.fullmatch(r"-?\d+", x)), _suffixes(sides)
    if set(numbers) <= set(endings):
        return endings if numbers else ()
    if "2" in numbers:
        readings = ("1,2,0", "0,1,2") if "0" in numbers else ("1,2", "2,1")
    else:
        readings = ("-1,1,0", "1,-1,0") if "-1" in numbers else ("0,1", "1,0")
    one, other = (
        f"if {x.split(',')[0]} means that {sides[0]} wins, set data.winners=[{x}]" for x in readings
    )
    found = ", ".join(f"{x} in {counts[x]:,}" for x in numbers[:9])
    doubt = (
        f"{where}: the numbers in {column!r} ({found} of the rows) can be read in more than "
        f"one way. See what the data set's description says: {one}; {other}. The order is "
        "[FIRST,SECOND,TIE]."
    )
    return rules.numbered_winners(endings, numbers, doubt)


def _suffixes(sides: Sequence[str]) -> tuple[str, str]:
    """How the responses' columns end: 0 and 1, or 1 and 2. Any others count as a and b."""
    ends = (sides[FIRST][-1], sides[SECOND][-1])
    return ends if ends in (("0", "1"), ("1", "2")) else ("a", "b")


def _named_side(said: str, sides: Sequence[str]) -> int | None:
    """The side that a value names, as "b", "Model B", "right" and "Response 2" do."""
    if said in sides:
        return sides.index(said)
    found = _SIDE.fullmatch(said)
    if not found:
        return _WORDS.get(said)
    if found["noun"] and found["side"] in _suffixes(sides):
        return _suffixes(sides).index(found["side"])
    return _WORDS.get(found["side"])


def _quoted_side(value: Any, sides: Sequence[str], row: Fields) -> int | None:
    """The side whose text the value repeats, or the name of whose model, as in `model_a`."""
    models = [f"model_{suffix}" for suffix in _suffixes(sides)]
    for columns in (sides, models):
        matches = [isinstance(value, str) and row.by_name(name) == value for name in columns]
        if matches.count(True) == 1 and value.strip():
            return matches.index(True)
    return None
