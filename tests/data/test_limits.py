"""Input past a limit is refused before it fills the memory, and large files are read in pieces."""

import gzip
import io
import json
import tracemalloc
import zipfile
from contextlib import closing, contextmanager

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.config.data import DataSource
from rlhf.data.read import json_rows
from rlhf.data.read.sources import open_source
from rlhf.environments.spec import EnvironmentSpec
from rlhf.rollout.collector import CollectorSpec
from tests.support.ranks import error_of

MB = 2**20


@contextmanager
def peak_below(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * MB
    finally:
        tracemalloc.stop()


def gzipped(path, start, piece, times, end=""):
    """A gzip file may be several in a row, so the piece is compressed only once."""
    first, middle, last = (gzip.compress(text.encode()) for text in (start, piece, end))
    path.write_bytes(first + middle * times + last)
    return path


def test_too_many_responses_in_a_row(load):
    rows = [{"prompt": "q", "ranked_responses": [str(i) for i in range(5000)]}]
    assert "5,000 responses; the limit is 256" in error_of(lambda: load(rows, kind="pairs"))


def test_too_large_a_proportion(load, tmp_path):
    (tmp_path / "d.txt").write_text("q\n" * 1001)
    for proportion, limit in (("1e9", "field proportion"), ("1e5", "100,000,000")):
        source = f"{{path:{tmp_path}/d.txt,proportion:{proportion}}}"
        assert limit in error_of(lambda x=source: load(x, kind="prompts"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "start"),
    [("jsonl", '{"prompt": "'), ("json", '[{"prompt": "'), ("csv", "prompt\n"), ("txt", "")],
)
def test_a_huge_line_in_a_small_gzip(load, tmp_path, ending, start):
    file = gzipped(tmp_path / f"d.{ending}.gz", start, "a" * MB, 1500)
    with peak_below(200):
        assert "more than 4,000,000 characters" in error_of(lambda: load(file, kind="prompts"))


@pytest.mark.slow
def test_a_huge_excel_cell(load, tmp_path):
    book, small = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["prompt"])
    book.active.append(["CELL"])
    book.save(small)
    with (
        zipfile.ZipFile(small) as parts,
        zipfile.ZipFile(tmp_path / "d.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as large,
    ):
        for name in parts.namelist():
            large.writestr(name, parts.read(name).replace(b"CELL", b"a" * 40 * MB))
    with peak_below(20):
        message = error_of(lambda: load(tmp_path / "d.xlsx", kind="prompts"))
    assert "more than 4,000,000 characters" in message


@pytest.mark.slow
@pytest.mark.parametrize("form", ["jsonl", "array", "wrapped", "csv", "parquet"])
def test_large_rows_are_not_all_in_memory_at_once(tmp_path, monkeypatch, form):
    monkeypatch.setattr(json_rows, "MAX_STORED_ROW", 2 * MB)  # so that the wrapper is too large
    text, count = "a" * 100_000, 500
    row = json.dumps({"prompt": text})
    if form == "parquet":
        file = tmp_path / "d.parquet"
        column = pyarrow.DictionaryArray.from_arrays([0] * count, [text])
        pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), file, store_schema=False)
    elif form == "csv":
        file = gzipped(tmp_path / "d.csv.gz", "prompt\n", f"{text}\n", count)
    else:
        start, gap, end = {
            "jsonl": ("", "\n", ""),
            "array": ("[", ",", "]"),
            "wrapped": ('{"version": 1, "data": [', ",", '], "notes": []}'),
        }[form]
        file = gzipped(tmp_path / "d.json.gz", start, row + gap, count - 1, row + end)
    table = open_source("data.train", "train", DataSource(path=str(file)), {"prompt"})
    with peak_below(25):
        assert sum(row.fields["prompt"] == text for row in table.rows()) == count


def rows_in(text):
    return list(json_rows.json_rows("d", io.StringIO(text), lambda keys: None))


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@given(
    st.lists(st.fixed_dictionaries({"x": values})), st.sampled_from([None, 1]), st.integers(1, 9)
)
def test_json_reads_alike_wherever_its_blocks_end(rows, indent, block):
    text = json.dumps(rows, indent=indent)
    broken = text[:-1] + " nonsense]"
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(broken)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", block)
        assert [row.fields for row in rows_in(text)] == rows
        message = error_of(lambda: rows_in(broken))
    assert f"line {expected.value.lineno}: " in message
    assert f"at column {expected.value.colno})" in message


class Quiz:
    def reset(self):
        return "Go"

    def step(self, action):
        return "", 0.0, True


@pytest.mark.parametrize(("limit", "planned"), [("null", 1 + 2048), (9000, 9000)])
def test_the_plan_for_an_environment_does_not_assume_the_whole_context(load, limit, planned):
    settings = [
        f"data.max_length={limit}",
        f"env.factory={__name__}:Quiz",
        "rollout.max_new_tokens=5",
    ]
    config, data = rlhf.load_config("grpo", settings), load(["q"], kind="prompts", limit=30_000)
    with closing(EnvironmentSpec(config.env)) as environments:
        assert CollectorSpec(config, data, environments).longest_row == planned + 5
