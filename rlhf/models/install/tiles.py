"""Run a block on a tile of tokens at a time. Only attention and its kin see all tokens at once.

No block is rewritten. Its own code runs on a tile until it calls the layout, and is stopped there.
When all tiles have got that far, the layout mixes their tokens. Then each tile runs again from the
start, is handed its part of the result, and goes on to the next such call or to its end. Each of
those rounds is a stage. So the projections before attention are computed twice, which is little
beside a long row's attention.

Like gradient checkpointing, this keeps only the block's input for the backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from rlhf.engine.fp32_weights import substituted
from rlhf.kernels.backend import AttentionSpec, Recurrence
from rlhf.models.install.layers import checkpointed
from rlhf.models.packing import AttentionLayout
from rlhf.precision.dtypes import at_least_fp32

_Mixing = Callable[..., Tensor]  # a call of the layout, from and to tensors of [tokens, ...]


def in_tiles(
    block: nn.Module, forward: Callable[..., Any], size: int, /, *args: Any, **kwargs: Any
) -> Any:
    """`forward(*args, **kwargs)` of `block`, on `size` tokens at a time.

    With gradients even a short pass comes this way. ZeRO needs the weights' gradients to arrive in
    the same order on all ranks, whatever their rows.
    """
    layout = kwargs.get("rlhf_layout")
    if layout is None or (len(layout.ids) <= size and not torch.is_grad_enabled()):
        return checkpointed(forward, *args, **kwargs)
    del kwargs["rlhf_layout"]
    leaves, structure = tree_flatten((args, kwargs))
    inputs = [x for x in leaves if isinstance(x, Tensor)]
    others = [_TENSOR if isinstance(x, Tensor) else x for x in leaves]

    def call(tile: Sequence[Tensor], layout: Any) -> Any:
        given = iter(tile)
        args, kwargs = tree_unflatten(
            [next(given) if x is _TENSOR else x for x in others], structure
        )
        return forward(*args, **kwargs, rlhf_layout=layout)

    stages = _Stages(block, call, layout, size)
    out = _Tiled.apply(stages, len(inputs), *inputs, *stages.trained)
    return tree_map_only(Tensor, lambda _: out, stages.output_form)


_TENSOR = object()


class _Stop(Exception):
    pass


class _Replay:
    """The layout that a tile gets. It answers with the `known` results, and stops the next call."""

    def __init__(self, layout: AttentionLayout, known: Sequence[Tensor]) -> None:
        self._layout, self._known = layout, iter(known)
        self.mixing: _Mixing | None = None
        self.operands: Sequence[Tensor] = ()

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
    ) -> Tensor:
        return self._answer(partial(self._layout.attend, layer, spec=spec), (q, k, v))

    def recur(self, layer: nn.Module, spec: Recurrence, *inputs: Tensor) -> Tensor:
        return self._answer(partial(self._layout.recur, layer, spec), inputs)

    def _answer(self, mixing: _Mixing, operands: Sequence[Tensor]) -> Tensor:
        if (known := next(self._known, None)) is not None:
            return known
        self.mixing, self.operands = mixing, operands
        raise _Stop


class _Stages:
    """One block in one pass. `mixed` is always the list of the layout's results so far."""

    def __init__(
        self,
        block: nn.Module,
        call: Callable[[Sequence[Tensor], Any], Any],
        layout: AttentionLayout,
        size: int,
    ) -> None:
        self._block, self._call, self._layout, self._tokens = block, call, layout, len(layout.ids)
        self._tiles = [slice(start, start + size) for start in range(0, self._tokens, size)]
        self.trained = [x for x in block.parameters() if x.requires_grad]
        self.output_form: Any = None  # the block's result, which may be a tuple, without its data
        self._mixings = 0

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        mixed: list[Tensor] = []
        while True:
            mixing, results = self._stage(inputs, mixed)
            if mixing is None:
                self._mixings = len(mixed)
                return results[0][None]
            mixed.append(mixing(*results))
            del results

    def backward(
        self, inputs: Sequence[Tensor], needed: Sequence[bool], upstream: Tensor
    ) -> list[Tensor | None]:
        """The gradients of the inputs and of `trained`. The tiles' are added up in fp32."""
        with ExitStack() as stack:
            weights = list(self._as_leaves(stack))
            mixed, operands = list[Tensor](), list[list[Tensor]]()
            for _ in range(self._mixings):
                mixing, own = self._stage(inputs, mixed)
                operands.append([x.requires_grad_() for x in own])
                assert mixing is not None
                with torch.enable_grad():
                    mixed.append(mixing(*own))
                del own
            sums: dict[Tensor, Tensor] = {}  # by the tensor that each is the gradient of
            wanted = [x for x, is_needed in zip(inputs, needed, strict=True) if is_needed]
            upstreams: Sequence[Tensor] = [upstream[0]]
            while True:
                self._stage_backward(inputs, mixed, {*wanted, *mixed}, weights, upstreams, sums)
                if not mixed:
                    break
                upstreams = _through_mixing(mixed.pop(), operands.pop(), weights, sums)
        return [sums.pop(x).to(x.dtype) if x in sums else None for x in (*inputs, *weights)]

    def _stage(
        self, inputs: Sequence[Tensor], mixed: Sequence[Tensor]
    ) -> tuple[_Mixing | None, list[Tensor]]:
        """The next call of the layout with its operands, or None with the block's output."""
        whole: list[Tensor] = []
        for tile in self._tiles:
            parts = [self._cut(x, tile) for x in inputs], [x[tile] for x in mixed]
            mixing, results = self._run(*parts)
            whole = whole or [x.new_empty((self._tokens, *x.shape[1:])) for x in results]
            for target, result in zip(whole, results, strict=True):
                target[tile] = result
        return mixing, whole

    def _stage_backward(
        self,
        inputs: Sequence[Tensor],
        mixed: Sequence[Tensor],
        wanted: set[Tensor],
        weights: list[Tensor],
        upstreams: Sequence[Tensor],
        sums: dict[Tensor, Tensor],
    ) -> None:
        sources = [*inputs, *mixed]
        cuts = [self._cut] * len(inputs) + [Tensor.__getitem__] * len(mixed)
        for tile in self._tiles:
            parts = [
                cut(x, tile).detach().requires_grad_(x in wanted)
                for x, cut in zip(sources, cuts, strict=True)
            ]
            with torch.enable_grad():
                _, results = self._run(parts[: len(inputs)], parts[len(inputs) :])
            found = _gradients(results, [*parts, *weights], [x[tile] for x in upstreams])
            for source, cut, gradient in zip(sources, cuts, found, strict=False):
                if gradient is not None:
                    if source not in sums:
                        sums[source] = torch.zeros_like(source)
                    cut(sums[source], tile).add_(gradient)
            _add(weights, found[len(parts) :], sums)
            del results, found

    def _run(
        self, inputs: Sequence[Tensor], mixed: Sequence[Tensor]
    ) -> tuple[_Mixing | None, Sequence[Tensor]]:
        replay = _Replay(self._layout, mixed)
        with suppress(_Stop):
            output = self._call(inputs, replay)
            self.output_form = tree_map_only(Tensor, lambda _: torch.empty(0), output)
            [hidden] = (x for x in tree_flatten(output)[0] if isinstance(x, Tensor))
            return None, [hidden[0]]
        return replay.mixing, replay.operands

    def _cut(self, x: Tensor, tile: slice) -> Tensor:
        """States and angles are [..., tokens, size], and positions are [..., tokens]."""
        if x.is_floating_point():
            return x[..., tile, :] if x.shape[-2:-1] == (self._tokens,) else x
        return x[..., tile] if x.shape[-1:] == (self._tokens,) else x

    def _as_leaves(self, stack: ExitStack) -> Iterator[Tensor]:
        """Stand-ins for `trained`, so that ZeRO's hooks get a whole gradient, and only once."""
        leaves = {x: x.detach().requires_grad_() for x in self.trained}
        for owner in self._block.modules():
            own = {k: leaves[x] for k, x in owner.named_parameters(recurse=False) if x in leaves}
            stack.enter_context(substituted(owner, **own))
        return iter(leaves.values())


