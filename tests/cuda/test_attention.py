"""Attention on the virtual device, for more rows than the card could hold copies of."""

import numpy as np
import torch

from rlhf.kernels.backend import AttentionSpec, BlockTables, RowTree
from rlhf.kernels.choose import choose_backend
from tests.support.cuda import counters, on_virtual_gpus


def _attend_to_a_shared_cache(rows=64, width=64):
    torch.manual_seed(0)
    q, k, v = (torch.randn(x) for x in ((rows, 1, 8), *[(2 * width, 2, 1, 8)] * 2))
    blocks, lengths = torch.randint(len(k), (rows, width)), torch.randint(2 * width, (rows,)) + 1

    def attend(device):
        tables = BlockTables(blocks.to(device), lengths.to(device), 2)
        query, *cache = (x.to(device) for x in (q, k, v))
        last = [x[tables.last_slots] for x in cache]
        backend, before = choose_backend(query.device, q.dtype, fast=False), counters.held
        counters.reset()
        found = backend.decode_attention(query, *last, cache, tables, AttentionSpec(0.3))
        assert not counters.waits
        return found.cpu(), counters.peak - before

    (expected, _), (found, peak) = attend("cpu"), attend("cuda")
    torch.testing.assert_close(found, expected, atol=4 * torch.finfo(q.dtype).eps, rtol=1e-5)
    return peak


def test_plain_decoding_copies_no_more_than_the_cache_holds():
    [peak] = on_virtual_gpus(1, _attend_to_a_shared_cache)
    copy_of_all_rows = 2 * 64 * 64 * 2 * 8 * 4
    assert peak < copy_of_all_rows / 4


def _peaks_of_a_tree(prompt=256):
    """By dtype, the bytes that attention takes for 4 and for 32 short rows with one prompt."""

    def peak(dtype, rows):
        paths = [np.r_[:prompt, prompt + row] for row in range(rows)]
        shape, device = (prompt + rows, 2, 16), torch.device("cuda", 0)
        inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for _ in range(3)]
        backend, before = choose_backend(device, dtype), counters.held
        counters.reset()
        tree = RowTree(paths, [prompt + 1] + [1] * (rows - 1), device)
        backend.tree_attention(*inputs, tree, AttentionSpec(0.3)).sum().backward()
        assert not counters.waits and bool(counters.flash_calls) == (dtype == torch.bfloat16)
        return counters.peak - before - 8 * sum(map(len, paths))  # less the keys' indices

    return [(peak(x, 4), peak(x, 32)) for x in (torch.bfloat16, torch.float32)]


def test_the_memory_of_a_shared_prompt_does_not_grow_with_its_rows():
    [peaks] = on_virtual_gpus(1, _peaks_of_a_tree)
    assert all(many < 1.2 * few for few, many in peaks)
