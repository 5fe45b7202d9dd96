"""Compare a backend's operations, and their gradients, with the definition in fp64.

The tests and `rlhf doctor` run all of it. A run tries only the kernels of its GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.errors import first_line, is_out_of_memory
from rlhf.kernels.backend import AttentionSpec, Backend, BlockTables, RowLengths, RowTree, Spans
from rlhf.kernels.formulas import ACTIVATIONS
from rlhf.kernels.logits import Candidates
from rlhf.kernels.recurrent.convolution import Convolution
from rlhf.kernels.recurrent.linear_attention import LinearAttention
from rlhf.kernels.recurrent.segments import Segments

_CPU, _FP32 = torch.device("cpu"), torch.float32
_VOCABULARY = 8208  # more than one tile of a kernel
_HEADS, _KEY_HEADS, _HEAD_SIZE, _VALUE_SIZE = 4, 2, 16, 24
_DELTA_RULE, _MAMBA = LinearAttention(0.25, normalizes=True), LinearAttention()
_FULL, _SLIDING = AttentionSpec(0.25), AttentionSpec(0.25, window=9)
_CAPPED = AttentionSpec(0.25, window=9, softcap=2.0)


class Trial:
    """Runs the cases on one backend. Every trial in one dtype gets the same inputs."""

    def __init__(self, backend: Backend, dtype: torch.dtype, in_fp64: bool = False) -> None:
        self.backend, self._narrow, self._in_fp64 = backend, dtype, in_fp64
        self.dtype, self.wide = (torch.float64,) * 2 if in_fp64 else (dtype, _FP32)
        self._random = np.random.default_rng(0)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        x = torch.from_numpy(self._random.normal(size=shape)).to(dtype or self._narrow)
        return self.place(x.double() if self._in_fp64 else x)

    def place(self, values: Any) -> Tensor:
        return torch.as_tensor(values).to(self.backend.device)

    def with_gradients(self, function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            out = function(*(x.requires_grad_() for x in inputs))
        upstream = self.random(*out.shape).to(out.dtype)
        return [out, *torch.autograd.grad(out, inputs, upstream)]

    def with_sinks(
        self, attention: Callable[..., Tensor], spec: AttentionSpec, *inputs: Tensor
    ) -> list[Tensor]:
        """The sinks' gradient is only as accurate as the output, so it is given in that dtype."""

        def attend(sinks: Tensor, *inputs: Tensor) -> Tensor:
            return attention(*inputs, spec=replace(spec, sinks=sinks.to(self.wide)))

        return self.with_gradients(attend, self.random(_HEADS), *inputs)

    def linear(self) -> Iterator[Tensor]:
        for rows, dtype, is_transposed in [(70, self.dtype, False), (3, self.wide, True)]:
            weight = self.random(144, 240) if is_transposed else self.random(240, 144)
            inputs = self.random(rows, 144), weight, self.random(240)
            linear = partial(self.backend.linear, dtype=dtype, is_transposed=is_transposed)
            yield from self.with_gradients(linear, *inputs)
        x, weight, bias = self.random(5, 144), self.random(240, 144), self.random(240)
        if self.backend.can_pack(weight.numel()):
            yield self.backend.pack(weight, bias, self.wide)(x)
        else:
            yield self.backend.linear(x, weight, bias, self.wide)

    def rms_norm(self) -> Iterator[Tensor]:
        norm = partial(self.backend.rms_norm, eps=0.1, dtype=self.dtype)
        yield from self.with_gradients(norm, self.random(7, 72, dtype=_FP32), self.random(72))

    def add_and_norm(self) -> Iterator[Tensor]:
        x, branch, weight = self.random(7, 72, dtype=_FP32), self.random(7, 72), self.random(72)
        with self.backend.sampling():
            yield from self.backend.add_and_norm(x, branch, weight, 0.1, self.dtype)
            yield self.backend.rms_norm(branch, weight, 0.1, self.dtype)

    def rotate(self) -> Iterator[Tensor]:
        for size in (_HEAD_SIZE, 4):
            cos, sin = self.random(5, 1, size), self.random(5, 1, size)
            rotate = partial(self.backend.rotate, cos=cos, sin=sin, dtype=self.dtype)
            yield from self.with_gradients(rotate, self.random(5, _HEADS, _HEAD_SIZE))

    def rotate_both(self) -> Iterator[Tensor]:
        q, k = self.random(5, _HEADS + _KEY_HEADS, _HEAD_SIZE).split([_HEADS, _KEY_HEADS], 1)
        cos, sin = self.random(5, 1, 12), self.random(5, 1, 12)
        with self.backend.sampling():
            yield from self.backend.rotate_both(q, k, cos, sin, self.dtype)

    def gated_activation(self) -> Iterator[Tensor]:
        for kind in ACTIVATIONS:
            gated = partial(self.backend.gated_activation, kind=kind)
            yield from self.with_gradients(gated, 2 * self.random(5, 72), self.random(5, 72))
            with self.backend.sampling():
                yield gated(*(2 * self.random(5, 144)).chunk(2, 1))

    def attention(self) -> Iterator[Tensor]:
        lengths, queries = torch.tensor([24, 1, 11]), torch.tensor([24, 1, 4])
        rows = RowLengths(lengths, self.backend.device, queries)
        attention = partial(self.backend.attention, rows=rows)
        yield from self.with_gradients(partial(attention, spec=_FULL), *self.vectors(29, 36))
        yield from self.with_sinks(attention, _SLIDING, *self.vectors(29, 36))
        paths = [np.r_[:20], np.r_[:15, 20:24], np.r_[:15, 20:22, 24:26]]  # in two sections
        tree = RowTree(paths, [20, 4, 2], self.backend.device)
        attention = partial(self.backend.tree_attention, rows=tree)
        yield from self.with_sinks(attention, _FULL, *self.vectors(26, 26))

    def span_attention(self) -> Iterator[Tensor]:
        rows = RowLengths(torch.tensor([24, 11]), self.backend.device, torch.tensor([24, 4]))
        spans = Spans(rows, np.isin(np.arange(28), np.r_[3:20, 24:26]))
        attention = partial(self.backend.span_attention, spans=spans, spec=_SLIDING)
        out = self.random(28, _HEADS, _HEAD_SIZE)
        yield from self.with_gradients(attention, out, *self.vectors(28, 35))

    def decode_attention(self) -> Iterator[Tensor]:
        # The first row is long enough for a GPU to split it.
        blocks = [[5, 2, 6, 7], [3, 0, 0, 0], [4, 1, 0, 0]]
        for spec in (_FULL, replace(_CAPPED, sinks=self.random(_HEADS))):
            tables = BlockTables(self.place(blocks), self.place([403, 1, 129]), 128)
            cache = [self.random(8, 128, _KEY_HEADS, _HEAD_SIZE) for _ in range(2)]
            q, k, v = self.vectors(3, 3)
            yield self.backend.decode_attention(q, k, v, cache, tables, spec)
            yield from cache

    def convolution(self) -> Iterator[Tensor]:
        def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return self.backend.recur(Convolution(weight, bias, "silu"), (x,), self.forks())

        inputs = self.random(81, 24), self.random(24, 1, 4), self.random(24)
        yield from self.with_gradients(convolve, *inputs)

    def delta_rule(self) -> Iterator[Tensor]:
        yield from self.recurrence(_DELTA_RULE)

    def linear_attention(self) -> Iterator[Tensor]:
        yield from self.recurrence(_MAMBA)

    def step(self) -> Iterator[Tensor]:
        for spec in (_DELTA_RULE, _MAMBA):
            state = self.random(5, _HEADS, _HEAD_SIZE, _VALUE_SIZE, dtype=_FP32)
            yield self.backend.step(spec, self.gated_vectors(spec, 2), state, self.place([3, 1]))
            yield state

    def log_probs(self) -> Iterator[Tensor]:
        targets = self.place([_VOCABULARY - 1, 0, 7])
        for count, cap in [(None, None), (40, 20.0)]:
            x, candidates = self.logits(), None
            if count:
                candidates = Candidates.first(self.place([count] * 3), *x.topk(count))
            found = self.backend.log_probs(x, targets, candidates)
            yield from (found.target_logprobs, found.entropy())
            upstream = self.random(3, dtype=_FP32), self.random(3, dtype=_FP32)
            yield found.gradient(*upstream, 0.7, cap, self.dtype)

    def sample(self) -> Iterator[Tensor]:
        for top_k, top_p in [(None, None), (40, 0.9)]:
            uniforms = self.place([0.1, 0.5, 0.9]).to(self.wide)
            yield from self.backend.sample(self.logits(), uniforms, top_k, top_p)

    def vectors(self, queries: int, keys: int) -> list[Tensor]:
        shapes = [(queries, _HEADS), (keys, _KEY_HEADS), (keys, _KEY_HEADS)]
        return [self.random(*shape, _HEAD_SIZE) for shape in shapes]

    def gated_vectors(self, spec: LinearAttention, tokens: int) -> tuple[Tensor, ...]:
        q, k = (self.random(tokens, _KEY_HEADS, _HEAD_SIZE) for _ in range(2))
        v, g = self.random(tokens, _HEADS, _VALUE_SIZE), self.random(tokens, _HEADS, dtype=_FP32)
        beta = [self.random(tokens, _HEADS).abs().clamp(max=1)] * spec.normalizes
        return q, k, v, g.abs() / -8, *beta

    def forks(self) -> Segments:
        """81 tokens: a root of more than one chunk, with children, and a short root."""
        return Segments([70, 1, 2, 5, 3], self.backend.device, [-1, 0, -1, 1, 0])

    def recurrence(self, spec: LinearAttention) -> list[Tensor]:
        def recur(*inputs: Tensor) -> Tensor:
            return self.backend.recur(spec, inputs, self.forks())

        out, *gradients = self.with_gradients(recur, *self.gated_vectors(spec, 81))
        # The decay's gradient is fp32, but only as accurate as the matmuls' operands.
        return [out, *(x.to(out.dtype) for x in gradients)]

    def logits(self) -> Tensor:
        """With many ties."""
        return self.random(3, _VOCABULARY, dtype=_FP32).mul_(12).round_().div_(4)


