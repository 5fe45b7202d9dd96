"""Settle what a source's winner and label columns mean, from one pass over all their values.

One row can't tell: a winner of 1 is the first response among 1s and 2s, and the second among 0s
and 1s. A source without such columns needs no such pass.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from rlhf.config.data import DataSource
from rlhf.data.layouts.columns import REQUIRED_PARTS, Kind, Layout, used_columns
from rlhf.data.layouts.row_flags import RowFlag, possible_flags, repeats_answer, settle_flag
from rlhf.data.layouts.winners import WinnerColumn, choose_winner_values
from rlhf.data.read.sources import Table
from rlhf.data.rows import Row
from rlhf.errors import RLHFError
from rlhf.values import canonical, spelling

_MOST_VALUES = 1000  # in a column; further distinct values are counted as "other"


def survey(
    where: str,
    table: Table,
    source: DataSource,
    kind: Kind,
    layout: Layout,
    columns: dict[str, str],
    present: Collection[str],
) -> tuple[WinnerColumn | None, list[RowFlag]]:
    """How the source's winners are read, if it has any; and the flags that can leave a row out.

    Args:
        where: The setting with its value, for warnings.
        table: The source's rows.
        source: Its options.
        kind: What the rows are needed for.
        layout: Their layout.
        columns: The column of each part.
        present: The canonical names of the columns that its first rows have.
    """
    taken = used_columns(layout, kind, columns) | set(map(canonical, source.ignore_columns))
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
    if part is None:
        return None, flags
    sides = (columns["response_a"], columns["response_b"])
    if not source.winners:
        values = choose_winner_values(where, columns[part], sides, counts[columns[part]])
        return WinnerColumn(part, sides, values, is_set_by_user=False), flags
    values = tuple(map(spelling, source.winners))
    if len(set(values)) < len(values):
        raise RLHFError(f"{where}: data.winners=[{','.join(values)}] names a value twice.")
    return WinnerColumn(part, sides, values, is_set_by_user=True), flags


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
