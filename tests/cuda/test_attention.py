"""Decoding attention on the virtual device, for more rows than the cache could hold copies of."""

import torch

from rlhf.kernels.backend import AttentionSpec, BlockTables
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
