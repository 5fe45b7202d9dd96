"""Faults of the updates: their size, the KL, the critic and the numbers' precision."""

import math
from collections.abc import Iterator

import numpy as np

from rlhf.reporting.history import WINDOW, Change, mean
from rlhf.reporting.signs import CLEAR, PATIENCE, REPETITION, Finding, Signs, has_degenerated


def rate_too_high(signs: Signs) -> Iterator[Finding]:
    if evidence := _leap(signs) or _fall(signs):
        advice = f"Try optimizer.lr={signs.lr / 10:.2g}."
        yield Finding("rate_too_high", "The learning rate looks too high.", evidence, advice)


def _leap(signs: Signs) -> str | None:
    """The policy changed beyond recognition in a few updates, or in ten and for no gain."""
    run = signs.run
    if run.steps < WINDOW:
        return None
    # Until a step has a gradient, the policy is the one that the run started with.
    start = int(np.argmax(run["grad_norm"] > 0)) + 1
    is_in_vain = signs.has_evidence and not signs.is_improving
    end = min(start + (10 if is_in_vain else 5), run.steps)
    before, after = slice(start), slice(max(end - WINDOW, start), end)
    entropy, repeats = (run.change(x, before, after) for x in ("entropy", REPETITION))
    has_collapsed = is_in_vain and entropy.before > max(0.3, 3 * entropy.after)
    # A policy that learns to call a tool soon writes little but calls, of which it is sure.
    has_collapsed |= entropy.before - entropy.after > 2 and math.isnan(run.recent("env/turns"))
    if (kl := mean((run["kl"] / run["response/length"])[after])) > 1:
        change = f"the KL was {kl:.3g} nats a token"
    elif has_collapsed or entropy.after - entropy.before > 2:
        change = f"the entropy had gone {entropy} nats a token"
    elif has_degenerated(repeats):
        change = f"{repeats.after:.0%} of a response repeated itself"
    else:
        return None
    return f"By step {end} {change}. {signs.summary}"


def _fall(signs: Signs) -> str | None:
    """The reward has lost much of its best, and the policy has changed since then."""
    run = signs.run
    if run.steps < 2 * WINDOW or signs.trades_reward:
        return None
    best, recent = run.best_steps(), slice(-run.window, None)
    reward, entropy, kl = (run.change(x, best, recent) for x in ("reward/mean", "entropy", "kl"))
    held_out = [value for _, value in run.evaluations.get("eval/reward", [])]
    is_at_its_best = len(held_out) > 1 and held_out[-1] > max(held_out[:-1])
    # The best of many stretches is high by luck, so this takes one more standard error.
    has_fallen = reward.z < -CLEAR - 1 and reward.before - reward.after > signs.spread / 2
    if not has_fallen or (is_at_its_best and run.evaluations["eval/reward"][-1][0] > best.stop):
        return None
    evidence = f"Since step {best.stop} the reward has fallen {reward}, while the"
    if kl.after - kl.before > run.recent("response/length") / 4:
        return f"{evidence} KL went {kl} nats a response."
    if entropy.after > 1.5 * entropy.before or entropy.before > 1.5 * entropy.after:
        return f"{evidence} entropy went {entropy} nats a token."
    return None


def entropy_collapse(signs: Signs) -> Iterator[Finding]:
    """A policy that learns grows surer. That is a fault only if it stops short of the goal."""
    run, third = signs.run, signs.run.steps // 3
    entropy = Change(mean(run["entropy"][run.unbiased :][:WINDOW]), run.recent("entropy"))
    lately = run.change("reward/mean", slice(-2 * third, -third), slice(-third, None))
    has_stopped = run.steps >= PATIENCE and lately.z < 1 and signs.level < 0.75
    if has_stopped and entropy.after < entropy.before / 4:
        bonus = 2 * run.setting("ppo.entropy_coef") or 0.01
        yield Finding(
            "entropy_collapse",
            "The policy has stopped exploring.",
            f"The entropy fell {entropy} nats a token, and the reward stays at {lately.after:.3g}.",
            f"Try optimizer.lr={signs.lr / 3:.2g} or ppo.entropy_coef={bonus:.2g}.",
        )


