"""What the fork server of virtual ranks imports: the device, and only then DeepSpeed."""

import importlib

from tests.support import cuda_branches
from tests.support.cuda import install

install()
cuda_branches.watch_imports()
importlib.import_module("tests.support.fork_server")
importlib.import_module("deepspeed.compile.backend")