class _Tiled(torch.autograd.Function):
    """It takes the stages, the number of the block's input tensors, those, and `trained`."""

    @staticmethod
    def forward(ctx: Any, stages: _Stages, count: int, *tensors: Tensor) -> Tensor:
        ctx.stages, ctx.count = stages, count
        ctx.save_for_backward(*tensors[:count])
        return stages.forward(tensors[:count]).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2 : 2 + ctx.count]
        inputs = [x.detach() for x in ctx.saved_tensors]
        return None, None, *ctx.stages.backward(inputs, needed, upstream)


def _through_mixing(
    result: Tensor, operands: list[Tensor], weights: list[Tensor], sums: dict[Tensor, Tensor]
) -> Sequence[Any]:
    """The gradients of the `operands`. A mixing may have weights too, such as attention sinks."""
    found = _gradients([result], [*operands, *weights], [sums.pop(result)])
    _add(weights, found[len(operands) :], sums)
    return found[: len(operands)]


def _gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], upstreams: Sequence[Tensor]
) -> list[Tensor | None]:
    """None for an input that needs none, or that no output depends on."""
    pairs = [(x, y) for x, y in zip(outputs, upstreams, strict=True) if x.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    traced, gradients = zip(*pairs, strict=True)
    wanted = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(traced, wanted, gradients, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]


def _add(
    weights: list[Tensor], gradients: Sequence[Tensor | None], sums: dict[Tensor, Tensor]
) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is not None and weight in sums:
            sums[weight].add_(gradient)
        elif gradient is not None:
            sums[weight] = gradient.to(at_least_fp32(gradient.dtype), copy=True)
