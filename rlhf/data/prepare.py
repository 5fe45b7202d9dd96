"""Make a run's examples from the `data` settings, with a summary that accounts for every row."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from rlhf.chat.encoder import Chat
from rlhf.chat.templates import set_template
from rlhf.config.data import DataConfig
from rlhf.data.cache import ChunkEncoder, TableStats, no_examples, tokenize_table
from rlhf.data.encode import NO_LIMIT, DataSpec
from rlhf.data.examples import Examples
from rlhf.data.layouts.columns import Kind
from rlhf.data.opening import OpenedSource, open_rows, open_sources
from rlhf.data.read.sources import to_json
from rlhf.data.rows import indexed
from rlhf.data.rules import Rule, Rules
from rlhf.data.slices import rows_by_name
from rlhf.errors import RLHFError
from rlhf.values import canonical, some_of

MAX_EXAMPLES = 100_000_000  # a proportion may repeat a source up to this size


@dataclass(frozen=True)
class Data:
    """A run's tokenized data.

    Attributes:
        chat: The tokenizer, with the template and the settings that rendered the rows.
        summary: What became of each source's rows, as text for the user.
        digest: A hash of the training rows and the run's tools. A resumed run must have the same.
        spec: What the rows were tokenized for.
        is_base_model: The model came without a chat template, so it has probably never been taught
            to end a response.
        image_tokens: The most that a row has.
    """

    chat: Chat
    train: Examples
    eval: Examples | None
    summary: str
    digest: str
    spec: DataSpec
    is_base_model: bool
    image_tokens: int

    @property
    def limit(self) -> int:
        """The most tokens that a sequence may have."""
        return self.spec.limit

    @property
    def longest(self) -> int:
        """The tokens in the longest training or held-out example, with both sides of a pair."""
        return max((x.longest for x in (self.train, self.eval) if x), default=0)


@dataclass(frozen=True)
class _TokenizedSource:
    opened: OpenedSource
    name: str  # of its file in the cache
    store: pa.Table  # its examples, memory-mapped
    stats: TableStats


def prepare(config: DataConfig, chat: Chat, spec: DataSpec, given: dict[str, Any]) -> Data:
    """Read, tokenize, mix and split the sources.

    `chat` gets the template that `config` asks for. See `open_sources` for `given`.
    """
    opened = open_sources(config, spec.kind, given, spec.setting, chat.has_environment, spec.rules)
    tokenizer, is_base_model = chat.tokenizer, not chat.tokenizer.chat_template
    has_messages = config.system is not None or any(source.has_messages for source in opened)
    default = "dialogue" if has_messages or chat.has_environment else "plain"
    set_template(tokenizer, config.template, "tools" if chat.tools else default)
    if not spec.rules.has(Rule.TOOL_TEMPLATE):
        tokenizer.chat_template = tokenizer.get_chat_template(tools=chat.tools)
    chat = replace(chat, system=config.system, template_args=config.template_args)
    chat = replace(chat, ignored_columns=_ignored_template_columns(config, opened, chat))
    chat.require_shown(chat.tools)

    sources = [_tokenize(ChunkEncoder(item, chat, spec, config)) for item in opened]
    store = _join(sources)
    if spec.kind == Kind.REGRESSION:
        _require_equal_target_sizes(store)
    held_out = np.zeros(len(store), dtype=bool)
    if config.eval_share:
        held_out = _hold_out(store, config.eval_share, chat.has_environment, spec.rules)
    rows, columns = _select_rows(sources, held_out, spec.seed), _columns_by_source(sources)

    summary = [_summarize(source, spec.limit) for source in sources]
    if len(columns) > 1:
        summary.append(f"Sources: {some_of(columns)}.")
    if not spec.setting:
        summary.append(
            f"{len(rows['train']):,} examples to train on, {len(rows['eval']):,} held out."
        )
    digest = hashlib.sha256(rows["train"].tobytes())
    for source in sources:
        if source.opened.use == "train":
            digest.update(source.stats.digest.encode())
    if chat.tools:
        digest.update(to_json(chat.tools).encode())
    names = tuple(source.name for source in sources)
    return Data(
        chat=chat,
        train=Examples(store, rows["train"], columns, names),
        eval=Examples(store, rows["eval"], columns, names) or None,
        summary="\n".join(summary),
        digest=digest.hexdigest(),
        spec=spec,
        is_base_model=is_base_model,
        image_tokens=max((source.stats.image_tokens for source in sources), default=0),
    )


def prepare_rows(config: DataConfig, data: Data, rows: Any) -> tuple[Examples, TableStats, str]:
    """Tokenize further training rows as those of `data` were, but in memory and with no cache.

    Also returns what became of the rows, and a hash of them.
    """
    chat, spec = data.chat, data.spec
    opened = open_rows(config, spec.kind, rows, chat.has_environment, spec.rules)
    chunk = ChunkEncoder(opened, chat, spec, config)(list(indexed(opened.table.rows())))
    store = pa.Table.from_batches([chunk.examples])
    source = _TokenizedSource(opened, "", store, chunk.stats)
    _require_rows(source, spec.limit)
    examples = Examples(store, np.arange(len(store)), _columns_by_source([source]), ())
    return examples, chunk.stats, opened.table.digest


def _ignored_template_columns(
    config: DataConfig, opened: list[OpenedSource], chat: Chat
) -> frozenset[str]:
    """Which of the columns that a template reads are ignored when a prompt is rendered again."""
    read = frozenset({"tools", "chat_template_kwargs"})
    ignored = [item.source.ignore_columns for item in opened] or [config.ignore_columns]
    by_source = {read.intersection(map(canonical, names)) for names in ignored}
    if (chat.tools or chat.has_environment) and len(by_source) > 1:
        raise RLHFError(
            "With tools or an environment, the columns tools and chat_template_kwargs can be "
            "ignored only for all sources at once: use data.ignore_columns."
        )
    return frozenset().union(*by_source)


def _tokenize(encode: ChunkEncoder) -> _TokenizedSource:
    file, stats = tokenize_table(encode)
    store = pa.ipc.open_stream(pa.memory_map(str(file))).read_all()
    name = file.name + (stats.digest if stats.stamps else "")  # the file's name covers no image
    source = _TokenizedSource(encode.opened, name, store, stats)
    _require_rows(source, encode.spec.limit)
    return source


def _require_rows(source: _TokenizedSource, limit: int) -> None:
    if not len(source.store):
        raise RLHFError(f"No usable rows remain.\n{_summarize(source, limit)}")


def _join(sources: list[_TokenizedSource]) -> pa.Table:
    """The examples of all sources. A source's rows count on from earlier ones of the same use."""
    stores, earlier = [], {"train": 0, "eval": 0}
    for source in sources:
        rows = pyarrow.compute.add(source.store["row"], earlier[source.opened.use])
        stores.append(source.store.drop_columns("row").append_column("row", rows))
        earlier[source.opened.use] += source.stats.read
    return pa.concat_tables(stores) if stores else no_examples()


