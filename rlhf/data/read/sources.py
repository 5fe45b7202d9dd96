"""Read a source's rows: local files by their extension, and anything else through `datasets`.

That library takes half a second to import, so it is imported only for a source that needs it.
"""

import hashlib
import io
import json
import sys
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow

from rlhf.config.data import DataSource
from rlhf.data.read.folders import folder_files, names_config
from rlhf.data.read.json_rows import ChooseKey, json_rows
from rlhf.data.read.local_files import FORMATS, file_format, local_path, matching_files
from rlhf.data.read.splits import choose_key, choose_split
from rlhf.data.read.spreadsheets import delimited_rows, excel_rows
from rlhf.data.read.text import ENCODING_ADVICE, MAX_STORED_ROW, detect_encoding, lines, open_bytes
from rlhf.data.rows import HAS_LARGE_ROW, TOO_LARGE, Row, make_row, numbered_rows
from rlhf.data.rules import TODAY, Rule, Rules
from rlhf.data.stored import store
from rlhf.errors import RLHFError, first_line

_WORKBOOKS = {"xlsx", "xlsm"}
_BINARY_FORMATS = {*_WORKBOOKS, "parquet"}
_DAMAGE = (
    *(UnicodeError, OSError, EOFError, LookupError, pyarrow.ArrowException),
    *(zlib.error, zipfile.BadZipFile, RuntimeError),  # the last is for a zip file with a password
)
_PARQUET_BATCH_ROWS = 16  # few, since each may have millions of characters
_HASHED_ROWS = 1000


@dataclass(frozen=True)
class Table:
    """A source's rows.

    Attributes:
        name: What messages call it.
        digest: A hash of its content.
        rows: Each call starts again from the first row.
        fills_nulls: Whether it is stored by Arrow, which gives each nested object the keys of all
            the others, as nulls.
        classes: For each column that is a `datasets.ClassLabel`, the names of its classes.
        folder: Where an image's relative path starts.
    """

    name: str
    digest: str
    rows: Callable[[], Iterator[Row]]
    fills_nulls: bool = False
    classes: dict[str, list[str]] = field(default_factory=dict)
    folder: Path = field(default_factory=Path)


def open_source(
    setting: str, use: str, source: DataSource, known: Collection[str], rules: Rules = TODAY
) -> Table:
    """Open a file, a folder, a glob or a hub data set.

    `setting` starts its messages, and `use` ("train" or "eval") decides the default split. A
    spreadsheet's header is found by the `known` column names.
    """
    where, path = f"{setting}={source.path}", local_path(source)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        _refuse_options(where, source, "name", "revision", "encoding")
        if (path / "state.json").is_file():
            _refuse_options(where, source, "split")
        table = _from_datasets(where, use, source, lambda x: x.load_from_disk(str(path)))
        return replace(table, folder=path)
    if path.is_dir():
        _refuse_options(where, source, "revision")
        files = folder_files(where, use, source, path, rules)
    else:
        files = matching_files(where, source)
    if not files:
        _refuse_options(where, source, "encoding")
        location = str(path.absolute()) if path.is_dir() else source.path
        choice = {"name": source.name, "revision": source.revision, "split": source.split}
        return _from_datasets(where, use, source, lambda x: x.load_dataset(location, **choice))

    formats = {file_format(file) for file in files}
    if not path.is_dir():
        _refuse_options(where, source, "revision")
        if formats != {"json"}:
            _refuse_options(where, source, "split")
        if not formats <= _WORKBOOKS:
            _refuse_options(where, source, "name")
    if formats <= _BINARY_FORMATS:
        _refuse_options(where, source, "encoding")
    needs_sheet = not (path.is_dir() and names_config(where, source, path))
    choose = partial(choose_key, where, use, source, path.is_dir(), rules)
    return _from_files(source, files, known, needs_sheet, choose, rules)


def open_objects(name: str, data: Any, rules: Rules = TODAY) -> Table:
    """Open a `datasets.Dataset`, a pandas DataFrame, or a list of dicts or of prompts."""
    datasets: Any = sys.modules.get("datasets")  # whoever has made a Dataset has imported it
    is_arrow = bool(datasets) and isinstance(data, datasets.Dataset | datasets.IterableDataset)
    classes = _classes(data.features or {}) if is_arrow else {}
    digest = hashlib.sha256(to_json(classes).encode())
    # A transform may give other rows each time, so those are read once, as a list's are.
    is_table = is_arrow and isinstance(data, datasets.Dataset)
    if is_table and not (data.format["type"] == "custom" and rules.has(Rule.FEATURES)):
        # Not its fingerprint, which stays the same if a function of `map` reads a changed file.
        digest.update(str(data.features).encode())
        for table in data.with_format("arrow").iter(_HASHED_ROWS):
            for batch in table.to_batches():
                digest.update(batch.serialize())
        rows = partial(numbered_rows, name, _with_undecoded_images(data))
        return Table(name, digest.hexdigest(), rows, True, classes)
    if hasattr(data, "columns") and hasattr(data, "notna"):
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, str | bytes | dict) or not isinstance(data, Iterable):
        raise RLHFError(
            f"{name} takes a Dataset, a DataFrame or a list of rows, not {type(data).__name__}."
        )
    items = list(data)
    for row in numbered_rows(name, items):
        digest.update(store(row.problem or row.fields).encode())
    return Table(
        name,
        digest.hexdigest(),
        partial(numbered_rows, name, items),
        is_arrow and rules.has(Rule.FEATURES),
        classes,
    )


