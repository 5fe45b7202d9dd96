"""Recognise a source's layout from the names of its columns.

A *part* is the job that a column does in a row, such as "prompt", "chosen" or "winner". A *layout*
is a set of parts that together make a usable row.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from enum import StrEnum
from typing import Any

from rlhf.chat.messages import as_list, to_messages
from rlhf.config.data import Columns
from rlhf.data.layouts.prompt_template import PromptTemplate
from rlhf.data.rules import Rule, Rules
from rlhf.errors import BadRow, did_you_mean
from rlhf.values import canonical

# For each part of a row, the columns that usually hold it, likeliest first.
USUAL_NAMES = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input", "context"),
    "input": ("input", "context"),  # what an instruction is about
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
    "messages": ("messages", "conversations", "conversation"),
    "response": ("response", "completion", "answer", "output"),
    "text": ("text",),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response"),
    "winner": (
        *("better_response_id", "winner", "preference", "preferred", "choice", "label"),
        *("chosen", "better", "vote", "verdict"),
    ),
    "responses": ("responses", "completions", "answers", "texts"),
    "best_first": ("ranked_responses", "ranked_outputs", "ranked_answers", "ranked_completions"),
    "scores": ("scores", "score", "ratings", "rewards"),
    "ranks": ("ranks", "rank"),
    "margin": ("margin",),
    "score": ("score", "scores", "rating", "label", "target", "embedding"),
    "safer": ("safer_response_id", "safer"),
    "safe_a": ("is_response_0_safe", "is_response_a_safe"),
    "safe_b": ("is_response_1_safe", "is_response_b_safe"),
}
# The usual names of two responses that are compared: (response_a, response_b) and the like.
RESPONSE_PAIR_NAMES = [
    (f"{stem}{gap}{a}", f"{stem}{gap}{b}")
    for stem in ("response", "answer", "output", "completion", "conversation")
    for gap in ("_", "")
    for a, b in ("ab", "01", "12", ("left", "right"))
] + [("left_response", "right_response"), ("left", "right")]
# Columns with a number for each of the two, where {} is how that response's column ends. The
# first four hold a one-hot winner.
_SIDE_SCORE_NAMES = (
    "winner_model_{}",
    "winner_{}",
    "{}_wins",
    "{}_won",
    "score_{}",
    "score{}",
    "rating_{}",
)
# Where a list holds an object for each response, the keys of its text, and of its rank or score.
ITEM_TEXT_KEYS = (*USUAL_NAMES["response"], "text", "content")
ITEM_RATING_SIGNS = {
    **dict.fromkeys(("rank", "ranking"), -1),
    **dict.fromkeys(("score", "overall_score", "rating", "reward"), 1),
}


class Kind(StrEnum):
    """What a trainer or a command needs from the rows."""

    SFT = "sft"
    PAIRS = "pairs"  # for a reward model
    RESPONSE_PAIRS = "response pairs"  # with the responses' tokens marked, for DPO
    MARGIN_PAIRS = "response pairs with margins"  # the same, for a loss that may take a margin
    LABELLED = "labelled responses"  # each one good or bad, for KTO
    SAFETY = "safety"  # for a cost model
    REGRESSION = "regression"
    PROMPTS = "prompts"
    ANSWERS = "answers"  # any prompt with responses, to be scored


_READS_MARGINS = (Kind.PAIRS, Kind.MARGIN_PAIRS)
TRAINS_RESPONSES = (Kind.SFT, Kind.RESPONSE_PAIRS, Kind.MARGIN_PAIRS, Kind.LABELLED)


class Layout(StrEnum):
    """How a row holds its responses. The values appear in the data summary."""

    CHOSEN = "chosen and rejected"
    WINNER = "two responses with a winner"
    SIDE_SCORES = "two responses, each with a score or a flag"
    RATED_ITEMS = "responses that hold their own rank or score"
    SCORED = "scored responses"
    RANKED = "ranked responses"
    ORDERED = "responses, best first"
    SAFETY = "two responses with safety labels"
    TARGET = "prompt, response and score"
    RESPONSE = "prompt and response"
    CONVERSATION = "conversation"
    TEXT = "raw text"
    PROMPT = "prompt"
    TASK = "a task for the environment, with no prompt"


# The parts that each layout needs, in the order in which layouts are tried.
_COMPARISONS = {
    Layout.CHOSEN: ("chosen", "rejected"),
    Layout.WINNER: ("response_a", "response_b", "winner"),
    Layout.SCORED: ("responses", "scores"),
    Layout.RANKED: ("responses", "ranks"),
    Layout.ORDERED: ("best_first",),
}
# Such columns are often just extra information, so a plain response comes first.
_LESSER_COMPARISONS = {
    Layout.SIDE_SCORES: ("response_a", "response_b", "score_a", "score_b"),
    Layout.RATED_ITEMS: ("responses",),
}
_ALL_COMPARISONS = _COMPARISONS | _LESSER_COMPARISONS
_GENERAL = _COMPARISONS | {
    Layout.RESPONSE: ("response",),
    **_LESSER_COMPARISONS,
    Layout.CONVERSATION: ("messages",),
    Layout.TEXT: ("text",),
}
REQUIRED_PARTS = _GENERAL | {
    Layout.SAFETY: ("response_a", "response_b", "safer", "safe_a", "safe_b"),
    Layout.TARGET: ("response", "score"),
    Layout.PROMPT: (),
    Layout.TASK: (),
}
# The layouts that each kind can read, and the fields to suggest when a source has none of them.
_READABLE: dict[Kind, tuple[Iterable[Layout], str]] = {
    Kind.SFT: (_GENERAL, "prompt and response, or messages"),
    Kind.PAIRS: (
        _ALL_COMPARISONS,
        "prompt, chosen and rejected (for a score: loss.kind=regression, or in rlhf eval "
        "data.columns.score=NAME)",
    ),
    Kind.RESPONSE_PAIRS: (_ALL_COMPARISONS, "prompt, chosen and rejected"),
    Kind.MARGIN_PAIRS: (_ALL_COMPARISONS, "prompt, chosen and rejected"),
    Kind.LABELLED: (
        [x for x in _GENERAL if x != Layout.TEXT],
        "prompt, completion and label, or prompt, chosen and rejected",
    ),
    Kind.SAFETY: (
        [Layout.SAFETY],
        "prompt, response_0, response_1, safer_response_id, is_response_0_safe and "
        "is_response_1_safe",
    ),
    Kind.REGRESSION: ([Layout.TARGET], "prompt, response and score"),
    Kind.ANSWERS: ([x for x in _GENERAL if x != Layout.TEXT], "prompt and response, or messages"),
    Kind.PROMPTS: (_GENERAL, "prompt"),
}


def known_columns(
    mapping: Columns, template: PromptTemplate | None, has_environment: bool
) -> set[str]:
    """Every column name that has a meaning, given the user's `data.columns` and prompt template."""
    usual = {name for names in (*USUAL_NAMES.values(), *RESPONSE_PAIR_NAMES) for name in names}
    if has_environment:  # the header may have none, and a cell such as "left" must not pass for it
        usual = {*USUAL_NAMES["prompt"], *USUAL_NAMES["messages"]}
    return usual | {*_mapped_columns(mapping).values(), *(template.columns if template else ())}


