"""From the `data` settings to a run's examples, with an account of every row."""

import hashlib
import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any

import datasets
import numpy as np

from rlhf.config.data import DataConfig, DataSource, as_list
from rlhf.data.cache import Job, Tally, tokenized
from rlhf.data.chat import Chat
from rlhf.data.columns import known_columns, recognise
from rlhf.data.encode import Encoder
from rlhf.data.examples import Examples
from rlhf.data.layouts import Dropped, Layout
from rlhf.data.prompt_template import PromptTemplate
from rlhf.data.rows import BadRow
from rlhf.data.sources import Table, open_objects, open_source
from rlhf.data.templates import PLAIN, choose_template
from rlhf.errors import RLHFError

_ROWS_TO_RECOGNISE = 50


@dataclass(frozen=True)
class Needs:
    """What a trainer and its model ask of the data."""

    kind: str  # "sft", "pairs" or "prompts"
    limit: int
    vocab_size: int
    seed: int


@dataclass(frozen=True)
class Data:
    chat: Chat
    train: Examples
    eval: Examples | None
    summary: str
    digest: str  # of the training examples


@dataclass(frozen=True)
class _Input:
    use: str
    source: DataSource
    table: Table
    layout: Layout
    has_messages: bool


def prepare(config: DataConfig, chat: Chat, needs: Needs, given: dict[str, Any]) -> Data:
    """`given` holds the rows that a program passed as "train" or "eval", if it did."""
    datasets.disable_progress_bars()
    inputs = [
        _open(use, source, config, needs.kind, given.get(use))
        for use, sources in (("train", config.train), ("eval", config.eval))
        for source in as_list(sources if given.get(use) is None else f"{use}_data")
    ]
    tokenizer = chat.tokenizer
    has_messages = any(item.has_messages for item in inputs)
    tokenizer.chat_template = choose_template(tokenizer, config.template, has_messages)
    is_plain = config.template == "auto" and tokenizer.chat_template.endswith(PLAIN)
    options = (config.truncate_prompt, config.truncate_response, is_plain)
    encoder = Encoder(needs.kind, chat, needs.limit, needs.vocab_size, *options)
    settings = [
        needs.kind,
        needs.limit,
        needs.vocab_size,
        options,
        config.skip_bad_rows,
        chat.digest(),
    ]

    stores, tallies = [], []
    for item in inputs:
        job = Job(item.layout, encoder, config.skip_bad_rows)
        store, tally = tokenized(
            item.table, job, [settings, asdict(item.source) | {"proportion": 1}]
        )
        stores.append(store)
        tallies.append(tally)
        if not len(store):
            raise RLHFError(f"No usable rows remain.\n{_account(item, tally, store, needs.limit)}")
    store = datasets.concatenate_datasets(stores)
    chosen = _choose(inputs, [len(part) for part in stores], store, config.eval_share, needs.seed)

    summary = [_account(*part, needs.limit) for part in zip(inputs, tallies, stores, strict=True)]
    summary.append(
        f"{len(chosen['train']):,} examples to train on, {len(chosen['eval']):,} held out."
    )
    digest = hashlib.sha256(chosen["train"].tobytes())
    for item, tally in zip(inputs, tallies, strict=True):
        digest.update(tally.digest.encode() if item.use == "train" else b"")
    columns = {name for tally in tallies for name in tally.columns}
    train, held_out = (Examples(store, chosen[use], columns) for use in ("train", "eval"))
    return Data(chat, train, held_out or None, "\n".join(summary), digest.hexdigest())


def _open(use: str, source: DataSource, config: DataConfig, kind: str, rows: Any) -> _Input:
    columns, text = (
        source.columns or config.columns,
        source.prompt_template or config.prompt_template,
    )
    source = replace(source, columns=columns, prompt_template=text)
    template = PromptTemplate(text) if text else None
    if rows is None:
        table = open_source(use, source, known_columns(columns, template))
    else:
        table = open_objects(source.path, rows)
    head = list(itertools.islice(table.rows(), _ROWS_TO_RECOGNISE))
    if not head:
        raise RLHFError(f"data.{use}={source.path} has no rows.")
    # The fields of several rows, so that a field which the first row lacks is named as missing.
    sample = {name: value for row in head for name, value in row.fields.items()}
    try:
        if not sample and head[0].problem:
            raise BadRow(head[0].problem)
        layout = Layout(kind, *recognise(kind, sample, columns, template), template)
    except BadRow as fault:
        raise RLHFError(f"{head[0].origin}: {fault}.") from None
    return _Input(
        use, source, table, layout, any(_has_messages(layout, row.fields) for row in head)
    )


def _has_messages(layout: Layout, fields: dict[str, Any]) -> bool:
    try:
        return not isinstance(layout.read(fields).prompt, str)
    except (BadRow, Dropped):
        return False


def _choose(
    inputs: list[_Input], sizes: list[int], store: Any, eval_share: float | None, seed: int
) -> dict[str, np.ndarray]:
    """The rows of `store` for each use. Prompts are held out first, so no copy can leak."""
    held_out = np.zeros(len(store), dtype=bool)
    if eval_share:
        groups = store.data.column("group").to_numpy()  # hashes, so their order is a random one
        held_out = groups <= np.sort(groups)[max(round(eval_share * len(groups)), 1) - 1]
        if held_out.all():
            raise RLHFError(
                "data.eval_share leaves nothing to train on, since rows with the same prompt stay "
                "together. Give held-out rows as data.eval."
            )
    chosen: dict[str, list[np.ndarray]] = {"train": [], "eval": [np.flatnonzero(held_out)]}
    for number, (item, end) in enumerate(zip(inputs, np.cumsum(sizes), strict=True)):
        rows = np.arange(end - sizes[number], end)
        rows = rows[~held_out[rows]]
        # Whole copies, and a seeded draw for the rest.
        copies, rest = divmod(max(round(item.source.proportion * len(rows)), 1), max(len(rows), 1))
        drawn = np.random.default_rng([seed, number]).permutation(rows)[:rest]
        chosen[item.use] += [np.tile(rows, copies), np.sort(drawn)]
    return {use: np.concatenate(parts) for use, parts in chosen.items()}


def _account(item: _Input, tally: Tally, store: Any, limit: int) -> str:
    dropped = sum(tally.dropped.values())
    counts = f"{tally.read:,} rows read, {tally.read - dropped:,} kept"
    lines = [
        f"data.{item.use}={item.table.name}: {tally.layout}",
        f"  {counts}, {tally.truncated:,} truncated, {dropped:,} dropped",
        *(f"    {count:,}: {reason}" for reason, count in tally.dropped.most_common()),
    ]
    if tally.first_problem:
        lines.append(f"    first malformed: {tally.first_problem}")
    if len(store):
        lengths = store.data.column("length").to_numpy()
        low, middle, high, top = np.percentile(lengths, [0, 50, 95, 100]).round().astype(int)
        lines.append(
            f"  tokens: {low} to {top}, median {middle}, 95% within {high} (limit {limit})"
        )
    elif any("long" in reason or "truncation" in reason for reason in tally.dropped):
        lines.append(
            f"  The limit is {limit} tokens: see data.max_length and data.truncate_prompt."
        )
    return "\n".join(lines)
