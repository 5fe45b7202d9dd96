"""The `rlhf` command. Each subcommand imports what it needs only when it runs."""

import os
import sys
import time
from collections.abc import Sequence
from importlib import import_module

from rlhf.errors import RLHFError, did_you_mean

COMMANDS = {
    "train": "Train a model: sft, reward or ppo",
    "export": "Turn a run or a checkpoint into a Hugging Face folder",
}


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command in ("-h", "--help"):
            lines = "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items())
            print(f"usage: rlhf COMMAND [--help] ...\n\n{lines}")
            return 0
        if command not in COMMANDS:
            hint = did_you_mean(command, COMMANDS) or f" Choose from {', '.join(COMMANDS)}."
            raise RLHFError(f"Unknown command {command!r}.{hint}")
        return import_module(f"rlhf.cli.{command}").main(rest) or 0
    except RLHFError as error:
        _report(error)
        return 1
    except KeyboardInterrupt:
        return 130


def _report(error: RLHFError) -> None:
    """Once for all ranks.

    When the main rank has the error too, the launcher ends the others while they wait here. If
    they outlast the wait, the error is theirs alone.
    """
    from rlhf.tracking.console import printable

    if int(os.environ.get("RANK", 0)):
        time.sleep(10)
    print(f"Error: {printable(str(error))}", file=sys.stderr, flush=True)