def recognise(
    kind: Kind,
    sample: Mapping[str, Any],
    mapping: Columns,
    template: PromptTemplate | None,
    ignored: Collection[str],
    has_environment: bool,
    rules: Rules,
) -> tuple[Layout, dict[str, str]]:
    """Find a source's layout, and for each part the canonical name of its column.

    `sample` has one value of each column. `mapping`, `template` and `ignored` are the user's
    `data.columns`, which wins over the usual names, `prompt_template` and `ignore_columns`.
    """
    values = {canonical(name): value for name, value in sample.items()}
    values = {name: value for name, value in values.items() if name not in ignored}
    mapped = _mapped_columns(mapping)
    for name in (*mapped.values(), *(template.columns if template else ())):
        if name in ignored:
            raise BadRow(f"field {name!r} is needed by a setting, and is in data.ignore_columns")
        if name not in values:
            raise BadRow(f"field {name!r} is missing.{did_you_mean(name, values)}".rstrip(".?"))
    unmapped = {name: value for name, value in values.items() if name not in mapped.values()}
    columns = _usual_columns(unmapped, mapped) | mapped
    columns = {part: name for part, name in columns.items() if name not in ignored}
    in_messages = _messages_hold_the_prompt(kind, values, columns, mapped)
    if template or (in_messages and rules.has(Rule.CONVERSATIONS)):
        columns.pop("prompt", None)
    # An input is appended to an instruction or a question, but a "prompt" is already complete.
    if columns.get("prompt", "prompt") in ("prompt", "input", "context"):
        columns.pop("input", None)

    has_prompt = bool(template) or "prompt" in columns
    has_rated_items = _has_rated_items(values.get(columns.get("responses", "")))
    if "responses" in mapped and not has_rated_items and not {"scores", "ranks"} & set(columns):
        _require_no_numbers_beside(values, mapped["responses"])
        columns["best_first"] = mapped["best_first"] = columns.pop("responses")
        del mapped["responses"]
    suits = {
        Layout.RESPONSE: (has_prompt or "messages" in columns)
        and (bool(template) or "response" in mapped or _last_role(values, columns) != "assistant"),
        Layout.RATED_ITEMS: has_rated_items,
        Layout.CONVERSATION: not template,
        Layout.TEXT: not template and ("text" in mapped or not has_prompt),
    }
    readable, expected = _READABLE[kind]
    layouts = [
        x for x in readable if suits.get(x, True) and all(p in columns for p in REQUIRED_PARTS[x])
    ]
    if kind == Kind.PROMPTS and has_prompt and not {"messages", "text"} & set(mapped):
        return Layout.PROMPT, columns
    if has_environment and not layouts:
        return Layout.TASK, columns
    if not layouts:
        raise BadRow(
            f"expected the fields {expected}, and found "
            f"{', '.join(map(repr, sample)) or 'none'}. {_mapping_advice(values, columns)}"
        )
    layout = next(
        (layout for layout in layouts if set(REQUIRED_PARTS[layout]) & set(mapped)), layouts[0]
    )
    unread = {setting_of(part) for part in mapped} - {*parts_of(layout, kind)}
    unread = {"responses" if part == "best_first" else part for part in unread}
    if unread and kind != Kind.PROMPTS:
        raise BadRow(
            f"data.columns.{min(unread)} has no effect, since these rows are read as {layout}"
        )
    return layout, columns


