import csv
import gzip
import io
import json
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import datasets
import filelock
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.config.data import DataSource
from rlhf.data import cache
from rlhf.data.read.sources import open_source
from rlhf.values import canonical
from tests.support import tiny
from tests.support.views import demonstrations, prompts

ROWS = [{"prompt": "café; 1,2", "response": ' "007"\nNA'}, {"prompt": "007", "response": "null"}]
EXPECTED = ['café; 1,2« "007"\nNA<eos>»', "007«null<eos>»"]

cells = st.sampled_from(["007", "NA", "null", "1.50", "TRUE"]) | st.text(
    "ab é€,;|\"'\n{}$\\", min_size=1
).filter(str.strip)
tables = st.lists(
    st.builds(lambda a, b: {"prompt": a, "response": b}, cells, cells), min_size=1, max_size=4
)
headers = st.sampled_from([("prompt", "response"), ("Prompt ", "RESPONSE")])
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])


def read(path):
    table = open_source("data.train", "train", DataSource(path=str(path)), {"prompt", "response"})
    rows = [{canonical(name): x for name, x in row.fields.items()} for row in table.rows()]
    return [{name: row[name] for name in ("prompt", "response")} for row in rows]


def save(path, text, encoding, line_end, zipped):
    content = text.replace("\n", line_end).encode(encoding)
    path = Path(f"{path}.gz") if zipped else path
    path.write_bytes(gzip.compress(content) if zipped else content)
    return path


@given(tables, headers, encodings, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), st.data())
def test_text_files_as_people_save_them(
    tmp_path_factory, rows, header, encoding, line_end, zipped, data
):
    records = [
        dict(zip((*header, "extra"), (*row.values(), [1, "x", None][i % 3]), strict=True))
        for i, row in enumerate(rows)
    ]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    table = io.StringIO()
    writer = csv.writer(table, delimiter=data.draw(st.sampled_from(",;\t")), lineterminator="\n")
    above = data.draw(
        st.sampled_from([[], [["My data, v2"], []], [["sep=;"]], [["Title", "", ""]]])
    )
    writer.writerows(
        [*above, [*header, "extra"], *(record.values() for record in records), ["", "", ""]]
    )
    texts = [
        ("jsonl", "\n\n".join(lines)),
        ("jsonl", "\n" + "\n".join(lines) + "\n"),
        (
            "json",
            json.dumps(records, indent=data.draw(st.sampled_from([None, 2])), ensure_ascii=False),
        ),
        ("json", json.dumps({"data": records}, indent=1)),
        ("json", "\n".join(json.dumps(record, indent=1) for record in records)),
        ("csv", table.getvalue()),
    ]
    for ending, text in texts:
        path = save(
            tmp_path_factory.getbasetemp() / f"d.{ending}", text, encoding, line_end, zipped
        )
        assert read(path) == rows, text


@given(tables, headers, st.integers(0, 3))
def test_workbooks(tmp_path_factory, rows, header, above):
    book, path = openpyxl.Workbook(), tmp_path_factory.getbasetemp() / "d.xlsx"
    book.active.append(["Notes on the data"])
    sheet = book.create_sheet("rows")
    for values in (
        [["A title"], [], []][:above] + [[None, *header]] + [[None, *row.values()] for row in rows]
    ):
        sheet.append(values)
    sheet.append([None, 42, 0.1 + 0.2])
    book.save(path)
    assert read(path) == [*rows, {"prompt": "42", "response": "0.3"}]


def test_every_kind_of_source_gives_the_same_tokens(load, tmp_path):
    dataset, other = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:1])
    dataset.to_parquet(tmp_path / "d.parquet")
    datasets.DatasetDict(test=other, train=dataset).save_to_disk(tmp_path / "saved")
    (tmp_path / "folder").mkdir()
    for name, rows in (("train-1", ROWS[:1]), ("train-2", ROWS[1:]), ("test", ROWS[:1])):
        tiny.write_rows(tmp_path / f"folder/{name}.jsonl", rows)
    paths = [tmp_path / x for x in ("d.parquet", "saved", "folder", "folder/train-*.jsonl")]
    for source in (*paths, ROWS, dataset, pd.DataFrame(ROWS)):
        assert demonstrations(load(source)) == EXPECTED
    for name in ("saved", "folder"):
        assert demonstrations(load(f"{{path:{tmp_path / name},split:test}}")) == EXPECTED[:1]
        assert len(load(tmp_path / name, f"data.eval={tmp_path / name}").eval) == 1


