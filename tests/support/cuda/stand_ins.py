"""Plain torch in place of the Triton kernels of `rlhf.kernels.cuda`, with the same arguments.

Each computes in fp64, so that a row's result is the same in any batch, as on a GPU. The product's
checks at start-up test these as they would the real ones.
"""

import importlib
from itertools import pairwise, starmap

import torch


def _formulas():
    """Not at the top: what of rlhf is imported that early gets no probes of its branches."""
    return importlib.import_module("rlhf.kernels.formulas")


def _decode(q, k, v, keys, values, blocks, lengths, out, parts, *numbers, BLOCK, **_):
    sinks, window, scale, softcap = numbers[-4:]
    last = lengths - 1
    slots = blocks.gather(1, last[:, None] // BLOCK)[:, 0], last % BLOCK
    keys[slots], values[slots] = k, v
    distance = last[:, None] - torch.arange(blocks.shape[1] * BLOCK)
    is_seen = (distance >= 0) & (distance < window)
    keys, values = (
        x[blocks].flatten(1, 2).double().where(is_seen[..., None, None], 0) for x in (keys, values)
    )
    scores = (
        torch.einsum("bkgd,btkd->bkgt", q.double().unflatten(1, (k.shape[1], -1)), keys) * scale
    )
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    scores = scores.where(is_seen[:, None, None], -torch.inf)
    weights = (scores - _log_total(scores, sinks)).exp()
    out.copy_(torch.einsum("bkgt,btkd->bkgd", weights, values).flatten(1, 2))


def _log_total(scores, sinks):
    """`scores` are [..., heads or key heads, queries, keys]."""
    total = scores.logsumexp(-1, keepdim=True)
    return total if sinks is None else total.logaddexp(sinks.view(scores.shape[-3], -1, 1))


def _merge(*_, **__):
    """`_decode` has written the whole result."""


def _scores(q, k, window, scale, softcap, is_causal=True):
    """[heads, queries, keys] for one row, whose last tokens are the queries."""
    scores = torch.einsum("qhd,khd->hqk", q.double(), _by_query_head(k, q)) * scale
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    return scores.where(((distance >= 0) | (not is_causal)) & (distance < window), -torch.inf)


def _by_query_head(x, q):
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _attention(q, k, v, out, logsumexp, bounds, lengths, first_slots, _, block, *rest, **options):
    for row, own in enumerate(starmap(slice, pairwise(bounds.tolist()))):
        token = torch.arange(int(lengths[row]))
        slots = first_slots[row, token // block] + token % block
        scores = _scores(q[own], k[slots], *rest[-3:], options["CAUSAL"])
        total = _log_total(scores, rest[-4])
        out[own] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), _by_query_head(v[slots], q))
        logsumexp[:, own] = total[:, :, 0]


@torch.enable_grad()
def _attention_gradients(q, k, v, upstream, logsumexp, mean_slopes, *rest, FOR_KEYS, **_):
    """The launch for the keys writes the queries' gradient too."""
    rows = (starmap(slice, pairwise(bounds.tolist())) for bounds in rest[3:5])
    for queries, keys in zip(*rows, strict=True) if FOR_KEYS else ():
        inputs = [x.detach().requires_grad_() for x in (q[queries], k[keys], v[keys])]
        weights = (_scores(*inputs[:2], *rest[-3:]) - logsumexp[:, queries, None]).exp()
        slopes = torch.einsum(
            "qhd,khd->hqk", upstream[queries].double(), _by_query_head(inputs[2], q)
        )
        loss = (weights * (slopes - mean_slopes[queries].T[:, :, None])).sum()
        rest[0][queries], rest[1][keys], rest[2][keys] = torch.autograd.grad(loss, inputs)


def _add_and_norm(x, branch, weight, total, out, eps, **_):
    if branch is not None:
        total.copy_(x.double() + branch)
    out.copy_(_formulas().rms_norm(total.double(), weight, eps=eps, dtype=out.dtype))


def _rotate_both(q, k, cos, sin, out_q, out_k, *_, **__):
    for x, out in [(q, out_q), (k, out_k)]:
        out.copy_(_formulas().rotate(x.double(), cos, sin, dtype=out.dtype))


def _gated_silu(gate, up, out, *_, **__):
    out.copy_(_formulas().gated_activation(gate.double(), up, kind="silu").view(out.shape))


def _recur(q, k, v, g, beta, out, states, slots, bounds, first_written, scale, *, EPS, **_):
    q, k = (x.double().repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    if EPS is not None:
        q, k = (x / (x.square().sum(2, keepdim=True) + EPS).sqrt() for x in (q, k))
    for slot, own in zip(slots.tolist(), bounds.view(-1, 2).tolist(), strict=True):
        kept = states[slot] if slot >= first_written else states[slot].clone()
        for t in range(*own):
            state, update = kept * g[t, :, None, None].double().exp(), v[t].double()
            if beta is not None:
                update = beta[t, :, None] * (update - (state * k[t]).sum(1))
            kept.copy_(state + k[t] * update[:, None])
            out[t] = scale * (kept * q[t]).sum(1)


def _kept(logits, floors):
    x = logits.double()
    return x if floors is None else x.masked_fill(logits < floors[:, None], -torch.inf)


def _summarize(logits, ids, floors, summary, *_, **__):
    x = _kept(logits, floors)
    top, log_total = x.amax(1), x.logsumexp(1)
    own, entropy = logits.gather(1, ids[:, None])[:, 0], torch.special.entr(x.softmax(1)).sum(1)
    summary.copy_(torch.stack([own - log_total, entropy, top, log_total - top], 1))


def _logit_gradient(
    logits, ids, floors, summary, grad_logprob, grad_entropy, out, _, scale, cap, **__
):
    probs = _kept(logits, floors).softmax(1)
    grad = grad_entropy[:, None] * (torch.special.entr(probs) - probs * summary[:, 1:2])
    grad -= grad_logprob[:, None] * probs
    grad.scatter_add_(1, ids[:, None], grad_logprob[:, None].double())
    out.copy_(grad * (scale if cap is None else scale * (1 - (logits / cap).square())))


def _truncate(logits, top_k, top_p):
    falling = logits.sort(descending=True).values[:, :top_k]
    probs = falling.double().softmax(1)
    counts = (~(probs.cumsum(1) - probs >= (top_p or 2))).sum(1)
    return falling.gather(1, counts[:, None] - 1)[:, 0], counts


def _candidates(logits, floors, counts, likeliest, _, top_k, top_p, **__):
    floors[:], counts[:] = _truncate(logits, top_k, top_p)
    likeliest[:] = logits.argmax(1)


def _sample(logits, uniforms, tokens, logprobs, counts, width, top_k, top_p, **_):
    floors, counts[:] = _truncate(logits, top_k, top_p) if top_k or top_p else (None, width)
    everything = _kept(logits, floors).log_softmax(1)
    tokens[:] = (everything.exp().cumsum(1) <= uniforms[:, None]).sum(1).clamp(max=width - 1)
    logprobs[:] = everything.gather(1, tokens[:, None])[:, 0]


STAND_INS = {
    kernel.__name__: kernel
    for kernel in (
        _decode,
        _merge,
        _attention,
        _attention_gradients,
        _add_and_norm,
        _rotate_both,
        _gated_silu,
        _recur,
        _summarize,
        _logit_gradient,
        _candidates,
        _sample,
    )
}
