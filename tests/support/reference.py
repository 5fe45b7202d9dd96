"""The tiny Llama and the losses in plain fp64 torch, a row at a time.

It imports neither the product nor transformers. Weights are a dict by name; ids are lists.
A row is a prompt and a response, or all its ids and a mask of those that the policy wrote.
An agent's episode is a row too: the prompts of all its calls, and their responses.
"""

import math

import torch

HEADS, KV_HEADS, EPS, THETA = 4, 2, 1e-6, 10000.0


def prepare(weights, rounded_to=torch.float32):
    return {name: x.to(rounded_to).double().requires_grad_() for name, x in weights.items()}


def gradients(loss, weights):
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


# With these, AdamW is nearly linear in the gradient, so weights can be compared closely.
GENTLE = ["optimizer.lr=0.1", "optimizer.eps=1", "optimizer.max_grad_norm=null"]


def gentle_optimizer(*models):
    """Returns a function that takes a step on a loss."""
    optimizer = torch.optim.Adam([x for w in models for x in w.values()], lr=0.1, eps=1)

    def step(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def assert_close(found, exact):
    torch.testing.assert_close({k: x.double() for k, x in found.items()}, exact, atol=2e-5, rtol=0)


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


def _states_and_targets(w, first, second):
    if isinstance(first[0], list):
        calls = [_states_and_targets(w, *call) for call in zip(first, second, strict=True)]
        return torch.cat([states for states, _ in calls]), [x for _, ids in calls for x in ids]
    ids, mask = first, second
    if not isinstance(second[0], bool):
        ids, mask = first + second, [False] * len(first) + [True] * len(second)
    written = [t for t, flag in enumerate(mask) if flag]
    return hidden(w, ids)[[t - 1 for t in written]], [ids[t] for t in written]


def token_scores(w, first, second, temperature=1.0):
    """The log-probs and entropies of a row's response tokens."""
    states, targets = _states_and_targets(w, first, second)
    logprobs = (states @ w["model.embed_tokens.weight"].T / temperature).log_softmax(-1)
    return logprobs[range(len(targets)), targets], -(logprobs.exp() * logprobs).sum(-1)


def token_values(w, first, second):
    return _states_and_targets(w, first, second)[0] @ w["score.weight"][0]


def _add_score(rewards, score):
    """A score is one number, for the last token, or a number for each token."""
    score = torch.as_tensor(score, dtype=torch.float64).reshape(-1)
    rewards[-len(score) :] += score


def group_advantage(reward, group, kind):
    if len(group) == 1:
        return 0.0
    if kind == "rloo":
        return reward - (group.sum() - reward) / (len(group) - 1)
    return (reward - group.mean()) / (group.std() if kind == "grpo" and group.std() > 0 else 1)


def sft(w, rows):
    loss = -torch.cat([token_scores(w, *row)[0] for row in rows]).mean()
    return loss, {"loss": loss}


def reward(w, pairs, tokenwise=False, rho=0.0, margins=None, signs=None):
    """With `signs`, a cost model: each pair has its less safe side first."""
    losses, ends = [], []
    for index, pair in enumerate(pairs):
        high, low = (hidden(w, ids) @ w["score.weight"][0] for ids in pair)
        longest = max(map(len, pair))
        first = next(t for t in range(longest) if pair[0][: t + 1] != pair[1][: t + 1])
        terms = []
        for t in range(first if tokenwise else longest - 1, longest):
            a, b = high[min(t, len(high) - 1)], low[min(t, len(low) - 1)]
            terms.append(
                _surprise(a - b - (margins[index] if margins else 0)) + rho * (a * a + b * b) / 2
            )
        losses.append(sum(terms) / len(terms))
        if signs:
            losses[-1] += _surprise(signs[index][0] * high[-1]) + _surprise(
                signs[index][1] * low[-1]
            )
        ends += [high[-1], low[-1]]
    loss, scores = torch.stack(losses).mean(), torch.stack(ends)
    return loss, {
        "loss": loss,
        "margin": (scores[0::2] - scores[1::2]).mean(),
        **_spread("score", scores),
    }


def regression(w, rows, targets, rho=0.0):
    outputs = torch.stack([w["score.weight"] @ hidden(w, ids)[-1] for ids in rows])
    errors = outputs - torch.tensor(targets).double().view(outputs.shape)
    loss = (errors**2 + rho * outputs**2).mean()
    return loss, {"loss": loss, "absolute_error": errors.abs().mean()}


def dpo(w, start, pairs, beta=0.1, ipo=False):
    """Each side of a pair is a prompt and a response."""
    gaps = []
    for pair in pairs:
        ratios = [token_scores(w, *x)[0] - token_scores(start, *x)[0].detach() for x in pair]
        gaps.append(
            ratios[0].mean() - ratios[1].mean() if ipo else ratios[0].sum() - ratios[1].sum()
        )
    gaps = torch.stack(gaps)
    loss = ((gaps - 0.5 / beta) ** 2 if ipo else _surprise(beta * gaps)).mean()
    return loss, {"loss": loss, "margin": beta * gaps.mean()}


def simpo(w, pairs, beta=2.0, gamma=0.5):
    means = _mean_logprobs(w, pairs)
    gaps = beta * (means[:, 0] - means[:, 1])
    loss = _surprise(gaps - gamma).mean()
    return loss, {"loss": loss, "margin": gaps.mean()}


def orpo(w, pairs, weight=0.1):
    p = _mean_logprobs(w, pairs).exp()
    odds, (nll, _) = p / (1 - p), sft(w, [chosen for chosen, _ in pairs])
    loss = nll + weight * _surprise((odds[:, 0] / odds[:, 1]).log()).mean()
    return loss, {"loss": loss, "dpo/nll": nll}


def _mean_logprobs(w, pairs):
    return torch.stack([token_scores(w, *x)[0].mean() for pair in pairs for x in pair]).view(-1, 2)


def kto(w, start, rows, beta=0.1, weights=(1.0, 1.0)):
    """A row is a prompt, its response, another row's response, and whether its own is good."""

    def log_ratio(*row):
        return (token_scores(w, *row)[0] - token_scores(start, *row)[0].detach()).sum()

    z = torch.stack([log_ratio(prompt, other) for prompt, _, other, _ in rows]).mean()
    z = z.detach().clamp(min=0)
    good, bad = (
        torch.stack([log_ratio(prompt, own) for prompt, own, _, label in rows if label == kind])
        for kind in (True, False)
    )
    losses = [
        weights[0] * (1 - (beta * (good - z)).sigmoid()),
        weights[1] * (1 - (beta * (z - bad)).sigmoid()),
    ]
    loss = torch.cat(losses).mean()
    return loss, {
        "loss": loss,
        "kto/reference_point": z,
        "kto/good_reward": beta * good.mean(),
        "margin": beta * (good.mean() - bad.mean()),
    }


def divergence(student_logits, teacher_logits, beta):
    """At each position: reverse KL if `beta` is 1, forward KL if 0, and else Jensen-Shannon."""

    def kl(log_a, log_b):
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    student, teacher = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = (beta * teacher.exp() + (1 - beta) * student.exp()).log()
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def distill(w, teacher, rows, beta=1, temperature=1.0):
    """The rows of one head that the other lacks are left out."""
    shared = min(len(x["model.embed_tokens.weight"]) for x in (w, teacher))

    def logits(x):
        states = [hidden(x, prompt + response[:-1])[len(prompt) - 1 :] for prompt, response in rows]
        return torch.cat(states) @ x["model.embed_tokens.weight"][:shared].T / temperature

    loss = divergence(logits(w), logits(teacher).detach(), beta).mean()
    return loss, {"loss": loss}


def grpo(
    w,
    old,
    start,
    rows,
    scores,
    groups,
    kind="grpo",
    beta=0.0,
    average="token",
    limit=6,
    clips=(0.2, 0.2),
    objective="clip",
    sampled=None,
    cap=None,
):
    """`old` sampled the rows, and `start` is the reference.

    If other weights did, `sampled` has each row's log-probs under those. They then take the place
    of `old`'s, or with a `cap` they give each token a weight.

    `groups` has each row's group, or is the size of groups that follow each other.
    """
    if isinstance(groups, int):
        groups = [index // groups for index in range(len(rows))]
    with torch.no_grad():
        before, first = ([token_scores(x, *row)[0] for row in rows] for x in (old, start))
    weights = [1] * len(rows)
    if cap:
        weights = [(a - b).exp().clamp(max=cap) for a, b in zip(before, sampled, strict=True)]
    elif sampled:
        before = sampled
    in_loss, advantages = kind in ("grpo", "dr_grpo"), []
    rewards = [(0 if in_loss else -beta) * (a - b) for a, b in zip(before, first, strict=True)]
    for each, score in zip(rewards, scores, strict=True):
        _add_score(each, score)
    for index, each in enumerate(rewards):
        group = torch.stack(
            [x.sum() for x, g in zip(rewards, groups, strict=True) if g == groups[index]]
        )
        if kind == "reinforce_pp":
            advantages.append(torch.stack([each[t:].sum() for t in range(len(each))]))
        else:
            advantages.append(group_advantage(each.sum(), group, kind))
    if kind == "reinforce_pp":
        everyone = torch.cat(advantages)
        advantages = [(x - everyone.mean()) / everyone.std(correction=0) for x in advantages]
    losses = []
    for row, advantage, then, reference in zip(rows, advantages, before, first, strict=True):
        now = token_scores(w, *row)[0]
        ratio, back = (now - then).exp(), reference - now
        used = ratio.prod().expand_as(now) ** (1 / len(now)) if objective == "gspo" else ratio
        gain = torch.min(used * advantage, used.clamp(1 - clips[0], 1 + clips[1]) * advantage)
        if objective == "cispo":
            gain = ratio.detach().clamp(max=1 + clips[1]) * advantage * now
        losses.append(in_loss * beta * ratio * (back.exp() - back - 1) - gain)
    losses = [weight * x for weight, x in zip(weights, losses, strict=True)]
    loss = {
        "token": torch.cat(losses).mean(),
        "sequence": sum(x.mean() for x in losses) / len(rows),
        "constant": torch.cat(losses).sum() / len(rows) / limit,
    }[average]
    kl = sum((a - b).sum() for a, b in zip(before, first, strict=True)) / len(rows)
    return loss, {"loss": loss, **({"kl": kl} if beta else {})}


def multiplier(costs_by_step, value=1.0, lr=0.1, threshold=0.0, limit=5.0, window=128):
    seen = []
    for costs in costs_by_step:
        seen = [*seen, *costs][-window:]
        value = min(value * math.exp(lr * value * (sum(seen) / len(seen) - threshold)), limit)
    return value


def lagrangian(of_reward, of_cost, price):
    """`of_reward`, as `experience` gives it, with the whitened advantages of reward and cost."""
    mixed = [
        (r[3] - r[1] - price * (c[3] - c[1])) / (1 + price)
        for r, c in zip(of_reward, of_cost, strict=True)
    ]
    everyone = torch.cat(mixed)
    return [
        [old, values, (x - everyone.mean()) / everyone.std(correction=0), returns]
        for (old, values, _, returns), x in zip(of_reward, mixed, strict=True)
    ]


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
        _add_score(rewards, score)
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


def ppo(
    policy,
    critic,
    rows,
    parts,
    clip=0.2,
    entropy_coef=0.0,
    value_coef=1.0,
    temperature=1.0,
    weights=1,
):
    old, old_values, advantages, returns = (
        torch.cat(column) for column in zip(*parts, strict=True)
    )
    scored = [token_scores(policy, *row, temperature) for row in rows]
    logprobs, entropy = (torch.cat(column) for column in zip(*scored, strict=True))
    values = torch.cat([token_values(critic, *row) for row in rows])
    ratio = (logprobs - old).exp()
    gains = torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    surrogate = -(weights * gains).mean()
    held = old_values + (values - old_values).clamp(-clip, clip)
    squared = torch.max((values - returns) ** 2, (held - returns) ** 2).mean() / 2
    logged = {"ppo/policy_loss": surrogate, "critic/value_loss": squared, "entropy": entropy.mean()}
    return surrogate - entropy_coef * entropy.mean(), value_coef * squared, logged


def _surprise(x):
    """-log σ(x)"""
    return (1 + (-x).exp()).log()


def _spread(name, x):
    parts = {"mean": x.mean(), "std": x.std(correction=0), "min": x.min(), "max": x.max()}
    return {f"{name}/{part}": value for part, value in parts.items()}
