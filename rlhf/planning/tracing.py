"""Count what a GPU would hold, for a model that runs on the meta device."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten


class ByteCounter(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside it, for as long as each one lives."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if operator is _aten._local_scalar_dense.default and args[0].is_meta:
            return 0  # a meta tensor has no value, and models ask only to check their inputs
        if operator is _aten._grouped_mm.default and args[1].dim() == 3:
            # The experts' matmul. torch's own shape rule refuses every dtype but bf16.
            result = args[0].new_empty((len(args[0]), args[1].shape[2]))
        else:
            result = operator(*args, **kwargs or {})
        seen = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                storage = tensor.untyped_storage()
                if not any(storage is other for other in seen):  # not a view, and not in place
                    seen.append(storage)
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


class FusedKernels(TorchFunctionMode):
    """Treats attention and RMS norm as the single kernels that they are on a GPU.

    On the meta device torch would spell them out, and keep every intermediate result.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is functional.rms_norm:
            return _Kernel.apply(args[0].shape[-1], False, args[0])
        if function is functional.scaled_dot_product_attention and len(args) >= 3:
            q, k, v = (x.transpose(1, 2) for x in args[:3])  # the kernel's own layout
            return _Kernel.apply(v.shape[-1], True, q, k, v).transpose(1, 2)
        return function(*args, **kwargs or {})


class _Kernel(torch.autograd.Function):
    """Its result is like its first input, but `width` wide. It keeps its inputs for backward."""

    @staticmethod
    def forward(ctx: Any, width: int, keeps_result: bool, *inputs: Tensor) -> Tensor:
        result = inputs[0].new_empty((*inputs[0].shape[:-1], width))
        ctx.save_for_backward(result if keeps_result else None, *inputs)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(torch.empty_like, ctx.saved_tensors[1:])
