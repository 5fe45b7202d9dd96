"""Recognise which columns hold the prompt and the responses, and read rows accordingly."""

import math
import os
import re
import string
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rlhf.batch import Messages, Prompt
from rlhf.config.data import Columns
from rlhf.data.chat import as_messages
from rlhf.data.messages import as_list, as_text, parse_transcript, to_messages
from rlhf.data.rows import BadRow, canonical, describe
from rlhf.errors import RLHFError, did_you_mean

# For each part of a row, the columns that usually hold it, likeliest first.
_USUAL = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "input": ("input", "context"),  # what an instruction is about
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
    "messages": ("messages", "conversations", "conversation"),
    "response": ("response", "completion", "answer", "output"),
    "text": ("text",),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response"),
    "winner": ("better_response_id", "winner", "preference", "preferred", "choice", "label"),
    "responses": ("responses", "ranked_responses", "completions", "answers", "text"),
    "scores": ("scores", "score", "ratings", "rewards"),
    "ranks": ("ranks", "rank"),
}
_SIDES = [
    (f"{stem}{gap}{a}", f"{stem}{gap}{b}")
    for stem in ("response", "answer", "output", "completion")
    for gap in ("_", "")
    for a, b in ("ab", "01", "12")
]
# Each form of response with the parts that it needs, in the order in which they are tried.
_FORMS = [
    ("chosen and rejected", ("chosen", "rejected")),
    ("two responses with a winner", ("response_a", "response_b", "winner")),
    ("scored responses", ("responses", "scores")),
    ("ranked responses", ("responses", "ranks")),
    ("response", ("response",)),
    ("conversation", ("messages",)),
    ("raw text", ("text",)),
]
_COMPARISONS = 4  # how many of those forms, from the first, compare responses
_TIES = ("tie", "draw", "equal", "same", "both", "neither", "none")


@dataclass(frozen=True)
class Record:
    """A row in the one form that the trainers' data is made from."""

    prompt: Prompt
    responses: list[Messages]  # each continues the prompt
    scores: list[float]  # higher is better
    frame: tuple[str, str] = ("", "")  # what a prompt template put first and last
    tools: list[Any] | None = None
    trains_every_turn: bool = False


class Dropped(Exception):
    """A well-formed row that can't be used. Its argument is the reason that is counted."""


def known_columns(columns: Columns, template: str | None) -> set[str]:
    usual = {name for names in (*_USUAL.values(), *_SIDES) for name in names}
    named = [name for name in asdict(columns).values() if name]
    return usual | {canonical(name) for name in (*named, *_placeholders(template))}


