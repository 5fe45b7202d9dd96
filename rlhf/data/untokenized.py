"""Read rows as text, for commands that score them. Each reward does its own tokenizing."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlhf.batch import Prompt
from rlhf.chat.messages import with_system
from rlhf.config.data import DataConfig
from rlhf.data.cache import TableStats
from rlhf.data.layouts.columns import Kind
from rlhf.data.layouts.records import CUT_OFF, Dropped
from rlhf.data.opening import open_sources
from rlhf.errors import BadRow

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UntokenizedRow:
    """A row's place in its file, all its fields, and the prompt and responses found in them."""

    origin: str
    fields: dict[str, Any]
    prompt: Prompt
    responses: list[str]
    scores: list[float]  # the row's own ranking; higher is better
    finished: list[bool]  # False for a response that the row says was cut off


def read_untokenized(
    config: DataConfig, kind: Kind, given: dict[str, Any], setting: str
) -> Iterator[UntokenizedRow]:
    """Yield every usable row. After each source, warn of the rows that were left out."""
    for item in open_sources(config, kind, given, setting):
        stats = TableStats()
        for row in item.table.rows():
            try:
                record = item.reader.read(row)
                if any(len(turns) > 1 or turns[0].get("tool_calls") for turns in record.responses):
                    raise Dropped("the response is more than a text")
            except (Dropped, BadRow) as fault:
                stats.drop(row, fault, config.skip_bad_rows)
            else:
                responses = [turns[0]["content"] for turns in record.responses]
                prompt = with_system(record.prompt, config.system)
                finished = [CUT_OFF not in turns[0] for turns in record.responses]
                yield UntokenizedRow(
                    row.origin, row.fields, prompt, responses, record.scores, finished
                )
        for why, count in stats.dropped.most_common():
            log.warning("Left out %d rows of %s: %s.", count, item.table.name, why)
