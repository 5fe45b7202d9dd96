"""Refuse a row in which a column that is not read may be the one that was meant."""

from typing import Any

from rlhf.batch import Prompt
from rlhf.chat.messages import as_messages
from rlhf.config.data import Columns, DataSource
from rlhf.data.layouts.columns import USUAL_NAMES, Kind, Layout, parts_of, used_columns
from rlhf.data.layouts.fields import Fields
from rlhf.data.layouts.row_flags import LABELS
from rlhf.errors import RLHFError
from rlhf.values import nesting_levels, spelling

Rivals = dict[str, list[str]]  # for a part of a row, the unread columns that may hold it too

_NAMES = USUAL_NAMES | {
    "prompt": (*USUAL_NAMES["prompt"], "passage", "document", "article", "choices", "options"),
    "response": (*USUAL_NAMES["response"], "solution"),
}
# Beside a column named `response` or `completion`, these hold the ground truth.
_GROUND_TRUTH = ("answer", "solution")


def find_rivals(kind: Kind, layout: Layout, columns: dict[str, str], source: DataSource) -> Rivals:
    """The rivals of each part that is read by its usual name. `columns` has each part's column."""
    taken = used_columns(layout, kind, columns).union(source.ignore_columns)
    if columns.get("response") in ("response", "completion"):
        taken.update(_GROUND_TRUTH)
    names = _NAMES | {"label": LABELS if kind == Kind.LABELLED else ()}
    mapping = source.columns or Columns()
    parts = parts_of(layout, kind)
    if kind == Kind.PROMPTS:  # all else is the reward's
        parts = tuple(x for x in parts if x in ("system", "messages", "prompt"))
    return {
        part: [name for name in names.get(part, ()) if name not in taken]
        for part in parts
        if part in columns and hasattr(mapping, part) and not getattr(mapping, part)
    }


def refuse_rivals(origin: str, row: Fields, rivals: Rivals, prompt: Prompt) -> None:
    """Raise RLHFError if a rival says anything else than the column that is read."""
    for part, names in rivals.items():
        for name in names:
            value, read = row.by_name(name), row.columns[part]
            value = value.tolist() if hasattr(value, "tolist") else value
            if value in (None, "", []):
                continue
            if part == "prompt" and not _is_within(value, prompt):
                appended = [row.columns["input"]] if row.optional("input") else []
                both = r"\n\n".join(f"{{{x}}}" for x in (name, read, *appended))
                raise RLHFError(
                    f"{origin}: field {name!r} may belong in the prompt, which is read from "
                    f"{read!r}. To show both, set 'data.prompt_template={both}'; to leave it out, "
                    f"set data.ignore_columns={name}."
                )
            if part != "prompt" and not _are_same(value, row.optional(part)):
                raise RLHFError(
                    f"{origin}: either {read!r} or {name!r} may hold the {part}. Set "
                    f"data.columns.{part}={read} or data.columns.{part}={name}."
                )


def _is_within(value: Any, prompt: Prompt) -> bool:
    """Whether the prompt has all the text of `value`, however it is spaced."""
    shown = " ".join(word for turn in as_messages(prompt) for word in turn["content"].split())
    texts = [x for level in nesting_levels([value]) for x in level if isinstance(x, str)]
    if isinstance(value, list):  # of options, which may be numbers
        texts += [str(x) for x in value if isinstance(x, int | float)]
    return all(" ".join(text.split()) in shown for text in texts)


def _are_same(one: Any, other: Any) -> bool:
    is_short = not isinstance(one, list | dict) and len(str(one)) < 20
    return one == other or (is_short and spelling(one) == spelling(other))
