"""Read a row's responses, and the scores that put them in order."""

from typing import Any

from rlhf.batch import Messages
from rlhf.chat.messages import as_list
from rlhf.data.layouts.columns import ITEM_RATING_SIGNS, ITEM_TEXT_KEYS, REQUIRED_PARTS, Layout
from rlhf.data.layouts.fields import Fields, as_number, text_or_messages
from rlhf.data.layouts.winners import WinnerColumn
from rlhf.errors import BadRow

MAX_RESPONSES = 256  # in a row. Every two make a pair, so 256 already make 32,640.
Responses = list[str | Messages]


def read_responses(
    row: Fields, layout: Layout, winners: WinnerColumn | None
) -> tuple[Responses, list[float]]:
    """The row's responses, and a score for each. Higher is better, and only the order matters."""
    if layout in (Layout.RESPONSE, Layout.TARGET):
        return [row.text_or_messages("response")], [0.0]
    if layout == Layout.CHOSEN:
        chosen, rejected = _one_or_several(row, "chosen"), _one_or_several(row, "rejected")
        return chosen + rejected, [0.0] * len(chosen) + [-1.0] * len(rejected)
    if "response_a" not in REQUIRED_PARTS[layout]:
        return _listed_responses(row, layout)
    sides = [row.text_or_messages("response_a"), row.text_or_messages("response_b")]
    if winners is None:
        return sides, [row.flag_or_number("score_a"), row.flag_or_number("score_b")]
    scores = winners.scores(row)
    # A cost is higher for the response that is less safe.
    return sides, scores[::-1] if layout == Layout.SAFETY else scores


def _one_or_several(row: Fields, part: str) -> Responses:
    """A list of texts or of conversations is several responses. A list of messages is one."""
    items = row.optional(part)
    if not isinstance(items, list) or not items or isinstance(items[0], dict):
        return [row.text_or_messages(part)]
    return _each_response(items, row.columns[part])


def _each_response(items: list[Any], name: str) -> Responses:
    if len(items) > MAX_RESPONSES:
        raise BadRow(f"field {name!r} has {len(items):,} responses; the limit is {MAX_RESPONSES}")
    return [text_or_messages(item, f"{name}[{i}]") for i, item in enumerate(items)]


def _listed_responses(row: Fields, layout: Layout) -> tuple[Responses, list[float]]:
    parts = REQUIRED_PARTS[layout]
    name = row.columns[parts[0]]
    items = as_list(row[parts[0]], name)
    if layout == Layout.SCORED:
        scores = row.numbers("scores")
    elif layout == Layout.RANKED:
        scores = [-rank for rank in row.numbers("ranks")]
    elif layout == Layout.RATED_ITEMS:
        rated = [_rated_item(item, f"{name}[{index}]") for index, item in enumerate(items)]
        items, scores = [text for text, _ in rated], [score for _, score in rated]
    else:
        scores = [-position for position in range(len(items))]
    if not items:
        raise BadRow(f"field {name!r} has no responses")
    if len(scores) != len(items):
        raise BadRow(f"field {name!r} has {len(items)} responses and {len(scores)} {parts[-1]}")
    return _each_response(items, name), scores


def _rated_item(item: Any, field: str) -> tuple[Any, float]:
    """The response and the score of an object such as {"answer": ..., "rank": 1}."""
    keys = [key for key in item if item[key] is not None] if isinstance(item, dict) else []
    text = next((key for key in ITEM_TEXT_KEYS if key in keys), None)
    rating = next((key for key in ITEM_RATING_SIGNS if key in keys), None)
    if text is None or rating is None:
        raise BadRow(f"field {field!r} must be an object with a response, and a rank or a score")
    return item[text], ITEM_RATING_SIGNS[rating] * as_number(item[rating], f"{field}.{rating}")
