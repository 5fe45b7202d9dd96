"""Turn a record into the token ids of a trainer's examples, within the length limit."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rlhf.batch import Messages, Prompt
from rlhf.chat.encoder import Chat, Encoded
from rlhf.chat.messages import as_messages, is_trained, reasoning_keys, with_system
from rlhf.chat.prerendered import is_any_template
from rlhf.chat.render import TemplateInputs
from rlhf.chat.templates import PLAIN
from rlhf.chat.tool_calls import read_tools
from rlhf.config.data import DataConfig
from rlhf.data.layouts.columns import TRAINS_RESPONSES, Kind
from rlhf.data.layouts.records import CUT_OFF, Dropped, Record
from rlhf.data.read.sources import to_json
from rlhf.data.rules import TODAY, Rule, Rules
from rlhf.data.stored import store
from rlhf.errors import BadRow
from rlhf.images.marks import MARK, SPELLED, with_digests
from rlhf.images.table import is_image, whole_images

Example = dict[str, Any]  # its keys are columns of the cache
NO_LIMIT = 2**31  # for a model that has no context length


@dataclass(frozen=True)
class DataSpec:
    """What a trainer and its model need from the data."""

    kind: Kind
    limit: int  # the most tokens in a sequence
    vocab_size: int  # the model's, which may be smaller than the tokenizer's
    seed: int  # for drawing a fraction of a source
    setting: str | None = None  # what messages call the rows, if not `data.train` and `data.eval`
    rules: Rules = TODAY


class EncodedRecord:
    """The `examples` of one record, whether any `is_truncated`, and `notes` for the summary."""

    def __init__(
        self, record: Record, row: Mapping[str, Any], chat: Chat, spec: DataSpec, config: DataConfig
    ) -> None:
        """`row` has the fields that the record was read from. Raises BadRow or Dropped."""
        self._chat, self._kind, self._limit, self._config = chat, spec.kind, spec.limit, config
        # Only truncating a prompt needs to know by how much a text is too long.
        self._max_tokens = None if config.truncate_prompt else spec.limit
        self.is_truncated, self.image_tokens = False, 0
        self.notes: set[str] = set()

        prompt = as_messages(record.prompt)
        # The plain template puts nothing between turns, so only a user may choose it for those.
        is_plain = chat.renderer.source.endswith(PLAIN)
        has_turns = any(turn["role"] == "assistant" for turn in prompt)
        if is_plain and has_turns and config.template == "auto":
            raise BadRow(
                "it has several turns, and the template is plain. Set data.template=dialogue"
            )
        texts = [turn["content"].strip() for turn in prompt]
        if not any(texts) and not chat.has_environment:
            raise Dropped("empty prompt")
        inputs = replace(TemplateInputs.of_row(row), tools=read_tools(record.tools))
        self._inputs = chat.with_tools(inputs)
        self._is_raw_text = spec.kind == Kind.SFT and not record.responses
        if spec.rules.has(Rule.ROW_CHECKS) and not is_plain and not self._is_raw_text:
            self._refuse_foreign_template(prompt)
        self._refuse_placeholders([x for side in (prompt, *record.responses) for x in side])
        examples = self._examples(record) if any(texts) else [self._without_prompt()]
        ids = [side for x in examples for side in (x["ids"], x.get("rejected", ()))]
        highest = max(itertools.chain([0], *ids))
        if is_image(highest):
            self.notes.add("with images")
            self.image_tokens = max(sum(map(is_image, side)) for side in ids)
            highest = max(x for side in ids for x in side if not is_image(x))
        if highest >= spec.vocab_size:
            token = chat.tokenizer.convert_ids_to_tokens(highest)
            raise BadRow(f"the tokenizer gives {token!r} the id {highest}, which the model lacks")
        # Rows with one prompt share a group, so that `data.eval_share` can keep them together.
        # An environment makes its task from the whole row.
        task = (
            store(with_digests(spec.rules.cells(dict(row))))
            if chat.has_environment
            else to_json(texts)
        )
        group = int.from_bytes(hashlib.sha256(task.encode()).digest()[:7])
        self.examples: list[Example] = [example | {"group": group} for example in examples]

    def _refuse_placeholders(self, messages: Messages) -> None:
        for message in messages:
            if name := self._chat.images.spelled_in(message["content"]):
                raise BadRow(
                    f"its text has {name}, which this model takes for an image, and no image goes "
                    "there. If a column has one, name it with data.columns.images=NAME"
                )

    def _refuse_foreign_template(self, prompt: Messages) -> None:
        is_rendered = any(is_any_template(x["content"]) for x in prompt if x["role"] == "user")
        if is_rendered and self._chat.prerendered_frame(prompt, self._inputs) is None:
            raise BadRow(
                "the prompt is rendered with another model's chat template, and this model's would "
                "be put around it. Give the prompt as plain text or as messages, or set "
                "data.template=plain to use it as it is"
            )

    def _examples(self, record: Record) -> list[Example]:
        if self._is_raw_text:
            return [self._demonstration(self._raw_text(record))]
        record = replace(record, prompt=with_system(record.prompt, self._chat.system))
        if self._kind == Kind.PROMPTS:
            return [self._prompt(record)]
        if self._kind == Kind.SFT:
            return [self._demonstration(self._best_response(record))]
        if self._kind == Kind.REGRESSION:
            return [self._regression(record)]
        return self._labelled(record) if self._kind == Kind.LABELLED else self._pairs(record)

    def _without_prompt(self) -> Example:
        self.notes.add("no prompt, so the environment has to give one")
        return {"ids": [], "prompt": to_json("")}

    def _prompt(self, record: Record) -> Example:
        prompt = record.prompt
        row = self._chat.encode_prompt(prompt, self._inputs, self._max_tokens)
        if len(row.ids) > self._limit:
            prompt = self._shorten_prompt(record, self._limit)
            row = self._chat.encode_prompt(prompt, self._inputs)
        if not row.ids:
            raise Dropped("empty prompt")
        self.notes |= row.notes
        return {"ids": row.ids, "prompt": to_json(prompt)}

    def _demonstration(self, row: Encoded) -> Example:
        if not any(row.response):
            raise Dropped("prompt too long")
        return {"ids": row.ids, "response": row.response}

    def _best_response(self, record: Record) -> Encoded:
        best = max(record.scores)
        if record.scores.count(best) > 1:
            raise Dropped("tie")
        response = record.responses[record.scores.index(best)]
        (row,) = self._encode_within_limit(replace(record, responses=[response]))
        return row

    def _raw_text(self, record: Record) -> Encoded:
        tokenizer, text = self._chat.tokenizer, str(record.prompt)
        ids = self._chat.tokenize(text, self._limit, add_special_tokens=True)["input_ids"]
        if ids[:2] == [tokenizer.bos_token_id] * 2:  # the text already began with one
            del ids[0]
        if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
            ids.append(tokenizer.eos_token_id)
        if self._chat.system or self._chat.template_args or self._inputs.args:
            self.notes.add("raw text, which gets no system message or template arguments")
        (row,) = self._truncate([Encoded(ids, [index > 0 for index in range(len(ids))])])
        return row

    def _regression(self, record: Record) -> Example:
        (row,) = self._encode_within_limit(record)
        if self._prompt_fills_the_row(record):
            raise Dropped("prompt too long")
        return {"ids": row.ids, "labels": record.labels}

    def _labelled(self, record: Record) -> list[Example]:
        """A response with its own label. Of several, the best are good and the worst are bad."""
        if record.labels:
            (row,) = self._encode_within_limit(record)
            return [self._demonstration(row) | {"labels": record.labels}]
        best, worst = max(record.scores), min(record.scores)
        if best == worst:
            raise Dropped("tie")
        kept = [index for index, score in enumerate(record.scores) if score in (best, worst)]
        if len(kept) < len(record.scores):
            self.notes.add("responses between the best and the worst are left out")
        responses = [record.responses[index] for index in kept]
        examples = [
            self._demonstration(row) | {"labels": [float(record.scores[index] == best)]}
            for index, row in zip(
                kept, self._encode_within_limit(replace(record, responses=responses)), strict=True
            )
        ]
        good, bad = ({tuple(x["ids"]) for x in examples if x["labels"] == [y]} for y in (1, 0))
        if good & bad:
            raise self._equal_responses()
        return examples

    def _pairs(self, record: Record) -> list[Example]:
        """A pair for every two responses that differ in their score and in their tokens."""
        scores, labels = record.scores, record.labels or [0.0] * len(record.scores)
        if min(scores) == max(scores):
            raise Dropped("tie")
        rows = self._encode_within_limit(record)
        best_first = sorted(range(len(rows)), key=lambda index: -scores[index])
        if self._kind in TRAINS_RESPONSES:
            best_first = [index for index in best_first if any(rows[index].response)]
        examples = [
            {
                "ids": rows[chosen].ids,
                "response": rows[chosen].response,
                "rejected": rows[rejected].ids,
                "rejected_response": rows[rejected].response,
                "labels": [labels[chosen], labels[rejected]],
                "comparison": self._comparison(record, chosen, rejected),
            }
            for chosen, rejected in itertools.combinations(best_first, 2)
            if scores[chosen] > scores[rejected] and rows[chosen].ids != rows[rejected].ids
        ]
        if examples:
            return examples
        if self._prompt_fills_the_row(record):
            raise Dropped("prompt too long")
        raise self._equal_responses()

    def _comparison(self, record: Record, chosen: int, rejected: int) -> str | None:
        """The first fields of a `Comparison`, which the evaluation of a reward model reads."""
        if self._kind not in (Kind.PAIRS, Kind.SAFETY):
            return None
        sides = [record.responses[chosen], record.responses[rejected]]
        return to_json([record.prompt, *sides, record.scores[chosen] == max(record.scores)])

    def _equal_responses(self) -> Dropped:
        return Dropped("equal after truncation" if self.is_truncated else "equal responses")

    def _encode_within_limit(self, record: Record) -> list[Encoded]:
        """The prompt with each response, truncated as the settings allow."""
        for response in record.responses:
            if not any(turn["content"].strip() or turn.get("tool_calls") for turn in response):
                has_reasoning = any(map(reasoning_keys, response))
                raise Dropped("reasoning without an answer" if has_reasoning else "empty response")
        rows = self._encode_conversations(record)
        longest = max(len(row.ids) for row in rows)
        if longest > self._limit and self._config.truncate_prompt:
            # The prompt is cut first. It keeps half the row if the response may be cut too.
            room = self._limit - (longest - self._prompt_length(record.prompt))
            room = max(room, self._limit // 2 if self._config.truncate_response else 0)
            shorter = replace(record, prompt=self._shorten_prompt(record, room))
            rows = self._encode_conversations(shorter)
        self.notes.update(*(row.notes for row in rows))
        return self._truncate(rows)

    def _encode_conversations(self, record: Record) -> list[Encoded]:
        prompt, rows = as_messages(record.prompt), []
        first = 0 if record.trains_every_turn else len(prompt)
        trains_tokens = self._kind in TRAINS_RESPONSES
        for response in record.responses:
            messages = prompt + response
            answers = [turn for turn in messages[first:] if turn["role"] == "assistant"]
            if trains_tokens and not any(map(is_trained, answers)):
                raise Dropped("no assistant's turn is marked for training")
            row = self._chat.encode(messages, first, self._inputs, self._max_tokens, trains_tokens)
            rows.append(self._without_stop(row) if response[-1].get(CUT_OFF) else row)
        return rows

    def _without_stop(self, row: Encoded) -> Encoded:
        """The row up to the token that the template ends its response with."""
        last = max((index for index, x in enumerate(row.response) if x), default=None)
        if last is None or row.ids[last] not in self._chat.stop_ids:
            return row
        notes = row.notes | {"response was cut off, so no stop is trained after it"}
        return Encoded(row.ids[:last], row.response[:last], notes)

    def _truncate(self, rows: list[Encoded]) -> list[Encoded]:
        """Cut off the ends. A cut response loses its terminator, so no false stop is trained."""
        if all(len(row.ids) <= self._limit for row in rows):
            return rows
        if not self._config.truncate_response:
            raise Dropped("too long")
        self.is_truncated = True
        ends = [whole_images(row.ids, self._limit) for row in rows]
        return [Encoded(x.ids[:end], x.response[:end]) for x, end in zip(rows, ends, strict=True)]

    def _shorten_prompt(self, record: Record, room: int) -> Prompt:
        """Fit the prompt into `room` tokens. Its text is cut, and the templates' own text stays."""
        if not self._config.truncate_prompt:
            raise Dropped("prompt too long")
        self.is_truncated = True
        prompt = record.prompt
        frame = self._chat.prerendered_frame(prompt, self._inputs) or record.frame
        while (excess := self._prompt_length(prompt) - room) > 0:
            turns: Messages = as_messages(prompt)
            from_user = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
            if len(from_user) > 1:  # drop the oldest exchanges first
                prompt = self._latest_exchanges(turns, from_user, room)
                continue
            index = from_user[0] if from_user else len(turns) - 1
            text = self._cut_text(turns[index]["content"], excess, *frame)
            turns = [*turns[:index], turns[index] | {"content": text}, *turns[index + 1 :]]
            prompt = text if isinstance(prompt, str) else turns
        return prompt

    def _latest_exchanges(self, turns: Messages, starts: list[int], room: int) -> Messages:
        """Of the exchanges that begin at `starts`, keep as many as fit: at least one, never all."""

        def latest(count: int) -> Messages:
            return turns[: starts[0]] + turns[starts[-count] :]

        counts = range(2, len(starts))
        fitting = bisect.bisect_right(counts, room, key=lambda x: self._prompt_length(latest(x)))
        return latest(1 + fitting)

    def _cut_text(self, text: str, tokens: int, opening: str, closing: str) -> str:
        """Remove that many tokens from the part of `text` between `opening` and `closing`.

        Its images all stay, since the rest of the text may be about any of them.
        """
        if MARK.search(text):
            opening, closing = _frame_with_marks(text, opening, closing)
        body = text.removeprefix(opening).removesuffix(closing)
        offsets = self._chat.tokenize(body, return_offsets_mapping=True)["offset_mapping"]
        offsets = [(start, end) for start, end in offsets if not MARK.search(body, start, end)]
        if tokens >= len(offsets):
            raise Dropped("prompt too long")
        if self._config.truncate_prompt == "left":
            start = max(offsets[tokens][0], offsets[0][0] + 1)
            return opening + "".join(MARK.findall(body, 0, start)) + body[start:] + closing
        end = min(offsets[-tokens - 1][1], offsets[-1][1] - 1)
        return opening + body[:end] + "".join(MARK.findall(body, end)) + closing

    def _prompt_fills_the_row(self, record: Record) -> bool:
        """Whether truncation has left nothing of the responses."""
        if not self.is_truncated or self._config.truncate_prompt:
            return False
        return self._prompt_length(record.prompt) >= self._limit

    def _prompt_length(self, prompt: Prompt) -> int:
        text = self._chat.prompt_text(prompt, self._inputs)
        return len(self._chat.tokenize(text, self._max_tokens)["input_ids"])


def _frame_with_marks(text: str, opening: str, closing: str) -> tuple[str, str]:
    """The two ends of `text` that a template wrote. Images stand in them, or before them."""
    first, last = (
        f"(?:{MARK.pattern}|{SPELLED.pattern})".join(map(re.escape, SPELLED.split(x)))
        for x in (opening, closing)
    )
    found = re.fullmatch(f"(?s)((?:{MARK.pattern})*{first}).*?({last})", text)
    return (found[1], found[2]) if found else ("", "")
