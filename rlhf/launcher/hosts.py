"""Run a job on the nodes of a hostfile, over ssh.

The settings and the environment travel as JSON on ssh's stdin. No shell parses them, and no secret
appears on a command line.
"""

import dataclasses
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from rlhf.errors import RLHFError
from rlhf.launcher.node import NodeLaunch, exit_code

_FORWARDED_PREFIXES = (
    *("HF_", "WANDB_", "RLHF_", "CUDA_VISIBLE_DEVICES", "GLOO_", "TORCH_", "PYTORCH_", "DS_"),
    *("NCCL", "PYTHON", "UCX", "MV2", "MLFLOW"),  # what the `deepspeed` command forwards
)
_NOT_FORWARDED = {"WANDB_SERVICE"}  # the address of a process on this host
_NAMED_VARIABLE = re.compile(r"""(?:oc\.env:|token_env\s*[=:])\s*["']?(\w+)""")
_SAVED_AND_STOPPED = {128 + signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGUSR1}
_SECONDS_TO_EXIT = 30  # for the other nodes, once one has saved and stopped


def read_hostfile(path: Path) -> dict[str, int]:
    """The number of GPUs of each host, in the file's order."""
    slots: dict[str, int] = {}
    for line in _lines(path):
        entry = re.match(r"([^\s-]\S*)\s+slots=([1-9]\d*)", line)
        if not entry:
            raise RLHFError(f'{path}: expected "NAME slots=8", but found {line!r}.')
        if entry[1] in slots:
            raise RLHFError(f"{path} lists {entry[1]} twice.")
        slots[entry[1]] = int(entry[2])
    if not slots:
        raise RLHFError(f"{path} lists no host.")
    return slots


def run(ranks: dict[str, int], port: int, arguments: list[str]) -> int:
    """Run `rlhf train ARGUMENTS` with that many ranks on each host. Returns the exit code."""
    address = os.environ.get("HEAD") or _address_of(next(iter(ranks)))
    environment = _forwarded_variables(arguments)
    launch = NodeLaunch(
        list(ranks.values()), 0, address, port, arguments, environment, _read_env_files()
    )
    serve = ["env", f"PYTHONPATH={environment['PYTHONPATH']}", sys.executable]
    serve += ["-m", "rlhf.launcher", "--serve"]
    command = f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(serve)}"
    nodes = {}
    for index, host in enumerate(ranks):
        nodes[host] = _ssh(host, command, stdin=subprocess.PIPE)
        _send(nodes[host], json.dumps(dataclasses.asdict(dataclasses.replace(launch, node=index))))
    return _wait(nodes)


def _wait(nodes: dict[str, subprocess.Popen[bytes]]) -> int:
    """Pass signals on to the nodes, and end them all when one fails."""

    def tell_all(request: str) -> None:
        for node in nodes.values():
            _send(node, request)

    def stop(*_: object) -> None:
        tell_all("stop")
        signal.signal(signal.SIGINT, lambda *_: tell_all("kill"))  # a second Ctrl-C

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)

    while True:
        codes = {host: node.poll() for host, node in nodes.items()}
        failed = {host: exit_code(code) for host, code in codes.items() if code}
        if failed or None not in codes.values():
            break
        time.sleep(0.2)
    if not failed:
        return 0
    host, code = next(iter(failed.items()))
    if code in _SAVED_AND_STOPPED:
        _wait_at_most(nodes, _SECONDS_TO_EXIT)
    else:
        print(f"Error: the job failed on {host}, with exit code {code}.", file=sys.stderr)
    tell_all("kill")
    _wait_at_most(nodes, 10)
    for node in nodes.values():
        node.kill()  # the ssh of a node that no longer answers
    return code


def _wait_at_most(nodes: dict[str, subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with suppress(subprocess.TimeoutExpired):
        for node in nodes.values():
            node.wait(max(0, deadline - time.monotonic()))


def _ssh(host: str, command: str, stdin: int, stdout: int | None = None) -> subprocess.Popen[bytes]:
    options = shlex.split(os.environ.get("PDSH_SSH_ARGS_APPEND", ""))
    words = ["ssh", "-T", "-o", "BatchMode=yes", *options, host, command]
    try:  # in its own session, so that Ctrl-C doesn't cut the connection before the ranks save
        return subprocess.Popen(
            words, bufsize=0, stdin=stdin, stdout=stdout, start_new_session=True
        )
    except FileNotFoundError:
        raise RLHFError("A launch on several nodes needs ssh, which is not installed.") from None


def _send(node: subprocess.Popen[bytes], line: str) -> None:
    assert node.stdin is not None
    with suppress(BrokenPipeError):  # the node has ended, and its exit code says why
        node.stdin.write(f"{line}\n".encode())


def _address_of(host: str) -> str:
    """A hostfile may hold ssh's aliases, which the other nodes can't resolve."""
    query = _ssh(host, "hostname -I", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    lines = query.communicate()[0].decode().strip().splitlines()  # a login script may print too
    if query.returncode or not lines:
        raise RLHFError(
            f"`ssh {host} hostname -I` gave no address. Check that ssh needs no password there, "
            "or set HEAD to that node's address."
        )
    return lines[-1].split()[0]


def _forwarded_variables(arguments: list[str]) -> dict[str, str]:
    """Those with a known prefix, and those named in settings, config files or their defaults."""
    paths = [Path(argument.removeprefix("--config=")) for argument in arguments]
    files = [path for path in paths if path.suffix in (".yaml", ".yml") and path.is_file()]
    texts = [*arguments, *(line for file in files for line in _lines(file))]
    texts += [_with_defaults(file, arguments) for file in files]
    named = set(_NAMED_VARIABLE.findall("\n".join(texts)))
    variables = {
        name: value
        for name, value in os.environ.items()
        if (name.startswith(_FORWARDED_PREFIXES) or name in named) and name not in _NOT_FORWARDED
    }
    paths_to_import = [str(Path.cwd()), os.environ.get("PYTHONPATH")]
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths_to_import))}


def _with_defaults(file: Path, arguments: list[str]) -> str:
    """The file merged with those that its `defaults` list names, or "" if it has no such list."""
    if not any("defaults" in line for line in _lines(file)):
        return ""
    import yaml

    from rlhf.config.defaults_list import compose_file
    from rlhf.config.methods import method_names

    trainer = next((x for x in arguments if x in method_names()), None)
    with suppress(RLHFError, yaml.YAMLError):  # the job reports what is wrong with the file
        content = yaml.safe_load(file.read_bytes())
        if trainer and isinstance(content, dict) and "defaults" in content:
            return yaml.safe_dump(compose_file(file, content, trainer, ()))
    return ""


def _read_env_files() -> dict[str, str]:
    """DeepSpeed's .deepspeed_env, in the home folder and in this one: NAME=value on each line."""
    variables = {}
    for folder in (Path.home(), Path.cwd()):
        path = folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env")
        for line in _lines(path) if path.is_file() else []:
            name, equals, value = (part.strip() for part in line.partition("="))
            if not equals:  # the line is not shown, since it may hold a secret
                raise RLHFError(f"{path} has a line that is not NAME=value.")
            variables[name] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
    return variables


def _lines(path: Path) -> list[str]:
    """The lines of a file, without blank ones and comments."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise RLHFError(f"Cannot read {path}: {error.strerror}.") from None
    return [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
