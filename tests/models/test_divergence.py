"""The chunked divergence, against autograd on whole fp64 logits."""

from functools import partial

import pytest
import torch
from torch import nn

from rlhf.kernels.backend import Backend
from rlhf.kernels.sizes import CPU_SIZES
from rlhf.models.divergence import frozen_predictions, token_divergences
from rlhf.models.head import LanguageHead, LogitTransform
from rlhf.objectives.divergences import forward_kl, jensen_shannon, reverse_kl
from tests.support import policies, reference, tiny
from tests.support.allocations import peak_bytes

PLAIN = Backend(torch.device("cpu"))

DIVERGENCES = {1: reverse_kl, 0: forward_kl, 0.3: partial(jensen_shannon, beta=0.3)}


@pytest.mark.parametrize("beta", DIVERGENCES)
@pytest.mark.parametrize(
    ("student", "teacher"), [("gemma2", "cohere"), ("cohere", "gptj"), ("gptj", "gemma2")]
)
def test_with_a_soft_cap_a_scale_or_a_bias_on_either_side(monkeypatch, student, teacher, beta):
    """The heads have different widths and different padding, and 13 tokens make four chunks."""
    monkeypatch.setattr(CPU_SIZES, "logit_chunk", 2 * 4 * 72)
    sizes = (72, 64) if beta else (64, 72)
    student = tiny.make_model(student, vocab_size=sizes[0])
    teacher = tiny.make_model(teacher, seed=1, vocab_size=sizes[1], hidden_size=48)
    for model in (student, teacher):
        model.set_attn_implementation("eager")  # the only one with Gemma's cap on attention
    rows, upstream = policies.ROWS, torch.linspace(-1, 2, policies.ROWS.count)

    ours = policies.wrap(student, temperature=0.7)
    with torch.no_grad():
        predictions = policies.wrap(teacher, temperature=0.7).predictions(rows)
    found = ours.divergences(rows, predictions, DIVERGENCES[beta])[rows.mask]
    (found @ upstream).backward()

    logits = [policies.stock_logprobs(x.double(), rows, 0.7)[:, :64] for x in (student, teacher)]
    exact = reference.divergence(logits[0], logits[1].detach(), beta)
    (exact @ upstream.double()).backward()
    torch.testing.assert_close(found.double(), exact, atol=2e-5, rtol=1e-5)
    for name, parameter in student.named_parameters():
        gradient = ours.module.get_parameter(name).grad.double()
        torch.testing.assert_close(gradient, parameter.grad, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_trained_token_rows_and_logits_beyond_fp16(dtype):
    torch.manual_seed(0)
    own, other = (nn.Linear(width, 50).requires_grad_(False).to(dtype) for width in (8, 12))
    own.token_rows = nn.Parameter(torch.randn(2, 8).to(dtype))
    own.token_ids = torch.tensor([3, 49])
    hidden, taught = torch.randn(6, 8).to(dtype).requires_grad_(), torch.randn(6, 12).to(dtype)
    other.weight[0], taught[0] = 300, 300  # a logit of a million
    teacher = frozen_predictions(LanguageHead(other, PLAIN), taught, LogitTransform())
    found = token_divergences(
        LanguageHead(own, PLAIN), hidden, LogitTransform(), teacher, forward_kl
    )
    found.sum().backward()

    wide = [x.detach().double().requires_grad_() for x in (hidden, own.token_rows)]
    weight = own.weight.double().index_copy(0, own.token_ids, wide[1])
    exact = reference.divergence(wide[0] @ weight.T + own.bias, other.double()(taught.double()), 0)
    exact.sum().backward()
    torch.testing.assert_close(found.double(), exact, atol=1e-4, rtol=0)
    for ours, theirs in zip((hidden, own.token_rows), wide, strict=True):
        assert (ours.grad - theirs.grad).norm() < 8 * torch.finfo(dtype).eps * theirs.grad.norm()


def test_the_peak_is_a_few_chunks_however_many_tokens_there_are(monkeypatch):
    vocabulary, chunk = 4096, 64
    monkeypatch.setattr(CPU_SIZES, "logit_chunk", 2 * chunk * vocabulary)
    head, hidden = LanguageHead(nn.Linear(2, vocabulary), PLAIN), torch.randn(10 * chunk, 2)
    teacher = frozen_predictions(head, hidden.flip(0), LogitTransform())

    def work():
        capped = LogitTransform(cap=5.0)
        token_divergences(head, hidden, capped, teacher, DIVERGENCES[0.3]).sum().backward()

    assert 2 < peak_bytes(work) / (4 * chunk * vocabulary) < 3.1