OPERATIONS = (
    *("linear", "rms_norm", "add_and_norm", "rotate", "rotate_both", "gated_activation"),
    *("attention", "span_attention", "decode_attention", "log_probs", "sample"),
    *("convolution", "delta_rule", "linear_attention", "step"),
)


@contextmanager
def _without_tf32() -> Iterator[None]:
    matmuls = torch.backends.cuda.matmul
    before, matmuls.fp32_precision = matmuls.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmuls.fp32_precision = before


@torch.no_grad()
@_without_tf32()
def error_of(operation: str, backend: Backend, dtype: torch.dtype) -> float:
    """The largest error of any result, as a multiple of what rounding can explain."""
    found = getattr(Trial(backend, dtype), operation)()
    expected = getattr(Trial(Backend(_CPU), dtype, in_fp64=True), operation)()
    # Attention also rounds its weights, and their gradients.
    errors, roundings = [0.0], 4 if operation.endswith(("attention", "delta_rule")) else 2
    for ours, exact in zip(found, expected, strict=True):
        error = (ours.cpu().double() - exact).abs().max() / exact.abs().max()
        errors.append(error.item() / _tolerance(ours.dtype, roundings))
    return float(np.max(errors))  # unlike Python's, it keeps a NaN


def problem_with(operation: str, backend: Backend, dtype: torch.dtype) -> str | None:
    """What is wrong with an operation of this backend, if anything is."""
    try:
        error = error_of(operation, backend, dtype)
    except Exception as failure:  # Triton, its assembler and the C compiler each have their own
        if is_out_of_memory(failure):
            raise
        return f"it can't run ({_gist(failure)})"
    return None if error <= 1 else f"its error is {error:.2g} times what rounding can explain"