def policy_held_back(signs: Signs) -> Iterator[Finding]:
    run = signs.run
    if not signs.is_stalled:
        return
    kl, coef, entropy = run.recent("kl"), run.recent("kl_coef"), run.trend("entropy")
    # The best policy under the penalty has a KL of about (spread / coef)² / 2.
    is_scaled = run.setting("reward.scale") or run.setting("grpo.advantage") == "grpo"
    spread = 1 if is_scaled else signs.spread
    if coef > spread and abs(kl) > (spread / coef) ** 2 / 20:
        yield Finding(
            "kl_penalty",
            "The KL penalty outweighs the reward.",
            f"A nat costs {coef:.3g}, and the scores' standard deviation is "
            f"{signs.spread:.3g}. {signs.summary}",
            f"Try kl.coef={spread / 20:.1g}.",
        )
        return
    # An update by AdamW moves a weight by at most about the rate. LoRA needs ten times more.
    reach = run["lr"].sum() * run.setting("ppo.epochs", 1) * run.setting("ppo.minibatches", 1)
    is_short = reach < (1e-2 if run.setting("lora.rank") else 1e-3)
    if signs.has_no_kl:
        evidence = f"After {run.steps} steps the KL is {kl:.2g} nats a response."
    elif math.isnan(kl) and is_short and abs(entropy.z) < CLEAR:
        evidence = f"In {run.steps} steps the entropy went only {entropy} nats a token."
    else:
        return
    yield Finding(
        "rate_too_low",
        "The learning rate looks too low.",
        f"{evidence} {signs.summary}",
        f"Try optimizer.lr={max(10 * signs.lr, 1e-6):.2g}, or more steps.",
    )


def kl_faults(signs: Signs) -> Iterator[Finding]:
    run = signs.run
    kl, target = mean(run["kl"][-WINDOW:]), run.setting("kl.target")
    limit = 4 * target or 15 + 0.1 * run.recent("response/length")
    if run.steps >= WINDOW and kl > limit:
        yield Finding(
            "kl_runaway",
            "The KL is running away.",
            f"It is {kl:.3g} nats a response, which is over {limit:.3g}.",
            "Read samples.jsonl to see whether the reward is being hacked. Try "
            f"{signs.tighter_kl()}.",
        )
    # Its expectation is never negative, but a mean over few long responses can be.
    steps = run["kl"][-max(run.window, 2 * WINDOW) :]
    if len(steps) >= 2 * WINDOW and steps.max() < 0 and steps.mean() < -0.1:
        yield Finding(
            "kl_negative",
            "The responses don't follow the distribution that is trained.",
            f"The KL stays negative, at {steps.mean():.3g} nats.",
            _more_precision(signs),
        )


def useless_critic(signs: Signs) -> Iterator[Finding]:
    run = signs.run
    for name in ("critic", "cost_critic"):
        best = run[f"{name}/explained_variance"][-10:].max()
        if signs.is_stalled and run.steps >= 30 and best < 0.05:
            key = "ppo.value_coef" if run.setting(f"{name}.shared") else f"{name}.optimizer.lr"
            yield Finding(
                "useless_critic",
                f"The {name} is not learning.",
                "It has explained under 5% of the returns' variance for 10 steps.",
                f"Try {key}={3 * run.setting(key, signs.lr):.2g}, or grpo, which needs none.",
            )


def precision(signs: Signs) -> Iterator[Finding]:
    run = signs.run
    if (ratio := np.fmax.reduce(run["precision/first_log_ratio"])) > 1e-3:
        yield Finding(
            "first_ratio",
            "PPO's ratio starts away from 1.",
            f"Two passes over the same tokens differed by {ratio:.2g} nats a token.",
            _more_precision(signs),
        )
    # Only PPO's own loss has a clip range for a token's ratio.
    limit = run.setting("ppo.clip", 0.2) / 2 if run.setting("ppo.loss") == "clip" else 0.1
    if (gap := run.recent("precision/sampler_gap")) > limit:
        cap = "" if run.setting("ppo.importance_cap") else "ppo.importance_cap=2 corrects it. "
        yield Finding(
            "sampler_gap",
            "The sampler's log-probs differ from the trainer's.",
            f"The gap is {gap:.2g} nats a token, which is over {limit:g}.",
            cap + _more_precision(signs),
        )


def _more_precision(signs: Signs) -> str:
    settings, changes = signs.run.settings, []
    if settings.get("precision") != "fp32":
        changes.append("precision=fp32")
    if settings.get("model.fast_paths"):
        changes.append("model.fast_paths=false")
    return f"Run `rlhf doctor`{''.join(f', or try {x}' for x in changes)}."
