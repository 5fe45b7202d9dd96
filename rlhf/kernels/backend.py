"""Every operation, in plain torch. This is the definition; a subclass overrides what it speeds up.

Attention's tensors are [..., heads, D]. Queries and keys may be fp32 beside 16-bit values, and the
result has the dtype of the values.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from rlhf.kernels import formulas, logits, padding, tree
from rlhf.kernels.logits import Candidates, Distribution, Drawn
from rlhf.kernels.recurrent import convolution, linear_attention
from rlhf.kernels.recurrent.convolution import Convolution
from rlhf.kernels.recurrent.linear_attention import LinearAttention
from rlhf.kernels.recurrent.segments import Segments
from rlhf.kernels.sizes import CPU_SIZES
from rlhf.precision.dtypes import at_least_fp32, to_device

Recurrence = Convolution | LinearAttention
_SECTION_KEYS = 1.5  # a section's keys, as a multiple of its tree's distinct tokens
_T = TypeVar("_T")


class SharedByLayers:
    """The layers of a pass share what a kernel derives from it."""

    @cached_property
    def _derived(self) -> dict[tuple[Any, ...], Any]:
        return {}

    def derive(self, make: Callable[..., _T], *args: Any) -> _T:
        """`make(self, *args)`, computed only the first time."""
        if (key := (make, *args)) not in self._derived:
            self._derived[key] = make(self, *args)
        return self._derived[key]


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer scores a query against a key."""

    scale: float
    window: int | None = None  # tokens that a query sees, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, whose value is 0


class RowLengths(SharedByLayers):
    """The lengths of B rows that lie end to end."""

    keeps_biases = True  # of padded attention, for all layers. Each has queries × keys numbers

    def __init__(
        self, lengths: Tensor, device: torch.device, query_lengths: Tensor | None = None
    ) -> None:
        """With `query_lengths` [B], only that many last tokens of a row are queries: at least 1."""
        self.lengths, self.device = lengths, device
        self.query_lengths = lengths if query_lengths is None else query_lengths
        self.longest, self.most_queries = int(lengths.max()), int(self.query_lengths.max())

    @cached_property
    def cumulative(self) -> Tensor:
        """[B + 1] where each row starts, and where the last one ends."""
        return to_device(pad(self.lengths.cumsum(0), (1, 0)).int(), self.device)

    @cached_property
    def cumulative_queries(self) -> Tensor:
        """[B + 1] the same bounds among the queries."""
        return to_device(pad(self.query_lengths.cumsum(0), (1, 0)).int(), self.device)


