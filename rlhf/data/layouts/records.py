"""Read a row of any layout into a prompt and its responses."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rlhf.batch import Messages, Prompt
from rlhf.chat.messages import as_list, as_messages, as_text, parse_transcript, to_messages
from rlhf.data.layouts.columns import Kind, Layout, needs_label, parts_of, setting_of, used_columns
from rlhf.data.layouts.fields import Fields
from rlhf.data.layouts.prompt_template import PromptTemplate
from rlhf.data.layouts.responses import Responses, read_responses
from rlhf.data.layouts.rivals import Rivals, refuse_rivals
from rlhf.data.layouts.row_flags import RowFlag, is_good
from rlhf.data.layouts.winners import WinnerColumn
from rlhf.data.rows import Row
from rlhf.data.rules import Rule, Rules
from rlhf.errors import BadRow
from rlhf.values import as_flag, canonical, spelling

CUT_OFF = "is_cut_off"  # the key that marks the last message of a response that did not end
CUT_OFF_COLUMNS = frozenset(
    {"finished", "finish_reason", "rejected_finished", "rejected_finish_reason"}
)
# The part that holds the prompt, in the layouts that need no response.
_PROMPT_PARTS = {Layout.PROMPT: "prompt", Layout.CONVERSATION: "messages", Layout.TEXT: "text"}


@dataclass(frozen=True)
class Record:
    """What a row says, whatever its layout was.

    Attributes:
        prompt: Text or messages. For raw text, the whole text.
        responses: Each is the messages that continue the prompt. Empty for raw text, and where
            only the prompt is needed.
        scores: One for each response. Higher is better, and only their order matters.
        frame: The fixed text at the start and the end of a prompt template, which truncation keeps.
        tools: The tools that the model may call.
        trains_every_turn: Whether the assistant's turns inside the prompt are trained too.
        labels: For regression, the target. For a pair, one number for each response: the margin
            and 0, or for a cost model 1 if the response is unsafe and -1 if it is safe.
            For a single response that is labelled, 1 if it is good and 0 if it is bad.
    """

    prompt: Prompt
    responses: list[Messages]
    scores: list[float]
    frame: tuple[str, str] = ("", "")
    tools: list[Any] | None = None
    trains_every_turn: bool = False
    labels: list[float] = field(default_factory=list)


class Dropped(Exception):
    """A well-formed row that can't be used. The summary counts such rows by this message."""


