"""Find the modules that compute one of the backend's operations, and hand them over to it.

A name only makes a module a candidate. It is replaced if its own code, run on the CPU with small
stand-ins for its weights, gives the formula's results.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.kernels.backend import Backend
from rlhf.kernels.formulas import ACTIVATIONS
from rlhf.models.install import layers
from rlhf.models.install.changes import Changes, globals_used, with_globals

_PLAIN = Backend(torch.device("cpu"))
_STOCK_ROTARY = "apply_rotary_pos_emb"  # a global of each family's file, which attention calls


def replace_linear_layers(body: nn.Module, backend: Backend, changes: Changes) -> None:
    for layer in filter(layers.is_linear, body.modules()):
        fp32_result = layers.has_fp32_result(layer)
        if backend.has_own_linear or fp32_result:
            changes.set(layer, "forward", layers.Linear(layer, backend, fp32_result))


def replace_formulas(body: nn.Module, backend: Backend, changes: Changes) -> list[str]:
    """Returns the names of those that the model has, such as "RMS norm"."""
    found = set()
    for module in body.modules():
        for name, recognize in _FORMULAS.items():
            if swap := recognize(module, backend):
                changes.set(module, *swap)
                found.add(name)
        if swap := _activation(module):
            changes.set(module, *swap)
    return [name for name in _FORMULAS if name in found]


# Each of these returns a method's name and its replacement, or None for another kind of module.


def _norm(module: nn.Module, backend: Backend) -> tuple[str, Any] | None:
    if not (name := type(module).__name__).endswith(("RMSNorm", "RMSNormGated")):
        return None
    stand_in = _stand_in(module, weight=torch.linspace(0.5, 2, 16))
    stock, x = partial(type(module).forward, stand_in), torch.linspace(-4, 5, 32).view(2, 16)
    if name.endswith("Gated"):
        plain = partial(layers.gated_norm, layers.RMSNorm(stand_in, _PLAIN))
        ours = partial(layers.gated_norm, layers.RMSNorm(module, backend))
        return ("forward", ours) if _agree(stock, plain, x, x.flip(1)) else None
    for adds_one in (False, True):
        if _agree(stock, layers.RMSNorm(stand_in, _PLAIN, adds_one), x):
            return "forward", layers.RMSNorm(module, backend, adds_one)
    return None


def _activation(module: nn.Module) -> tuple[str, Any] | None:
    """transformers spells some out in several operations, where torch has a single one."""
    if type(module).__name__.endswith("Activation"):
        for function in ACTIVATIONS.values():
            if _agree(partial(type(module).forward, _stand_in(module)), function, _spread()):
                return "forward", function
    return None


def _gate(module: nn.Module, backend: Backend) -> tuple[str, Any] | None:
    """For an MLP with two input layers or a joint one, and for a layer's experts."""
    children = dict(module.named_children())
    activation = children.get("act_fn", children.get("activation_fn"))
    if activation is None or list(activation.parameters()):
        return None
    method, ours = "forward", layers.mlp_with_joint_layer
    if hasattr(module, "_apply_gate"):
        method, ours = "_apply_gate", layers.gate_of_halves  # type: ignore[assignment]
    elif "gate_proj" in children:
        ours = layers.mlp_with_two_layers
    if method in vars(module):
        return None
    stand_in = _stand_in(
        module,
        # Calling the activation as a module would run ZeRO-3's hooks.
        **dict.fromkeys(("act_fn", "activation_fn"), activation.forward),
        gate_proj=lambda x: x * 1.5,
        up_proj=lambda x: x.flip(-1),
        gate_up_proj=lambda x: torch.cat([x * 1.5, x.flip(-1)], -1),
        down_proj=lambda x: x.roll(1, -1) / 2,
    )
    stock = partial(getattr(type(module), method), stand_in)
    for kind in ACTIVATIONS:
        plain = partial(ours, stand_in, partial(_PLAIN.gated_activation, kind=kind))
        if _agree(stock, plain, _spread()):
            fast = partial(ours, module, partial(backend.gated_activation, kind=kind))
            return method, partial(layers.if_one_argument, fast, getattr(module, method))
    return None


def _rotary(module: nn.Module, backend: Backend) -> tuple[str, Any] | None:
    stock = globals_used(type(module).forward).get(_STOCK_ROTARY)
    if "forward" in vars(module) or not (plain := stock and _rotary_like(stock)):
        return None
    forward = with_globals(type(module).forward, {_STOCK_ROTARY: replace(plain, backend=backend)})
    return None if forward is None else ("forward", MethodType(forward, module))


_FORMULAS = {"RMS norm": _norm, "rotary embedding": _rotary, "gate": _gate}


def _rotary_like(stock: Any) -> layers.Rotary | None:
    q, k = _waves(2, 4, 3, 16), _waves(2, 2, 3, 16, start=1)
    cos, sin = _waves(2, 3, 16, start=2), _waves(2, 3, 16, start=3)
    ours = layers.Rotary(stock, _PLAIN).rotate
    if not _agree(stock, ours, q, k, cos, sin):
        return None
    takes_part = _agree(stock, ours, q, k, cos[..., :4], sin[..., :4])
    promotes = stock(q.half(), k.half(), cos, sin)[0].dtype == cos.dtype
    return layers.Rotary(stock, _PLAIN, takes_part, promotes)


def _stand_in(module: nn.Module, **parts: Any) -> Any:
    """A copy with `parts` in place of all its weights and layers, which may be large or sharded.

    So a `forward` that needs any other weight or layer fails.
    """
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module), _parameters={}, _buffers={}, _modules={}, **parts)
    return stand_in


def _agree(stock: Callable[..., Any], formula: Callable[..., Any], *inputs: Tensor) -> bool:
    """Whether the two give the same tensor, or the same tuple of tensors."""
    try:
        found, expected = stock(*(x.clone() for x in inputs)), formula(*inputs)
        pairs = [(found, expected)]
        if isinstance(expected, tuple):
            pairs = list(zip(found, expected, strict=True))
        return all(a.shape == b.shape and torch.allclose(a, b, 1e-5, 1e-6) for a, b in pairs)
    except Exception:  # another kind of module, and each fails in its own way
        return False


def _spread() -> Tensor:
    """[1, 3, 16] small, medium and huge numbers, since some families limit large values."""
    return _waves(1, 3, 16) * torch.tensor([[1.0], [4.0], [1e4]])


def _waves(*shape: int, start: int = 0) -> Tensor:
    """Irregular numbers between -1 and 1, made without touching a random generator."""
    return torch.arange(start, start + torch.Size(shape).numel()).square().sin().view(shape)
