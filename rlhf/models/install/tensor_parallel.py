"""Split the sampling policy over a group of ranks, as in Megatron-LM (Shoeybi et al., 2019).

transformers' `tp_plan` says which linear layers are split by their outputs ("colwise") and which
by their inputs ("rowwise"). So each rank has some of the heads, and a part of each MLP. A mixture's
experts are dealt out whole. After attention and after the MLP, the ranks add their results up.
Everything else is whole on every rank.

DTensor would replace the parameters that ZeRO owns. Here only their data changes, for a rollout.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine.groups import Group
from rlhf.engine.memory import full_shape
from rlhf.models.install.changes import Changes
from rlhf.models.install.merged_lora import base_of, has_adapter
from rlhf.models.install.residual import change_output
from rlhf.models.loading.stored_adapter import ADAPTER

_STYLES = {"colwise", "rowwise", "replicated_with_grad_allreduce"}  # the last is a norm of a head


class TensorSplit:
    """How a model's `body` is split over `size` ranks.

    Attributes:
        problem: Why it can't be, or None.
        cache_parts: The parts that the key heads are split into. With fewer heads than ranks,
            several ranks have the same one.
        parts: For each weight that is split, the dimension and the number of parts.
        whole_elements: Of those weights. A rank has `own_elements` of them.
    """

    def __init__(self, body: Any, size: int) -> None:
        config, self._size = body.config, size
        heads = getattr(config, "num_attention_heads", 1)
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        self.cache_parts = min(size, key_heads)
        self.parts: dict[Tensor, tuple[int, int]] = {}
        self._summed: list[nn.Module] = []  # each rank has a term of their result
        self._biases: list[Tensor] = []  # that only one of those terms may have
        self._experts: list[Any] = []
        self.problem: str | None = None
        if heads % size or max(size, key_heads) % self.cache_parts:
            self.problem = f"its {heads} query and {key_heads} key heads can't be split {size} ways"
        plan = config.base_model_tp_plan or {}
        for name, module in body.named_modules():
            styles = {
                child: style
                for child, _ in module.named_children()
                for pattern, style in plan.items()
                if fnmatchcase(f"{name}.{child}", pattern)
                and name.count(".") + 1 == pattern.count(".")
            }
            is_split = self._split_layers(module, styles) or self._split_experts(module)
            is_attention = type(module).__name__.endswith("Attention")
            is_split = is_split and not (is_attention and _has_weights_by_head(module, styles))
            if is_attention and not is_split and not name.startswith("reference_blocks"):
                self.problem = self.problem or "transformers' tp_plan doesn't split its heads"
        if not self.parts:
            self.problem = self.problem or "transformers' tp_plan splits none of its layers"
        sizes = [(math.prod(full_shape(x)), parts) for x, (_, parts) in self.parts.items()]
        self.whole_elements = sum(size for size, _ in sizes)
        self.own_elements = sum(size // parts for size, parts in sizes)

    def cuts(self, rank: int) -> dict[Tensor, Callable[[Tensor], Tensor]]:
        """By weight, the function that takes this rank's part from the whole."""

        def cut(dimension: int, parts: int, whole: Tensor) -> Tensor:
            return whole.chunk(parts, dimension)[rank * parts // self._size]

        cuts: dict[Tensor, Any] = {x: partial(cut, *how) for x, how in self.parts.items()}
        return cuts | dict.fromkeys(self._biases if rank else (), torch.zeros_like)

    @contextmanager
    def communicating(self, group: Group) -> Iterator[None]:
        """A context in which the model gives its whole results, though its weights are cut."""
        with Changes() as changes:
            for module in self._summed:
                changes.enter_context(
                    change_output(module, lambda x: group.sum_(x.float().contiguous()).to(x.dtype))
                )
            for experts in self._experts:
                count = experts.num_experts // self._size
                changes.set(experts, "num_experts", count)
                changes.set(experts, "_is_expert_parallel", True)
                hook = partial(_route_to_own, group.rank * count, count)
                changes.enter_context(experts.register_forward_pre_hook(hook))
            yield

    def _split_layers(self, module: nn.Module, styles: dict[str, str]) -> bool:
        if not {"colwise", "rowwise"} <= set(styles.values()) <= _STYLES:
            return False
        layers: dict[str, Any] = {name: module.get_submodule(name) for name in styles}
        rowwise = [layers[name] for name, style in styles.items() if style == "rowwise"]
        if any(full_shape(base_of(x).weight)[1] % self._size for x in rowwise):
            return False
        for layer in rowwise:
            inputs = [base_of(layer), *([layer.lora_A[ADAPTER]] if has_adapter(layer) else [])]
            self.parts |= {x.weight: (1, self._size) for x in inputs}
            self._biases += [x.bias for x in inputs if x.bias is not None]
        for name in (name for name, style in styles.items() if style == "colwise"):
            layer, parts = (
                layers[name],
                self.cache_parts if name in ("k_proj", "v_proj") else self._size,
            )
            outputs = [base_of(layer), *([layer.lora_B[ADAPTER]] if has_adapter(layer) else [])]
            self.parts |= {weight: (0, parts) for x in outputs for weight in x.parameters()}
        self._summed += rowwise
        return True

    def _split_experts(self, module: Any) -> bool:
        if not hasattr(module, "_is_expert_parallel") or module.num_experts % self._size:
            return False
        self.parts |= dict.fromkeys(module.parameters(recurse=False), (0, self._size))
        self._summed.append(module)
        self._experts.append(module)
        return True


def _has_weights_by_head(attention: nn.Module, styles: dict[str, str]) -> bool:
    """Whether it has more than its split layers and a norm that all heads share, such as sinks."""
    head = (getattr(attention, "head_dim", None),)
    return any(
        styles.get(name.partition(".")[0]) not in ("colwise", "rowwise") and full_shape(x) != head
        for name, x in attention.named_parameters()
    )


def _route_to_own(
    first: int, count: int, _: nn.Module, args: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """transformers skips a token whose expert has the number `count`."""
    hidden, chosen, weights = args
    is_own = (first <= chosen) & (chosen < first + count)
    return hidden, (chosen - first).where(is_own, count), weights.where(is_own, 0)
