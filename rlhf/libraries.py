"""Import peft and bitsandbytes. Both are slow to import, so only the runs that use them do.

As it is imported on a CPU with avx512_bf16, bitsandbytes downloads a kernel from the hub and runs
it. And peft imports bitsandbytes wherever that is installed. So both are imported only here.
"""

import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from transformers.utils import ENV_VARS_TRUE_VALUES

from rlhf.errors import RLHFError


@contextmanager
def hub_kernels_only_if_asked() -> Iterator[bool]:
    """Make models inside this context. It yields whether the user has asked for hub kernels.

    By default transformers downloads such kernels for a model that loads onto a GPU, and runs them.
    That is remote code, so it needs transformers' own switch to be set: USE_HUB_KERNELS=1.
    """
    switch = os.environ.get("USE_HUB_KERNELS")
    os.environ["USE_HUB_KERNELS"] = switch or "0"
    try:
        yield os.environ["USE_HUB_KERNELS"].upper() in ENV_VARS_TRUE_VALUES
    finally:
        if switch is None:
            del os.environ["USE_HUB_KERNELS"]


def import_peft() -> Any:
    if has_bitsandbytes():
        import_bitsandbytes()
    return importlib.import_module("peft")


def has_bitsandbytes() -> bool:
    return importlib.util.find_spec("bitsandbytes") is not None


def require_bitsandbytes(setting: str) -> None:
    if not has_bitsandbytes():
        raise RLHFError(f"{setting} needs bitsandbytes: pip install bitsandbytes")


@cache
def import_bitsandbytes() -> Any:
    """It fetches no kernel, unless the user has asked for hub kernels."""
    with hub_kernels_only_if_asked() as asked:
        if asked:
            return importlib.import_module("bitsandbytes")
    # Make `import kernels` fail meanwhile, and keep bitsandbytes from warning of that.
    modules: dict[str, Any] = sys.modules
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    kernels, level = modules.get("kernels"), logger.level
    modules["kernels"] = None
    logger.setLevel(logging.ERROR)
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        logger.setLevel(level)
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
