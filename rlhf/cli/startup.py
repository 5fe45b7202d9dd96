"""Import torch, transformers and DeepSpeed without the garbage collector's help."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Keep the garbage collector away from all that the block imports, for good.

    Those imports make a million objects that live as long as the process. Searching them for
    garbage, during the imports and again at exit, would take a third of a command's start-up.
    A program that has imported torch itself is left alone: its own garbage must stay collectable.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