def test_a_hub_id_goes_to_datasets_with_its_config_split_and_revision(load, tmp_path, monkeypatch):
    """The hub can't be reached from a test, so a folder in the hub's format answers for it."""
    tiny.write_rows(tmp_path / "x.jsonl", ROWS)
    card = "---\nconfigs:\n- config_name: main\n  data_files: [{split: dev, path: x.jsonl}]\n---\n"
    (tmp_path / "README.md").write_text(card)
    real, asked = datasets.load_dataset, []
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda path, name, revision, split: (
            asked.append((path, revision)) or real(str(tmp_path), name, split=split)
        ),
    )
    assert (
        demonstrations(load("{path:org/set,name:main,split:'dev[:1]',revision:v1}")) == EXPECTED[:1]
    )
    assert asked == [("org/set", "v1")]
    with pytest.raises(rlhf.RLHFError, match="has the splits dev"):
        load("org/set")


def test_a_prompt_a_line_and_a_tsv_without_quoting(load, tmp_path):
    (tmp_path / "p.txt").write_bytes(b"one \r\n\r\n{two}\r\n")
    assert prompts(load(tmp_path / "p.txt", kind="prompts")) == ["one ", "{two}"]
    (tmp_path / "p.tsv").write_text('prompt\tn\n"Hi," she said\t1\n"open\t2\n')
    assert prompts(load(tmp_path / "p.tsv", kind="prompts")) == ['"Hi," she said', '"open']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b}\n', "line 3: not valid JSON"),
        ("d.json", b'[\n{"prompt": "a"},\n{"prompt": }]', "line 3: not valid JSON"),
        ("d.json", b'[{"prompt": "a"},', "not valid JSON"),
        ("d.jsonl", b"\n", "has no rows"),
        ("d.jsonl", b'{"prompt": "a"}\n{"x": ' + b"[" * 99999, "line 2: the row is nested"),
        ("d.jsonl", b'{"prompt": "a", "x": ' + b"[" * 40 + b"]" * 40 + b"}", "32 levels deep"),
        (
            "d.jsonl",
            b'{"prompt": "a"}\n{"prompt": "' + b"a" * 5_000_000 + b'"}',
            "line 2: the row has more than",
        ),
        ("d.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n' * 99)[:-12], "cannot read it"),
        ("d.csv", b"prompt,n\na,b,1\n", "line 2: 3 cells under 2 columns"),
        ("d.csv", b'prompt,n\n"a,1\nb,2\n', "line 2: cannot read the row"),
        ("d.csv", b"prompt,Prompt\na,b\n", "appears twice"),
        ("d.csv", "prompt\né\n".encode() + "é!\n".encode("cp1252"), "mixes encodings"),
        ("d.xlsx", b"not a workbook", "not an .xlsx workbook"),
        ("d.doc", b"x", "cannot tell its format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_gets_its_cause(load, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(rlhf.RLHFError, match=message):
        load(tmp_path / name, kind="prompts")


def test_a_named_encoding_and_an_option_that_would_do_nothing(load, tmp_path):
    (tmp_path / "d.csv").write_bytes("prompt\nПривет\n".encode("cp1251"))
    assert prompts(load(f"{{path:{tmp_path}/d.csv,encoding:cp1251}}", kind="prompts")) == ["Привет"]
    with pytest.raises(rlhf.RLHFError, match="split has no effect"):
        load(f"{{path:{tmp_path}/d.csv,split:test}}")


def test_a_zipped_file_is_read_if_it_holds_one_data_file(load, tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "d.parquet")
    for file in (tiny.write_rows(tmp_path / "d.jsonl", ROWS), tmp_path / "d.parquet"):
        with zipfile.ZipFile(tmp_path / "d.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(file, f"data/{file.name}")
            archive.writestr(f"__MACOSX/._{file.name}", "")
            archive.writestr("README.txt", "About")
        assert demonstrations(load(tmp_path / "d.zip")) == EXPECTED
    with zipfile.ZipFile(tmp_path / "d.zip", "a") as archive:
        archive.writestr("test.csv", "")
    with pytest.raises(rlhf.RLHFError, match="several data files"):
        load(tmp_path / "d.zip")


def test_a_folders_zip_file_is_not_read_again_once_it_is_unpacked(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.write(tiny.write_rows(tmp_path / "a.jsonl", ROWS[:1]), "data/a.jsonl")
    assert demonstrations(load(tmp_path)) == EXPECTED[:1]
    tiny.write_rows(tmp_path / "a.jsonl", ROWS)
    assert demonstrations(load(tmp_path)) == EXPECTED + EXPECTED[:1]


def test_the_splits_of_a_json_object(load, tmp_path):
    file = tmp_path / "d.json"
    file.write_text(json.dumps({"train": ROWS[:1], "test": ROWS[1:]}))
    data = load(file, f"data.eval={file}")
    assert demonstrations(data) + demonstrations(data, "eval") == EXPECTED
    for keys in (["train"], ["data", "examples"]):
        file.write_text(json.dumps(dict.fromkeys(keys, ROWS)))
        with pytest.raises(rlhf.RLHFError, match=f"has the splits {', '.join(keys)}"):
            load(ROWS, f"data.eval={file}")
        assert demonstrations(load(f"{{path:{file},split:{keys[-1]}}}")) == EXPECTED


def test_a_dataset_is_read_as_its_rows_are_now(load):
    for rows, expected in zip((ROWS[:1], ROWS[1:]), EXPECTED, strict=True):
        dataset = datasets.Dataset.from_list(rows)
        dataset._fingerprint = "unchanged"
        assert demonstrations(load(dataset)) == [expected]
    changed = dataset.with_transform(lambda batch: batch | {"response": ["x"]})
    assert demonstrations(load(changed)) == ["007«x<eos>»"]


def test_a_class_is_read_by_its_name_and_reaches_a_reward_as_its_index(load, tmp_path):
    rows = [row | {"label": x} for row, x in zip(ROWS, ("correct", "incorrect"), strict=True)]
    dataset = datasets.Dataset.from_list(rows).class_encode_column("label")
    dataset.to_parquet(tmp_path / "d.parquet")
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path / "d.parquet"):
        assert load(source, kind="labelled responses").train.verdicts.tolist() == [True, False]
        assert demonstrations(load(source)) == EXPECTED[:1]
    assert load(dataset, kind="prompts").train.prompts([1]).columns[0]["label"] == 1
    assert load(dataset, kind="regression").train.labelled([1]).labels.tolist() == [[1]]


def test_parquets_types_reach_a_reward_as_they_are(load, tmp_path):
    row = {"prompt": "q", "raw": b"42\xff", "price": Decimal("1.10"), "day": date(2020, 1, 2)}
    row |= {"at": datetime(2020, 1, 2, 3, tzinfo=UTC), "clock": [time(3)], "took": timedelta(1, 2)}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "d.parquet")
    assert load(tmp_path / "d.parquet", kind="prompts").train.prompts([0]).columns == [row]


@pytest.mark.parametrize("ending", ["arrow", "json"])
@pytest.mark.parametrize("filler", [b"", b"\0"])
def test_a_damaged_cache_is_built_again(load, tmp_path, monkeypatch, ending, filler):
    monkeypatch.setenv("RLHF_CACHE", str(tmp_path))
    load(ROWS)
    file = next(tmp_path.glob(f"*.{ending}"))
    content = file.read_bytes()
    file.write_bytes(content[:-200] + filler * 200)
    assert demonstrations(load(ROWS)) == EXPECTED and file.read_bytes() == content


def test_a_read_only_cache_gives_the_entries_that_it_has(load, tmp_path, monkeypatch):
    def read_only(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setenv("RLHF_CACHE", str(tmp_path))
    load(ROWS)
    monkeypatch.setattr(filelock, "FileLock", read_only)  # root could write whatever the mode
    assert demonstrations(load(ROWS)) == EXPECTED
    with pytest.raises(rlhf.RLHFError, match="set RLHF_CACHE"):
        load(ROWS[:1])


def test_a_kill_while_a_deleted_cache_file_is_made_again(load, tmp_path, monkeypatch):
    def killed(path, *_):
        path.write_bytes(b"half of it")
        raise KeyboardInterrupt

    monkeypatch.setenv("RLHF_CACHE", str(tmp_path))
    load(["one", "two"], kind="prompts")
    next(tmp_path.glob("*.arrow")).unlink()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "_write", killed)
        load(["one", "two"], kind="prompts")
    assert prompts(load(["one", "two"], kind="prompts")) == ["one", "two"]


def test_workers_keep_the_order_and_the_cache_follows_the_content(load, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CHUNK_ROWS", 2)
    file = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": f"{i}"} for i in range(30)])
    assert prompts(load(file, kind="prompts")) == [f"{i}" for i in range(30)]
    with monkeypatch.context() as patch:
        patch.delattr(cache, "_write")
        assert len(load(file, kind="prompts").train) == 30
    assert len(load(file, kind="prompts", limit=1).train) == 10
    file.write_text(file.read_text().replace('"29"', "29"))
    with pytest.raises(rlhf.RLHFError, match="line 30"):
        load(file, kind="prompts")


@pytest.mark.parametrize("changed", ["chat/render.py", "data/layouts/records.py", "values.py"])
def test_the_cache_follows_the_code(load, monkeypatch, changed):
    before, read_text = load(ROWS).train.identity, Path.read_text
    assert load(ROWS).train.identity == before
    monkeypatch.setattr(
        Path, "read_text", lambda path, *more: read_text(path, *more) + "#" * path.match(changed)
    )
    assert load(ROWS).train.identity != before
