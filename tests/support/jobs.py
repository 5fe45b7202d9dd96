"""Run functions on real ranks. They fork from a server that has already paid for the imports.

CUDA does not survive a fork, so with a GPU they are spawned. torch is imported late because
its import may install the virtual device, which imports this module.
"""

import multiprocessing
import os
import pickle
import socket
import tempfile
import traceback
from pathlib import Path

multiprocessing.set_forkserver_preload(["tests.support.fork_server"])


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
        context = multiprocessing.get_context(self.start_method())
        work = (shared, self._folder.name, function, args)
        self.processes = [context.Process(target=_rank, args=(rank, *work)) for rank in range(size)]
        for process in self.processes:
            process.start()

    def start_method(self):
        import torch

        return "spawn" if torch.cuda.is_available() else "forkserver"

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
    import torch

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
