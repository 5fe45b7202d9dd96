"""Folders, above all data sets downloaded from the hub, for which `datasets` is the reference."""

import subprocess
import sys

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.ranks import error_of
from tests.support.views import prompts

CARD = """---
license: mit
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: [main/test-*]}
- config_name: socratic
  data_files:
  - {split: train, path: socratic/train-*}
  - {split: test, path: socratic/test-*}
- config_name: whole
  data_files: main/*.parquet
- config_name: by_folder
  data_dir: socratic
---
About the data.
"""


def download(folder, names, card=None):
    """Each file's two prompts name it."""
    for name in names:
        file = folder / f"{name}-00000-of-00001.parquet"
        file.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.table({"prompt": [name, f"{name} again"]}), file)
    if card:
        (folder / "README.md").write_text(card)
    return folder


@pytest.fixture
def read(load):
    def read(folder, **options):
        listed = "".join(f",{key}:'{value}'" for key, value in options.items())
        return prompts(load(f"{{path:{folder}{listed}}}", kind="prompts"))

    return read


@pytest.fixture
def two_configs(tmp_path):
    names = [f"{config}/{split}" for config in ("main", "socratic") for split in ("train", "test")]
    return download(tmp_path / "set", names, CARD)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("main", "train"),
        ("socratic", "test"),
        ("whole", "train"),
        ("by_folder", "test"),
        ("main", "test[:1]"),
    ],
)
def test_a_config_and_a_split_as_datasets_reads_them(read, two_configs, name, split):
    expected = list(datasets.load_dataset(str(two_configs), name, split=split)["prompt"])
    assert read(two_configs, name=name, split=split) == expected


def test_configs_are_never_merged(read, load, two_configs):
    for options in ({}, {"name": "mian"}):
        assert "has the configs main, socratic" in error_of(
            lambda x=options: read(two_configs, **x)
        )
    assert "has the splits train, test" in error_of(
        lambda: read(two_configs, name="main", split="x")
    )
    source = f"{{path:{two_configs},name:socratic}}"
    data = load(source, f"data.eval={source}", kind="prompts")
    assert prompts(data)[0] == "socratic/train" and "test-0" in data.eval.origins[0]
    default = CARD.replace("name: socratic", "name: socratic\n  default: true")
    assert read(download(two_configs, [], default)) == ["socratic/train", "socratic/train again"]


def test_a_download_of_some_files_only(read, tmp_path):
    card = CARD.partition("- config_name: whole")[0] + "---\n"
    one = download(tmp_path / "one", ["socratic/train"], card)
    assert read(one) == ["socratic/train", "socratic/train again"]
    assert "are not there" in error_of(lambda: read(one, split="test"))
    no_card = download(tmp_path / "bare", ["main/train", "socratic/train"])
    assert read(no_card, name="main") == ["main/train", "main/train again"]
    assert "in each of main, socratic" in error_of(lambda: read(no_card))


@pytest.mark.parametrize(
    "files", ["[", "3", "[{split: train, path: a}, {split: train, path: b}]", "[{split: train}]"]
)
def test_a_faulty_card_gets_one_message(read, tmp_path, files):
    card = f"---\nconfigs:\n- config_name: a\n  data_files: {files}\n---\n"
    message = error_of(lambda: read(download(tmp_path, ["train"], card)))
    assert "cannot read the configs in its README.md" in message


def test_a_card_as_windows_saves_it(read, two_configs):
    (two_configs / "README.md").write_text(CARD, encoding="utf-8-sig", newline="\r\n")
    assert read(two_configs, name="whole")[0] == "main/test"


def test_splits_that_are_named_by_their_files(read, tmp_path):
    folder = download(tmp_path / "set", ["data/train_prefs", "data/train_sft", "data/test_sft"])
    expected = list(datasets.load_dataset(str(folder), split="train_sft")["prompt"])
    for path in (folder, folder / "data"):
        assert read(path, split="train_sft") == expected
        assert "splits test_sft, train_prefs, train_sft" in error_of(lambda x=path: read(x))
    next(folder.glob("data/train_prefs*")).unlink()
    assert read(folder) == expected


def test_a_plain_folder_leaves_out_test_files_and_a_runs_output(read, tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("training.txt", "testing.txt", "out/training.txt", "out/.run", "hard_2.txt"):
        (tmp_path / name).write_text(name)
    assert "the name of hard_2.txt doesn't say which split" in error_of(lambda: read(tmp_path))
    assert read(tmp_path, split="training") == ["training.txt"]
    assert read(tmp_path, split="hard_2") == ["hard_2.txt"]
    (tmp_path / "hard_2.txt").unlink()
    assert read(tmp_path) == ["training.txt"]


def with_files(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize(
    ("data", "others"),
    [
        ("faq.txt license_questions.txt", "LICENSE.txt README_zh.txt dataset_infos.json"),
        ("a_train.txt b_training.txt", "test.txt"),
        ("train/a/1.txt train/b/1.txt", "test/1.txt"),
    ],
)
def test_a_folder_loses_no_file_of_the_split(read, tmp_path, data, others):
    (tmp_path / "train").mkdir()
    assert read(with_files(tmp_path, f"{data} {others}")) == data.split()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("en/train.txt fr/train.txt", "in each of en, fr"),
        ("train.txt train_test.txt", "train_test.txt doesn't say which split"),
        ("rows.csv rows.txt.gz", "rows.csv and rows.txt.gz may be copies"),
    ],
)
def test_a_folder_with_two_readings_is_refused(read, tmp_path, names, message):
    assert message in error_of(lambda: read(with_files(tmp_path, names)))


def test_a_splits_name_may_have_capitals(read, tmp_path):
    for name in ("Train.txt", "Test.txt"):
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["Train.txt"]


@pytest.mark.slow
def test_a_missing_file_is_found_without_the_heavy_imports():
    program = """
import sys
from rlhf.data.read.local_files import require_local_files
require_local_files("data.train", [".", "org/name"])
assert not {"torch", "datasets", "pyarrow", "transformers"} & set(sys.modules)
require_local_files("data.train", "missing.jsonl")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("data.train=missing.jsonl: no such file or folder.\n")


@pytest.mark.parametrize("card", ["", "---\nconfigs:\n- {config_name: a, data_dir: sub}\n---\n"])
def test_workbooks_in_a_subfolder_or_a_config(read, tmp_path, card):
    (tmp_path / "sub").mkdir()
    (tmp_path / "README.md").write_text(card)
    name, book = "a" if card else "sub", openpyxl.Workbook()
    book.active["A1"], book.active["A2"] = "prompt", "q"
    book.save(tmp_path / "sub" / "rows.xlsx")
    assert read(tmp_path, name=name) == ["q"]
    assert "absent" in error_of(lambda: read(tmp_path / "sub", name="absent"))
    sheet = book.create_sheet(name)
    sheet["A1"], sheet["A2"] = "prompt", "r"
    book.save(tmp_path / "sub" / "rows.xlsx")
    assert read(tmp_path, name=name) == ["r"]
