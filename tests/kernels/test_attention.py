"""Attention on a CPU, against each row on its own in fp64."""

import numpy as np
import pytest
import torch

from rlhf.kernels import padding
from rlhf.kernels.backend import AttentionSpec, Backend, BlockTables, RowLengths, RowTree, Spans
from rlhf.kernels.cpu import decoding
from rlhf.kernels.cpu.backend import CpuBackend
from rlhf.kernels.exact.cpu import ExactCpuBackend
from rlhf.kernels.sizes import GPU_SIZES

CPU = torch.device("cpu")
BACKENDS = {
    "plain": Backend(CPU),
    "with a GPU's groups": Backend(CPU),
    "cpu": CpuBackend(CPU, torch.float32),
    "exact": ExactCpuBackend(CPU, torch.float32),
}
BACKENDS["with a GPU's groups"].sizes = GPU_SIZES
PARAMS = [
    AttentionSpec(0.4),
    AttentionSpec(0.4, window=5),
    AttentionSpec(0.4, softcap=1.5),
    AttentionSpec(0.4, 40, 1.5, torch.tensor([2.0, -1, 0, 5], requires_grad=True)),
    AttentionSpec(0.4, sinks=torch.tensor([0.0, 3, -200, 200], requires_grad=True)),
]
# Each row's keys and queries
ROWS = {
    "whole rows": ([9, 1, 14], None),
    "mostly queries": ([9, 12, 14], [9, 1, 11]),
    "few queries": ([30, 8, 21, 1], [2, 8, 1, 1]),
    "several groups": ([7, 300, 12, 700, 290, 3, 650], [7, 300, 2, 20, 280, 1, 31]),
}


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn((*shape, 8), generator=generator) for shape in shapes]


def one_row(q, k, v, params, sees_ahead=False):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * params.scale
    if params.softcap:
        scores = (scores / params.softcap).tanh() * params.softcap
    behind = torch.arange(len(k))[-len(q) :, None] - torch.arange(len(k))
    is_seen = ((behind >= 0) | sees_ahead) & (behind < (params.window or len(k)))
    weights = scores.exp() * is_seen
    sinks = 0 if params.sinks is None else params.sinks.double().exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(2, True) + sinks), v).float()


def assert_same_with_gradients(found, expected, inputs, params):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    leaves = inputs if params.sinks is None else [*inputs, params.sinks]
    gradients = [torch.autograd.grad(x.square().sum(), leaves) for x in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-6)


@pytest.mark.parametrize("params", PARAMS)
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_packed_rows_give_each_rows_own_results_and_gradients(backend, name, params):
    keys, queries = ROWS[name]
    rows = RowLengths(torch.tensor(keys), CPU, queries and torch.tensor(queries))
    groups = padding.PaddedRows(rows, None, Backend.sizes)._groups
    assert (len(groups) > 1) == (name == "several groups")
    queries = queries or keys
    inputs = random((sum(queries), 4), (sum(keys), 2), (sum(keys), 2))
    q, k, v = (x.requires_grad_() for x in inputs)
    by_row = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    expected = torch.cat([one_row(*row, params) for row in by_row])
    found = BACKENDS[backend].attention(q, k, v, rows, params)
    assert_same_with_gradients(found, expected, inputs, params)


