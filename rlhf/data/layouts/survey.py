"""Settle what a source's winner and label columns mean, from one pass over all their values.

One row can't tell: a winner of 1 is the first response among 1s and 2s, and the second among 0s
and 1s. A source without such columns needs no such pass.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from rlhf.config.data import DataSource
from rlhf.data.layouts.columns import REQUIRED_PARTS, Kind, used_columns
from rlhf.data.layouts.records import RecordReader
from rlhf.data.layouts.row_flags import possible_flags, repeats_answer, settle_flag
from rlhf.data.layouts.winners import WinnerColumn, choose_winner_values
from rlhf.data.read.sources import Table
from rlhf.data.rows import Row
from rlhf.errors import RLHFError
from rlhf.values import canonical, spelling

_MOST_VALUES = 1000  # in a column; further distinct values are counted as "other"


def survey(
    where: str, table: Table, source: DataSource, reader: RecordReader, present: Collection[str]
) -> RecordReader:
    """`reader` with its flags and winners. `present` are the columns of the source's first rows."""
    kind, layout, columns = reader.kind, reader.layout, reader.columns
    taken = used_columns(layout, kind, columns).union(source.ignore_columns)
    flags = possible_flags(kind, layout, columns.get("label"), taken)
    part = next((x for x in ("winner", "safer") if x in REQUIRED_PARTS[layout]), None)
    wanted = {flag.column for flag in flags if flag.column in present and kind != Kind.PROMPTS}
    if part and not source.winners:
        wanted.add(columns[part])
    rows = table.rows() if wanted else ()
    counts, repeats = _count_values(rows, wanted, columns.get("response", ""))
    for index, flag in enumerate(flags):
        if flag.column in counts:
            flags[index] = settle_flag(where, flag, counts[flag.column], repeats[flag.column])
    if kind == Kind.PROMPTS:
        reader = replace(reader, marks=flags)
    else:
        reader = replace(reader, flags=[flag for flag in flags if flag.drops])
    if part is None:
        return reader
    sides = (columns["response_a"], columns["response_b"])
    values = tuple(map(spelling, source.winners or ()))
    if len(set(values)) < len(values):
        raise RLHFError(f"{where}: data.winners=[{','.join(values)}] names a value twice.")
    values = values or choose_winner_values(where, columns[part], sides, counts[columns[part]])
    return replace(reader, winners=WinnerColumn(part, sides, values, bool(source.winners)))


def _count_values(
    rows: Iterable[Row], names: Collection[str], response: str
) -> tuple[dict[str, Counter[str]], Counter[str]]:
    """For each column in `names`: its values' counts, and how often it repeats `response`."""
    repeats: Counter[str] = Counter()
    counts: dict[str, Counter[str]] = {name: Counter() for name in names}
    for row in rows:
        values = {canonical(name): value for name, value in row.fields.items()}
        answer = spelling(values.get(response))
        for name, counter in counts.items():
            said = spelling(values.get(name))
            counter[said if said in counter or len(counter) < _MOST_VALUES else "other"] += 1
            repeats[name] += repeats_answer(said, answer)
    return counts, repeats
