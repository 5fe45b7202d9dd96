"""Find the local files that a source names.

This module imports nothing heavy, so a command can report a missing file before it loads torch.
"""

import glob
import re
from pathlib import Path

from rlhf.config.data import DEMO_PREFIX, DataSource, Sources, list_sources
from rlhf.errors import RLHFError

FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "txt", "xlsx", "xlsm", "parquet")
_DEMO_DIR = Path(__file__).parents[1] / "demo"


def require_local_files(setting: str, sources: Sources) -> None:
    """Raise RLHFError if a source names a file, a folder or a glob that isn't there.

    A path that may be a hub id passes, and no file is opened. `setting` starts the message.
    """
    for source in list_sources(sources):
        if not local_path(source).is_dir():
            matching_files(f"{setting}={source.path}", source)


def local_path(source: DataSource) -> Path:
    """Where the source would be on this machine. It may not exist."""
    if source.path.startswith(DEMO_PREFIX):
        return _DEMO_DIR / source.path.removeprefix(DEMO_PREFIX)
    return Path(source.path).expanduser()


def matching_files(where: str, source: DataSource) -> list[Path]:
    """The files of a source that is not a folder. The list is empty for a hub id.

    `where` is the setting with its value, which starts an error's message.
    """
    path = local_path(source)
    if path.is_file():
        return [path]
    if glob.has_magic(source.path):
        if files := glob_files(str(path)):
            return files
        raise no_data_files(where)
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path) and file_format(path) not in FORMATS:
        return []
    raise RLHFError(f"{where}: no such file or folder.")


def glob_files(pattern: str, folder: Path = Path()) -> list[Path]:
    """The files that match a pattern, which is relative to `folder`, in sorted order."""
    names = sorted(glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return [folder / name for name in names if (folder / name).is_file()]


def file_format(path: Path) -> str:
    """The file's extension, without a final .gz."""
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def no_data_files(where: str) -> RLHFError:
    return RLHFError(f"{where} holds no data files ({', '.join(FORMATS)}).")
