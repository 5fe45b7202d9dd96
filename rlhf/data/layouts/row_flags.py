"""Columns that say whether a row is to be trained on: labels, loss flags and weights."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlhf.data.layouts.columns import Kind, Layout
from rlhf.data.layouts.fields import Fields
from rlhf.errors import BadRow
from rlhf.values import FALSE, TRUE, canonical, describe_value, spelling

log = logging.getLogger(__name__)

# Columns that judge the response. SFT doesn't learn a response that they call bad.
_LABELS = (
    *("label", "labels", "kto_tag", "desirable", "is_desirable", "correct", "is_correct"),
    *("is_good", "accepted", "approved", "is_chosen", "feedback", "thumbs", "thumbs_up", "verdict"),
)
# Under these names a number is a grade, so only a word such as "bad" is read.
_GRADES = ("rating", "quality", "status")
_LOSS_FLAGS = ("loss", "loss_mask", "train", "trainable", "train_on")
_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")
_INVERTED_LABELS = ("is_rejected", "is_bad")  # true says that the response is bad
_INVERTED = ("skip", "exclude", "ignore", *_INVERTED_LABELS)  # true leaves the row out

_BAD_WORDS = frozenset({
    *("false", "bad", "rejected", "reject", "incorrect", "wrong", "undesirable", "fail", "failed"),
    *("thumbs_down", "thumbsdown", "down", "downvote", "dislike", "disliked", "unhelpful", "👎"),
})  # fmt: skip
_GOOD_WORDS = frozenset({
    *("true", "good", "chosen", "accepted", "accept", "approved", "correct", "right", "desirable"),
    *("pass", "passed", "thumbs_up", "thumbsup", "up", "upvote", "like", "liked", "helpful", "👍"),
})  # fmt: skip
# These may judge the response, or be the classes of a classification task.
_BAD_OR_CLASS = frozenset({"0", "-1", "no", "negative"})
_GOOD_OR_CLASS = frozenset({"1", "+1", "yes", "positive"})
_BAD, _GOOD = _BAD_WORDS | _BAD_OR_CLASS, _GOOD_WORDS | _GOOD_OR_CLASS
_YES, _NO = _GOOD_OR_CLASS | {"true"}, _BAD_OR_CLASS | {"false"}
_EMPTY = frozenset({"", "null", "nan"})
_ROWS_THAT_RULE_OUT_CHANCE = 20


@dataclass(frozen=True)
class RowFlag:
    """A column that can leave a row out.

    Attributes:
        column: Its canonical name.
        drops: The values, as `spelling` gives them, that leave the row out.
        is_label: Whether it judges the response, which a column of that name may not do.
        is_mapped: Whether the user named it. Then each of its values must be a known one.
        weight: For a column of weights, the one that an ordinary row has.
    """

    column: str
    drops: frozenset[str]
    is_label: bool = False
    is_mapped: bool = False
    weight: float | None = None

    def reason_to_drop(self, row: Fields) -> str | None:
        """Why the row is left out, or None. Raises BadRow for a value that can't be honoured."""
        value = row.by_name(self.column)
        said = spelling(value)
        if said in self.drops:
            return f"{self.column} is {said}"
        if self.is_mapped and said not in _GOOD | _BAD:
            found = describe_value(value)
            raise BadRow(f"field {self.column!r} must be true or false, not {found}")
        if self.weight is not None and _as_weight(said) not in (None, self.weight):
            raise BadRow(
                f"field {self.column!r} is {said}, but rows can't be weighted: only 0 (leave the "
                "row out) and 1 are honoured. To train on all rows alike, set "
                f"data.ignore_columns={self.column}; to weight a source, give it a proportion"
            )
        return None


def possible_flags(
    kind: Kind, layout: Layout, label: str | None, taken: Collection[str]
) -> list[RowFlag]:
    """A flag for every usual name, since such a column may first appear far down a file.

    `label` is `data.columns.label`. The `taken` columns have another job, or are to be ignored.
    """
    if kind == Kind.ANSWERS:  # here every column is the reward function's
        return []
    flags = [RowFlag(name, FALSE) for name in _LOSS_FLAGS]
    flags += [RowFlag(name, TRUE) for name in _INVERTED]
    if kind != Kind.PROMPTS:
        flags += [RowFlag("rejected", frozenset({"true"}))]  # "yes" or "1" may be a rejected answer
    flags += [RowFlag(name, frozenset({"0", "false"}), weight=1.0) for name in _WEIGHTS]
    if label is None and kind == Kind.SFT:
        # Beside raw text or a preference, a number is a class or an index rather than a verdict.
        judges_one_response = layout in (Layout.RESPONSE, Layout.CONVERSATION)
        bad = _BAD if judges_one_response else _BAD_WORDS
        flags += [RowFlag(name, bad, is_label=True) for name in _LABELS]
        flags += [RowFlag(name, _BAD_WORDS, is_label=True) for name in _GRADES]
    flags = [flag for flag in flags if flag.column not in taken and flag.column != label]
    if label and kind == Kind.SFT:
        flags.append(RowFlag(label, _bad_values(label), is_mapped=True))
    return flags


