"""Settle what a source's winner and label columns mean, from one pass over all their values.

One row can't tell: a label of 0 is a class among 0, 1, 2 and 3, and may be a verdict among 0 and 1.
A source without such columns needs no such pass.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from rlhf.config.data import DataSource
from rlhf.data.layouts.columns import REQUIRED_PARTS, Kind, Layout, used_columns
from rlhf.data.layouts.records import RecordReader
from rlhf.data.layouts.row_flags import RowFlag, possible_flags, settle_flag
from rlhf.data.layouts.winners import WinnerColumn, choose_winner_values
from rlhf.data.read.sources import Table
from rlhf.data.rows import Row
from rlhf.data.rules import Rule
from rlhf.errors import RLHFError
from rlhf.values import canonical, spelling

_MOST_VALUES = 1000  # of a column, which are enough to show that it holds no flags


@dataclass
class _Column:
    """The values of a column, and for each the words that all its rows' responses start with."""

    counts: Counter[str] = field(default_factory=Counter)
    starts: dict[str, list[str]] = field(default_factory=dict)

    def add(self, said: str, words: list[str]) -> None:
        if said in self.counts or len(self.counts) < _MOST_VALUES:
            self.counts[said] += 1
            shared = self.starts.setdefault(said, words)
            while shared != words[: len(shared)]:
                shared = self.starts[said] = shared[:-1]

    @property
    def follows_response(self) -> bool:
        """Whether a response's first words tell the value, in more than one row for each."""
        starts = list(self.starts.values())
        if len(starts) < 2 or min(self.counts.values()) < 2:
            return False
        return all(sum(x[: len(start)] == start for x in starts) == 1 for start in starts)


def survey(
    where: str,
    table: Table,
    source: DataSource,
    reader: RecordReader,
    present: Collection[str],
    is_trained: bool,
) -> RecordReader:
    """`reader` with its flags and winners. `present` are the columns of the source's first rows."""
    columns, rules = reader.columns, reader.rules
    flags = _possible_flags(reader, source, is_trained)
    part = next((x for x in ("winner", "safer") if x in REQUIRED_PARTS[reader.layout]), None)
    wanted = {flag.column for flag in flags if flag.column in present}
    if part and not source.winners:
        wanted.add(columns[part])
    found = _read_columns(table.rows() if wanted else (), wanted, reader)
    for index, flag in enumerate(flags):
        if seen := found.get(flag.column):
            flags[index] = settle_flag(where, flag, set(seen.counts), seen.follows_response, rules)
        else:
            flags[index] = replace(flag, is_late=rules.has(Rule.ROW_CHECKS))
    reader = replace(reader, flags=[flag for flag in flags if flag.drops])
    if part is None:
        return reader
    name, sides = columns[part], (columns["response_a"], columns["response_b"])
    values = tuple(map(spelling, source.winners or ()))
    if len(set(values)) < len(values):
        raise RLHFError(f"{where}: data.winners=[{','.join(values)}] names a value twice.")
    values = values or choose_winner_values(where, name, sides, found[name].counts, rules)
    return replace(reader, winners=WinnerColumn(part, sides, values, bool(source.winners)))


def _possible_flags(reader: RecordReader, source: DataSource, is_trained: bool) -> list[RowFlag]:
    if not reader.rules.has(Rule.PROMPT_FLAGS if reader.kind == Kind.PROMPTS else Rule.FLAGS):
        return []
    kind, layout, columns = reader.kind, reader.layout, reader.columns
    taken = used_columns(layout, kind, columns).union(source.ignore_columns)
    if kind == Kind.PROMPTS and reader.template:
        taken.update(reader.template.columns)
    return possible_flags(kind, layout, columns.get("label"), taken, is_trained)


def _read_columns(
    rows: Iterable[Row], names: Collection[str], reader: RecordReader
) -> dict[str, _Column]:
    found = {name: _Column() for name in names}
    part = {Layout.RESPONSE: "response", Layout.CONVERSATION: "messages"}.get(reader.layout, "")
    for row in rows:
        values = {canonical(name): value for name, value in reader.named(row).items()}
        words = _first_words(values.get(reader.columns.get(part, "")))
        for name, column in found.items():
            column.add(spelling(values.get(name)), words)
    return found


def _first_words(response: Any) -> list[str]:
    """How a response begins. It is a text, or the last of some messages."""
    if isinstance(response, list) and response and isinstance(response[-1], dict):
        response = response[-1].get("content", response[-1].get("value"))
    return re.findall(r"\w+", response[:100].casefold()) if isinstance(response, str) else []
