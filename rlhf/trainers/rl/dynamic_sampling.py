"""`grpo.drop_flat_groups`: DAPO's dynamic sampling (Yu et al., 2025).

In a flat group all scores are equal, so it gives no advantage. Further prompts take its place.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from rlhf.config.schema import GRPOConfig
from rlhf.episodes import Rollout
from rlhf.metrics import Clock
from rlhf.rewards.totals import SignalScores
from rlhf.trainers.rl.actor import Actor
from rlhf.trainers.rl.trainer import Selection

log = logging.getLogger(__name__)


class DynamicSampling:
    def __init__(self, config: GRPOConfig, actor: Actor) -> None:
        self._actor, self._limit = actor, config.grpo.max_rollouts
        self._order = replace(actor.order, seed=config.seed + 1)  # of the further prompts
        self._has_warned = False

    def fill(
        self, rollout: Rollout, scores: SignalScores, step: int, wanted: int, clock: Clock
    ) -> Selection:
        """Sample until `wanted` groups are not flat, or the limit is reached. Collective."""
        for count in range(1, self._limit + 1):
            distinct = distinct_scores(rollout, scores["reward"].tolist())
            varied = [group for group, totals in distinct.items() if len(totals) > 1]
            if len(varied) >= wanted or count == self._limit:
                break
            sampled = len(rollout.groups.unique())
            needed = math.ceil((wanted - len(varied)) * sampled / max(len(varied), 1))
            rows = self._order.batch((step - 1) * (self._limit - 1) + count)[:needed]
            more, scoring = self._actor.sample_and_score(rows, step, clock, count)
            with clock("reward"):
                more_scores = scoring.result()
            scores = {name: x + more_scores[name] for name, x in scores.items()}
            rollout = rollout + more
        if len(varied) < wanted and not self._has_warned:
            self._has_warned = True
            log.warning(
                "After %d rollouts (grpo.max_rollouts), only %d of the %d groups that step %d "
                "needs have scores that differ. Such a step trains on those. If there are none, it "
                "trains on the first groups that it sampled.",
                *(count, len(varied), wanted, step),
            )
        groups = rollout.groups.unique().tolist()
        reasons = dict.fromkeys(groups, "flat group")
        reasons |= dict.fromkeys(varied[wanted:], "batch was full")
        for group in (varied or list(distinct))[:wanted]:
            del reasons[group]
        left_out = {row: reasons[x.group] for row, x in enumerate(rollout) if x.group in reasons}
        dropped = sum(reason == "flat group" for reason in reasons.values())
        metrics = {"grpo/rollouts": float(count), "grpo/dropped_groups": float(dropped)}
        return Selection(rollout, scores, left_out, metrics)


def distinct_scores(rollout: Rollout, totals: Sequence[float | None]) -> dict[int, set[float]]:
    """Those of each group that has any, in the order of sampling. A flat group has only one."""
    distinct: dict[int, set[float]] = {}
    for episode, total in zip(rollout, totals, strict=True):
        if total is not None:
            distinct.setdefault(episode.group, set()).add(total)
    return distinct
