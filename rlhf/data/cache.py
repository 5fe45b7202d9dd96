"""Tokenize a table once, in parallel, into a memory-mapped file.

The file's name is a hash of everything that its content depends on, so a later run finds it again,
and never finds one that is out of date. Image files are known only after reading, so their sizes
and times are kept beside it.
"""

import hashlib
import itertools
import json
import multiprocessing
import os
import sys
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import transformers

from rlhf.chat.encoder import Chat
from rlhf.config.data import DataConfig
from rlhf.data.encode import DataSpec, EncodedRecord
from rlhf.data.layouts.columns import Kind
from rlhf.data.layouts.records import Dropped
from rlhf.data.layouts.row_images import Stamps
from rlhf.data.opening import OpenedSource
from rlhf.data.read.sources import to_json
from rlhf.data.rows import Row, chunked, indexed
from rlhf.data.stored import store
from rlhf.errors import BadRow, RLHFError, first_line
from rlhf.images.files import cache_folder, stamp_of
from rlhf.images.marks import files_in, with_digests
from rlhf.parent_watch import exit_with_parent
from rlhf.values import canonical

CHUNK_ROWS = 250
CHUNK_CHARACTERS = 4_000_000
_DIGEST_BLOCK_ROWS = 1000  # checkpoints store the digest, so this must never change
_CODE = ("data/**/*.py", "chat/**/*.py", "images/*.py", "values.py")  # all that makes tokens
_SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),  # see `ChunkEncoder.schema`
        "response": pa.list_(pa.bool_()),
        "rejected": pa.list_(pa.int32()),
        "rejected_response": pa.list_(pa.bool_()),
        "labels": pa.list_(pa.float32()),
        "prompt": pa.string(),
        "fields": pa.string(),
        "images": pa.string(),
        "comparison": pa.string(),
        "origin": pa.string(),
        "row": pa.int64(),
        "source": pa.string(),
        "subset": pa.string(),
        "group": pa.int64(),
        "length": pa.int32(),
    }
)


@dataclass
class TableStats:
    """What became of a table's rows."""

    read: int = 0
    truncated: int = 0
    image_tokens: int = 0  # the most that a row has
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    notes: Counter[str] = field(default_factory=Counter)  # on kept rows, for the user to know
    columns: Counter[str] = field(default_factory=Counter)  # of the kept rows
    image_columns: Counter[str] = field(default_factory=Counter)  # those read as images
    stamps: Stamps = field(default_factory=dict)
    first_problem: str | None = None  # the message for the first malformed row that was skipped
    # A hash of the kept rows, by which a resumed run recognises its data. It hashes their fields,
    # not their tokens, which change with a template that prints the date.
    digest: str = ""

    def drop(self, row: Row, fault: Dropped | BadRow, skip_bad_rows: bool) -> None:
        """Count a row that is left out. A malformed one ends the run, unless `skip_bad_rows`."""
        if isinstance(fault, BadRow):
            problem = f"{row.origin}: {str(fault).rstrip('.')}."
            if not skip_bad_rows:
                hint = "data.skip_bad_rows=true leaves such rows out."
                raise RLHFError(f"{problem} ({hint})") from None
            self.first_problem = self.first_problem or problem
        self.dropped["malformed" if isinstance(fault, BadRow) else str(fault)] += 1

    def add(self, chunk: "TableStats") -> None:
        """Add the counts of the next chunk."""
        self.read += chunk.read
        self.truncated += chunk.truncated
        self.image_tokens = max(self.image_tokens, chunk.image_tokens)
        self.dropped.update(chunk.dropped)
        self.notes.update(chunk.notes)
        self.columns.update(chunk.columns)
        self.image_columns.update(chunk.image_columns)
        self.stamps.update(chunk.stamps)
        self.first_problem = self.first_problem or chunk.first_problem


@dataclass(frozen=True)
class _EncodedChunk:
    examples: pa.RecordBatch
    stats: TableStats
    digest_inputs: list[bytes]  # one for each row, which is empty if the row was dropped


@dataclass(frozen=True)
class ChunkEncoder:
    """Reads and tokenizes a chunk of a source's rows."""

    opened: OpenedSource
    chat: Chat
    spec: DataSpec
    config: DataConfig

    @property
    def schema(self) -> pa.Schema:
        """An image's ids need 64 bits."""
        wide = () if self.chat.why_no_images else ("ids", "rejected")
        return pa.schema(
            x.with_type(pa.list_(pa.int64())) if x.name in wide else x for x in _SCHEMA
        )

    def __call__(self, rows: list[Row]) -> _EncodedChunk:
        reader, ignored = self.opened.images, self.opened.source.ignore_columns
        stats, examples, digest_inputs = TableStats(read=len(rows)), [], [b""] * len(rows)
        for index, row in enumerate(rows):
            clean = row
            if self.opened.table.fills_nulls:  # which a chat template would print
                clean = replace(row, fields={k: _without_nulls(x) for k, x in row.fields.items()})
            try:
                record, read = reader.read(clean, stats.stamps, self.chat.why_no_images)
                fields = {k: x for k, x in read.fields.items() if canonical(k) not in ignored}
                result = EncodedRecord(record, fields, self.chat, self.spec, self.config)
            except (Dropped, BadRow) as fault:
                stats.drop(row, fault, self.config.skip_bad_rows)
                continue
            stats.truncated += result.is_truncated
            stats.notes.update(result.notes)
            stats.columns.update(row.fields.keys())
            images, hashed = [], row.fields
            if read is not clean:
                row = read
                images = [x for y in (record.prompt, *record.responses) for x in files_in(y)]
                stats.image_tokens = max(stats.image_tokens, result.image_tokens)
                stats.image_columns.update(reader.columns_in(row))
                hashed = with_digests({"images": images, "row": row.fields})
            digest_inputs[index] = f"{len(result.examples)}{to_json(hashed)}".encode()
            shared = {
                "images": store(images) if images else None,
                "origin": row.origin,
                "row": row.index,
                "source": self.opened.source_of(row),
                "subset": self.opened.name_in(row, "subset"),
            }
            if self.spec.kind == Kind.PROMPTS:
                # Rewards get the columns as they are, and the tools as the policy saw them.
                tools = {name: x for name, x in clean.fields.items() if canonical(name) == "tools"}
                shared["fields"] = store(self.spec.rules.cells(row.fields | tools))
            for example in result.examples:
                length = max(len(example["ids"]), len(example.get("rejected", ())))
                examples.append(example | shared | {"length": length})
        batch = pa.RecordBatch.from_pylist(examples, self.schema)
        return _EncodedChunk(batch, stats, digest_inputs)


