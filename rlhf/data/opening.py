"""Open each source of the `data` settings, and find its layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import datasets

from rlhf.config.data import Columns, DataConfig, DataSource, list_sources
from rlhf.data.layouts.columns import Kind, known_columns, needs_label, recognise, used_columns
from rlhf.data.layouts.prompt_template import PromptTemplate
from rlhf.data.layouts.records import Dropped, RecordReader
from rlhf.data.layouts.row_flags import find_label
from rlhf.data.layouts.survey import survey
from rlhf.data.read.sources import Table, open_objects, open_source
from rlhf.data.rows import MAX_ROW_CHARACTERS, Row
from rlhf.errors import BadRow, RLHFError
from rlhf.values import canonical

_ROWS_TO_RECOGNISE = 50
_NO_WINNER_COLUMN = "has no effect, since the rows are not read as two responses with a winner."


@dataclass(frozen=True)
class OpenedSource:
    """A source whose layout is known, and whose rows are ready to be read.

    Attributes:
        use: "train" or "eval".
        setting: The setting or flag that named the source, for messages.
        source: Its settings, with the defaults from `data` filled in.
        table: Its rows.
        reader: Turns a row into a record.
        has_messages: Whether one of its first rows has a prompt made of messages.
    """

    use: str
    setting: str
    source: DataSource
    table: Table
    reader: RecordReader
    has_messages: bool


def open_sources(
    config: DataConfig,
    kind: Kind,
    given: dict[str, Any],
    setting: str | None = None,
    has_environment: bool = False,
) -> list[OpenedSource]:
    """Open the training sources, and then the held-out ones.

    Args:
        config: The `data` settings.
        kind: What the rows are needed for.
        given: Rows that a program passed, under "train" or "eval". They replace that setting.
        setting: What messages call the sources, if not `data.train` and `data.eval`.
        has_environment: An environment starts each episode, so a row needs no prompt.
    """
    datasets.disable_progress_bars()
    opened = []
    for use, sources in (("train", config.train), ("eval", config.eval)):
        rows, named = given.get(use), setting or f"data.{use}"
        for source in list_sources(sources if rows is None else f"{use}_data"):
            filled = _with_defaults(source, config)
            item = _open(named, use, filled, rows, kind, config.skip_bad_rows, has_environment)
            if source.winners and not item.reader.reads_winners and kind != Kind.PROMPTS:
                raise RLHFError(f"{named}={source.path}: winners {_NO_WINNER_COLUMN}")
            opened.append(item)
    if config.winners and kind != Kind.PROMPTS and not any(x.reader.reads_winners for x in opened):
        raise RLHFError(f"data.winners {_NO_WINNER_COLUMN}")
    return opened


def _with_defaults(source: DataSource, config: DataConfig) -> DataSource:
    return replace(
        source,
        columns=source.columns or config.columns,
        prompt_template=source.prompt_template or config.prompt_template,
        winners=source.winners or config.winners,
        ignore_columns=source.ignore_columns or config.ignore_columns,
    )


def _open(
    setting: str,
    use: str,
    source: DataSource,
    rows: Any,
    kind: Kind,
    skip_bad_rows: bool,
    has_environment: bool,
) -> OpenedSource:
    """`rows` are those that a program passed in place of the source's path, or None."""
    where, mapping = f"{setting}={source.path}", source.columns or Columns()
    template = PromptTemplate(source.prompt_template) if source.prompt_template else None
    if rows is None:
        table = open_source(setting, use, source, known_columns(mapping, template, has_environment))
    else:
        table = open_objects(source.path, rows)
    if not skip_bad_rows:
        table = replace(table, rows=partial(_up_to_unreadable_row, table))
    head = _first_rows(table)
    if not head:
        raise RLHFError(f"{where} has no rows.")
    # Merge several rows, so that a field that only the first row lacks is still recognised.
    sample = {name: value for row in head for name, value in row.fields.items()}
    ignored = set(map(canonical, source.ignore_columns))
    try:
        if not sample and head[0].problem:
            raise BadRow(head[0].problem)
        layout, columns = recognise(kind, sample, mapping, template, ignored, has_environment)
        if needs_label(layout, kind) and "label" not in columns:
            columns["label"] = find_label(sample, ignored | used_columns(layout, kind, columns))
    except BadRow as fault:
        raise RLHFError(f"{head[0].origin}: {fault}.") from None
    winners, flags = survey(where, table, source, kind, layout, columns, {*map(canonical, sample)})
    reader = RecordReader(kind, layout, columns, template, winners, flags, has_environment)
    has_messages = any(_has_messages(reader, row) for row in head)
    return OpenedSource(use, setting, source, table, reader, has_messages)


def _up_to_unreadable_row(table: Table) -> Iterator[Row]:
    """Such a row ends the run, so don't spend time on the rest of a line of gigabytes."""
    for row in table.rows():
        yield row
        if row.problem:
            return


def _first_rows(table: Table) -> list[Row]:
    """The rows by which the layout is recognised. Very large ones are fewer."""
    head, size = [], 0
    for row in table.rows():
        head.append(row)
        size += row.size
        if len(head) == _ROWS_TO_RECOGNISE or size > 4 * MAX_ROW_CHARACTERS:
            break
    return head


def _has_messages(reader: RecordReader, row: Row) -> bool:
    try:
        return not isinstance(reader.read(row).prompt, str)
    except (BadRow, Dropped):
        return False