def parts_of(layout: Layout, kind: Kind) -> tuple[str, ...]:
    """Every part that is read from a row in this layout, the optional ones included."""
    label = ("label",) if kind == Kind.SFT or needs_label(layout, kind) else ()
    if layout == Layout.TEXT:
        return ("images", *REQUIRED_PARTS[layout], *label)
    asking = () if layout == Layout.CONVERSATION else ("history", "messages", "prompt", "input")
    margin = ("margin",) if layout == Layout.CHOSEN and kind in _READS_MARGINS else ()
    return ("system", "tools", "images", *asking, *REQUIRED_PARTS[layout], *margin, *label)


def needs_label(layout: Layout, kind: Kind) -> bool:
    """Whether a column has to say if the response is good. A comparison says that by itself."""
    return kind == Kind.LABELLED and layout in (Layout.RESPONSE, Layout.CONVERSATION)


def used_columns(layout: Layout, kind: Kind, columns: Mapping[str, str]) -> set[str]:
    """The names of the columns that this layout reads. `columns` has the column of each part."""
    parts = parts_of(layout, kind)
    return {name for part, name in columns.items() if setting_of(part) in parts}


def setting_of(part: str) -> str:
    """The key of `data.columns` that sets a part.

    A key that lists several columns gives a part for each: "score", "score 1", "score 2".
    """
    return part.partition(" ")[0]


