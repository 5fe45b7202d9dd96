"""Test the oldest release of every dependency that pyproject.toml allows.

    python -m benchmarks.lower_bounds [--venv FOLDER] [PYTEST_ARGUMENT ...]

pip installs each dependency at exactly its lower bound, into a temporary environment or the one
that --venv names. On Linux that torch is a CUDA build of several GB. All tests then run there, or
those that are named. The exit status is not 0 if the bounds conflict or a test fails.
"""

import argparse
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def oldest_requirements() -> list[str]:
    """The dependencies and the extras, each pinned to its lower bound, and the tests' tools."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    tools = [text for text in extras.pop("dev") if Requirement(text).name != project["name"]]
    pins = []
    for needed in map(Requirement, sum(extras.values(), project["dependencies"])):
        (lowest,) = (limit.version for limit in needed.specifier if limit.operator == ">=")
        pins.append(f"{needed.name}=={lowest}")
    return pins + tools


def install_and_test(folder: Path, pytest_arguments: list[str]) -> int:
    venv.create(folder, with_pip=True, symlinks=True)
    python = str(folder / "bin" / "python")
    install, requirements = [python, "-m", "pip", "install", "--quiet"], oldest_requirements()
    torch = [text for text in requirements if text.startswith("torch==")]
    for packages in (torch, [*requirements, "--editable", str(ROOT)]):  # DeepSpeed's build uses it
        subprocess.run([*install, *packages], check=True)
    return subprocess.run([python, "-m", "pytest", *pytest_arguments], cwd=ROOT).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--venv", type=Path, help="keep the environment in this folder")
    options, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(install_and_test((options.venv or Path(scratch)).absolute(), rest))
