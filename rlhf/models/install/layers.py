"""What runs in place of transformers' code. Each layer hands its work to the model's backend."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from rlhf.kernels.backend import Backend
from rlhf.precision.dtypes import at_least_fp32

Gate = Callable[[Tensor, Tensor], Tensor]


class Linear:
    """With `fp32_result`, the result is not rounded to the weight's dtype."""

    def __init__(self, layer: Any, backend: Backend, fp32_result: bool = False) -> None:
        self._layer, self._backend, self.fp32_result = layer, backend, fp32_result
        self._is_transposed = isinstance(layer, Conv1D)

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        dtype = torch.float32 if self.fp32_result else weight.dtype
        return self._backend.linear(x.to(weight.dtype), weight, bias, dtype, self._is_transposed)


def is_linear(module: nn.Module) -> bool:
    """False for a subclass with a `forward` of its own, which may compute something else."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def has_fp32_result(layer: nn.Module) -> bool:
    return isinstance(layer.forward, Linear) and layer.forward.fp32_result


@dataclass
class RMSNorm:
    norm: Any
    backend: Backend
    adds_one: bool = False  # to its weight, as in Gemma and Qwen3.5
    rounds: bool = False  # whether the result has the weight's dtype, and not the input's

    def __call__(self, x: Tensor) -> Tensor:
        if self.norm.weight.shape != x.shape[-1:]:
            return type(self.norm).forward(self.norm, x)
        return self.backend.rms_norm(x, *self.arguments(x.dtype))

    def arguments(self, input_dtype: torch.dtype) -> tuple[Tensor, float, torch.dtype]:
        """What the backend takes after the input: the weight, eps and the result's dtype."""
        weight = self.norm.weight
        dtype = weight.dtype if self.rounds else input_dtype
        if self.adds_one:
            return weight.to(at_least_fp32(weight.dtype)) + 1, self.norm.eps, dtype
        return weight, self.norm.variance_epsilon, dtype


def gated_norm(norm: RMSNorm, hidden_states: Tensor, gate: Tensor) -> Tensor:
    normed = norm(hidden_states)
    return norm.backend.gated_activation(gate, normed, "silu").to(normed.dtype)


def layer_norm_in_fp32(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    """A subclass may have its own formula, so its `forward` runs on a copy with fp32 weights."""
    weight, bias = (None if p is None else p.float() for p in (norm.weight, norm.bias))
    widened = object.__new__(type(norm))
    vars(widened).update(vars(norm), _parameters={}, weight=weight, bias=bias)
    return type(norm).forward(widened, x.float()).to(x.dtype)


def mlp_with_two_layers(mlp: Any, gate: Gate, x: Tensor) -> Tensor:
    return mlp.down_proj(gate(mlp.gate_proj(x), mlp.up_proj(x)))


def mlp_with_joint_layer(mlp: Any, gate: Gate, x: Tensor) -> Tensor:
    return mlp.down_proj(gate_of_halves(mlp, gate, mlp.gate_up_proj(x)))


def gate_of_halves(_: Any, gate: Gate, both: Tensor) -> Tensor:
    return gate(*both.chunk(2, -1))


def if_one_argument(ours: Any, stock: Any, *args: Any, **options: Any) -> Tensor:
    """Ours is known to equal the stock method only for such a call."""
    return stock(*args, **options) if options or len(args) != 1 else ours(*args)


@dataclass(frozen=True)
class Rotary:
    """Stands in for `stock`, which still gets any call of another form."""

    stock: Callable[..., Any]
    backend: Backend
    takes_part: bool = True  # whether it can rotate only the first part of each head
    promotes: bool = True  # whether fp32 angles make its results fp32

    def __call__(self, *args: Any, **options: Any) -> Any:
        if options or len(args) != 4 or not self._fits(*args):
            return self.stock(*args, **options)
        return self.rotate(*args)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """`q` and `k` are [B, heads, tokens, D], and the angles [B or 1, tokens, at most D]."""
        rows, _, tokens, size = q.shape
        dtype = torch.promote_types(q.dtype, cos.dtype) if self.promotes else q.dtype
        cos, sin = (x.expand(rows, -1, -1).reshape(rows * tokens, 1, -1) for x in (cos, sin))
        q, k = (x.transpose(1, 2).flatten(0, 1) for x in (q, k))
        rotated = self.backend.rotate_both(q, k, cos, sin, dtype)
        return tuple(x.view(rows, tokens, -1, size).transpose(1, 2) for x in rotated)

    def _fits(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
        if (q.dim(), k.dim(), cos.dim()) != (4, 4, 3) or cos.requires_grad or sin.requires_grad:
            return False
        (rows, _, tokens, size), width = q.shape, cos.shape[2]
        return (
            (k.dtype, k.shape[0], *k.shape[2:]) == (q.dtype, rows, tokens, size)
            and (sin.dtype, sin.shape) == (cos.dtype, cos.shape)
            and cos.shape[:2] in ((rows, tokens), (1, tokens))
            and width % 2 == 0
            and (width == size or (self.takes_part and 0 < width < size))
        )


def cast_hidden(
    dtype: torch.dtype, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A hook that casts the hidden states that a module is called with."""
    if "hidden_states" in kwargs:
        return args, kwargs | {"hidden_states": kwargs["hidden_states"].to(dtype)}
    if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
        return (args[0].to(dtype), *args[1:]), kwargs
    return args, kwargs


def in_mode(mode: TorchFunctionMode, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)


def checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