def to_json(value: Any) -> str:
    """Arrays become lists; what JSON has no type for, such as a date, becomes its text."""
    try:
        return json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    except (TypeError, ValueError):  # a tuple as a key, or a number of thousands of digits
        return store(value)


def _from_files(
    source: DataSource,
    files: list[Path],
    known: Collection[str],
    needs_sheet: bool,
    choose: ChooseKey,
    rules: Rules,
) -> Table:
    path = local_path(source)
    names = {file: source.path if file == path else str(file) for file in files}
    digest, encodings = hashlib.sha256(), {}
    classes: dict[str, list[str]] = {}
    for file, name in names.items():
        if file_format(file) not in FORMATS:
            raise RLHFError(f"{name}: cannot tell its format. Known endings: {', '.join(FORMATS)}.")
        with _reading(name), file.open("rb") as content:
            digest.update(file.name.encode() + hashlib.file_digest(content, "sha256").digest())
            if file_format(file) not in _BINARY_FORMATS:
                encodings[file] = source.encoding or detect_encoding(file, rules)
                digest.update(encodings[file].encode())
            elif file_format(file) == "parquet":
                for column, labels in _parquet_classes(file).items():
                    if classes.setdefault(column, labels) != labels:
                        raise RLHFError(
                            f"{name}: {column!r} has other classes than in the files before it. "
                            "List them as separate sources."
                        )

    def rows_of(file: Path) -> Iterator[Row]:
        if file in encodings:
            return _text_rows(names[file], file, encodings[file], known, choose)
        if file_format(file) == "parquet":
            return _parquet_rows(names[file], file)
        return excel_rows(names[file], file, source.name, known, needs_sheet)

    def rows() -> Iterator[Row]:
        is_glob = not path.exists()
        for file in files:
            with _reading(names[file]):
                for row in rows_of(file):
                    if file.parent != files[0].parent:
                        row = replace(row, folder=file.parent)
                    yield replace(row, file=file.name) if is_glob else row

    has_parquet = any(file_format(file) == "parquet" for file in files)
    return Table(source.path, digest.hexdigest(), rows, has_parquet, classes, files[0].parent)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn what a damaged file raises into a message with the file's name."""
    try:
        yield
    except _DAMAGE as error:
        advice = f" {ENCODING_ADVICE}" if isinstance(error, UnicodeError) else ""
        raise RLHFError(f"{name}: cannot read it ({first_line(error)}).{advice}") from None


def _text_rows(
    name: str, path: Path, encoding: str, known: Collection[str], choose: ChooseKey
) -> Iterator[Row]:
    # Every kind of line end reads as a newline, inside quoted cells too.
    with io.TextIOWrapper(open_bytes(path), encoding, newline=None) as file:
        if file_format(path) in ("csv", "tsv"):
            yield from delimited_rows(name, file, known, file_format(path) == "tsv")
        elif file_format(path) != "txt":
            yield from json_rows(name, file, choose)
        else:
            for origin, line in lines(name, file):
                if line is None:
                    yield Row(origin, {}, TOO_LARGE)
                elif line.strip():
                    yield make_row(origin, line.removesuffix("\n"))


def _with_undecoded_images(data: Any) -> Any:
    """A copy of a Dataset that gives each image as it is stored: its bytes, or its path."""
    import datasets

    data = data.with_format(None)  # which copies the features
    features = [data.info.features]
    for feature in features:
        if isinstance(feature, datasets.Image):
            feature.decode = False
        elif isinstance(feature, dict):
            features += feature.values()
        elif hasattr(feature, "feature"):
            features.append(feature.feature)
    return data


def _classes(features: dict[str, Any]) -> dict[str, list[str]]:
    import datasets

    return {name: x.names for name, x in features.items() if isinstance(x, datasets.ClassLabel)}


def _parquet_classes(path: Path) -> dict[str, list[str]]:
    """`datasets` keeps its features in the metadata of the Parquet files that it writes."""
    import pyarrow.parquet

    with open_bytes(path) as content:
        schema = pyarrow.parquet.read_schema(content)
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    import datasets

    return _classes(datasets.Features.from_arrow_schema(schema))


def _parquet_rows(name: str, path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with open_bytes(path) as content:
        # By default, Arrow would read each row group into memory whole.
        file = pyarrow.parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            if group.total_byte_size > MAX_STORED_ROW * max(group.num_rows, 1):
                raise RLHFError(f"{name} {HAS_LARGE_ROW}.")
        batches = file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
        yield from numbered_rows(name, (row for batch in batches for row in batch.to_pylist()))


def _from_datasets(where: str, use: str, source: DataSource, load: Callable[[Any], Any]) -> Table:
    """`load` is given the library."""
    import datasets

    datasets.disable_progress_bars()
    try:
        data = load(datasets)
    except Exception as error:  # the hub client and each builder have their own
        if str(error).startswith("Config name is missing"):
            choices = " ".join(str(error).splitlines()[1:2])
            raise RLHFError(
                f"{where} has several configs. {choices}, as in {{path:NAME,name:CONFIG}}"
            ) from None
        problem = "no such file or folder, and it could not be loaded from the hub"
        problem = "cannot read it" if local_path(source).exists() else problem
        raise RLHFError(f"{where}: {problem} ({first_line(error)})") from None
    if isinstance(data, datasets.DatasetDict):
        data = data[choose_split(where, use, source, list(data))]
    return open_objects(source.path, data)


def _refuse_options(where: str, source: DataSource, *keys: str) -> None:
    for key in keys:
        if getattr(source, key) is not None:
            raise RLHFError(f"{where}: {key} has no effect on this kind of source.")
