"""Faults of the reward: it says too little, or the policy has found a way around it."""

import math
from collections.abc import Iterator

import numpy as np

from rlhf.reporting.history import WINDOW, Change, mean
from rlhf.reporting.length_rules import more_room
from rlhf.reporting.signs import (
    CLEAR,
    PATIENCE,
    REPETITION,
    SOLVED,
    UNCLEAR,
    Finding,
    Signs,
    has_degenerated,
)

_MOSTLY_FLAT = 0.75
# The metrics of the built-in rewards that give 0 to a response that is cut off.
_NEED_AN_ENDING = ("reward/numeric_match", "reward/math_match", "reward/exact_match")


def constant_reward(signs: Signs) -> Iterator[Finding]:
    run = signs.run
    if not signs.has_evidence or run["reward/min"].min() != run["reward/max"].max():
        return
    score, finished = run["reward/min"][0], mean(run["response/finished"])
    evidence = f"Every response of {run.steps} steps scored {score:.3g}."
    if finished < 0.5:
        evidence += f" A limit ended {1 - finished:.0%} of them."
    is_built_in = any(run.recent(name) == 0 for name in _NEED_AN_ENDING)
    # With any other reward, responses that ended and got no more make the limit less likely.
    if score <= 0 and finished < 0.5 and (is_built_in or finished * run.steps * run.batch < 5):
        advice = f"{more_room(signs)} If the reward needs no ending, try it with `rlhf score`."
        yield Finding("cut_off", "Responses are cut off before they score.", evidence, advice)
        return
    advice = (
        "Try it on a good and a bad response with `rlhf score`. If it tells them apart, the "
        "task is too hard or already solved: change data.train or model.path."
    )
    if finished < 0.5 and score <= 0:
        advice += f" Or a good response needs more room. {more_room(signs)}"
    cause = "The reward is constant, so there is nothing to learn from."
    yield Finding("constant_reward", cause, evidence, advice)


def too_little_signal(signs: Signs) -> Iterator[Finding]:
    run, samples = signs.run, signs.run.setting("grpo.samples", 1)
    if not signs.has_evidence or signs.level > SOLVED:
        return
    # grpo/flat_groups is of the groups that dynamic sampling has kept.
    sampled = run["grpo/rollouts"] * run.setting("train.batch_size", 1)
    shares = np.fmax(run["grpo/flat_groups"], run["grpo/dropped_groups"] / sampled)
    flat = mean(shares[-run.window :]) if samples > 1 else math.nan
    reward = f"The mean reward is {run.recent('reward/mean'):.3g}."
    easier = "Easier prompts, or a reward with partial credit, may help more."
    if 0.25 < signs.cut_off <= 0.5 and not run.is_base_model:
        easier += f" {signs.cut_off:.0%} of the responses are cut off. {more_room(signs)}"
    # At most `level` of the groups can be flat because all their responses are right.
    if flat >= _MOSTLY_FLAT and (not signs.is_improving or flat - signs.level > _MOSTLY_FLAT):
        more = "grpo.drop_flat_groups=true"
        if run.setting("grpo.drop_flat_groups"):
            more = f"grpo.max_rollouts={2 * run.setting('grpo.max_rollouts')}"
        advice = f"Try grpo.samples={4 * samples} or {more}. {easier}"
        if run.setting("rollout.temperature") < 0.6 or 0 < run.setting("rollout.top_k") < 5:
            key = "top_k=null" if run.setting("rollout.top_k") else "temperature=1"
            advice = f"Try rollout.{key}, so that the responses differ. {easier}"
        elif mean(shares) == 1:
            advice = f"Check with `rlhf score` that the reward reads the response. {advice}"
        yield Finding(
            "flat_groups",
            "Most groups are flat, and teach nothing.",
            f"In the last {run.window} steps, all {samples} responses scored alike for "
            f"{flat:.0%} of the prompts. {reward}",
            advice,
        )
    elif math.isnan(flat) and signs.is_stalled and signs.level < 0.05:
        yield Finding(
            "rare_reward",
            "Hardly any response is rewarded.",
            f"{reward} The best was {run['reward/max'].max():.3g}.",
            f"Try train.batch_size={4 * run.setting('train.batch_size')}. {easier}",
        )


def reward_hacking(signs: Signs, evidence: Iterator[str]) -> Iterator[Finding]:
    if first := next(evidence, None):
        advice = f"Read samples.jsonl, and mend the reward. Or try {signs.tighter_kl()}."
        yield Finding("reward_hacking", "The reward is being hacked.", first, advice)


def grown_repetition(signs: Signs) -> Iterator[str]:
    repeats = signs.run.change(REPETITION, slice(WINDOW), slice(-WINDOW, None))
    if signs.has_risen and has_degenerated(repeats):
        yield (
            f"It rose {signs.reward}, while the share of a response that repeats itself went "
            f"from {repeats.before:.0%} to {repeats.after:.0%}."
        )


def fallen_evaluations(signs: Signs) -> Iterator[str]:
    """Of each held-out figure that has fallen from its best while the training reward rose."""
    run = signs.run
    for name, points in run.evaluations.items():
        if name != "eval/reward" and not name.startswith("eval/metric/"):
            continue
        (then, best), (now, last) = max(points, key=lambda x: x[1]), points[-1]
        values, noise = np.array([value for _, value in points]), 0.0
        if name == "eval/reward":
            noise = signs.held_out_error
        elif 0 <= last <= best <= 1:  # no such score varies more than one of 0 or 1
            noise = math.sqrt((best * (1 - best) + last * (1 - last)) / max(run.held_out, 1))
        if len(values) > 2 * WINDOW:  # the best of many is high by luck
            noise = max(noise, 2 * float(np.median(np.abs(np.diff(values)))))
        before = slice(max(then - WINDOW, 0), max(then, WINDOW))
        reward = run.change("reward/mean", before, slice(max(now - WINDOW, before.stop), now))
        if best - last > max(abs(best) / 5, UNCLEAR * noise) and reward.z > CLEAR:
            remark = (
                "Overfitting does that too"
                if name == "eval/reward"
                else "Higher is taken as better"
            )
            yield f"It rose {reward}, while {name} fell {Change(best, last)}. ({remark}.)"


def no_progress(signs: Signs) -> Iterator[Finding]:
    run = signs.run
    # With no other sign of a fault, slow learning gets the benefit of the doubt for longer.
    has_had_time = run.steps >= (PATIENCE if run.progress >= 1 else 10 * PATIENCE)
    if signs.is_stalled and has_had_time and not signs.trades_reward:
        yield Finding(
            "no_progress",
            "The reward isn't rising, and the metrics don't say why.",
            f"In {run.steps} steps it went {signs.reward}, ± {signs.reward.error:.2g}.",
            "Check in samples.jsonl that better responses score higher. If they do, try "
            f"train.batch_size={4 * run.setting('train.batch_size')} against the noise.",
        )
