"""Choose a split: among a data set's, among a folder's files, or among a JSON object's lists."""

import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from rlhf.config.data import DataSource
from rlhf.data.rules import Rule, Rules
from rlhf.errors import RLHFError

log = logging.getLogger(__name__)

# The usual names of the split for each use, best first. Those in one group mean the same.
_GROUPS: dict[str, list[tuple[str, ...]]] = {
    "train": [("train", "training")],
    "eval": [("validation", "valid", "val", "dev"), ("eval", "evaluation"), ("test", "testing")],
}
_SPLITS = {use: [name for group in groups for name in group] for use, groups in _GROUPS.items()}
_SHARD_NAME = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*")
# The keys under which a file such as {"data": [...]} holds its rows.
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "instances", "train")


def choose_split(where: str, use: str, source: DataSource, splits: Collection[str]) -> str:
    """The source's `split`, or else the one of `splits` that is meant for this `use`."""
    if split := _find_split(use, source, splits):
        if split not in (source.split, *_SPLITS[use]):
            log.info("%s: reading the split %r.", where, split)
        return split
    raise RLHFError(_name_one(where, splits))


def choose_key(
    where: str, use: str, source: DataSource, is_folder: bool, rules: Rules, keys: list[str]
) -> str | None:
    """Which of a JSON object's lists holds the rows. None if the object is itself a row."""
    wrappers = [key for key in _WRAPPER_KEYS if key in keys]
    asked = None if is_folder else source.split  # a folder's split has chosen its files
    if asked and not keys:
        raise RLHFError(f"{where}: split has no effect on this kind of source.")
    # A single row may have a list such as `test_cases`.
    has_splits = any(key.lower() in splits for key in keys for splits in _SPLITS.values())
    if (has_splits and rules.has(Rule.JSON_SPLITS)) or asked:
        split = _find_split(use, source, keys)
        if split is None or (not asked and set(wrappers) - {"train"}):
            raise RLHFError(_name_one(where, keys))
        return split
    doubt = _name_one(where, keys) if len(wrappers) > 1 else None
    return rules.choose(wrappers[:1], doubt) if wrappers else None


def files_of_split(
    where: str, use: str, source: DataSource, files: list[Path], rules: Rules
) -> list[Path]:
    """Those of a folder's `files`, given relative to it, whose names put them in the split."""
    if not source.split and not any(_uses_of(str(file)) for file in files):
        return rules.choose([files], _doubt_of_copies(where, files))
    if shards := _shards_by_split(files):
        split = choose_split(where, use, source, shards)
        names, readings = [split], [shards[split]]
    else:
        groups = [(source.split,)] if source.split else _GROUPS[use]
        found = (group for group in groups if _files_named(files, group))
        names = list(next(found, ()))
        if not names:
            wanted = groups[0][0]
            raise RLHFError(f"{where} has no file named {wanted!r}. Name the files, or a glob.")
        readings = [_files_named(files, x) for x in (names, *([name] for name in names))]
        readings = [x for i, x in enumerate(readings) if x and x not in readings[:i]]
    doubt = _doubt_of_configs(where, readings[0], names) or _doubt_of_copies(where, readings[0])
    if not source.split:
        in_shards = {file for group in shards.values() for file in group}
        doubt = doubt or _doubt_of_names(where, set(files) - in_shards, readings[0], names[0])
    chosen = rules.choose(readings, doubt)
    if len(chosen) < len(files):
        log.info("%s: reading the %d files of %r, of %d.", where, len(chosen), names[0], len(files))
    return chosen


def _find_split(use: str, source: DataSource, splits: Collection[str]) -> str | None:
    for wanted in [source.split] if source.split else _SPLITS[use]:
        if wanted in splits:
            return wanted
    similar = [split for split in splits if use in _uses_of(split)]
    return similar[0] if len(similar) == 1 and not source.split else None


def _name_one(where: str, splits: Iterable[str]) -> str:
    return f"{where} has the splits {', '.join(splits)}. Name one: {{path:NAME,split:SPLIT}}"


def _doubt_of_names(where: str, files: set[Path], chosen: list[Path], split: str) -> str | None:
    """A file would be lost if its name says no split, and could leak if it says two."""
    for file in sorted(files):
        uses = _uses_of(str(file))
        if not uses or (len(uses) > 1 and file in chosen):
            return (
                f"{where}: the name of {file} doesn't say which split it belongs to. To read just "
                f"the files named {split!r}, set {{path:NAME,split:{split}}}; to choose others, "
                "list the files or give a glob."
            )
    return None


def _doubt_of_configs(where: str, files: list[Path], names: list[str]) -> str | None:
    """Subfolders that each have the split are a data set's configs."""
    configs = set()
    for file in files:
        depth = next(
            (i for i, x in enumerate(file.parts) if any(_mentions(x, n) for n in names)), 0
        )
        configs.add(str(Path(*file.parts[:depth])))
    if len(configs) == 1:
        return None
    return (
        f"{where} has the split {names[0]!r} in each of {', '.join(sorted(configs))}. To read one, "
        f"set {{path:NAME,name:{max(configs)}}}; to read them together, give a glob."
    )


def _doubt_of_copies(where: str, files: list[Path]) -> str | None:
    """Files that differ only in their endings may hold the same rows."""
    seen: dict[str, Path] = {}
    for file in files:
        stem = re.sub(r"(?i)(\.[a-z]+)?\.(gz|zip)$|\.[a-z]+$", "", str(file))
        if seen.setdefault(stem, file) != file:
            return f"{where}: {seen[stem]} and {file} may be copies. List the files to read."
    return None


def _shards_by_split(files: list[Path]) -> dict[str, list[Path]]:
    """Group files that are named SPLIT-00000-of-00001. Empty if that isn't how they are named."""
    found = {file: _SHARD_NAME.fullmatch(file.name) for file in files}
    # The hub puts its shards in data/, and then reads nothing else.
    found = {x: name for x, name in found.items() if name and x.parent == Path("data")} or found
    shards: dict[str, list[Path]] = {}
    for file, name in found.items():
        if name is None:
            return {}
        shards.setdefault(name[1], []).append(file)
    return shards if any(map(_uses_of, shards)) else {}


def _files_named(files: list[Path], splits: Collection[str]) -> list[Path]:
    return [file for file in files if any(_mentions(str(file), split) for split in splits)]


def _uses_of(name: str) -> list[str]:
    """The uses whose usual splits the name mentions."""
    return [use for use, splits in _SPLITS.items() if any(_mentions(name, x) for x in splits)]


def _mentions(name: str, split: str) -> bool:
    """Whether the split stands in the name as a whole word: "train_2" does, "pretrain" doesn't."""
    end = r"(?![a-z0-9])" if split[-1:].isdigit() else r"(?![a-z])"
    return bool(re.search(rf"(?<![a-z]){re.escape(split.lower())}{end}", name.lower()))
