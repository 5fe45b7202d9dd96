"""The process that enforces a time limit on its parent. `deadline.py` runs this file as a script.

It reads two lines for each timed call: the arguments of `watch` when the call starts, and an empty
line when it ends. It acknowledges each, and exits when its input closes. It can't import from rlhf.
"""

import json
import os
import select
import signal
import sys


def watch(parent: int, seconds: float, grace: int, interrupt: int, message: str) -> None:
    """Wait for the call to end. Once it is late, send the signal `interrupt` every second."""
    for wait in [seconds, *[1] * grace]:
        has_ended = select.select([0], [], [], min(wait, 1e8))[0]
        if has_ended or os.getppid() != parent:
            return
        os.kill(parent, interrupt)
    print(f"Error: {message}", file=sys.stderr, flush=True)
    os.kill(parent, signal.SIGKILL)


def main(parent: int) -> None:
    # The parent waits for each acknowledgement, so a line never arrives before it is expected.
    while line := sys.stdin.readline():
        os.write(1, b"\n")
        watch(parent, *json.loads(line))
        if not sys.stdin.readline():
            return
        os.write(1, b"\n")


if __name__ == "__main__":
    main(int(sys.argv[1]))