@pytest.mark.parametrize("params", PARAMS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_rows_of_a_tree_give_each_rows_own_results_and_gradients(backend, params):
    paths = [np.r_[:200], np.r_[:180, 200:230], np.r_[:180, 200:210, 230:235], np.r_[:2, 235:237]]
    paths, queries = [*paths, np.r_[:199, 237]], [200, 30, 5, 2, 1]
    rows = RowTree(paths, queries, CPU)
    assert len(rows.sections(params.window)[0]) > 1
    q, k, v = inputs = [x.requires_grad_() for x in random((238, 4), (238, 2), (238, 2))]
    by_row = list(zip(q.split(queries), paths, strict=True))
    expected = torch.cat([one_row(own, k[path], v[path], params) for own, path in by_row])
    found = BACKENDS[backend].tree_attention(q, k, v, rows, params)
    assert_same_with_gradients(found, expected, inputs, params)
    if backend == "exact":
        for (own, path), out in zip(by_row, found.split(queries), strict=True):
            alone = RowLengths(torch.tensor([len(path)]), CPU, torch.tensor([len(own)]))
            assert BACKENDS[backend].attention(own, k[path], v[path], alone, params).equal(out)


@pytest.mark.parametrize("params", PARAMS)
@pytest.mark.parametrize("name", BACKENDS)
def test_the_tokens_of_a_span_see_each_other_in_a_tree_and_after_a_cached_start(name, params):
    backend, paths, queries = BACKENDS[name], [np.r_[:150], np.r_[:100, 150:170]], [150, 20]
    span_of = np.zeros(170, dtype=int)
    span_of[10:90], span_of[140:150], span_of[150:160] = 1, 2, 3  # the last two are in two rows
    q, k, v = inputs = [x.requires_grad_() for x in random((170, 4), (170, 2), (170, 2))]
    expected = []
    for own, path in zip(q.split(queries), paths, strict=True):
        span = torch.from_numpy(span_of[path])
        is_same_span = (span[-len(own) :, None] == span) & (span > 0)
        expected.append(one_row(own, k[path], v[path], params, is_same_span))
    tree = RowTree(paths, queries, CPU)
    causal = backend.tree_attention(q, k, v, tree, params)
    found = backend.span_attention(causal, q, k, v, Spans(tree, span_of > 0), params)
    assert_same_with_gradients(found, torch.cat(expected), inputs, params)

    rows = RowLengths(torch.tensor([150, 120]), CPU, torch.tensor([118, 20]))
    prefill = q[32:], k[np.concatenate(paths)], v[np.concatenate(paths)]
    causal = backend.attention(*prefill, rows, params)
    later = backend.span_attention(causal, *prefill, Spans(rows, span_of[32:] > 0), params)
    torch.testing.assert_close(later, found[32:], atol=0 if name == "exact" else 1e-5, rtol=0)


def paged(lengths):
    """Queries, the cache, and tables in which the rows' blocks are shuffled."""
    width = -(-max(lengths) // 16)
    blocks = torch.randperm(len(lengths) * width, generator=torch.Generator().manual_seed(0))
    tables = BlockTables(blocks.view(-1, width), torch.tensor(lengths), 16)
    return *random((len(lengths), 4), (len(blocks), 16, 2), (len(blocks), 16, 2)), tables


@pytest.mark.parametrize("params", PARAMS)
@pytest.mark.parametrize("lengths", [[9, 1, 33], [7, 900, 12, 2000, 890, 3]])
@pytest.mark.parametrize("backend", BACKENDS)
def test_paged_rows_give_each_rows_own_results(backend, lengths, params):
    q, k, v, tables = paged(lengths)
    expected = [
        one_row(query[None], *(x[blocks].flatten(0, 1)[:length] for x in (k, v)), params)
        for query, blocks, length in zip(q, tables.blocks, lengths, strict=True)
    ]
    torch.testing.assert_close(
        decode(BACKENDS[backend], q, k, v, tables, params), torch.cat(expected), atol=1e-5, rtol=0
    )


def decode(backend, q, k, v, tables, spec):
    """The last tokens are taken out of the cache, so the step has to store them."""
    cache, last = [k.clone(), v.clone()], [x[tables.last_slots] for x in (k, v)]
    for stored in cache:
        stored[tables.last_slots] = torch.nan
    return backend.decode_attention(q, *last, cache, tables, spec)


@pytest.fixture
def padded_sizes(monkeypatch):
    """The rows, queries and keys of each call of torch's attention."""
    sizes, attend = [], padding.attend

    def counting(q, k, *rest):
        sizes.append((len(q), q.shape[2], k.shape[2]))
        return attend(q, k, *rest)

    monkeypatch.setattr(BACKENDS["cpu"], "_attend_padded", counting)
    return sizes


def test_a_long_row_does_not_make_the_short_ones_long(padded_sizes):
    lengths = [20] * 30 + [2000] + [19] * 30
    rows = RowLengths(torch.tensor(lengths), CPU)
    BACKENDS["cpu"].attention(*random(*[(sum(lengths), 1)] * 3), rows, PARAMS[0])
    assert [rows * keys for rows, _, keys in padded_sizes] == [2000, 60 * 20]
    groups, _ = decoding.group_rows(paged(lengths)[-1], None, most_blocks=10**6)
    assert [16 * len(group.blocks) for group in groups] == [2000, 60 * 32]


def test_onednns_batched_matmul_leaves_torchs_setting_as_it_was():
    before = torch.backends.mkldnn.matmul.fp32_precision
    q, k, v = (x.requires_grad_() for x in random(*[(300, 4)] * 3))
    BACKENDS["cpu"].attention(
        q, k, v, RowLengths(torch.tensor([300]), CPU), PARAMS[0]
    ).sum().backward()
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_with_a_window_the_cost_is_linear_in_a_rows_length(padded_sizes):
    rows = RowLengths(torch.tensor([8000]), CPU)
    BACKENDS["cpu"].attention(*random(*[(8000, 1)] * 3), rows, AttentionSpec(0.4, window=300))
    assert sum(rows * queries * keys for rows, queries, keys in padded_sizes) <= 8000 * (
        2 * 300 + 128
    )
