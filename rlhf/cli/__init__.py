"""The `rlhf` command. Each subcommand imports what it needs only when it runs."""

import os
import re
import sys
import time
import traceback
from collections.abc import Sequence
from importlib import import_module

from rlhf import __version__
from rlhf.errors import OutOfMemory, RLHFError, did_you_mean, first_line
from rlhf.redaction import redact

COMMANDS = {
    "train": "Train a model: sft, reward, cost, dpo, kto, ppo, ppo_lag, grpo or distill",
    "eval": "Compare models on held-out prompts, or reward models on pairs",
    "generate": "Sample responses, or the best of several",
    "score": "Score responses with a reward",
    "report": "Draw a run, or compare several, in one HTML file",
    "data": "Show the data as a trainer will see it",
    "doctor": "Check a model's precision and memory, and this machine",
    "export": "Turn a run or a checkpoint into a Hugging Face folder",
}
_LOST_RANK = re.compile(r"(?i)gloo|nccl|connection (closed|reset)|timed out waiting")
_SECONDS_TO_WAIT_FOR_REPORT = 8


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (by default `sys.argv[1:]`), and return its exit code."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command in ("-h", "--help"):
            lines = "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items())
            print(f"usage: rlhf COMMAND [--help] ...\n       rlhf --version\n\n{lines}")
            return 0
        if command == "--version":
            print(f"rlhf {__version__}")
            return 0
        if command not in COMMANDS:
            hint = did_you_mean(command, COMMANDS) or f" Choose from {', '.join(COMMANDS)}."
            raise RLHFError(f"Unknown command {command!r}.{hint}")
        return import_module(f"rlhf.cli.{command}").main(rest) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            _end_rank(error)
        if not isinstance(error, RLHFError):
            raise
        _say(str(error))
        return 1


def _end_rank(error: Exception) -> None:
    """Exit this rank, so that the job prints the original error once.

    The rank that should report the error prints it and exits at once, and the launcher then ends
    the others. They wait in the meantime, and print their own error only if they are still alive
    afterwards. No rank waits in a collective, since the others may never answer.
    """
    rank = int(os.environ.get("RANK", 0))
    if isinstance(error, RLHFError):
        reports = error.is_first if isinstance(error, OutOfMemory) else rank == 0
        time.sleep(0 if reports else _SECONDS_TO_WAIT_FOR_REPORT)
        _say(str(error))
    elif isinstance(error, RuntimeError) and _LOST_RANK.search(str(error)):
        time.sleep(_SECONDS_TO_WAIT_FOR_REPORT)
        _say(
            f"Rank {rank} lost another rank, which has died or has not answered within "
            f"train.timeout. ({first_line(error)})"
        )
    else:
        print(f"Rank {rank} failed:\n{redact(traceback.format_exc())}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(1)


def _say(message: str) -> None:
    from rlhf.tracking.terminal import printable

    print(f"Error: {printable(message)}", file=sys.stderr, flush=True)