@dataclass(frozen=True)
class RecordReader:
    """Reads the rows of one source, all in one layout, into records."""

    kind: Kind
    layout: Layout
    columns: dict[str, str]  # of each part of a row
    template: PromptTemplate | None
    has_environment: bool  # which starts each episode, so a row needs no prompt
    rules: Rules
    classes: Mapping[str, Sequence[str]]  # for a column of class indices, the names to read
    rivals: Rivals
    cut_off_columns: frozenset[str]  # those of CUT_OFF_COLUMNS that are read
    winners: WinnerColumn | None = None
    flags: Sequence[RowFlag] = ()  # the columns that leave a row out

    @cached_property
    def used(self) -> set[str]:
        in_template = self.template.columns if self.template else ()
        return used_columns(self.layout, self.kind, self.columns).union(in_template)

    def layout_summary(self, names: Collection[str], image_columns: Collection[str]) -> str:
        """A line that names the layout, and says which of the columns `names` are read."""
        read = self.used | {flag.column for flag in self.flags} | {"chat_template_kwargs"}
        read |= {*self.cut_off_columns, *image_columns}
        used = [name for name in sorted(names) if canonical(name) in read]
        others = [name for name in sorted(names) if name not in used]
        fate = "not in the prompt" if self.kind == Kind.PROMPTS else "not read"
        rest = f"; {fate}: {', '.join(others)}" if others else ""
        return f"{self.layout} (columns: {', '.join(used)}{rest})"

    def named(self, source: Row) -> dict[str, Any]:
        """The row's fields, with the name of each class. The index -1 stands for no class."""
        names = {
            column: classes[index] if 0 <= index < len(classes) else None
            for column, classes in self.classes.items()
            if isinstance(index := source.fields.get(column), int)
        }
        return source.fields | names

    def read(self, source: Row) -> Record:
        """Raises BadRow if the row is malformed, and Dropped if it is of no use."""
        if source.problem:
            raise BadRow(source.problem)
        row = Fields(self.named(source), self.columns)
        names = row.names
        for flag in self.flags:
            if (flag.column in names or flag.acts_if_absent) and (
                reason := flag.reason_to_drop(row)
            ):
                raise Dropped(reason)
        record = self._record(source, row)
        refuse_rivals(source.origin, row, self.rivals, record.prompt)
        if self.cut_off_columns:
            record = replace(record, responses=self._with_cut_off_marks(row, record.responses))
        return record

    def _record(self, source: Row, row: Fields) -> Record:
        tools = _tools(row.optional("tools"))
        if self.has_environment and self._lacks_prompt(row):
            return Record(self._in_context(row, ""), [], [], tools=tools)
        if self.layout == Layout.CONVERSATION:
            return self._conversation(row, tools)
        if self.layout == Layout.TEXT:
            return Record(row.text("text"), [], [])
        prompt, frame = self._prompt(row), self.template.frame if self.template else ("", "")
        if prompt is not None and self.kind == Kind.PROMPTS:
            self._refuse_prefill(prompt)
            return Record(self._in_context(row, prompt), [], [], frame, tools)
        values, scores = read_responses(row, self.layout, self.winners)
        if prompt is not None and not self.rules.has(Rule.CONVERSATIONS):
            prompt = self._in_context(row, prompt)
        if not self.template and self.rules.has(Rule.TURN_LISTS):
            prompt, values = _from_turn_lists(prompt, values)
        if prompt is None and all(isinstance(x, str) and not parse_transcript(x) for x in values):
            prompt, values = self._split_off_prompt(source.fields, list(map(str, values)))
        labels = self._labels(row, scores)
        shared, responses = _continuations(prompt, values, self.rules.has(Rule.TRAJECTORIES))
        if shared is prompt:
            self._refuse_prefill(shared)
        if self.rules.has(Rule.CONVERSATIONS):
            shared = self._in_context(row, shared)
        return Record(shared, responses, scores, frame, tools, labels=labels)

    def _in_context(self, row: Fields, prompt: Prompt) -> Prompt:
        """`prompt` after the row's system message and its history, unless it already has them."""
        history = _history(row["history"]) if row.optional("history") else []
        if history and not self.rules.has(Rule.CONVERSATIONS):
            prompt = history + as_messages(prompt)
        elif history:
            system, turns = _split_off_system(as_messages(prompt))
            earlier_system, earlier = _split_off_system(history)
            is_repeated = turns[: len(earlier)] == earlier
            prompt = (system or earlier_system) + (turns if is_repeated else earlier + turns)
        return _with_system(row, prompt)

    def _refuse_prefill(self, prompt: Prompt) -> None:
        is_checked = self.rules.has(Rule.ROW_CHECKS) and not self.has_environment
        if is_checked and as_messages(prompt)[-1]["role"] == "assistant":
            raise BadRow(
                "the prompt ends in a turn of the assistant. If the response is to continue that "
                "turn, give the prompt as text that the chat template has already rendered. If "
                "the turn is the answer, name the column with data.columns.messages=NAME"
            )

    def _with_cut_off_marks(self, row: Fields, responses: list[Messages]) -> list[Messages]:
        """Mark the responses that the row says were cut off, as those of `rlhf generate` do."""
        if len(responses) > (2 if self.layout == Layout.CHOSEN else 1):
            return responses
        return [
            [*turns[:-1], turns[-1] | {CUT_OFF: True}] if self._was_cut_off(row, side) else turns
            for turns, side in zip(responses, ("", "rejected_"), strict=False)
        ]

    def _was_cut_off(self, row: Fields, prefix: str) -> bool:
        finished, reason = (
            row.by_name(name) if name in self.cut_off_columns else None
            for name in (f"{prefix}finished", f"{prefix}finish_reason")
        )
        if finished is None:
            return spelling(reason) in ("length", "max_tokens")
        return as_flag(finished) is False

    def _lacks_prompt(self, row: Fields) -> bool:
        if self.layout == Layout.TASK:
            return True
        part = _PROMPT_PARTS.get(self.layout)
        return bool(part and not self.template and row.optional(part) in (None, []))

    def _labels(self, row: Fields, scores: list[float]) -> list[float]:
        if needs_label(self.layout, self.kind):
            return [float(is_good(row))]
        if self.layout == Layout.TARGET:
            parts = [part for part in self.columns if setting_of(part) == "score"]
            return list(map(row.number, parts)) if len(parts) > 1 else row.vector("score")
        if self.layout == Layout.SAFETY:
            signs = [-1.0 if row.flag(part) else 1.0 for part in ("safe_a", "safe_b")]
            if (signs[0] - signs[1]) * (scores[0] - scores[1]) < 0:
                raise BadRow("the safer response is marked unsafe, and the other one safe")
            return signs
        has_margin = row.optional("margin") not in (None, "")
        reads_margin = has_margin and "margin" in parts_of(self.layout, self.kind)
        return [0.0 if x < 0 else row.number("margin") for x in scores] if reads_margin else []

    def _split_off_prompt(self, fields: dict[str, Any], texts: list[str]) -> tuple[str, Responses]:
        """Take the words that all the texts start with as the prompt, and the rest as responses.

        This is refused if an unread column holds a sentence, since that may be the real prompt.
        """
        shared = os.path.commonprefix(texts)
        prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip()
        others = [x for name, x in fields.items() if canonical(name) not in self.used]
        if not prompt or any(isinstance(x, str) and " " in x for x in others):
            raise BadRow(
                "no field is known to be the prompt. Name it with data.columns.prompt=NAME"
            )
        return prompt, [text[len(prompt) :] for text in texts]

    def _prompt(self, row: Fields) -> Prompt | None:
        if self.template:
            return self.template.fill(row.template_value)
        if "prompt" not in self.columns:
            return row.messages("messages") if "messages" in self.columns else None
        prompt = row.text_or_messages("prompt")
        if isinstance(prompt, str):
            prompt += f"\n\n{row.text('input')}" if row.optional("input") else ""
            # A transcript that ends with "Assistant:" is a conversation.
            turns = parse_transcript(prompt) if prompt.rstrip().endswith("Assistant:") else None
            return turns[:-1] if turns else prompt
        if row.optional("input") and self.rules.has(Rule.CONVERSATIONS):
            name, question = self.columns["input"], self.columns["prompt"]
            raise BadRow(
                f"field {name!r} can't be appended to the messages in {question!r}. "
                f"Put it into a message, or set data.ignore_columns={name}"
            )
        return prompt

    def _conversation(self, row: Fields, tools: list[Any] | None) -> Record:
        turns = as_messages(_with_system(row, row.messages("messages")))
        if self.kind == Kind.PROMPTS and turns[-1]["role"] != "assistant":
            return Record(turns, [], [], tools=tools)
        answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        if not answers or answers[-1] == 0:
            raise Dropped("no assistant's turn after a prompt")
        last = answers[-1]
        record = Record(turns[:last], [[turns[last]]], [0], tools=tools)
        if self.kind == Kind.LABELLED:  # the label judges the last answer
            return replace(record, labels=self._labels(row, record.scores))
        return replace(record, trains_every_turn=True)


