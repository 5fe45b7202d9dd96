"""Faults in the responses' length: they are cut off, or grow for no good reason."""

import math
from collections.abc import Iterator

import numpy as np

from rlhf.reporting.history import Change, mean
from rlhf.reporting.signs import Finding, Signs


def cut_off_responses(signs: Signs) -> Iterator[Finding]:
    run = signs.run
    if not (signs.has_evidence and signs.cut_off > 0.5):
        return
    evidence = f"A limit ended {signs.cut_off:.0%} of the last {run.window} steps' responses."
    score = run.recent("response/cut_off_reward")
    is_unrewarded = not math.isnan(score) and is_cut_off_unrewarded(signs)
    if not math.isnan(score):
        overall = run.recent("reward/mean")
        evidence += f" They scored {score:.3g}, and all responses {overall:.3g}."
    if (flat := run.recent("grpo/flat_groups")) > 0.5:
        evidence += f" {flat:.0%} of the groups were flat."
    # A base model writes on for ever, which is no fault if the reward doesn't mind.
    if is_unrewarded or not run.is_base_model or run.first("response/finished") > 0.5:
        yield Finding("cut_off", "Most responses are cut off.", evidence, more_room(signs))


def is_cut_off_unrewarded(signs: Signs) -> bool:
    """Whether nearly all reward went to responses that ended. True if that wasn't logged."""
    run = signs.run
    lowest = np.fmin.reduce(run["reward/min"])
    above = np.nan_to_num(run["response/cut_off_reward"] - lowest)
    earned = mean(above * (1 - run["response/finished"]))
    return bool(earned < mean(run["reward/mean"] - lowest) / 4)


def more_room(signs: Signs) -> str:
    run = signs.run
    limits = {
        "rollout.max_new_tokens": "length",
        "env.max_turn_tokens": "turn_length",
        "env.max_turns": "max_turns",
        "env.timeout": "timeout",
    }
    shares = {key: np.nan_to_num(run.recent(f"env/end/{x}")) for key, x in limits.items()}
    key = max(shares, key=shares.__getitem__)
    if run.recent("env/end/truncated") + run.recent("env/end/error") > shares[key]:
        if run.setting("env.agent") or run.setting("from_python.agent"):
            return "The agent's own max_tokens ends them: raise it."
        return "The environment itself ends them: see the metrics env/end/*."
    advice = f"Try {key}={4 * run.setting(key, 128):.12g}"
    if run.setting("reward.unfinished_penalty") or signs.cut_off > 0.9:
        return f"{advice}."
    return f"{advice}, or set reward.unfinished_penalty to teach shorter responses."


def length_explosion(signs: Signs) -> Iterator[Finding]:
    """Reasoning and tool calls rightly take more tokens, if a checked reward pays for them."""
    run = signs.run
    length = Change(run.first("response/length"), run.recent("response/length"))
    terms = [{"model": run.setting("reward.model")}, *run.setting("reward.mix", [])]
    is_suspect = signs.is_stalled or signs.cut_off > 0.5 or any(x.get("model") for x in terms)
    if is_suspect and length.after > max(2 * length.before, length.before + 8):
        names = f"{terms}{run.setting('from_python.reward')}"
        change = "give more weight to" if "length_penalty" in names else "mix in"
        yield Finding(
            "length_explosion",
            "The reward may be paying for length.",
            f"Responses have grown from {length.before:.0f} to {length.after:.0f} tokens.",
            "`rlhf eval` compares at equal length. If the gain is gone there, "
            f"{change} rlhf.rewards:length_penalty.",
        )
