"""TRL, in a folder of its own, on top of the same torch and transformers."""

import subprocess
import sys
from pathlib import Path


def trl_folder(version: str, scratch: Path) -> Path:
    folder = scratch / f"trl-{version}"
    if not folder.exists():
        install = ["pip", "install", "-q", "--no-deps", "--target", folder, f"trl=={version}"]
        subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    return folder
