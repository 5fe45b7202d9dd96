"""Where tokenized data and compiled kernels are kept between runs."""

import os
from pathlib import Path

from rlhf.errors import RLHFError


def cache_folder() -> Path:
    """The folder for cached files: `RLHF_CACHE`, or rlhf in the user's cache. It is created."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlhf"
    folder = Path(os.environ.get("RLHF_CACHE") or default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RLHFError(f"Cannot make {folder} ({error.strerror}). Set RLHF_CACHE.") from None
    return folder
