"""Our own kernels for x86 processors, in C. Each C file has a Python file that calls it.

They are compiled on the user's machine at their first use, as Triton's are for a GPU. Without them
everything runs on torch's kernels.
"""

import logging
from functools import cache

from torch import Tensor

from rlhf.cpu_kernels import check, library
from rlhf.errors import RLHFError, first_line

log = logging.getLogger(__name__)


def can_take(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in library.DTYPES and are_usable()


@cache
def are_usable() -> bool:
    """Whether the kernels compile, and pass their check. If they should but don't, it says so."""
    if not library.suits_this_machine():
        return False
    try:
        library.library()
    except library.BuildError as error:
        problem = f"they need a C compiler with OpenMP, such as gcc ({first_line(error)})"
    except (OSError, RLHFError) as error:
        problem = f"they cannot be kept in RLHF_CACHE ({first_line(error)})"
    else:
        if not (wrong := check.wrong_kernels()):
            return True
        problem = f"as compiled here, they get {' and '.join(wrong)} wrong"
    log.warning("rlhf runs without its CPU kernels, which is slower: %s.", problem)
    return False
