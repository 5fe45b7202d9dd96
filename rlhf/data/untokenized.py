"""Read rows as text, for commands that score them. Each reward does its own tokenizing."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlhf.batch import Messages, Prompt
from rlhf.chat.messages import with_system
from rlhf.config.data import DataConfig
from rlhf.data.cache import TableStats
from rlhf.data.layouts.columns import Kind
from rlhf.data.layouts.records import Dropped
from rlhf.data.opening import open_sources
from rlhf.errors import BadRow

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UntokenizedRow:
    """A row's place in its file, all its fields, and the prompt and responses found in them."""

    origin: str
    fields: dict[str, Any]
    prompt: Prompt
    responses: list[Messages]
    scores: list[float]  # the row's own ranking; higher is better
    labels: list[float]  # see `Record.labels`
    source: str
    subset: str | None


def read_untokenized(
    config: DataConfig,
    kind: Kind,
    given: dict[str, Any],
    setting: str,
    only: set[str] | None = None,
) -> Iterator[UntokenizedRow]:
    """Yield every usable row. After each source, warn of the rows that were left out.

    Only a response that is compared with another may have several turns. If `only` is given,
    rows with other origins are passed over.
    """
    for item in open_sources(config, kind, given, setting):
        stats = TableStats()
        for row in item.table.rows():
            if only is not None and row.origin not in only:
                continue
            try:
                record, row = item.images.read(row, {})
                for *earlier, last in record.responses:
                    if last.get("tool_calls") or (earlier and kind == Kind.ANSWERS):
                        raise Dropped("the response is more than a text")
            except (Dropped, BadRow) as fault:
                stats.drop(row, fault, config.skip_bad_rows)
            else:
                prompt = with_system(record.prompt, config.system)
                read = (prompt, record.responses, record.scores, record.labels)
                names = (item.source_of(row), item.name_in(row, "subset"))
                yield UntokenizedRow(row.origin, row.fields, *read, *names)
        for why, count in stats.dropped.most_common():
            log.warning("Left out %d rows of %s: %s.", count, item.table.name, why)
