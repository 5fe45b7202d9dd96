"""Run functions on real ranks. They fork from a server that has already paid for the imports.

CUDA does not survive a fork, so with a GPU they are spawned.
"""

import multiprocessing
import os
import pickle
import socket
import tempfile
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

import rlhf
from rlhf.loop import Loop
from rlhf.run import Run
from rlhf.trainers.api import BUILDERS, TRAINERS

_context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


def train(trainer, settings):
    return TRAINERS[trainer](rlhf.load_config(trainer, settings)).fit()


def train_all(jobs):
    return [train(*job) for job in jobs]


def error_of(function, *args):
    try:
        function(*args)
    except rlhf.RLHFError as error:
        return str(error)
    raise AssertionError("it did not fail")


@contextmanager
def opened(name, settings, **arguments):
    """A trainer and its loop, for a test that looks inside."""
    with ExitStack() as cleanup:
        run = Run(rlhf.load_config(name, settings), cleanup)
        trainer = BUILDERS[name](run, **arguments)
        yield trainer, Loop(run, trainer)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """`function(*args)` on `size` ranks, started at once."""

    def __init__(self, size, function, *args):
        self._folder = tempfile.TemporaryDirectory()
        shared = os.environ | {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        self.processes = [
            _context.Process(target=_rank, args=(rank, shared, self._folder.name, function, args))
            for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def wait(self, timeout=300):
        """The exit codes. A rank that hangs is killed, and has None."""
        codes = []
        for process in self.processes:
            process.join(timeout if None not in codes else 0)
            codes.append(process.exitcode)
        self.kill()
        return codes

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def output(self):
        return "".join(path.read_text() for path in sorted(Path(self._folder.name).glob("*.log")))

    def results(self, timeout=300):
        codes = self.wait(timeout)
        assert codes == [0] * len(codes), f"exit codes {codes}\n{self.output()}"
        files = sorted(Path(self._folder.name).glob("*.result"))
        return [pickle.loads(file.read_bytes()) for file in files]


def on_ranks(size, function, *args):
    return Job(size, function, *args).results()


def _rank(rank, environment, folder, function, args):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    with Path(folder, f"{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
    except Exception:
        traceback.print_exc()
        os._exit(1)
