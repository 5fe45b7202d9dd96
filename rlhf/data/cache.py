"""Tokenize a table once, in parallel, into a memory-mapped file.

The file's name is a hash of everything that its content depends on, so a later run finds it again,
and never finds one that is out of date.
"""

import hashlib
import itertools
import json
import multiprocessing
import os
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import datasets
import filelock
import pyarrow as pa
import transformers

from rlhf.cache_folder import cache_folder
from rlhf.data.encode import Encoder
from rlhf.data.layouts.columns import Kind
from rlhf.data.layouts.records import Dropped, RecordReader
from rlhf.data.read.sources import Table, to_json
from rlhf.data.rows import Row, bad_row_error, with_origin
from rlhf.data.stored import store
from rlhf.errors import BadRow, RLHFError, first_line
from rlhf.parent_watch import exit_with_parent
from rlhf.values import canonical

# Rows are tokenized in chunks, which end at whichever of these limits they reach first.
CHUNK_ROWS = 1000
CHUNK_CHARACTERS = 4_000_000
_CHUNKS_BEFORE_FORKING = 4  # a table of so few chunks is not worth starting processes for
_DIGEST_BLOCK_ROWS = 1000  # checkpoints store the digest, so this must never change
_CODE = ("data/**/*.py", "chat/**/*.py", "values.py")  # all that turns a row into tokens
_SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),
        "response": pa.list_(pa.bool_()),
        "rejected": pa.list_(pa.int32()),
        "rejected_response": pa.list_(pa.bool_()),
        "labels": pa.list_(pa.float32()),
        "prompt": pa.string(),
        "fields": pa.string(),
        "origin": pa.string(),
        "group": pa.int64(),
        "length": pa.int32(),
    }
)


@dataclass
class TableStats:
    """What became of a table's rows.

    Attributes:
        layout: A line that names the layout and the columns that were read.
        read: The number of rows.
        truncated: How many of the kept rows were truncated.
        dropped: How many rows were dropped, by reason.
        notes: How many of the kept rows were treated in a way that a user should know about.
        marked: How many of the kept prompts a column such as `skip` marks, by column.
        first_problem: The message for the first malformed row that was skipped.
        columns: The names of the kept rows' fields.
        digest: A hash of the kept rows, by which a resumed run recognises its data. It hashes their
            fields, not their tokens, which change with a template that prints the date.
    """

    layout: str = ""
    read: int = 0
    truncated: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    marked: Counter[str] = field(default_factory=Counter)
    first_problem: str | None = None
    columns: set[str] = field(default_factory=set)
    digest: str = ""

    def add(self, chunk: "TableStats") -> None:
        """Add the counts of the next chunk."""
        self.read += chunk.read
        self.truncated += chunk.truncated
        self.dropped.update(chunk.dropped)
        self.notes.update(chunk.notes)
        self.marked.update(chunk.marked)
        self.first_problem = self.first_problem or chunk.first_problem
        self.columns |= chunk.columns


@dataclass(frozen=True)
class _EncodedChunk:
    examples: pa.RecordBatch
    stats: TableStats
    digest_inputs: list[bytes]  # one for each row, which is empty if the row was dropped


@dataclass(frozen=True)
class ChunkEncoder:
    """Reads and tokenizes a chunk of rows.

    Attributes:
        reader: Turns a row into a record.
        encoder: Turns a record into examples.
        skip_bad_rows: Count a malformed row, instead of raising an error.
        drop_nulls: Remove null keys from nested objects. Arrow gives each object in a column the
            keys of all the others, and a chat template would print them.
        ignored: The canonical names of the columns in `data.ignore_columns`.
    """

    reader: RecordReader
    encoder: Encoder
    skip_bad_rows: bool
    drop_nulls: bool
    ignored: frozenset[str]

    def __call__(self, rows: list[Row]) -> _EncodedChunk:
        stats, examples, digest_inputs = TableStats(read=len(rows)), [], [b""] * len(rows)
        for index, row in enumerate(rows):
            clean = row
            if self.drop_nulls:
                clean = replace(row, fields={k: _without_nulls(x) for k, x in row.fields.items()})
            fields = {k: x for k, x in clean.fields.items() if canonical(k) not in self.ignored}
            try:
                result = self.encoder(self.reader.read(clean), fields)
            except Dropped as reason:
                stats.dropped[str(reason)] += 1
                continue
            except BadRow as fault:
                if not self.skip_bad_rows:
                    raise bad_row_error(row, fault) from None
                stats.dropped["malformed"] += 1
                stats.first_problem = stats.first_problem or with_origin(row, fault)
                continue
            stats.truncated += result.is_truncated
            stats.notes.update(result.notes)
            stats.marked.update(self.reader.marking_columns(clean))
            stats.columns.update(row.fields)
            digest_inputs[index] = f"{len(result.examples)}{to_json(row.fields)}".encode()
            shared = {"origin": row.origin}
            if self.encoder.kind == Kind.PROMPTS:
                # Rewards get the columns as they are, and the tools as the policy saw them.
                tools = {name: x for name, x in clean.fields.items() if canonical(name) == "tools"}
                shared["fields"] = store(row.fields | tools)
            for example in result.examples:
                length = max(len(example["ids"]), len(example.get("rejected", ())))
                examples.append(example | shared | {"length": length})
        return _EncodedChunk(pa.RecordBatch.from_pylist(examples, _SCHEMA), stats, digest_inputs)


