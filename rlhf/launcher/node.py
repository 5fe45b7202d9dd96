"""Start the ranks of one node."""

import base64
import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from rlhf.errors import RLHFError


@dataclass(frozen=True)
class NodeLaunch:
    """What one node needs to know of the job."""

    ranks: list[int]  # how many each node runs
    node: int  # which of those this is
    address: str  # of the first node
    port: int
    arguments: list[str]  # of `rlhf train`
    environment: dict[str, str] = field(default_factory=dict)  # taken as it is
    env_file: dict[str, str] = field(default_factory=dict)  # $NAME is expanded on the node


def visible_devices() -> list[str] | None:
    """The GPUs in CUDA_VISIBLE_DEVICES, as indices or UUIDs. None if it is not set."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return None
    devices = [device.strip() for device in listed.split(",")]
    return [device for device in devices if device and device != "-1"]


def start(launch: NodeLaunch) -> subprocess.Popen[bytes]:
    """Start DeepSpeed's node launcher, which starts and watches this node's ranks."""
    world = {
        f"node{index}": list(map(str, range(count))) for index, count in enumerate(launch.ranks)
    }
    world[f"node{launch.node}"] = _devices(launch.ranks[launch.node])
    command = [sys.executable, "-u", "-m", "deepspeed.launcher.launch"]
    command += [f"--world_info={base64.urlsafe_b64encode(json.dumps(world).encode()).decode()}"]
    command += [f"--node_rank={launch.node}", f"--master_addr={launch.address}"]
    command += [f"--master_port={launch.port}", "--log_level=warning", "--module", "rlhf.train"]
    return subprocess.Popen([*command, *launch.arguments], stdin=subprocess.DEVNULL)


def serve() -> int:
    """Run the job that arrives on stdin, as a line of JSON, and obey the lines that follow.

    "stop", or the end of the input, has the ranks save and stop. "kill" ends them at once.
    """
    requests = os.fdopen(0, "rb", buffering=0)  # select() would not see what a buffer holds
    launch = NodeLaunch(**json.loads(requests.readline()))
    os.environ.update(launch.environment)
    os.environ.update({name: os.path.expandvars(value) for name, value in launch.env_file.items()})
    launcher = start(launch)
    while launcher.poll() is None:
        if not select.select([requests], [], [], 0.2)[0]:
            continue
        request = requests.readline().strip()
        if not request:
            return 1  # the ranks notice that this process has gone: see rlhf/parent_watch.py
        process = psutil.Process(launcher.pid)
        if request == b"stop":
            _signal(process.children() or [process], signal.SIGTERM)
        else:
            _signal([process, *process.children(recursive=True)], signal.SIGKILL)
    return exit_code(launcher.returncode)


def exit_code(returncode: int) -> int:
    """As a shell reports it: 128 + N for a process that signal N ended."""
    return 128 - returncode if returncode < 0 else returncode


def _devices(count: int) -> list[str]:
    """The entries that DeepSpeed joins into the ranks' CUDA_VISIBLE_DEVICES."""
    visible = visible_devices()
    if visible is None:
        return list(map(str, range(count)))
    if not visible:
        return ["-1"] * count  # the user has hidden every GPU
    if count > len(visible):
        raise RLHFError(
            f"{count} GPUs were asked for on {socket.gethostname()}, but CUDA_VISIBLE_DEVICES "
            f"lists {len(visible)}. Set GPUS={len(visible)}, or list more."
        )
    return visible[:count]


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
