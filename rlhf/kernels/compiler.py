"""Fuse a formula, or its backward pass, with `torch.compile`: once for any number of rows.

Inductor shapes its loops by the first call that it sees, and another shape of loop adds up in
another order. So only a call with `_EXAMPLE_ROWS` ever compiles, and a resumed run gets the same
code as an unbroken one. A call that this code can't serve runs eagerly. torch keeps it on disk.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from rlhf.errors import first_line, is_out_of_memory

log = logging.getLogger(__name__)

_EXAMPLE_ROWS = 2039  # a prime, which no other size is likely to equal
_OPTIONS = {
    "deterministic": True,  # no kernel is chosen by its timing
    "compile_threads": 1,  # so few kernels don't repay a pool of compiler processes
    "triton.mix_order_reduction": False,  # its kernels serve only a range of row counts
}


class _Compiled:
    """The compiled functions of this process, which models of one shape share."""

    def __init__(self) -> None:
        self._functions: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._has_failed = False

    def call(
        self, function: Callable[..., Any], tensors: Sequence[Tensor], options: dict[str, Any]
    ) -> Any:
        tensors = [x.detach() for x in tensors]
        layouts = [(x.shape[x.dim() > 1 :], x.stride(), x.dtype) for x in tensors]
        modes = torch.is_inference_mode_enabled(), torch._C._len_torch_function_stack()
        key = (function, *options.items(), *layouts, *modes)
        if key not in self._functions:
            self._functions[key] = self._compile(partial(function, **options), tensors)
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._functions[key](*tensors)

    def _compile(self, eager: Callable[..., Any], tensors: Sequence[Tensor]) -> Callable[..., Any]:
        if self._has_failed:
            return eager

        def run(*tensors: Tensor) -> Any:
            return eager(*tensors)

        # torch allows only a few compilations for each code object, so each gets a copy.
        own = FunctionType(run.__code__.replace(), run.__globals__, closure=run.__closure__)
        try:
            compiled = torch.compile(own, fullgraph=True, dynamic=False, options=dict(_OPTIONS))
            compiled(*map(_example, tensors))
        except Exception as error:  # Dynamo, Inductor, Triton and the compiler each have their own
            if is_out_of_memory(error):
                raise
            log.warning(
                "torch.compile failed, so norms and activations run unfused, which is slower: %s",
                first_line(error),
            )
            self._has_failed = True
            return eager
        return compiled


_compiled = _Compiled()


def forward(
    formula: Callable[..., Tensor], tensors: Sequence[Tensor], options: dict[str, Any]
) -> Tensor:
    return _compiled.call(formula, tensors, options)


def backward(
    formula: Callable[..., Tensor],
    upstream: Tensor,
    tensors: Sequence[Tensor],
    options: dict[str, Any],
) -> Sequence[Tensor]:
    """The gradient of each of `tensors`."""
    return _compiled.call(_vjp, (upstream.contiguous(), *tensors), {"formula": formula, **options})


def _vjp(upstream: Tensor, *tensors: Tensor, formula: Any, **options: Any) -> Sequence[Tensor]:
    return torch.func.vjp(partial(formula, **options), *tensors)[1](upstream)


def _example(x: Tensor) -> Tensor:
    if x.dim() == 1:
        return x
    example = x.new_empty_strided((_EXAMPLE_ROWS, *x.shape[1:]), x.stride()).zero_()
    torch._dynamo.mark_dynamic(example, 0)
    return example