class Layout:
    def __init__(
        self, kind: str, names: Collection[str], columns: Columns, template: str | None
    ) -> None:
        """`kind` is "sft", "pairs" or "prompts". Raises BadRow if `names` don't suit it."""
        self._kind, self._template = kind, template and _unescaped(template)
        present = {canonical(name) for name in names}
        mapped = {part: canonical(name) for part, name in asdict(columns).items() if name}
        for name in [*mapped.values(), *map(canonical, _placeholders(template))]:
            if name not in present:
                raise BadRow(
                    f"field {name!r} is missing.{did_you_mean(name, present)}".rstrip(".?")
                )
        free = present - set(mapped.values())
        usual = {part: next((x for x in names if x in free), "") for part, names in _USUAL.items()}
        sides = next((pair for pair in _SIDES if set(pair) <= free), ("", ""))
        found = usual | dict(zip(("response_a", "response_b"), sides, strict=True)) | mapped
        if found["prompt"] != "instruction" or template:
            found["input"] = ""
        self._columns = {part: name for part, name in found.items() if name}
        self.form = self._choose_form(mapped, names)

    def __str__(self) -> str:
        parts = ["prompt", "input", "system", "history", *dict(_FORMS).get(self.form, ())]
        used = dict.fromkeys(self._columns[part] for part in parts if part in self._columns)
        return f"{self.form} ({', '.join(used)})"

    def read(self, fields: dict[str, Any]) -> Record:
        row = _Fields(fields, self._columns)
        tools = row.optional("tools")
        tools = as_list(tools, "tools") if tools else None
        if self.form == "conversation":
            return self._conversation(row, tools)
        if self.form == "raw text":
            return Record(row.text("text"), [], [])
        prompt = self._prompt(row)
        if prompt is not None and self._kind == "prompts":
            return Record(prompt, [], [], self._frame(), tools)
        values, scores = self._responses(row)
        prompt, responses = _continuations(prompt, values)
        return Record(prompt, responses, scores, self._frame(), tools)

    def _choose_form(self, mapped: dict[str, str], names: Collection[str]) -> str:
        has_prompt = bool(self._template) or "prompt" in self._columns
        forms = [
            (name, parts)
            for name, parts in _FORMS[: _COMPARISONS if self._kind == "pairs" else None]
            if all(part in self._columns for part in parts)
            and (name != "response" or has_prompt or "messages" in self._columns)
            and (name != "raw text" or "text" in mapped or not has_prompt)
        ]
        if self._columns.get("responses") == "ranked_responses" and not forms:
            forms = [_FORMS[3]]  # best first, with no column of ranks
        if self._columns.get("responses") == "text" and self._kind != "pairs":
            # A text with a score is a list only if nothing else says what it is.
            forms.sort(key=lambda form: "responses" in form[1] and has_prompt)
        forms.sort(key=lambda form: not set(form[1]) & set(mapped))
        if self._kind == "prompts" and has_prompt and not {"messages", "text"} & set(mapped):
            return "prompt"
        if forms:
            return forms[0][0]
        wanted = {"sft": "prompt and response, or messages", "pairs": "prompt, chosen and rejected"}
        raise BadRow(
            f"expected the fields {wanted.get(self._kind, 'prompt')}, and found "
            f"{', '.join(map(repr, names)) or 'none'}. Other names can be mapped, as in "
            "data.columns.prompt=NAME"
        )

    def _prompt(self, row: "_Fields") -> Prompt | None:
        prompt: Prompt
        if self._template:
            prompt = "".join(
                literal + (row.printed(name) if name else "")
                for literal, name in _parse(self._template)
            )
        elif "prompt" in self._columns:
            prompt = row.text_or_messages("prompt")
        elif "messages" in self._columns:
            prompt = to_messages(row["messages"], self._columns["messages"])
        else:
            return None
        if isinstance(prompt, str):
            prompt += f"\n\n{row.text('input')}" if row.optional("input") else ""
            prompt = _with_open_turn(prompt)
        earlier = _history(row.optional("history")) if row.optional("history") else []
        return _with_system(row, earlier + as_messages(prompt) if earlier else prompt)

    def _frame(self) -> tuple[str, str]:
        parts = _parse(self._template or "{all}")
        last = max(index for index, (_, name) in enumerate(parts) if name)
        first = next(index for index, (_, name) in enumerate(parts) if name)
        literals = [literal for literal, _ in parts]
        return "".join(literals[: first + 1]), "".join(literals[last + 1 :])

    def _conversation(self, row: "_Fields", tools: list[Any] | None) -> Record:
        turns = as_messages(
            _with_system(row, to_messages(row["messages"], self._columns["messages"]))
        )
        if self._kind == "prompts" and turns[-1]["role"] != "assistant":
            return Record(turns, [], [], tools=tools)
        answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        if not answers or answers[-1] == 0:
            raise Dropped("no assistant's turn after a prompt")
        last = answers[-1]
        return Record(turns[:last], [[turns[last]]], [0], tools=tools, trains_every_turn=True)

    def _responses(self, row: "_Fields") -> tuple[list[str | Messages], list[float]]:
        if self.form == "response":
            return [row.text_or_messages("response")], [0]
        if self.form == "chosen and rejected":
            return [row.text_or_messages(side) for side in ("chosen", "rejected")], [1, 0]
        if self.form == "two responses with a winner":
            values = [row.text_or_messages(side) for side in ("response_a", "response_b")]
            return values, _winner(row["winner"], self._columns)
        name = self._columns["responses"]
        items = as_list(row["responses"], name)
        values = [_text_or_messages(item, f"{name}[{i}]") for i, item in enumerate(items)]
        part, sign = ("scores", 1) if self.form == "scored responses" else ("ranks", -1)
        numbers = row.numbers(part) if part in self._columns else list(range(len(values)))
        if len(numbers) != len(values) or not values:
            raise BadRow(f"field {name!r} has {len(values)} responses for {len(numbers)} {part}")
        return values, [sign * number for number in numbers]


class _Fields:
    """One row's values by the part that they play."""

    def __init__(self, fields: dict[str, Any], columns: dict[str, str]) -> None:
        self._columns = columns
        self._values = {canonical(name): value for name, value in fields.items()}
        if len(self._values) < len(fields):
            names = [canonical(name) for name in fields]
            for name in columns.values():
                if names.count(name) > 1:
                    raise BadRow(f"field {name!r} appears in two spellings")

    def __getitem__(self, part: str) -> Any:
        if self._columns[part] not in self._values:
            raise BadRow(f"field {self._columns[part]!r} is missing")
        return self._values[self._columns[part]]

    def optional(self, part: str) -> Any:
        value: Any = self._values.get(self._columns.get(part, ""))
        return value.tolist() if hasattr(value, "tolist") else value

    def text(self, part: str) -> str:
        return as_text(self[part], self._columns[part])

    def text_or_messages(self, part: str) -> str | Messages:
        return _text_or_messages(self[part], self._columns[part])

    def printed(self, name: str) -> str:
        value = self._values.get(canonical(name))
        if value is None:
            raise BadRow(f"field {name!r} is missing")
        return str(value) if isinstance(value, int | float) else as_text(value, name)

    def numbers(self, part: str) -> list[float]:
        values = as_list(self[part], self._columns[part])
        if not all(isinstance(x, int | float) and math.isfinite(x) for x in values):
            raise BadRow(f"field {self._columns[part]!r} must hold only finite numbers")
        return values


