"""Import peft and bitsandbytes. Both are slow to import, so only the runs that use them do.

As it is imported on a CPU with avx512_bf16, bitsandbytes downloads a kernel from the hub and runs
it. And peft imports bitsandbytes wherever that is installed. So both are imported only here.
"""

import importlib
import importlib.util
import logging
import sys
from functools import cache
from typing import Any

from rlhf.models.classes import hub_kernels_only_if_asked


def import_peft() -> Any:
    if has_bitsandbytes():
        import_bitsandbytes()
    return importlib.import_module("peft")


def has_bitsandbytes() -> bool:
    return importlib.util.find_spec("bitsandbytes") is not None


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
