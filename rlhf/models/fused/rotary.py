"""The rotary embedding of a layer's queries and keys, in place of transformers' own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rlhf import cpu_kernels
from rlhf.cpu_kernels import layers
from rlhf.models.fused.probing import agree, waves

_STOCK = "apply_rotary_pos_emb"  # a global of each family's file, which attention calls


def fuse_rotary(module: nn.Module) -> None:
    if "forward" not in vars(module) and (forward := _with_fused_rotary(type(module).forward)):
        module.forward = MethodType(forward, module)


@cache
def _with_fused_rotary(function: Any) -> FunctionType | None:
    """A copy of `function` that has globals of its own, so that other models keep the stock one.

    A decorator's wrapper is copied too, and made to call the copy of what it wraps.
    """
    if not isinstance(function, FunctionType):
        return None
    names, cells = function.__globals__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = _with_fused_rotary(wrapped)
        if inner is None or not any(cell.cell_contents is wrapped for cell in cells):
            return None
        cells = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in cells)
    elif _STOCK in function.__code__.co_names and (ours := _Rotary.like(names.get(_STOCK))):
        names = names | {_STOCK: ours}
    else:
        return None
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


@dataclass(frozen=True)
class _Rotary:
    """Stands in for `stock`, which still gets every call that is unlike the probe's."""

    stock: Callable[..., Any]
    takes_part: bool  # whether it can turn only the first part of each head
    promotes: bool  # whether fp32 angles make its results fp32

    @classmethod
    def like(cls, stock: Any) -> "_Rotary | None":
        q, k = waves(2, 4, 3, 16), waves(2, 2, 3, 16, start=1)
        cos, sin = waves(2, 3, 16, start=2), waves(2, 3, 16, start=3)
        if not agree(stock, _step_by_step, q, k, cos, sin):
            return None
        takes_part = agree(stock, _step_by_step, q, k, cos[..., :4], sin[..., :4])
        return cls(stock, takes_part, stock(q.half(), k.half(), cos, sin)[0].dtype == cos.dtype)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if options or len(args) != 4 or not self._fits(*args):
            return self.stock(*args, **options)
        q, k, cos, sin = args
        dtype = torch.promote_types(q.dtype, cos.dtype) if self.promotes else q.dtype
        if cpu_kernels.can_take(q) and cpu_kernels.can_take(cos):
            return layers.rotate(q, cos, sin, dtype), layers.rotate(k, cos, sin, dtype)
        if not q.is_cpu:
            from rlhf.models.fused import gpu_rotary

            if gpu_rotary.is_usable(q, k, cos, dtype):
                return gpu_rotary.rotate(q, k, cos, sin, dtype)
        return self.stock(*args)

    def _fits(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
        if (q.dim(), k.dim(), cos.dim()) != (4, 4, 3) or cos.requires_grad or sin.requires_grad:
            return False
        (rows, _, tokens, size), turned = q.shape, cos.shape[2]
        return (
            (k.dtype, k.shape[0], *k.shape[2:]) == (q.dtype, rows, tokens, size)
            and (sin.dtype, sin.shape) == (cos.dtype, cos.shape)
            and cos.shape[:2] in ((rows, tokens), (1, tokens))
            and turned % 2 == 0
            and (turned == size or (self.takes_part and 0 < turned < size))
        )


def _step_by_step(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def turn(x: Tensor) -> Tensor:
        part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        first, second = part.chunk(2, -1)
        turned = part * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return torch.cat([turned, rest], -1)

    return turn(q), turn(k)
