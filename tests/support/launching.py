"""Start commands in fresh processes, as users do."""

import os
import subprocess
import sys
from pathlib import Path

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent
STARTUP = ROOT / "tests/support/startup"  # for PYTHONPATH: it holds a sitecustomize.py
# With no working compiler, anything that is compiled at start-up fails.
ENVIRONMENT = {"CC": "false", "CXX": "false", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT["PYTHONPATH"] = f"{STARTUP}{os.pathsep}{ROOT}"
ENVIRONMENT["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"


def start(*command, cwd=None, **variables):
    inherited = {k: x for k, x in os.environ.items() if k not in ("LOCAL_RANK", "WANDB_SERVICE")}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": cwd}
    return subprocess.Popen(
        list(map(str, command)), env=inherited | ENVIRONMENT | variables, **options
    )


def finish(process, code=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.terminate()
    assert process.returncode == code, output
    return output