def _messages_hold_the_prompt(
    kind: Kind, values: Mapping[str, Any], columns: Mapping[str, str], mapped: Collection[str]
) -> bool:
    """Whether the prompt is in the row's conversation, rather than in an `input` or a `context`."""
    if "prompt" in mapped or columns.get("prompt") not in USUAL_NAMES["input"]:
        return False
    role = _last_role(values, columns)
    if role != "assistant":
        return role is not None
    # A conversation that is already answered can't be the prompt of other columns' responses.
    is_compared = any(set(parts) <= set(columns) for parts in _ALL_COMPARISONS.values())
    return kind == Kind.PROMPTS and not is_compared and "response" not in mapped


def _last_role(values: Mapping[str, Any], columns: Mapping[str, str]) -> str | None:
    """Whose turn ends the row's conversation, or None if it has no conversation."""
    try:
        return to_messages(values.get(columns.get("messages", "")), "")[-1]["role"]
    except BadRow:
        return None


def _list_in(value: Any) -> list[Any]:
    """The items of a value that is a list, or else none."""
    try:
        return as_list(value, "")
    except BadRow:
        return []


def _has_rated_items(value: Any) -> bool:
    """Whether the value is a list like [{"answer": ..., "rank": 1}, ...]."""
    keys = ITEM_RATING_SIGNS.keys()
    return any(isinstance(item, dict) and keys & set(item) for item in _list_in(value))


def _require_no_numbers_beside(values: Mapping[str, Any], responses: str) -> None:
    """Responses are taken as best first only if no other column might give their order."""
    for name, value in values.items():
        items = _list_in(value)
        is_numbers = all(isinstance(item, int | float) for item in items)
        if items and is_numbers and len(items) == len(_list_in(values[responses])):
            raise BadRow(
                f"field {name!r} has a number for each response. Set data.columns.scores={name} if "
                f"higher is better, data.columns.ranks={name} if lower is better, or "
                f"data.ignore_columns={name} if the responses stand best first"
            )


def _mapping_advice(values: Mapping[str, Any], columns: Mapping[str, str]) -> str:
    for name in filter(None, (columns.get("responses"), columns.get("response"))):
        if len(_list_in(values[name])) > 1:
            return f"If {name!r} lists responses, best first, set data.columns.responses={name}"
    if "response_a" in columns and "winner" not in columns:
        return "Name the column that says which response won: data.columns.winner=NAME"
    return "Other names can be mapped, as in data.columns.prompt=NAME"


def _usual_columns(values: Mapping[str, Any], mapped: Mapping[str, str]) -> dict[str, str]:
    """The column of each part, going by the usual names."""
    found = {
        part: next((x for x in names if x in values), "") for part, names in USUAL_NAMES.items()
    }
    found["response_a"], found["response_b"] = next(
        (pair for pair in RESPONSE_PAIR_NAMES if all(name in values for name in pair)), ("", "")
    )
    if found["response"] and found["response_a"] == "left":  # too vague beside a plain response
        found["response_a"] = found["response_b"] = ""
    sides = [mapped.get(part, found[part]) for part in ("response_a", "response_b")]
    found["score_a"], found["score_b"] = _side_score_columns(sides, values)
    # These are optional, so they may first appear in a row beyond the sample.
    for part in ("system", "history", "tools", "input", "margin"):
        found[part] = found[part] or part
    if isinstance(values.get("text"), list):  # several whole texts, to go with their scores
        found |= {"responses": found["responses"] or "text", "text": ""}
    return {part: name for part, name in found.items() if name}


def _side_score_columns(sides: list[str], names: Collection[str]) -> tuple[str, str]:
    """The columns with a number for each of two responses, or two empty names."""
    ends = [next((x for x in ("left", "right") if x in side), side[-1:]) for side in sides]
    for pattern in _SIDE_SCORE_NAMES:
        first, second = (pattern.format(end) for end in ends)
        if first != second and first in names and second in names:
            return first, second
    return "", ""


def _mapped_columns(mapping: Columns) -> dict[str, str]:
    """The column of each part that the user has named."""
    return {
        f"{part} {index}" if index else part: canonical(name)
        for part, names in asdict(mapping).items()
        for index, name in enumerate([names] if isinstance(names, str) else names or ())
    }
