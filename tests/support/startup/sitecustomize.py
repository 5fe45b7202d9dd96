"""Python runs this file as it starts, if this folder is on PYTHONPATH.

It spares the process most garbage collection, which takes a third of the time of one that imports
torch and exits.

If VIRTUAL_CUDA holds a card as JSON, such as {"gpus": 2}, it also installs the virtual device. That
waits until torch has been imported, so other processes start as quickly as ever.
"""

import atexit
import gc
import importlib.util
import json
import os
import sys


class AfterImport:
    """Calls `action` as soon as the module `name` has been imported."""

    def __init__(self, name, action):
        self._name, self._action, self._is_searching = name, action, False
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path=None, target=None):
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        spec = importlib.util.find_spec(name)
        self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_act(module):
            execute(module)
            self._action()

        spec.loader.exec_module = execute_and_act
        return spec


def install_device():
    package = importlib.import_module(PACKAGE)
    if hasattr(package, "install"):  # it is absent while the package itself is importing torch
        package.install(**json.loads(os.environ["VIRTUAL_CUDA"]))


gc.set_threshold(200_000)
atexit.register(gc.freeze)

PACKAGE = "tests.support.cuda"
if "VIRTUAL_CUDA" in os.environ:
    AfterImport("torch", install_device)
    AfterImport(PACKAGE, install_device)
    importlib.import_module("tests.support.cuda_branches").watch_imports()