def tokenize_table(table: Table, encode: ChunkEncoder, settings: Any) -> tuple[Any, TableStats]:
    """A table's examples as a memory-mapped `datasets.Dataset`, from the cache if they are there.

    Args:
        table: The rows.
        encode: What turns them into examples.
        settings: All that the result depends on, apart from the table and the code, as JSON values.
    """
    package = Path(__file__).parents[1]
    code = [path.read_text("utf-8") for name in _CODE for path in sorted(package.glob(name))]
    inputs = [table.name, table.digest, settings, code, transformers.__version__]
    key = hashlib.sha256(to_json(inputs).encode()).hexdigest()
    examples_file = cache_folder() / f"{key[:32]}.arrow"
    stats_file = examples_file.with_suffix(".json")
    try:
        # One rank of a node does the work, and the others find it done.
        with filelock.FileLock(examples_file.with_suffix(".lock")):
            if not (stats_file.exists() and examples_file.exists()):
                _write_entry(examples_file, stats_file, table, encode)
    except OSError as error:
        raise RLHFError(
            f"Cannot write the tokenized rows of {table.name} to {examples_file} "
            f"({error.strerror or first_line(error)}). Make room there, or set RLHF_CACHE to "
            "another folder."
        ) from None
    stored = json.loads(stats_file.read_text())
    stored |= {name: Counter(stored[name]) for name in ("dropped", "notes", "marked")}
    stored["columns"] = set(stored["columns"])
    return datasets.Dataset.from_file(str(examples_file)), TableStats(**stored)


def _write_entry(examples_file: Path, stats_file: Path, table: Table, encode: ChunkEncoder) -> None:
    """Write both files or neither. The statistics come last, and show that the entry is whole."""
    stats_file.unlink(missing_ok=True)
    draft = stats_file.with_suffix(".partial")
    try:
        stats = _write(examples_file, table, encode)
        draft.write_text(json.dumps(vars(stats) | {"columns": sorted(stats.columns)}))
        draft.replace(stats_file)
    except BaseException:
        examples_file.unlink(missing_ok=True)
        draft.unlink(missing_ok=True)
        raise


def _write(path: Path, table: Table, encode: ChunkEncoder) -> TableStats:
    stats = TableStats()
    blocks: list[Any] = []  # a hash for each block of rows
    with path.open("wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
        for chunk in _in_parallel(encode, _chunks(table.rows())):
            writer.write_batch(chunk.examples)
            for number, content in enumerate(chunk.digest_inputs, start=stats.read):
                if number % _DIGEST_BLOCK_ROWS == 0:
                    blocks.append(hashlib.sha256())
                blocks[-1].update(content)
            stats.add(chunk.stats)
    for block in blocks:
        stats.digest = hashlib.sha256((stats.digest + block.hexdigest()).encode()).hexdigest()
    stats.layout = encode.reader.layout_summary(stats.columns)
    return stats


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += row.size
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _in_parallel(encode: ChunkEncoder, chunks: Iterator[list[Row]]) -> Iterator[_EncodedChunk]:
    """Encode the chunks in order, with only a few of them in memory at a time."""
    workers = min(len(os.sched_getaffinity(0)), 16) if sys.platform == "linux" else 1
    yield from map(
        encode, itertools.islice(chunks, _CHUNKS_BEFORE_FORKING if workers > 1 else None)
    )
    if (first := next(chunks, None)) is None:
        return
    # Forked workers inherit the encoder. Spawned ones would import torch and the user's script.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, fork, _start_worker, (encode,)) as pool:
        pending: deque[Future[_EncodedChunk]] = deque()
        for chunk in itertools.chain([first], chunks):
            pending.append(pool.submit(_encode_in_worker, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


_worker_encoder: list[ChunkEncoder] = []  # in a worker process, the one encoder that it runs


def _start_worker(encode: ChunkEncoder) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    exit_with_parent()
    _worker_encoder.append(encode)


def _encode_in_worker(rows: list[Row]) -> _EncodedChunk:
    return _worker_encoder[0](rows)
