"""A gated MLP's `activation(gate) * up`. Its backward pass needs only `gate` and `up` kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf import cpu_kernels
from rlhf.cpu_kernels import layers
from rlhf.models.fused.probing import agree, stand_in_for, waves

Gate = Callable[[Tensor, Tensor], Tensor]


def fuse_gate(module: nn.Module) -> None:
    """For an MLP with two input layers or a joint one, and for a layer's experts."""
    children = dict(module.named_children())
    activation = children.get("act_fn", children.get("activation_fn"))
    if activation is None or list(activation.parameters()):
        return
    method = "forward"
    ours: Callable[..., Tensor] = _two_layers if "gate_proj" in children else _joint_layer
    if hasattr(module, "_apply_gate"):
        method, ours = "_apply_gate", _halves
    if method in vars(module):
        return
    stand_in = stand_in_for(
        module,
        # Calling the activation as a module would run ZeRO-3's hooks.
        **dict.fromkeys(("act_fn", "activation_fn"), activation.forward),
        gate_proj=lambda x: x * 1.5,
        up_proj=lambda x: x.flip(-1),
        gate_up_proj=lambda x: torch.cat([x * 1.5, x.flip(-1)], -1),
        down_proj=lambda x: x.roll(1, -1) / 2,
    )
    stock = partial(getattr(type(module), method), stand_in)
    x = waves(1, 3, 16) * torch.tensor([[1.0], [4.0], [1e4]])  # some families limit large values
    for is_gelu in (False, True):
        if agree(stock, partial(ours, stand_in, partial(_step_by_step, is_gelu=is_gelu)), x):
            fused = partial(ours, module, partial(gated, is_gelu=is_gelu))
            setattr(module, method, partial(_if_as_probed, fused, getattr(module, method)))
            return


def gated(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    """Computed in fp32, and rounded once."""
    if (gate.dtype, gate.shape) == (up.dtype, up.shape):
        if cpu_kernels.can_take(gate):
            return layers.gated(gate, up, is_gelu)
        if not gate.is_cpu:
            from rlhf.models.fused import gpu_gate

            if (result := gpu_gate.gated(gate, up, is_gelu)) is not None:
                return result
    return _step_by_step(gate, up, is_gelu)


def _if_as_probed(fused: Any, stock: Any, *args: Any, **options: Any) -> Tensor:
    """The probe says nothing about a call with other arguments."""
    return stock(*args, **options) if options or len(args) != 1 else fused(*args)


def _two_layers(mlp: Any, gate: Gate, x: Tensor) -> Tensor:
    return mlp.down_proj(gate(mlp.gate_proj(x), mlp.up_proj(x)))


def _joint_layer(mlp: Any, gate: Gate, x: Tensor) -> Tensor:
    return mlp.down_proj(_halves(mlp, gate, mlp.gate_up_proj(x)))


def _halves(_: Any, gate: Gate, both: Tensor) -> Tensor:
    return gate(*both.chunk(2, -1))


def _step_by_step(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    functional = nn.functional
    return (functional.gelu(gate, approximate="tanh") if is_gelu else functional.silu(gate)) * up