@torch.no_grad()
def why_not_exact(backend: Backend, dtype: torch.dtype, length: int) -> str | None:
    """Look for a result that depends on the batch. `length` should span several tiles of keys."""
    trial = Trial(backend, dtype)
    x, weight, bias = trial.random(70, 144), trial.random(80, 144), trial.random(80)
    whole = backend.linear(x, weight, bias, dtype)
    if not all(backend.linear(x[n:], weight, bias, dtype).equal(whole[n:]) for n in (1, 69)):
        return "this device's matmul rounds a row differently in another batch"
    q, k, v = trial.vectors(length, length)
    last = trial.place(range(0, length, 29))
    for spec in (_FULL, replace(_CAPPED, window=length // 2, sinks=trial.random(_HEADS))):
        whole = backend.attention(q, k, v, RowLengths(torch.tensor([length]), backend.device), spec)
        tables = BlockTables(torch.zeros_like(last)[:, None], last + 1, length)
        cache = [k[None], v[None]]
        alone = backend.decode_attention(q[last], k[last], v[last], cache, tables, spec)
        if not alone.equal(whole[last]):
            return "this device's attention rounds differently in decoding and in whole rows"
    return None


@torch.no_grad()
def why_recurrence_differs(backend: Backend, dtype: torch.dtype) -> str | None:
    """Look for a token of linear attention that a decode step rounds otherwise than a scan."""
    trial = Trial(backend, dtype)
    for spec in (_DELTA_RULE, _MAMBA):
        inputs = trial.gated_vectors(spec, 4)
        whole, states = backend.scan(spec, inputs, Segments([3, 1], backend.device, [-1, 0]))
        pool = states.flip(0)
        alone = backend.step(spec, tuple(x[3:] for x in inputs), pool, trial.place([1]))
        if not (alone.equal(whole[3:]) and pool[1].equal(states[1])):
            return "this device's linear attention rounds differently in decoding and in whole rows"
    return None


def _tolerance(result: torch.dtype, roundings: int) -> float:
    """As a share of the largest value. TF32 in place of fp32 would be off by over 1e-4."""
    if not result.is_floating_point:
        return 1e-9  # tokens and counts must be equal
    return max(roundings * torch.finfo(result).eps, 3e-5)


def _gist(error: BaseException) -> str:
    """A compilation error begins with a place in the source, and its cause says what is wrong."""
    return first_line(error) if error.__cause__ is None else _gist(error.__cause__)
