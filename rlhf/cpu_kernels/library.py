"""Compile the C files of this folder, once for each version of them, and load the result."""

import ctypes
import hashlib
import os
import platform
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from rlhf.cache_folder import cache_folder

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in vectors.h
_NO_MEMORY, _OUTSIDE_CACHE = 1, 2

# The instructions are named, and the compiler fuses no operations of its own accord. So processors
# with the same instructions get the same bits, and machines can share a cache. torch has loaded
# gcc's OpenMP already, so kernels that gcc compiles run on torch's threads.
_FLAGS = "-O2 -mavx2 -mfma -mf16c -ffp-contract=off -fopenmp -shared -fPIC"
_WIDER_INSTRUCTIONS = {"avx512_f": "-mavx512f", "avx512_bf16": "-mavx512bf16"}
# For each function: how many pointers and integers it takes, and how many floats follow those.
# Pointers and integers are passed alike.
_ARGUMENTS = {
    "matmul": (13, 0),
    "attention": (2, 0),
    "decode": (2, 0),
    "attention_backward": (5, 0),
    "rms_norm": (7, 1),
    "rms_norm_backward": (10, 1),
    "rotate": (14, 0),
    "gate": (9, 0),
    "gate_backward": (11, 0),
    "summarize": (6, 0),
    "logit_gradient": (10, 2),
    "draw": (7, 0),
}


class _Thread(threading.local):
    listened_to: SimpleNamespace | None = None


_thread = _Thread()


class BuildError(Exception):
    """There is no compiler, or it refused the source."""


def suits_this_machine() -> bool:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return False
    return all(torch.cpu.get_capabilities()[name] for name in ("avx2", "fma3", "f16c"))


def library() -> Any:
    """The compiled functions. They trust their arguments, which this folder's Python checks."""
    return _thread.listened_to or _load()


@contextmanager
def listening(on_call: Callable[[Callable[[], None]], None]) -> Iterator[None]:
    """Each call of a kernel on this thread is also handed to `on_call`, which may repeat it later.

    A call has only the addresses of its tensors. It is for `on_call` to keep those alive.
    """

    def call(function: Any, *args: Any) -> None:
        function(*args)
        on_call(partial(function, *args))

    functions = {name: partial(call, getattr(_load(), name)) for name in _ARGUMENTS}
    _thread.listened_to = SimpleNamespace(**functions)
    try:
        yield
    finally:
        _thread.listened_to = None


@cache
def _load() -> ctypes.CDLL:
    has = torch.cpu.get_capabilities()
    loaded = _build([flag for name, flag in _WIDER_INSTRUCTIONS.items() if has[name]])
    for name, (integers, floats) in _ARGUMENTS.items():
        function = getattr(loaded, name)
        function.argtypes = [ctypes.c_void_p] * integers + [ctypes.c_double] * floats
        function.restype = _raise_on_failure
    return loaded


def _build(wider_flags: Sequence[str]) -> ctypes.CDLL:
    """With as many of the flags as the compiler takes. gcc knows bf16's only from version 10."""
    command = [*(os.environ.get("CC", "").split() or ["cc"]), *_FLAGS.split(), *wider_flags]
    files = sorted(Path(__file__).parent.glob("*.[ch]"))
    recipe = [command, platform.libc_ver(), *(file.read_bytes() for file in files)]
    path = cache_folder() / f"kernels-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]}.so"
    with suppress(OSError):  # it is missing, or damaged
        return ctypes.CDLL(str(path))
    try:
        _compile(command, [file for file in files if file.suffix == ".c"], path)
    except BuildError:
        if not wider_flags:
            raise
        return _build(wider_flags[:-1])
    return ctypes.CDLL(str(path))


def _compile(compiler: Sequence[str], sources: Sequence[Path], path: Path) -> None:
    """Several ranks may do this at once, so the file gets its name only when it is whole."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        command = [*compiler, *map(str, sources), "-lm", "-o", str(draft)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise BuildError(str(error)) from None
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise BuildError(errors[0] if errors else f"{compiler[0]} failed")
        draft.replace(path)


def _raise_on_failure(status: int) -> None:
    if status == _NO_MEMORY:
        raise MemoryError("a CPU kernel could not allocate its working memory")
    if status == _OUTSIDE_CACHE:
        raise IndexError("a row's tokens lie outside its block table or the cache")