def no_examples() -> pa.Table:
    return _SCHEMA.empty_table()


def tokenize_table(encode: ChunkEncoder) -> tuple[Path, TableStats]:
    """The Arrow stream with a source's examples. It is made unless the cache has it."""
    examples_file = cache_folder() / f"{_key(encode)}.arrow"
    if entry := _read_entry(examples_file):  # with no lock, which a read-only cache can't give
        return entry
    try:
        examples_file.parent.mkdir(parents=True, exist_ok=True)
        # One rank of a node does the work, and the others find it done.
        with filelock.FileLock(examples_file.with_suffix(".lock")):
            return _read_entry(examples_file) or _write_entry(examples_file, encode)
    except OSError as error:
        raise RLHFError(
            f"Cannot write the tokenized rows of {encode.opened.table.name} to {examples_file} "
            f"({error.strerror or first_line(error)}). Make room there, or set RLHF_CACHE to "
            "another folder."
        ) from None


def _key(encode: ChunkEncoder) -> str:
    package, spec, config = Path(__file__).parents[1], encode.spec, encode.config
    inputs = [
        (encode.opened.table.name, encode.opened.table.digest, encode.opened.use),
        encode.opened.short_name,  # which a path such as "." doesn't show
        None if encode.chat.why_no_images else str(encode.opened.table.folder.absolute()),
        (
            sorted(spec.rules.lacks),
            [(x.column, sorted(x.drops)) for x in encode.opened.reader.flags],
        ),
        # The proportion applies after tokenizing, so all proportions share one cached file.
        asdict(encode.opened.source) | {"proportion": 1},
        (encode.chat.digest, spec.kind, spec.limit, spec.vocab_size, config.template == "auto"),
        (config.truncate_prompt, config.truncate_response, config.skip_bad_rows),
        [path.read_text("utf-8") for name in _CODE for path in sorted(package.glob(name))],
        transformers.__version__,
    ]
    return hashlib.sha256(to_json(inputs).encode()).hexdigest()[:32]


def _read_entry(examples_file: Path) -> tuple[Path, TableStats] | None:
    """None if the entry is missing or damaged, or if an image has changed."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(examples_file.with_suffix(".json").read_text())
        is_current = all(stamp_of(Path(path)) == x for path, x in stored["stamps"].items())
        if is_current and stored.pop("checksum") == _checksum(examples_file):
            stored |= {name: Counter(x) for name, x in stored.items() if isinstance(x, dict)}
            return examples_file, TableStats(**stored)
    return None


def _write_entry(examples_file: Path, encode: ChunkEncoder) -> tuple[Path, TableStats]:
    """The statistics come last, with a checksum that shows if the examples are whole."""
    draft = examples_file.with_suffix(".partial")  # another run may have the old file mapped
    try:
        stats = _write(draft, encode)
        draft.replace(examples_file)
        draft.write_text(json.dumps(vars(stats) | {"checksum": _checksum(examples_file)}))
        draft.replace(examples_file.with_suffix(".json"))
    except BaseException:
        examples_file.unlink(missing_ok=True)
        draft.unlink(missing_ok=True)
        raise
    return examples_file, stats


def _checksum(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _write(path: Path, encode: ChunkEncoder) -> TableStats:
    rows = indexed(encode.opened.table.rows())
    stats, chunks = TableStats(), chunked(rows, CHUNK_ROWS, CHUNK_CHARACTERS)
    blocks: list[Any] = []  # a hash for each block of rows
    with path.open("wb") as file, pa.ipc.new_stream(file, encode.schema) as writer:
        for chunk in _in_parallel(encode, chunks):
            writer.write_batch(chunk.examples)
            for number, content in enumerate(chunk.digest_inputs, start=stats.read):
                if number % _DIGEST_BLOCK_ROWS == 0:
                    blocks.append(hashlib.sha256())
                blocks[-1].update(content)
            stats.add(chunk.stats)
    for block in blocks:
        stats.digest = hashlib.sha256((stats.digest + block.hexdigest()).encode()).hexdigest()
    return stats


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _in_parallel(encode: ChunkEncoder, chunks: Iterator[list[Row]]) -> Iterator[_EncodedChunk]:
    """Encode the chunks in order, with only a few of them in memory at a time."""
    cores = min(len(os.sched_getaffinity(0)), 16) if sys.platform == "linux" else 1
    first = list(itertools.islice(chunks, 2 * cores))
    chunks, workers = itertools.chain(first, chunks), len(first) // 2  # two chunks repay a fork
    if workers < 2:
        yield from map(encode, chunks)
        return
    # Forked workers inherit the encoder. Spawned ones would import torch and the user's script.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, fork, _start_worker, (encode,)) as pool:
        pending: deque[Future[_EncodedChunk]] = deque()
        for chunk in chunks:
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