def _tools(value: Any) -> list[Any] | None:
    """A list of tools or a single one, which a cell holds as JSON. Other text names no tools."""
    if isinstance(value, dict):
        return [value] if value else None
    if isinstance(value, str) and re.match(r'\s*\{\s*"', value):
        value = f"[{value}]"
    if isinstance(value, list | tuple) or str(value).lstrip().startswith("["):
        return as_list(value, "tools") or None
    return None


def _from_turn_lists(
    prompt: Prompt | None, responses: Responses
) -> tuple[Prompt | None, Responses]:
    """Unpack a row whose cells list each party's turns as JSON, as Chatbot Arena's CSV files do."""
    questions = _json_texts(prompt)
    if not questions or len(responses) != 2:
        return prompt, responses
    first, second = map(_json_texts, responses)
    if not len(first) == len(second) == len(questions):
        return prompt, responses
    if len(questions) == 1:
        return questions[0], [first[0], second[0]]
    return None, [_history(list(zip(questions, x, strict=True))) for x in (first, second)]


def _json_texts(value: Any) -> list[str]:
    if not isinstance(value, str) or not value.startswith("["):
        return []
    try:
        items = ["" if item is None else item for item in json.loads(value)]
    except (ValueError, RecursionError):
        return []
    return [as_text(x, "a turn") for x in items] if all(isinstance(x, str) for x in items) else []


def _split_off_system(turns: Messages) -> tuple[Messages, Messages]:
    """The system message at the start, if there is one, and the other turns."""
    return (turns[:1], turns[1:]) if turns[0]["role"] == "system" else ([], turns)


def _with_system(row: Fields, prompt: Prompt) -> Prompt:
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


def _continuations(
    prompt: Prompt | None, values: Responses, may_part_early: bool
) -> tuple[Prompt, list[Messages]]:
    """The prompt, and each response as the messages that follow it.

    A row's responses may be bare, or whole conversations that repeat the prompt. Those part at a
    turn of the assistant, and all from there on is the response.
    """
    wholes = [parse_transcript(x) if isinstance(x, str) and prompt is None else x for x in values]
    if all(isinstance(x, list) and x[0]["role"] != "assistant" for x in wholes):
        chats = [x for x in wholes if isinstance(x, list)]
        if any(chat[-1]["role"] != "assistant" for chat in chats):
            raise Dropped("the last turn is not the assistant's")
        end, last = 0, min(map(len, chats)) - 1
        while end < last and all(chat[end] == chats[0][end] for chat in chats):
            end += 1
        parts_early = any(len(chat) > end + 1 for chat in chats)
        if any(x[end]["role"] != "assistant" for x in chats) or (
            parts_early and not may_part_early
        ):
            raise Dropped("the conversations have different prompts")
        system, _ = _split_off_system(as_messages(prompt or ""))
        system = [] if chats[0][0]["role"] == "system" else system
        return system + chats[0][:end], [chat[end:] for chat in chats]
    if prompt is None:
        raise BadRow("it has no prompt, and its responses are not whole conversations")
    return prompt, [
        [{"role": "assistant", "content": x}] if isinstance(x, str) else x for x in values
    ]
