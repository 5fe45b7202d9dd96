"""Start other processes that have the virtual device."""

import json
import os
from dataclasses import asdict
from multiprocessing import forkserver
from unittest import mock

from tests.support import cuda_branches
from tests.support.cuda.installation import install
from tests.support.cuda.state import ROOT, Card
from tests.support.jobs import Job
from tests.support.launching import STARTUP

# multiprocessing's own fork server has imported DeepSpeed for the CPU, so this is a second one.
_server = forkserver.ForkServer()
_server.set_forkserver_preload(["tests.support.cuda.preload"])


class VirtualJob(Job):
    """`function(*args)` on `size` ranks with the device. `card` has the fields of `Card`."""

    def __init__(self, size, function, *args, **card):
        connect = _server.connect_to_new_process
        with mock.patch.object(forkserver, "connect_to_new_process", connect):
            super().__init__(size, _with_card, asdict(Card(**card)), function, args)

    def start_method(self):
        return "forkserver"


def on_virtual_gpus(size, function, *args, **card):
    """What `function(*args)` returns on each of `size` ranks."""
    return VirtualJob(size, function, *args, **card).results()


def environment(**card):
    """Variables that give the device to every Python process that inherits them."""
    folders = [STARTUP, ROOT, os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder),
        "VIRTUAL_CUDA": json.dumps(asdict(Card(**card))),
    }


def _with_card(card, function, args):
    install(**card)
    cuda_branches.write_log()
    return function(*args)
