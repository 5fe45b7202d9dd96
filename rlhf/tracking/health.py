"""Warn when an RL run is going wrong. Each warning is given once, and says what to try."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean

from rlhf.config.schema import RLConfig
from rlhf.tracking.entries import Alert

_WINDOW = 3  # metrics are averaged over this many steps, so one odd batch causes no warning
_CRITIC_STEPS = 30  # the steps that a critic gets to learn before it can cause a warning


class HealthMonitor:
    """Its state depends only on the metrics so far, so a resumed run rebuilds it from its log."""

    def __init__(self, config: RLConfig, is_base_model: bool) -> None:
        self._config, self._is_base_model = config, is_base_model
        self._history: dict[str, list[float]] = defaultdict(list)
        # For each evaluation metric, its best value and the training reward at that step.
        self._best: dict[str, tuple[float, float]] = {}
        self._given: set[str] = set()

    def check(self, metrics: Mapping[str, float]) -> list[Alert]:
        """Take the next step's metrics, and return the warnings that are new."""
        for name, value in metrics.items():
            self._history[name].append(value)
        alerts = []
        signs = self._policy(), self._responses(metrics), self._rewards(metrics)
        for alert in itertools.chain(*signs, self._precision(metrics)):
            if alert.name not in self._given:
                self._given.add(alert.name)
                alerts.append(alert)
        return alerts

    def _policy(self) -> Iterator[Alert]:
        kl, target = self._recent("kl"), self._config.kl.target
        if kl > (4 * target if target else 15 + 0.1 * self._recent("response/length")):
            yield Alert(
                "kl_runaway",
                f"The KL is running away: {kl:.3g} nats a response. Read samples.jsonl. Raise "
                "kl.coef, lower optimizer.lr, or end such runs with kl.budget.",
            )
        # Its expectation is never negative, but a mean over few long responses can be.
        steps = self._history["kl"][-2 * _WINDOW :]
        if len(steps) == 2 * _WINDOW and max(steps) < 0 and fmean(steps) < -0.1:
            yield Alert(
                "kl_negative",
                f"The KL stays negative, at {fmean(steps):.3g} nats, so the responses don't follow "
                "the distribution that is trained. Try precision=fp32 or model.fast_paths=false.",
            )
        start, now = self._first("entropy"), self._recent("entropy")
        if now < start / 4:
            yield Alert(
                "entropy_collapse",
                f"The entropy is collapsing: from {start:.3g} to {now:.3g} nats a token. Raise "
                "kl.coef or ppo.entropy_coef, or lower optimizer.lr.",
            )

    def _responses(self, latest: Mapping[str, float]) -> Iterator[Alert]:
        start, now = self._first("response/length"), self._recent("response/length")
        if now > max(2 * start, start + 8):
            yield Alert(
                "length_explosion",
                f"Responses have grown from {start:.0f} to {now:.0f} tokens. If the reward just "
                "likes length, mix in rlhf.rewards:length_penalty. `rlhf eval` compares at equal "
                "length.",
            )
        cut = 1 - self._recent("response/finished")
        never_ended = self._is_base_model and self._first("response/finished") < 0.5
        if cut > 0.5 and not never_ended:
            yield Alert(
                "cut_off",
                f"Limits cut off {cut:.0%} of the episodes, and the metrics env/end/* say which. "
                "Raise rollout.max_new_tokens or the limits under env, or set "
                "reward.unfinished_penalty."
                if "env/turns" in latest
                else f"The token limit cuts off {cut:.0%} of the responses. Raise "
                "rollout.max_new_tokens, or set reward.unfinished_penalty.",
            )

    def _rewards(self, latest: Mapping[str, float]) -> Iterator[Alert]:
        if self._recent("reward/std") == 0 or self._recent("grpo/flat_groups") == 1:
            yield Alert(
                "constant_reward",
                "The reward is the same for all the responses that are compared, so nothing is "
                "learned from it. Try it with `rlhf score`. The task may be too hard, or solved.",
            )
        for name in ("critic", "cost_critic"):
            explained = self._history[f"{name}/explained_variance"]
            if len(explained) >= _CRITIC_STEPS and max(explained[-10:]) < 0.05:
                is_shared = getattr(getattr(self._config, name, None), "shared", False)
                remedy = "Raise ppo.value_coef" if is_shared else f"Tune {name}.optimizer.lr"
                yield Alert(
                    "useless_critic",
                    f"The {name} has explained under 5% of the returns' variance for 10 steps. "
                    f"{remedy}, set a scale for its scores, or use grpo, which needs no critic.",
                )
        # Before the first step, the evaluation's reward stands in for the training reward.
        rewards = self._history["reward/mean"][-_WINDOW:] or self._history["eval/reward"] or [0]
        reward, spread = fmean(rewards), max(self._history["reward/std"][-_WINDOW:], default=0)
        noise = 3 * spread / self._config.train.batch_size**0.5  # three standard errors of a step
        for name, value in latest.items():
            if name != "eval/reward" and not name.startswith("eval/metric/"):
                continue
            best, reward_then = self._best.setdefault(name, (value, reward))
            if value > best:
                self._best[name] = (value, reward)
            elif best - value > 0.2 * abs(best) and reward - reward_then > noise:
                yield Alert(
                    "reward_hacking",
                    f"The training reward rose from {reward_then:.3g} to {reward:.3g} while {name} "
                    f"fell from {best:.3g} to {value:.3g}. If higher is better there, the policy "
                    "is fooling the reward: read eval_samples.jsonl, raise kl.coef, or stop early.",
                )

    def _precision(self, latest: Mapping[str, float]) -> Iterator[Alert]:
        if (ratio := latest.get("precision/first_log_ratio", 0)) > 1e-3:
            yield Alert(
                "first_ratio",
                "The policy gave different log-probs in two passes over the same tokens "
                f"({ratio:.2g} nats a token), so PPO's ratio starts away from 1. Try "
                "precision=fp32 or model.fast_paths=false.",
            )
        # Only PPO's own loss has a clip range for a token's ratio.
        limit = self._config.ppo.clip / 2 if self._config.ppo.loss == "clip" else 0.1
        if (gap := latest.get("precision/sampler_gap", 0)) > limit:
            yield Alert(
                "sampler_gap",
                f"The sampler's log-probs differ from the trainer's by {gap:.2g} nats a token, "
                f"which is over {limit:g}. Set ppo.importance_cap=2 to correct for it, or ask "
                "`rlhf doctor` for a precision.",
            )

    def _first(self, name: str) -> float:
        return _mean(self._history[name][:_WINDOW])

    def _recent(self, name: str) -> float:
        return _mean(self._history[name][-_WINDOW:])


def _mean(steps: list[float]) -> float:
    """The mean of a full window, or else NaN. Comparisons with NaN are false, so no check fires."""
    return fmean(steps) if len(steps) == _WINDOW else float("nan")
