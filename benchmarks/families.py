"""Train a tiny model of every causal-LM family that the installed transformers can make.

    python -m benchmarks.families [FAMILY ...] [--out RESULTS.jsonl]

Each family runs SFT, LoRA and GRPO with their exports. Then, in fp32 and in bf16, it runs rows that
are longer than its windows: together and alone, backwards, and through the sampler. All that is in
a forked process with caps on time and memory. tests/support/families.py has the checks. The exit
status is 1 if any family gave a wrong number or a traceback, and 0 if all of them passed or were
refused with a cause.
"""

import argparse
import collections
import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")

import psutil
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import rlhf
from rlhf.errors import first_line
from tests.support import preload  # noqa: F401
from tests.support.families import STAGES, Family, stage_config

SECONDS, EXTRA_BYTES = 120, 4 * 2**30
ACCEPTABLE = ("passed", "passed, padded", "refused", "not built")


def check(name: str, folder: Path) -> tuple[str, str]:
    """The family's verdict, and its cause."""
    try:
        family = Family(name, folder)
    except Exception as error:  # transformers itself can't build or run it at this size
        return "not built", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    idle = []
    for stage in STAGES:
        try:
            idle += getattr(family, f"check_{stage}")() or []
        except rlhf.RLHFError as error:
            return "refused", f"{stage}: {str(error).replace(str(family.start), 'MODEL')}"
        except AssertionError as error:
            return "wrong", f"{stage}: {first_line(error)}"
        except Exception:
            return "traceback", f"{stage}: {traceback.format_exc(limit=-3)}"
    note = f"{len(idle)} adapters got no gradient, such as {idle[0]}" if idle else ""
    if family.why_padded:
        return "passed, padded", f"{family.why_padded}. {note}"
    return "passed", note


def check_with_caps(name: str) -> tuple[str, str]:
    def child(folder: Path, sender: Connection) -> None:
        limit = psutil.Process().memory_info().vms + EXTRA_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        os.environ["RLHF_CACHE"] = str(folder / "cache")
        with (folder / "log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            sender.send(check(name, folder))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=child, args=(Path(folder), sender))
        process.start()
        sender.close()
        result = "traceback", f"no result within {SECONDS} s, or the process died"
        with contextlib.suppress(EOFError):
            if receiver.poll(SECONDS):
                result = receiver.recv()
        process.kill()
        process.join()
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--out", type=Path, help="append each family's result to this file")
    options = parser.parse_args()
    counts = collections.Counter()
    for module in (
        "datasets",
        "peft.utils.transformers_weight_conversion",
        "rlhf.trainers.rl.grpo",
    ):
        importlib.import_module(module)  # once, and not in every forked process
    for stage in STAGES:
        stage_config(stage)
    gc.freeze()
    for name in options.families:
        verdict, cause = check_with_caps(name)
        counts[verdict] += 1
        print(f"{name}: {verdict}. {cause}", flush=True)
        if options.out:
            with options.out.open("a") as out:
                print(json.dumps({"family": name, "verdict": verdict, "cause": cause}), file=out)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(any(verdict not in ACCEPTABLE for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
