"""Read the variables that launch/deepspeed.sh documents, and start the job."""

import os
import signal
import sys
from pathlib import Path

from rlhf.errors import RLHFError
from rlhf.launcher import hosts, node

_DEFAULT_HOSTFILE = Path("/job/hostfile")  # where DeepSpeed looks, and some clusters put it


def main(arguments: list[str]) -> int:
    port = _count("PORT") or 29500
    slots = _read_hosts()
    if len(slots) > 1:
        ranks = {host: _ranks_on_a_node(count) for host, count in slots.items()}
        return hosts.run(ranks, port, arguments)
    count = _ranks_on_a_node(next(iter(slots.values()), None))
    launcher = node.start(node.NodeLaunch([count], 0, "127.0.0.1", port, arguments))
    # The terminal sends Ctrl-C to the ranks too. After SIGTERM, they notice that this has gone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return node.exit_code(launcher.wait())


def _read_hosts() -> dict[str, int]:
    if os.environ.get("HOSTFILE"):
        return hosts.read_hostfile(Path(os.environ["HOSTFILE"]))
    return hosts.read_hostfile(_DEFAULT_HOSTFILE) if _DEFAULT_HOSTFILE.is_file() else {}


def _ranks_on_a_node(slots: int | None) -> int:
    if count := _count("GPUS"):
        return count
    limits = [slots, _count("DEFAULT_GPUS"), len(node.visible_devices() or [])]
    if any(limits):
        return min(limit for limit in limits if limit)

    import torch

    return torch.cuda.device_count() or 1


def _count(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if text and not (text.isdecimal() and int(text) > 0):
        raise RLHFError(f"{variable} must be a positive whole number, not {text!r}.")
    return int(text) if text else None


if __name__ == "__main__":
    try:
        sys.exit(node.serve() if sys.argv[1:] == ["--serve"] else main(sys.argv[1:]))
    except RLHFError as error:
        sys.exit(f"Error: {error}")
