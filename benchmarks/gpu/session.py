"""What a part works with: a folder, fresh processes, a time limit, and a place for its figures."""

import faulthandler
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.gpu.inputs import Scale
from tests.support.jobs import Job

# Every note about a fast path that was given up says that the run is slower for it.
_FALLBACK = re.compile(r"^.*\b(?:is|be) slower\b.*$", re.MULTILINE)
_SECONDS_AFTER_A_FAILURE = 30  # for the other ranks to end by themselves


class Failed(Exception):
    """A check did not hold."""


class Skipped(Exception):
    """This machine can't run the part."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


class Session:
    """One part's run. The part itself never uses a GPU: only the ranks that it starts do."""

    def __init__(
        self, folder: Path, scale: Scale, gpus: int, seconds: float, start: Callable[..., Job]
    ) -> None:
        self.folder, self.scale, self.gpus = folder, scale, gpus
        self.figures: dict[str, Any] = {}
        self.outputs: list[str] = []  # what each rank of the latest job printed
        self.seconds, self._deadline, self._start = seconds, time.monotonic() + seconds, start

    def run(
        self, function: Callable[..., Any], *args: Any, ranks: int = 1, cards: int | None = 1
    ) -> Any:
        """Call `function(*args)` on fresh ranks, and return rank 0's result.

        The ranks see the first `cards` GPUs, or all for None. A fast path that falls back fails.
        """
        job, codes = self._finish(function, args, ranks, cards)
        last_lines = [text.strip().rpartition("\n")[2] for text in self.outputs]
        causes = [line for line, code in zip(last_lines, codes, strict=True) if code]
        require(codes == [0] * ranks, f"exit codes {codes}: {' / '.join(causes)}")
        if note := _FALLBACK.search("\n".join(self.outputs)):
            raise Failed(f"a fast path fell back: {note[0]}")
        return job.results()[0]

    def run_to_failure(
        self, function: Callable[..., Any], *args: Any, ranks: int = 1
    ) -> list[int | None]:
        """As `run`, on one card, for ranks that are meant to die. Returns their exit codes."""
        return self._finish(function, args, ranks, cards=1)[1]

    def _finish(
        self, function: Callable[..., Any], args: tuple[Any, ...], ranks: int, cards: int | None
    ) -> tuple[Job, list[int | None]]:
        """A rank that had to be killed, after another one failed, has the exit code None."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(self.gpus)))
        variables = {}
        if cards is not None:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:cards])
        logs = [self.folder / f"rank-{rank}.log" for rank in range(ranks)]
        for log in logs:
            log.write_text("")
        with mock.patch.dict(os.environ, variables):
            job = self._start(ranks, _call_with_log, logs, function, args)
        try:
            deadline = self._deadline
            while None in (codes := [x.exitcode for x in job.processes]):
                if any(codes):
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
        finally:
            job.kill()
            self.outputs = [log.read_text(errors="replace") for log in logs]
        require(any(codes) or None not in codes, f"not done within {self.seconds:g} s")
        return job, codes


def _call_with_log(logs: list[Path], function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    faulthandler.enable(2)  # a crash in a kernel library then leaves a traceback
    with logs[int(os.environ["RANK"])].open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    return function(*args)
