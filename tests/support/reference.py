"""The tiny Llama and the three losses in plain fp64 torch, a row at a time.

It imports neither the product nor transformers. Weights are a dict by name; rows are lists of ids.
"""

import torch

HEADS, KV_HEADS, EPS, THETA = 4, 2, 1e-6, 10000.0


def prepare(weights, rounded_to=torch.float32):
    return {name: x.to(rounded_to).double().requires_grad_() for name, x in weights.items()}


def gradients(loss, weights):
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def hidden(w, ids):
    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T

    def rotated(x):
        half = x.shape[-1] // 2
        angles = torch.arange(len(x)).double()[:, None, None] / THETA ** (
            torch.arange(half).double() / half
        )
        a, b = x[..., :half], x[..., half:]
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1
        )

    x = w["model.embed_tokens.weight"][ids]
    future = torch.ones(len(ids), len(ids)).triu(1).bool()
    for layer in ("model.layers.0", "model.layers.1"):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(y, f"{layer}.self_attn.{name}_proj").view(len(ids), heads, -1)
            for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS))
        )
        k, v = (z.repeat_interleave(HEADS // KV_HEADS, 1) for z in (rotated(k), v))
        scores = torch.einsum("ihd,jhd->hij", rotated(q), k) / q.shape[-1] ** 0.5
        mixed = torch.einsum("hij,jhd->ihd", scores.masked_fill(future, -torch.inf).softmax(-1), v)
        x = x + linear(mixed.flatten(1), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(y, f"{layer}.mlp.gate_proj"), linear(y, f"{layer}.mlp.up_proj")
        x = x + linear(gate * gate.sigmoid() * up, f"{layer}.mlp.down_proj")
    return norm(x, "model.norm")


def token_scores(w, prompt, response, temperature=1.0):
    """The response tokens' log-probs and entropies."""
    states = hidden(w, prompt + response)[len(prompt) - 1 : -1]
    logprobs = (states @ w["model.embed_tokens.weight"].T / temperature).log_softmax(-1)
    return logprobs[range(len(response)), response], -(logprobs.exp() * logprobs).sum(-1)


def token_values(w, prompt, response):
    return hidden(w, prompt + response)[len(prompt) - 1 : -1] @ w["score.weight"][0]


def sft(w, rows):
    loss = -torch.cat([token_scores(w, *row)[0] for row in rows]).mean()
    return loss, {"loss": loss}


def reward(w, pairs):
    scores = torch.stack(
        [hidden(w, ids)[-1] @ w["score.weight"][0] for pair in pairs for ids in pair]
    )
    margins = scores[0::2] - scores[1::2]
    loss = (1 + (-margins).exp()).log().mean()
    return loss, {"loss": loss, "margin": margins.mean(), **_spread("score", scores)}


@torch.no_grad()
def experience(
    policy, reference, critic, rows, scores, kl_coef, gamma=1.0, lam=0.95, temperature=1.0
):
    """For each row, its old log-probs, values, whitened advantages and returns; and statistics."""
    parts, kls = [], []
    for row, score in zip(rows, scores, strict=True):
        old, values = token_scores(policy, *row, temperature)[0], token_values(critic, *row)
        kl = old - token_scores(reference, *row, temperature)[0]
        rewards = -kl_coef * kl
        rewards[-1] += score
        deltas = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
        decay = (gamma * lam) ** torch.arange(len(deltas)).double()
        advantages = torch.stack(
            [deltas[t:] @ decay[: len(deltas) - t] for t in range(len(deltas))]
        )
        parts.append([old, values, advantages, advantages + values])
        kls.append(kl.sum())
    _, values, advantages, returns = (torch.cat(column) for column in zip(*parts, strict=True))
    for part in parts:
        part[2] = (part[2] - advantages.mean()) / advantages.std(correction=0)
    explained = 1 - (returns - values).var() / returns.var()
    logged = {"kl": torch.stack(kls).mean(), "critic/explained_variance": explained}
    return parts, logged | _spread("values", values) | _spread("returns", returns)


def ppo(policy, critic, rows, parts, clip=0.2, entropy_coef=0.0, value_coef=1.0, temperature=1.0):
    old, old_values, advantages, returns = (
        torch.cat(column) for column in zip(*parts, strict=True)
    )
    scored = [token_scores(policy, *row, temperature) for row in rows]
    logprobs, entropy = (torch.cat(column) for column in zip(*scored, strict=True))
    values = torch.cat([token_values(critic, *row) for row in rows])
    ratio = (logprobs - old).exp()
    surrogate = -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()
    held = old_values + (values - old_values).clamp(-clip, clip)
    squared = torch.max((values - returns) ** 2, (held - returns) ** 2).mean() / 2
    logged = {"ppo/policy_loss": surrogate, "critic/value_loss": squared, "entropy": entropy.mean()}
    return surrogate - entropy_coef * entropy.mean(), value_coef * squared, logged


def _spread(name, x):
    parts = {"mean": x.mean(), "std": x.std(correction=0), "min": x.min(), "max": x.max()}
    return {f"{name}/{part}": value for part, value in parts.items()}