def _text_or_messages(value: Any, field: str) -> str | Messages:
    is_json = isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content|from)"', value)
    if is_json or isinstance(value, list | dict) or hasattr(value, "ndim"):
        return to_messages(value, field)
    return as_text(value, field)


def _with_open_turn(prompt: str) -> Prompt:
    """A transcript that ends with "Assistant:" is a conversation."""
    turns = parse_transcript(prompt) if prompt.rstrip().endswith("Assistant:") else None
    return turns[:-1] if turns else prompt


def _with_system(row: _Fields, prompt: Prompt) -> Prompt:
    if not row.optional("system") or as_messages(prompt)[0]["role"] == "system":
        return prompt
    return [{"role": "system", "content": row.text("system")}, *as_messages(prompt)]


def _history(value: Any) -> Messages:
    """Alpaca's [[question, answer], ...], or messages."""
    turns: Messages = []
    for index, item in enumerate(as_list(value, "history")):
        if not isinstance(item, dict) and len(pair := as_list(item, f"history[{index}]")) == 2:
            item = [
                {"role": r, "content": x} for r, x in zip(("user", "assistant"), pair, strict=True)
            ]
        turns += to_messages(item, f"history[{index}]")
    return turns


def _winner(value: Any, columns: dict[str, str]) -> list[float]:
    """A winner is named as its column is: 0 or 1, 1 or 2, a or b."""
    sides = [columns["response_a"], columns["response_b"]]
    marks = [side[-1] for side in sides] if tuple(sides) in _SIDES else ["a", "b"]
    said = canonical(str(value)).removesuffix(".0")
    for index, (side, mark) in enumerate(zip(sides, marks, strict=True)):
        if said in (side, mark, f"model_{mark}", f"response_{mark}"):
            return [1 - index, index]
    if (said.startswith(_TIES) and value is not None) or (said == "0" and marks == ["1", "2"]):
        return [0, 0]
    raise BadRow(
        f"field {columns['winner']!r} must be {marks[0]}, {marks[1]} or tie, not {describe(value)}"
    )


def _continuations(
    prompt: Prompt | None, values: Sequence[str | Messages]
) -> tuple[Prompt, list[Messages]]:
    """Responses may be bare, or whole conversations that repeat the prompt."""
    wholes = [parse_transcript(x) if isinstance(x, str) and prompt is None else x for x in values]
    if all(isinstance(x, list) and x[0]["role"] != "assistant" for x in wholes):
        chats = [x for x in wholes if isinstance(x, list)]
        if any(chat[-1]["role"] != "assistant" for chat in chats):
            raise Dropped("the last turn is not the assistant's")
        if any(chat[:-1] != chats[0][:-1] for chat in chats):
            raise Dropped("the conversations differ before the last turn")
        system = [turn for turn in as_messages(prompt or "")[:1] if turn["role"] == "system"]
        system = [] if chats[0][0]["role"] == "system" else system
        return system + chats[0][:-1], [chat[-1:] for chat in chats]
    if prompt is None:
        texts = [value for value in values if isinstance(value, str)]
        # The prompt is what they start with, up to a break between words.
        prompt = re.sub(r"\s*\S*\Z", "", os.path.commonprefix(texts)[-200:], count=1)
        prompt = os.path.commonprefix(texts)[:-200] + prompt if texts else ""
        values = [value[len(prompt) :] if isinstance(value, str) else value for value in values]
    return prompt, [
        [{"role": "assistant", "content": x}] if isinstance(x, str) else x for x in values
    ]


def _unescaped(template: str) -> str:
    """A shell passes \\n on as two characters."""
    return template.replace("\\n", "\n").replace("\\t", "\t")


def _parse(template: str) -> list[tuple[str, str | None]]:
    """Pairs of literal text and the column after it. Nothing in a column is ever evaluated."""
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise RLHFError(f"data.prompt_template: {error}. Write a literal brace twice.") from None
    if any(spec or conversion or name == "" for _, name, spec, conversion in parts) or not any(
        name for _, name, _, _ in parts
    ):
        raise RLHFError("data.prompt_template takes column names in braces, as in {post}.")
    return [(literal, name) for literal, name, _, _ in parts]


def _placeholders(template: str | None) -> list[str]:
    return [name for _, name in _parse(template) if name] if template else []