def _require_equal_target_sizes(store: pa.Table) -> None:
    sizes = pyarrow.compute.list_value_length(store.column("labels")).to_numpy()
    if (sizes != sizes[0]).any():
        row, origins = int(np.argmax(sizes != sizes[0])), store["origin"]
        raise RLHFError(
            f"{origins[row]}: its score has {sizes[row]} numbers, where that of "
            f"{origins[0]} has {sizes[0]}."
        )


def _columns_by_source(sources: list[_TokenizedSource]) -> dict[str, set[str]]:
    """For each name of a source, the columns of the tables that have rows of it."""
    found: dict[str, set[str]] = {}
    for source in sources:
        columns = set(source.stats.columns)
        for name in pyarrow.compute.unique(source.store["source"]).to_pylist():
            found[name] = found[name] | columns if name in found else columns
    return found


def _hold_out(store: pa.Table, share: float, has_environment: bool, rules: Rules) -> np.ndarray:
    """Whether each example is held out: that share of each source that has several prompts."""
    groups = store.column("group").to_numpy()  # hashes, so their order is a random one
    if has_environment and (groups == groups[0]).all():  # only its seed sets a task apart
        groups = np.arange(len(groups))
    by_source = rows_by_name(store["source"]) if rules.has(Rule.SHARE_BY_SOURCE) else None
    pools = [groups[rows] for rows in (by_source or {}).values()]
    held_out = np.zeros(len(groups), dtype=bool)
    for pool in [x for x in pools if np.ptp(x)] or [groups]:
        held_out |= np.isin(groups, np.sort(pool)[: max(round(share * len(pool)), 1)])
    if held_out.all():
        raise RLHFError(
            "data.eval_share leaves nothing to train on, since rows with the same prompt stay "
            "together. Give held-out rows as data.eval."
        )
    return held_out


def _select_rows(
    sources: list[_TokenizedSource], held_out: np.ndarray, seed: int
) -> dict[str, np.ndarray]:
    """The indices into the joined examples for "train" and for "eval".

    Prompts are held out before a proportion repeats any row, so no copy of one is trained on.
    """
    selected = {"train": [np.arange(0)], "eval": [np.flatnonzero(held_out)]}
    start = 0
    for number, source in enumerate(sources):
        item, rows = source.opened, np.arange(start, start + len(source.store))
        start += len(rows)
        rows = rows[~held_out[rows]]
        wanted = max(round(item.source.proportion * len(rows)), 1)
        if wanted > max(MAX_EXAMPLES, len(rows)):
            raise RLHFError(
                f"{item.where}: the proportion {item.source.proportion:g} "
                f"would make {wanted:,} examples; the limit is {MAX_EXAMPLES:,}."
            )
        # Take whole copies, and draw the rest with the seed.
        copies, rest = divmod(wanted, max(len(rows), 1))
        drawn = np.random.default_rng([seed, number]).permutation(rows)[:rest]
        selected[item.use] += [np.tile(rows, copies), np.sort(drawn)]
    return {use: np.concatenate(parts) for use, parts in selected.items()}


def _summarize(source: _TokenizedSource, limit: int) -> str:
    stats, dropped = source.stats, sum(source.stats.dropped.values())
    opened = source.opened
    counts = f"{stats.read:,} rows read, {stats.read - dropped:,} kept"
    lines = [
        f"{opened.where}: {opened.reader.layout_summary(stats.columns, stats.image_columns)}",
        f"  {counts}, {stats.truncated:,} truncated, {dropped:,} dropped",
        *(f"    {count:,}: {reason}" for reason, count in stats.dropped.most_common()),
    ]
    if stats.first_problem:
        lines.append(f"    first malformed: {stats.first_problem}")
    lines += [f"  {count:,} of those kept: {note}" for note, count in sorted(stats.notes.items())]
    if len(source.store):
        lengths = source.store.column("length").to_numpy()
        low, middle, high, top = np.percentile(lengths, [0, 50, 95, 100]).round().astype(int)
        of_limit = "" if limit == NO_LIMIT else f" (limit {limit})"
        lines.append(f"  tokens: {low} to {top}, median {middle}, 95% within {high}{of_limit}")
    elif any("long" in reason or "truncation" in reason for reason in stats.dropped):
        lines.append(
            f"  The limit is {limit} tokens: see data.max_length and data.truncate_prompt."
        )
    return "\n".join(lines)
