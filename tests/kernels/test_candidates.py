from unittest import mock

import pytest
import torch

from rlhf.kernels.cpu.backend import CpuBackend
from tests.support.candidates import LIMITS, awkward_logits, by_sorting

find_candidates = CpuBackend(torch.device("cpu"), torch.float32).find_candidates


@pytest.mark.parametrize("width", [13, 9001])
@pytest.mark.parametrize(("top_k", "top_p"), LIMITS)
def test_the_candidates_are_those_of_a_full_sort_in_any_batch(width, top_k, top_p):
    logits = awkward_logits(width)
    found = find_candidates(logits, top_k, top_p)
    falling = logits.sort(descending=True).values
    assert torch.equal(falling.gather(1, found.counts[:, None] - 1)[:, 0], found.floors)
    # fp32 may put the end on either side of a token that lies this close to it.
    fewest, most = (by_sorting(logits, top_k, top_p and top_p + x)[1] for x in (-1e-5, 1e-5))
    assert (fewest <= found.counts).all() and (found.counts <= most).all()
    assert torch.equal(logits.gather(1, found.likeliest[:, None])[:, 0], logits.amax(1))
    for row in range(len(logits)):
        assert find_candidates(logits[row, None], top_k, top_p).counts == found.counts[row]


def test_only_the_rows_that_need_it_are_sorted_further():
    logits = torch.randn((3, 9001), generator=torch.Generator().manual_seed(0))
    logits *= torch.tensor([[8.0], [2.5], [0.1]])
    calls = []

    def topk(x, k):
        calls.append((len(x), k))
        return torch.topk(x, k)

    with mock.patch.object(torch.Tensor, "topk", topk):
        find_candidates(logits, None, 0.9)
    assert calls == [(3, 128), (2, 2048), (1, 9001)]
