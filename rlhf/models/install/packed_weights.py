"""During a rollout, multiply by the weights in the layout that the backend likes best.

Layers that get the same input are joined into one matmul. A CPU packs copies of the weights. A GPU
has little memory to spare, so there the joined weights lie side by side, and only the layers that
LoRA is merged into are copied.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine.fp32_weights import COPY, substituted
from rlhf.kernels.backend import Backend
from rlhf.models.install.changes import Changes
from rlhf.models.install.layers import has_fp32_result, is_linear
from rlhf.models.install.merged_lora import Merger, base_of, has_adapter, matrix_of
from rlhf.models.tuning.experts import adapted_stacks

_SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),  # Qwen3.5's Gated DeltaNet
    ("w1", "w3"),  # LFM2's MLP
)
_SMALLEST_WEIGHT = 2**15  # elements: packing a smaller one doesn't pay
_FEWEST_STEPS = 32  # of decoding: fewer would not save the time that packing copies takes

_Replacement = tuple[Any, str, Any]  # a module, one of its attributes, and the value for a rollout


@dataclass
class FrozenPacking:
    """For rollouts between which the weights don't change, so that copies are made at most once."""

    decode_steps: int  # the most that all those rollouts take together
    replacements: list[_Replacement] | None = None


@contextmanager
def packed_weights(
    body: nn.Module,
    head: Any,
    backend: Backend,
    ranks: int,
    joins: bool,
    merger: Merger | None,
    frozen: FrozenPacking | None = None,
) -> Iterator[None]:
    """Inside this context the weights must be whole, must not change, and get no gradients.

    Args:
        joins: Whether to join layers. The model then gets their results as views.
        merger: Given if the memory plan has room to merge LoRA. Packed copies need no more room.
    """
    copies = backend.can_pack(ranks * sum(x.numel() for x in {*body.parameters(), head.weight}))
    merger = Merger() if copies else merger
    if backend.is_exact:  # merged weights round otherwise than the training pass does
        merger = None
    replacements: Iterable[_Replacement] = _pack(body, head, backend, joins, merger, copies)
    if frozen and copies:
        if frozen.replacements is None:
            frozen.replacements = list(replacements) if frozen.decode_steps >= _FEWEST_STEPS else []
        replacements = frozen.replacements
    with Changes() as changes:
        for replacement in replacements:
            changes.set(*replacement)
        for owner in body.modules():
            if merger and hasattr(owner, "lora_scale"):
                changes.enter_context(substituted(owner, is_adapted=False, **merger.experts(owner)))
        yield


def merged_elements(body: nn.Module) -> int:
    """Of the copies that merging LoRA makes."""
    groups = [layers for layers in _groups(body, joins=True) if any(map(has_adapter, layers))]
    weights = [base_of(layer).weight for layers in groups for layer in layers]
    weights += [x for owner in body.modules() for x in adapted_stacks(owner).values()]
    return sum(weight.numel() for weight in weights)


@contextmanager
def results_as_views(body: nn.Module) -> Iterator[None]:
    """The layers that could be joined give views with gaps, to try whether a model takes those."""

    def with_gaps(_: nn.Module, __: Any, result: Tensor) -> Tensor:
        return torch.cat([result, result], -1).chunk(2, -1)[0]

    with Changes() as changes:
        for layer in (layer for layers in _same_input(body) for layer in layers):
            changes.enter_context(layer.register_forward_hook(with_gaps))
        yield


def _pack(
    body: nn.Module, head: Any, backend: Backend, joins: bool, merger: Merger | None, copies: bool
) -> Iterator[_Replacement]:
    """Each weight is packed only as its replacement is asked for."""
    if copies and head.weight.numel() >= _SMALLEST_WEIGHT:
        yield head, "packed", backend.pack(head.weight.detach(), None, torch.float32)
    for layers in _groups(body, joins):
        bases, linear = list(map(base_of, layers)), None
        if merger and any(map(has_adapter, layers)):
            linear = backend.pack(*merger.layers(layers), _result_dtype(bases[0]))
        elif len(bases) > 1 or (copies and bases[0].weight.numel() >= _SMALLEST_WEIGHT):
            layers, linear = bases, _as_one(bases, backend, copies)
        if linear:
            together = _Joined(bases, linear)
            for index, layer in enumerate(layers):
                yield layer, "forward", partial(together.result_of, index)


