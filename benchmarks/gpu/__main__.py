"""Check rlhf on this machine's GPUs, and write one result file. See docs/gpu.md.

python -m benchmarks.gpu               every part
python -m benchmarks.gpu main resume   those whose names start with these words
"""

import argparse
import sys
from pathlib import Path

_RESULTS = "test-gpu.json"


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument(
        "--out", type=Path, default=Path("runs", _RESULTS), help="the result file, or its folder"
    )
    parser.add_argument("--time-limit", type=float, default=300, help="seconds for each part")
    options = parser.parse_args()
    try:
        import torch

        if not torch.cuda.is_available():
            sys.exit(f"No GPU: torch {torch.__version__} sees no CUDA device. Nothing was checked.")
        from benchmarks.gpu import suite
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} lacks {error.name}. Run `make install`, or set PYTHON.")
    try:
        parts = suite.select(options.parts)
    except ValueError as error:
        parser.error(str(error))
    out = options.out / _RESULTS if options.out.is_dir() else options.out
    return 0 if suite.run(parts, out, options.time_limit) else 1


if __name__ == "__main__":
    sys.exit(main())
