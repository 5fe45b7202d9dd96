"""Read rows from a file, a folder or the hub, each with its place for error messages."""

import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.config.rules import DEMO_PREFIX
from rlhf.errors import RLHFError, first_line

DEMO_DIR = Path(__file__).parent / "demo"


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    origin: str


def read_rows(setting: str, source: str) -> list[Row]:
    is_demo = source.startswith(DEMO_PREFIX)
    path = DEMO_DIR / source.removeprefix(DEMO_PREFIX) if is_demo else Path(source).expanduser()
    if path.is_file() and {".json", ".jsonl"} & set(path.suffixes):
        rows = list(_json_rows(source, path))
    elif not path.exists() and (path.suffix or is_demo):
        raise RLHFError(f"{setting}={source}: no such file.")
    else:
        rows = _dataset_rows(setting, source, path)
    if not rows:
        raise RLHFError(f"{setting}={source} has no rows.")
    return rows


def _json_rows(source: str, path: Path) -> Iterator[Row]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield Row(json.loads(line), f"{source}, line {number}")


def _dataset_rows(setting: str, source: str, path: Path) -> list[Row]:
    import datasets

    try:
        data = datasets.load_dataset(source, split="train")
    except Exception as error:
        raise RLHFError(f"{setting}={source}: {first_line(error)}") from None
    return [Row(fields, f"{source}, row {number}") for number, fields in enumerate(data, 1)]
