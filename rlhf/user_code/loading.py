"""Import the function that a config names."""

import ast
import hashlib
import importlib
import importlib.util
import operator
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import RLHFError, did_you_mean
from rlhf.user_code.locate import split_reference

UserFiles = dict[Path, ModuleType]  # the files that a job has run, by their resolved paths


def find_function(setting: str, text: str, files: UserFiles | None = None) -> Callable[..., Any]:
    """Import `path/to/file.py:name` or `package.module:name`. Messages name `setting`.

    A file is run only if it is not yet in `files`, so that its functions share their globals.
    """
    files = {} if files is None else files
    location, name, file = split_reference(setting, text)
    if file:
        _make_importable(file.parent)
    _make_importable(Path.cwd())  # `python -m` does this, and the `rlhf` command should match it
    try:
        if file and file not in files:
            files[file] = _import_file(file)
        module = files[file] if file else importlib.import_module(location)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) and not file else None
        if missing and f"{location}.".startswith(f"{missing}."):
            raise RLHFError(f"{setting}={text}: no module named {missing}.") from None
        raise RLHFError(f"Importing {location} raised:\n{user_traceback(error)}") from None
    try:
        function = operator.attrgetter(name)(module)
    except AttributeError:
        function = None
    if not callable(function):
        hint = did_you_mean(name, dir(module))
        raise RLHFError(f"{setting}={text}: {location} has no function {name}.{hint}")
    return function


def user_traceback(error: BaseException) -> str:
    """The error's traceback as text, starting at the first frame of the user's code."""
    ours = ("rlhf.", "importlib", "concurrent.", "asyncio.")
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _import_file(file: Path) -> ModuleType:
    """The file can import its neighbours, and the package that it lies in.

    A file without relative imports is run by itself. Its package's `__init__.py` may need a whole
    framework that is not installed.
    """
    imports = [x for x in ast.walk(ast.parse(file.read_bytes(), file)) if type(x) is ast.ImportFrom]
    levels_up = max((statement.level for statement in imports), default=0)
    top = file.parents[min(max(levels_up, 1), len(file.parents)) - 1]
    while (top.parent / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    if levels_up or (top / "__init__.py").is_file():
        _make_importable(top.parent)
    if not levels_up:
        return _run(importlib.util.spec_from_file_location(f"_rlhf_reward_{file.stem}", file))
    below = [name for name in file.relative_to(top).with_suffix("").parts if name != "__init__"]
    return importlib.import_module(".".join([_package_name(top), *below]))


def _package_name(folder: Path) -> str:
    """The name that imports this folder: its own, or a private one if another module has that."""
    try:
        found = importlib.util.find_spec(folder.name) if folder.name.isidentifier() else None
    except ValueError:  # a module of that name is loaded, and does not say from where
        found = None
    locations = list(found.submodule_search_locations or []) if found else []
    if locations and Path(locations[0]).resolve() == folder:
        return folder.name
    name = f"_rlhf_reward_{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
    if name not in sys.modules:
        if (folder / "__init__.py").is_file():
            _run(importlib.util.spec_from_file_location(name, folder / "__init__.py"))
        else:
            namespace = ModuleSpec(name, None, is_package=True)
            namespace.submodule_search_locations = [str(folder)]
            sys.modules[name] = importlib.util.module_from_spec(namespace)
    return name


def _run(found: ModuleSpec | None) -> ModuleType:
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except BaseException:
        del sys.modules[found.name]
        raise
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
