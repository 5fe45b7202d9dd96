"""Have bitsandbytes load its CPU backend. Its CUDA backend is a library that needs a real GPU."""

import importlib.machinery
import sys
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only


class _Finder:
    """It costs nothing until bitsandbytes is imported, which most processes never do."""

    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "bitsandbytes" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_without_cuda(module):
                with mock.patch.object(torch.cuda, "is_available", lambda: False):
                    execute(module)

            spec.loader.exec_module = execute_without_cuda
        return spec


def kernel_of(op, written):
    """Its CPU kernels are Python code that reads `.device`, so they get copies on the host."""

    def kernel(*args, **kwargs):
        copies = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        result = op(*copies[0], **copies[1])
        for tensor, changed in zip(written(args, kwargs), written(*copies), strict=True):
            tensor.copy_(changed)
        return result

    return kernel


def install():
    sys.meta_path.insert(0, _Finder())
