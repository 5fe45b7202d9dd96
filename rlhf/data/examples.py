"""Tokenized rows, ready to be batched."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.batch import Pairs, Prompts, Sequences
from rlhf.config.sections import DataConfig
from rlhf.data import layouts
from rlhf.data.chat import Chat
from rlhf.data.rows import read_rows
from rlhf.data.templates import choose_template


class Examples:
    def __init__(self, kind: str, rows: list[Any], chat: Chat, limit: int) -> None:
        self.items = []
        self.columns = {name for row in rows for name in row.fields}
        for row in rows:
            if kind == "sft":
                e = chat.encode(*layouts.demonstration(row.fields))
                self.items.append((row, e.ids[:limit], e.response[:limit]))
            elif kind == "pairs":
                self.items.append((row, *[chat.whole_ids(m)[:limit] for m in layouts.preference(row.fields)]))
            else:
                self.items.append((row, chat.prompt_ids(layouts.prompt(row.fields))))

    def __len__(self) -> int:
        return len(self.items)

    def sequences(self, rows: Sequence[int]) -> Sequences:
        items = [self.items[i] for i in rows]
        return Sequences.of([i[1] for i in items], [i[2] for i in items], [i[0].origin for i in items])

    def pairs(self, rows: Sequence[int]) -> Pairs:
        items = [self.items[i] for i in rows]
        return Pairs(Sequences.of([s for i in items for s in i[1:]], None, [i[0].origin for i in items for _ in "ab"]))

    def prompts(self, rows: Sequence[int]) -> Prompts:
        items = [self.items[i] for i in rows]
        sequences = Sequences.of([i[1] for i in items], None, [i[0].origin for i in items])
        return Prompts(sequences, [layouts.prompt(i[0].fields) for i in items], [i[0].fields for i in items])


@dataclass(frozen=True)
class Data:
    chat: Chat
    train: Examples
    eval: Examples | None


def prepare(kind: str, config: DataConfig, chat: Chat, limit: int) -> Data:
    train = read_rows("data.train", config.train)
    held_out = read_rows("data.eval", config.eval) if config.eval else None
    chat.tokenizer.chat_template = choose_template(chat.tokenizer, config.template, "messages" in train[0].fields)
    return Data(chat, Examples(kind, train, chat, limit), held_out and Examples(kind, held_out, chat, limit))