def _groups(body: nn.Module, joins: bool) -> list[list[Any]]:
    """The plain linear layers, in groups that are one matmul each. A layer includes its adapter."""
    groups = list(_same_input(body)) if joins else []
    taken = {part for layers in groups for layer in layers for part in layer.modules()}
    for layer in body.modules():
        if layer not in taken and _is_plain(base_of(layer)):
            groups.append([layer])
            taken.update(layer.modules())
    return groups


def _same_input(body: nn.Module) -> Iterator[list[Any]]:
    """The groups of layers that can be joined."""
    for parent in body.modules():
        children = dict(parent.named_children())
        for names in _SAME_INPUT:
            layers = [children[x] for x in names if x in children]
            if len(layers) == len(names) and _can_join(list(map(base_of, layers))):
                yield layers


def _can_join(layers: list[Any]) -> bool:
    if not all(isinstance(x, nn.Linear) and _is_plain(x) for x in layers):
        return False
    # Not `x.weight`: during a pass, ZeRO-3 would take that for a use, and gather it in every pass.
    kinds = {(x.in_features, *(p.requires_grad for p in x.parameters())) for x in layers}
    return len(kinds) == 1


def _is_plain(module: Any) -> bool:
    return is_linear(module) and not hasattr(module, f"weight{COPY}")


def _as_one(
    layers: Sequence[Any], backend: Backend, copies: bool
) -> Callable[[Tensor], Tensor] | None:
    """The layers' matmuls as one. None if that would take a copy, and there are to be none."""
    join = _concatenated if copies else _side_by_side
    weight = join(list(map(matrix_of, layers)))
    biases = [x.bias for x in layers if x.bias is not None]
    bias = join(biases) if biases else None
    if weight is None or (biases and bias is None):
        return None
    return backend.pack(weight, bias, _result_dtype(layers[0]))


def _result_dtype(layer: Any) -> torch.dtype:
    return torch.float32 if has_fp32_result(layer) else layer.weight.dtype


def _concatenated(parameters: list[Tensor]) -> Tensor:
    return (torch.cat(parameters) if len(parameters) > 1 else parameters[0]).detach()


def _side_by_side(parameters: list[Tensor]) -> Tensor | None:
    """One view of them all. In ZeRO's flat weights they usually are neighbours already.

    Parameters that each have their memory to themselves are moved together, for good.
    """
    sizes = [len(x) for x in parameters]
    if all(x.untyped_storage().nbytes() == x.nbytes for x in parameters):
        for parameter, part in zip(parameters, _concatenated(parameters).split(sizes), strict=True):
            parameter.data = part
    first = parameters[0].detach()
    are_neighbours = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parameters))
    storages = {x.untyped_storage().data_ptr() for x in parameters}
    if are_neighbours and len(storages) == 1 and all(x.is_contiguous() for x in parameters):
        return first.as_strided((sum(sizes), *first.shape[1:]), first.stride())
    return None


class _Joined:
    """The first layer to get an input computes the results of all."""

    def __init__(self, layers: Sequence[Any], linear: Callable[[Tensor], Tensor]) -> None:
        self._linear, self._input_dtype = linear, layers[0].weight.dtype
        self._sizes = [len(x.weight) for x in layers]
        self._input: Tensor | None = None
        self._results: dict[int, Tensor] = {}

    def result_of(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._results:
            whole = self._linear(x if x.dtype == self._input_dtype else x.to(self._input_dtype))
            if len(self._sizes) == 1:
                return whole
            self._input, self._results = x, dict(enumerate(whole.split_with_sizes(self._sizes, -1)))
        result = self._results.pop(index)
        if not self._results:
            self._input = None  # or every layer would keep its input of a prefill pass
        return result
