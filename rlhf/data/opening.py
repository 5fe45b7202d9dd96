"""Open each source of the `data` settings, and find its layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from rlhf.config.data import Columns, DataConfig, DataSource, list_sources
from rlhf.data.layouts.columns import (
    TRAINS_RESPONSES,
    Kind,
    known_columns,
    needs_label,
    recognise,
    used_columns,
)
from rlhf.data.layouts.prompt_template import PromptTemplate
from rlhf.data.layouts.records import CUT_OFF_COLUMNS, Dropped, RecordReader
from rlhf.data.layouts.rivals import find_rivals
from rlhf.data.layouts.row_flags import find_label
from rlhf.data.layouts.row_images import ImageReader
from rlhf.data.layouts.survey import survey
from rlhf.data.read.local_files import short_name
from rlhf.data.read.sources import Table, open_objects, open_source
from rlhf.data.rows import MAX_ROW_CHARACTERS, Row, chunked
from rlhf.data.rules import TODAY, Rule, Rules
from rlhf.errors import BadRow, RLHFError
from rlhf.values import as_name, canonical, spelling

_ROWS_TO_RECOGNISE = 50
_NO_WINNER_COLUMN = "has no effect, since the rows are not read as two responses with a winner."


@dataclass(frozen=True)
class OpenedSource:
    """A source whose layout is known, and whose rows are ready to be read."""

    use: str  # "train" or "eval"
    where: str  # the setting or flag that named it, with its value, for messages
    source: DataSource  # with the defaults from `data`, and canonical names in `ignore_columns`
    table: Table
    reader: RecordReader
    images: ImageReader  # which reads a row through `reader`
    has_messages: bool  # as the prompt of one of its first rows

    def source_of(self, row: Row) -> str:
        """The name of the row's source."""
        named = self.source.source or self.name_in(row, "data_source")
        return named or (short_name(row.file) if row.file else self.short_name)

    def name_in(self, row: Row, column: str) -> str | None:
        """The row's value in the column with this canonical name, unless that is ignored."""
        if column in self.source.ignore_columns:
            return None
        cells = self.reader.named(row)
        return as_name(next((x for name, x in cells.items() if canonical(name) == column), None))

    @cached_property
    def short_name(self) -> str:
        return short_name(self.source.path)


def open_sources(
    config: DataConfig,
    kind: Kind,
    given: dict[str, Any],
    setting: str | None = None,
    has_environment: bool = False,
    rules: Rules = TODAY,
) -> list[OpenedSource]:
    """Open the training sources, and then the held-out ones.

    `given` has the rows that a program passed, under "train" or "eval", in place of that setting.
    `setting` is what messages call the sources, if not `data.train` and `data.eval`.
    """
    opened = []
    for use, sources in (("train", config.train), ("eval", config.eval)):
        rows, named = given.get(use), setting or f"data.{use}"
        for source in list_sources(sources if rows is None else f"{use}_data"):
            item = _open(named, use, source, rows, kind, config, has_environment, rules)
            if source.winners and not item.reader.winners and kind != Kind.PROMPTS:
                raise RLHFError(f"{item.where}: winners {_NO_WINNER_COLUMN}")
            opened.append(item)
    if config.winners and kind != Kind.PROMPTS and not any(x.reader.winners for x in opened):
        raise RLHFError(f"data.winners {_NO_WINNER_COLUMN}")
    return opened


def open_rows(
    config: DataConfig, kind: Kind, rows: Any, has_environment: bool, rules: Rules
) -> OpenedSource:
    """Open training rows that a program passes during a run. No setting names them."""
    source = DataSource(path="rows")
    return _open("", "train", source, rows, kind, config, has_environment, rules)


def _open(
    setting: str,
    use: str,
    source: DataSource,
    rows: Any,
    kind: Kind,
    config: DataConfig,
    has_environment: bool,
    rules: Rules,
) -> OpenedSource:
    """`rows` are those that a program passed in place of the source's path, or None."""
    source = replace(
        source,
        columns=source.columns or config.columns,
        prompt_template=source.prompt_template or config.prompt_template,
        winners=source.winners or config.winners,
        ignore_columns=list(map(canonical, source.ignore_columns or config.ignore_columns)),
    )
    where = f"{setting}={source.path}" if setting else source.path
    mapping = source.columns or Columns()
    template = PromptTemplate(source.prompt_template) if source.prompt_template else None
    if rows is None:
        known = known_columns(mapping, template, has_environment)
        table = open_source(setting, use, source, known, rules)
    else:
        table = open_objects(source.path, rows, rules)
    if not config.skip_bad_rows:
        table = replace(table, rows=partial(_up_to_unreadable_row, table))
    head = next(chunked(table.rows(), _ROWS_TO_RECOGNISE, 4 * MAX_ROW_CHARACTERS), [])
    if not head:
        raise RLHFError(f"{where} has no rows.")
    # Merge several rows, so that a field that only the first row lacks is still recognised.
    sample = {name: value for row in head for name, value in row.fields.items()}
    ignored = set(source.ignore_columns)
    try:
        if not sample and head[0].problem:
            raise BadRow(head[0].problem)
        layout, columns = recognise(
            kind, sample, mapping, template, ignored, has_environment, rules
        )
        if needs_label(layout, kind) and "label" not in columns:
            columns["label"] = find_label(sample, ignored | used_columns(layout, kind, columns))
    except BadRow as fault:
        raise RLHFError(f"{head[0].origin}: {fault}.") from None
    rivals = find_rivals(kind, layout, columns, source) if rules.has(Rule.ROW_CHECKS) else {}
    if has_environment:  # which gets the whole row, and may show any of it
        rivals.pop("prompt", None)
    classes = _named_classes(table, kind, columns, source) if rules.has(Rule.FEATURES) else {}
    needs_end = kind in (*TRAINS_RESPONSES, Kind.ANSWERS)
    cut_off = CUT_OFF_COLUMNS - ignored if needs_end and rules.has(Rule.CUT_OFF) else frozenset()
    reader = RecordReader(
        kind, layout, columns, template, has_environment, rules, classes, rivals, cut_off
    )
    is_trained = not setting or setting in ("data.train", "ptx.data")
    reader = survey(where, table, source, reader, set(map(canonical, sample)), is_trained)
    has_messages = any(_has_messages(reader, row) for row in head)
    images = ImageReader.of(reader, head, ignored, table.folder)
    return OpenedSource(use, where, source, table, reader, images, has_messages)


def _named_classes(
    table: Table, kind: Kind, columns: dict[str, str], source: DataSource
) -> dict[str, list[str]]:
    """The columns whose classes are read by name: not a target, or winners set by their index."""
    if kind == Kind.REGRESSION:
        return {}
    winners = set(map(spelling, source.winners or ()))
    return {
        column: names
        for column, names in table.classes.items()
        if canonical(column) not in (columns.get("winner"), columns.get("safer"))
        or not (winners and winners.isdisjoint(map(spelling, names)))
    }


def _up_to_unreadable_row(table: Table) -> Iterator[Row]:
    """Such a row ends the run, so don't spend time on the rest of a line of gigabytes."""
    for row in table.rows():
        yield row
        if row.problem:
            return


def _has_messages(reader: RecordReader, row: Row) -> bool:
    try:
        return not isinstance(reader.read(row).prompt, str)
    except (BadRow, Dropped):
        return False