def find_label(sample: Mapping[str, Any], taken: Collection[str]) -> str:
    """The column that calls a response good or bad, by its usual name, unless it is `taken`."""
    values = {canonical(name): spelling(value) for name, value in sample.items()}
    grades = [name for name in _GRADES if values.get(name) in _GOOD_WORDS | _BAD_WORDS]
    for name in (*_LABELS, *_INVERTED_LABELS, *grades):
        if name in values and name not in taken:
            return name
    raise BadRow(
        f"no field says if the response is good or bad, among {', '.join(map(repr, sample))}. Add "
        "a label that is true or false, or name one with data.columns.label=NAME"
    )


def is_good(row: Fields) -> bool:
    """What the row's label says. Raises BadRow if that is neither good nor bad."""
    name, said = row.columns["label"], spelling(row["label"])
    if said not in _GOOD | _BAD:
        raise BadRow(f"field {name!r} must be true or false, not {describe_value(row['label'])}")
    return said not in _bad_values(name)


def _bad_values(label: str) -> frozenset[str]:
    """A name such as `is_bad` swaps yes and no. A word such as "good" keeps its meaning."""
    return (_BAD - _NO) | _YES if label in (*_INVERTED, "rejected") else _BAD


def repeats_answer(label: str, response: str) -> bool:
    """Whether both say yes or both say no. Each is given as `spelling` gives it."""
    both = {label, response}
    return both <= _YES or both <= _NO


def settle_flag(where: str, flag: RowFlag, counts: Counter[str], repeats: int) -> RowFlag:
    """Decide from all the values of a column whether it is the flag that its name suggests.

    `repeats` is the number of rows in which `repeats_answer` holds. A label that leaves rows out,
    or might have, gets a warning that names the reading taken.
    """
    values = set(counts) - _EMPTY
    if flag.is_mapped:
        return flag
    if flag.weight is not None:
        weights = {_as_weight(value) for value in values} - {None, 0.0}
        return replace(flag, weight=weights.pop()) if len(weights) == 1 else flag
    if not flag.is_label:
        return _settle_switch(where, flag, counts)
    is_binary = values <= _GOOD | _BAD
    if not is_binary or (flag.column == "label" and "negative" in values):
        flag = replace(flag, drops=flag.drops & _BAD_WORDS)
    # In a yes-or-no task the label repeats the answer, and "no" is as good an answer as "yes".
    if repeats == counts.total() >= _ROWS_THAT_RULE_OUT_CHANCE:
        flag = replace(flag, drops=frozenset())
    _explain_label(where, flag, counts)
    return flag


def _settle_switch(where: str, flag: RowFlag, counts: Counter[str]) -> RowFlag:
    """Settle a column such as `skip` or `loss`, and warn of kept rows whose value is unclear."""
    values = set(counts) - _EMPTY
    odd = values - _GOOD - _BAD
    is_mostly_odd = sum(counts[x] for x in odd) > sum(counts[x] for x in values - odd)
    if flag.column == "rejected" and is_mostly_odd:
        return replace(flag, drops=frozenset())  # it holds answers, of which one may be "True"
    keeps = _NO if "true" in flag.drops else _YES
    if any(_as_weight(value) is not None for value in odd):  # counts, or a measured loss
        flag = replace(flag, drops=flag.drops - {"0", "1"})
    if values != odd and (unclear := _rows_with(flag.column, counts, values - flag.drops - keeps)):
        log.warning(
            "%s: training on %s, which is not clearly true or false. Correct those values, or "
            "set data.ignore_columns=%s if that column means something else.",
            *(where, unclear, flag.column),
        )
    return flag


def _rows_with(column: str, counts: Counter[str], values: Collection[str]) -> str:
    """A phrase for the rows that have one of `values`. It is empty if there are none."""
    found = sorted(value for value in values if counts[value])
    if not found:
        return ""
    share = f"{sum(counts[value] for value in found):,} of {counts.total():,} rows"
    listed = " or ".join(found[:5]) + (" or the like" if len(found) > 5 else "")
    return f"the {share} whose {column!r} is {listed}"


def _explain_label(where: str, flag: RowFlag, counts: Counter[str]) -> None:
    rows_with = partial(_rows_with, flag.column, counts)
    if dropped := rows_with(flag.drops):
        log.warning(
            "%s: leaving out %s, as bad responses. If that column means something else, set "
            "data.ignore_columns=%s.",
            *(where, dropped, flag.column),
        )
    elif (kept := rows_with(_BAD)) and flag.column not in _GRADES:
        log.warning(
            "%s: training on %s, since that column seems to hold classes. If it marks bad "
            "responses, set data.columns.label=%s; if not, data.ignore_columns=%s.",
            *(where, kept, flag.column, flag.column),
        )
    has_verdicts = any(counts[word] for word in _GOOD_WORDS | _BAD_WORDS)
    if has_verdicts and (unknown := rows_with(set(counts) - _GOOD - _BAD - _EMPTY)):
        log.warning("%s: training on %s, which is not a known word for bad.", where, unknown)


def _as_weight(said: str) -> float | None:
    """The number that a value spells, if it spells one."""
    try:
        number = float(said.replace(",", "."))
    except ValueError:
        return None
    return None if math.isnan(number) else number