class Section(NamedTuple):
    """Some consecutive rows of a `RowTree`."""

    rows: RowLengths
    queries: slice
    key_index: Tensor  # on the device: the rows' keys, end to end

    def select(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return q[self.queries], select_tokens(k, self.key_index), select_tokens(v, self.key_index)


def select_tokens(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`. If a token is selected many times, its gradients are added up in fp32."""
    is_traced = x.requires_grad and torch.is_grad_enabled()
    return (x.to(at_least_fp32(x.dtype)) if is_traced else x).index_select(0, index).to(x.dtype)


class RowTree(SharedByLayers):
    """B rows that share prefixes, among tokens that are each there once."""

    def __init__(
        self, paths: Sequence[np.ndarray], queries: Sequence[int], device: torch.device
    ) -> None:
        """`paths` index each row's tokens. Its last `queries` are its own, and lie end to end."""
        self.paths, self.queries, self.device = paths, queries, device

    def sections(self, window: int | None) -> list[Section]:
        """A kernel wants each row's keys side by side, so they are copied, a section at a time."""
        paths, queries = list(self.paths), self.queries
        if window:  # keys that no query sees are left out
            for row, path in enumerate(paths):
                unseen = max(len(path) - queries[row] + 1 - window, 0)
                paths[row] = path[unseen - unseen % padding.KEY_ALIGNMENT :]
        starts, keys, most = [0], 0, _SECTION_KEYS * sum(queries)
        for row, path in enumerate(paths):
            keys += len(path)
            if keys > most:
                starts.append(row)
                keys = len(path)
        first_queries, sections = np.cumsum([0, *queries]).tolist(), list[Section]()
        for start, end in pairwise([*starts, len(paths)]):
            lengths = torch.tensor(list(map(len, paths[start:end])))
            rows = RowLengths(lengths, self.device, torch.tensor(queries[start:end]))
            rows.keeps_biases = not sections
            index = to_device(torch.from_numpy(np.concatenate(paths[start:end])), self.device)
            sections.append(Section(rows, slice(first_queries[start], first_queries[end]), index))
        return sections


class Spans:
    """Runs of tokens that also see the later tokens of their run, as an image's do in Gemma 3."""

    def __init__(self, rows: RowLengths | RowTree, is_in_span: np.ndarray) -> None:
        """`is_in_span` has a bool for each query. A span ends, at the latest, with its row."""
        if isinstance(rows, RowTree):
            paths, queries = rows.paths, rows.queries
        else:
            ends = np.cumsum(rows.lengths.tolist())
            paths, queries = np.split(np.arange(ends[-1]), ends[:-1]), rows.query_lengths.tolist()
        self.sections: list[Section] = []  # one for each span
        for path, (first, last) in zip(paths, pairwise(np.cumsum([0, *queries])), strict=True):
            edges = np.diff(is_in_span[first:last], prepend=False, append=False).nonzero()[0]
            for start, end in (first + edges).reshape(-1, 2).tolist():
                keys = torch.from_numpy(path[: len(path) - (last - end)])
                length, count = torch.tensor([[len(keys)], [end - start]])
                own = RowLengths(length, rows.device, count)
                self.sections.append(Section(own, slice(start, end), to_device(keys, rows.device)))
        self.queries = to_device(torch.from_numpy(is_in_span.nonzero()[0]), rows.device)


class BlockTables(SharedByLayers):
    """Where B rows lie in a paged cache."""

    def __init__(self, blocks: Tensor, lengths: Tensor, block_size: int) -> None:
        """`blocks` [B, W] lists each row's blocks, and `lengths` [B] counts its tokens."""
        self.blocks, self.lengths, self.block_size = blocks, lengths, block_size

    @cached_property
    def last_slots(self) -> tuple[Tensor, Tensor]:
        """The block [B] of each row's last token, and the token's offset [B] in it."""
        last = self.lengths - 1
        return self.blocks.gather(1, last[:, None] // self.block_size)[:, 0], last % self.block_size


class Backend:
    """The operations of one model. It runs on any device and in any dtype, fp64 included.

    Attributes:
        formulas: Runs the norm, the rotary embedding and the gate, eagerly or compiled.
        has_own_linear: Whether `linear` should take the place of torch's in a model's layers.
        has_graphs: Whether a decode step can be captured as a CUDA graph.
        has_fp32_results: Whether a 16-bit matmul gives its result in fp32 at no cost.
        joins_layers: Whether a rollout may multiply by the weights of several layers at once.
        fuses_add_and_norm: Whether `add_and_norm` is faster than its two parts, in `sampling`.
    """

    name = "plain torch"
    sizes = CPU_SIZES
    is_exact = False
    has_own_linear = False
    has_graphs = False
    has_fp32_results = False
    joins_layers = True
    fuses_add_and_norm = False
    is_sampling = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.formulas = formulas.Runner()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Inside it, no gradients are wanted, and results need not round as in a training pass."""
        self.is_sampling = not self.is_exact
        try:
            yield
        finally:
            self.is_sampling = False

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        is_transposed: bool = False,
    ) -> Tensor:
        """From [..., K] to [..., N] in `dtype`. `weight` is [N, K], or [K, N] if transposed."""
        if torch.is_grad_enabled():
            return _Linear.apply(x, weight, bias, self, dtype, is_transposed)
        weight = weight.T if is_transposed else weight
        flat = self.linear_forward(x.reshape(-1, x.shape[-1]), weight, bias, dtype)
        return flat.view(*x.shape[:-1], flat.shape[-1])

    def linear_forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """`linear` for `x` [M, K] and `weight` [N, K], with no backward pass. It rounds once."""
        if bias is None:
            return self.matmul(x, weight.T, dtype)
        return self.matmul(x, weight.T, at_least_fp32(dtype)).add_(bias).to(dtype)

    def matmul(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        """`left` [M, K] times `right` [K, N], in their dtype or in fp32, with no backward pass."""
        return torch.mm(left.to(dtype), right.to(dtype))

    def head_gradient_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of the head's backward matmuls, for weights in `dtype`."""
        return at_least_fp32(dtype)

    def can_pack(self, elements: int) -> bool:
        """Whether to keep a copy of this many weights, made by `pack`, during a rollout."""
        return False

    def pack(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Callable[[Tensor], Tensor]:
        """`linear` without gradients, for a weight that multiplies a few rows many times."""
        return partial(self.linear, weight=weight, bias=bias, dtype=dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        """Over the last dimension of `x`, with a result in `dtype`."""
        rows = x.reshape(-1, x.shape[-1])
        return self.formulas(formulas.rms_norm, rows, weight, eps=eps, dtype=dtype).view(x.shape)

    def add_and_norm(
        self, x: Tensor, branch: Tensor, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The sum of two tensors of one shape, and its `rms_norm`."""
        total = x + branch
        return total, self.rms_norm(total, weight, eps, dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        """The rotary embedding of `x` [tokens, heads, D], by angles [tokens, 1, at most D]."""
        return self.formulas.rotate(x, cos, sin, dtype)

    def rotate_both(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        """`rotate` for the queries and for the keys."""
        if not self.is_sampling:
            return self.rotate(q, cos, sin, dtype), self.rotate(k, cos, sin, dtype)
        both = self.rotate(torch.cat([q, k], 1), cos, sin, dtype)  # in half as many operators
        return both.split_with_sizes([q.shape[1], k.shape[1]], 1)

    def gated_activation(self, gate: Tensor, up: Tensor, kind: str) -> Tensor:
        """`activation(gate) * up`, where `kind` is a key of `formulas.ACTIVATIONS`."""
        rows = gate.reshape(-1, gate.shape[-1]), up.reshape(-1, up.shape[-1])
        return self.formulas(formulas.gated_activation, *rows, kind=kind).view(gate.shape)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, spec: AttentionSpec
    ) -> Tensor:
        """Each query attends to its own row, up to itself.

        `k` and `v` are [T, heads, D]. `q` and the result have only the tokens that are queries.
        """
        padded = rows.derive(padding.PaddedRows, spec.window, self.sizes)
        return padded.attend(self._attend_padded, *self._attention_operands(q, k, v), spec).to(
            v.dtype
        )

    def tree_attention(
        self, q: Tensor, k: Tensor, v: Tensor, rows: RowTree, spec: AttentionSpec
    ) -> Tensor:
        """`attention` for rows that share prefixes. All tensors have each distinct token once.

        Only the first section is kept for the backward pass, which computes the others again.
        """
        first, *others = rows.derive(RowTree.sections, spec.window)
        out = self.attention(*first.select(q, k, v), first.rows, spec)
        if not others:
            return out
        return torch.cat([out, tree.attend_and_recompute(others, self.attention, q, k, v, spec)])

    def span_attention(
        self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, spans: Spans, spec: AttentionSpec
    ) -> Tensor:
        """Causal attention's `out`, in which the queries of each span now see up to its end.

        A window still hides the keys that are too far behind a query.
        """
        if not spans.sections:
            return out
        within = tree.attend_and_recompute(spans.sections, self._attend_in_span, q, k, v, spec)
        return out.index_copy(0, spans.queries, within)

    def decode_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: list[Tensor],
        tables: BlockTables,
        spec: AttentionSpec,
    ) -> Tensor:
        """Store each row's last key and value, and attend from its last token to all its tokens.

        Args:
            q: [B, heads, D], as `k` and `v` are.
            cache: The keys and the values, [blocks, block_size, key heads, D].
            tables: Their lengths count the last token.
        """
        for stored, new in zip(cache, (k, v), strict=True):
            stored.index_put_(tables.last_slots, new)
        return self._attend_to_cache(q, cache[0], cache[1], tables, spec)

    def recur(self, spec: Recurrence, inputs: tuple[Tensor, ...], segments: Segments) -> Tensor:
        """The results of `scan` for whole rows. The backward pass computes them again."""
        weights = (spec.weight, spec.bias) if isinstance(spec, Convolution) else ()

        def run(scan: Callable[..., Any], *tensors: Any) -> Tensor:
            if isinstance(spec, Convolution):
                x, weight, bias = tensors
                return scan(Convolution(weight, bias, spec.activation), (x,), segments)[0]
            return scan(spec, tensors, segments)[0]

        forward, for_gradients = partial(run, self.scan), partial(run, self._differentiable_scan)
        return formulas.with_gradients_of(for_gradients, forward, *inputs, *weights)

    def scan(
        self,
        spec: Recurrence,
        inputs: tuple[Tensor, ...],
        segments: Segments,
        initial: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """A recurrent layer's results for all tokens, and each segment's final state.

        `initial` has a line for each of `segments.roots`. Zeros, or None, start a row.
        """
        return self._differentiable_scan(spec, inputs, segments, initial)

    def step(
        self, spec: Recurrence, inputs: tuple[Tensor, ...], state: Tensor, slots: Tensor
    ) -> Tensor:
        """`scan` for one more token of B rows. It updates their lines `slots` [B] of `state`.

        Line 0 is for padding: several rows may name it, and it may hold anything afterwards.
        """
        if isinstance(spec, LinearAttention):
            return linear_attention.step(spec, inputs, partial(self._advance_slots, state, slots))
        return convolution.step(spec, inputs[0], state, slots, self.elementwise)

    def log_probs(
        self, x: Tensor, targets: Tensor, candidates: Candidates | None = None
    ) -> Distribution:
        """Normalize the logits `x` [n, V], over the `candidates` if given. It overwrites `x`."""
        return logits.LogSoftmax(x, targets, candidates, self.sizes.logit_part)

    def sample(self, x: Tensor, uniforms: Tensor, top_k: int | None, top_p: float | None) -> Drawn:
        """Draw a token from each row of the logits `x` [B, V], which it may overwrite.

        It inverts the cumulative distribution at `uniforms` [B]. A GPU's host doesn't wait.
        """
        truncates = top_k is not None or top_p is not None
        candidates = self.find_candidates(x, top_k, top_p) if truncates else None
        return logits.sample(x, uniforms, candidates, partial(self.elementwise, torch.exp))

    def function_mode(self) -> TorchFunctionMode | None:
        """A mode that replaces some of the torch functions that a model's own code calls."""
        return None

    def compile_if_worthwhile(self, work: float) -> bool:
        """Compile the formulas from now on, if `work` has reached `sizes.compile_after`.

        Returns whether this call has switched that on.
        """
        if self.is_exact or self.formulas.compiles_from or work < self.sizes.compile_after:
            return False
        self.formulas.compiles_from = self.sizes.fewest_compiled_rows
        return True

    # The steps of the operations above that a subclass may want to take differently.

    def find_candidates(self, x: Tensor, top_k: int | None, top_p: float | None) -> Candidates:
        return logits.find_candidates(x, top_k, top_p)

    def elementwise(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x)

    def _attention_operands(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dtype = at_least_fp32(q.dtype)
        return q.to(dtype), k.to(dtype), v.to(dtype)

    def _attend_in_span(
        self, q: Tensor, k: Tensor, v: Tensor, rows: RowLengths, spec: AttentionSpec
    ) -> Tensor:
        """`attention` for one row, whose queries also see the keys that follow them."""
        positions = torch.arange(len(k) - len(q), len(k), device=q.device)[None]
        bias = padding.bias_for(positions, len(k), spec.window, is_causal=False)
        operands = [x.transpose(0, 1)[None] for x in self._attention_operands(q, k, v)]
        out = self._attend_padded(operands[0], operands[1], operands[2], bias, spec)
        return out[0].transpose(0, 1).to(v.dtype)

    def _attend_to_cache(
        self, q: Tensor, keys: Tensor, values: Tensor, tables: BlockTables, spec: AttentionSpec
    ) -> Tensor:
        most_blocks = min(self.sizes.gathered_elements // keys[0].numel(), len(keys))
        groups, order = tables.derive(self._group_rows, spec.window, most_blocks)
        # The query heads that share a key head become one short sequence, so keys are read once.
        folded = q.unflatten(1, (keys.shape[2], -1))
        outputs = [
            self._attend_to_group(folded[x.rows], keys, values, tables, x, spec) for x in groups
        ]
        out = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return (out if order is None else out[order]).flatten(1, 2).to(values.dtype)

    def _attend_to_group(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        tables: BlockTables,
        group: padding.CachedRows,
        spec: AttentionSpec,
    ) -> Tensor:
        """Copies these rows' blocks out of the cache."""
        operands = self._attention_operands(q, *group.gather(keys, values))
        return self._attend_padded(*operands, group.bias, spec)

    def _differentiable_scan(
        self,
        spec: Recurrence,
        inputs: tuple[Tensor, ...],
        segments: Segments,
        initial: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if isinstance(spec, LinearAttention):
            return self._scan_in_chunks(spec, inputs, segments, initial)
        steps = self._convolve_row, self.elementwise
        return convolution.scan(spec, inputs[0], segments, initial, *steps)

    def _convolve_row(self, spec: Convolution, x: Tensor) -> Tensor:
        return convolution.convolve_row_in_place(spec, x)

    def _scan_in_chunks(
        self,
        spec: LinearAttention,
        inputs: tuple[Tensor, ...],
        segments: Segments,
        state: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        size = self.sizes.recurrent_chunk
        chunk = partial(linear_attention.chunk, matmul=self._bmm)
        return linear_attention.scan(spec, inputs, segments, state, size, chunk)

    def _bmm(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left, right)

    def _advance_slots(self, state: Tensor, slots: Tensor, *operands: Tensor) -> Tensor:
        own = state.index_select(0, slots)
        out = self._advance(own, *operands)
        state.index_copy_(0, slots, own)
        return out

    _advance: Callable[..., Tensor] = staticmethod(linear_attention.advance)
    _attend_padded = staticmethod(padding.attend)
    _group_rows = staticmethod(padding.split_tables)


class _Linear(torch.autograd.Function):
    """It saves the parameter itself. A saved view would keep ZeRO-3 from freeing the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.backend, dtype, ctx.is_transposed = rest
        # Models may change the result in place, which autograd forbids for a view.
        return ctx.backend.linear(x, weight, bias, dtype, ctx.is_transposed).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        matmul = partial(ctx.backend.matmul, dtype=weight.dtype)
        grad = upstream.reshape(-1, upstream.shape[-1]).to(weight.dtype)
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = matmul(grad, weight.T if ctx.is_transposed else weight)
            grad_x = grad_x.view(*upstream.shape[:-1], grad_x.shape[-1])
        if ctx.needs_input_grad[1]:
            x = x.reshape(-1, x.shape[-1])
            grad_weight = matmul(x.T, grad) if ctx.is_transposed else matmul(grad.T, x)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0)
        return grad_x, grad_weight, grad_bias, None, None, None
