"""`rlhf report`."""

import argparse
from pathlib import Path

from rlhf.errors import RLHFError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rlhf report",
        description="Draw a run, finished or live, or compare several, in one HTML file.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's output_dir")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="default: the run's report.html; for several, comparison.html",
    )
    options = parser.parse_args(arguments)
    runs = options.runs
    path = options.out or (runs[0] / "report.html" if len(runs) == 1 else Path("comparison.html"))

    from rlhf.reporting.page import write_page
    from rlhf.tracking.terminal import say

    try:
        write_page(runs, path)
    except OSError as error:
        raise RLHFError(f"Cannot write {path}: {error.strerror}.") from None
    say(f"Wrote {path}")
