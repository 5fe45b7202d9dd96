"""PPO's update with no critic: an episode's advantage comes from comparing it with others.

GRPO and Dr. GRPO have the KL penalty in their loss. RLOO and REINFORCE++ have it in the reward.
With a user's advantage it is in the loss, unless the function takes the penalty itself.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.batch import sum_by_row
from rlhf.config.schema import GRPOConfig
from rlhf.episodes import Rollout
from rlhf.metrics import Clock
from rlhf.objectives.advantages import rewards_to_go, whiten
from rlhf.rewards.totals import SignalScores
from rlhf.run import Run
from rlhf.trainers.rl.actor import ActorSpec
from rlhf.trainers.rl.dynamic_sampling import DynamicSampling, distinct_scores
from rlhf.trainers.rl.group_advantage import GroupAdvantage, Terms
from rlhf.trainers.rl.learner import Learner, TrainingResult
from rlhf.trainers.rl.policy_loss import PolicyLoss
from rlhf.trainers.rl.skipping import may_skip, without_advantage
from rlhf.trainers.rl.trainer import RLTrainer, Selection, shaped_reward_metric

log = logging.getLogger(__name__)


class GRPO(RLTrainer):
    def __init__(self, run: Run, **from_program: Any) -> None:
        config = run.config
        assert isinstance(config, GRPOConfig)
        policy_loss = PolicyLoss(run, config, from_program.get("policy_loss"))
        own_advantage = from_program.get("advantage")
        self._kind = config.grpo.advantage if own_advantage is None else None
        self._kl_in_reward = self._kind in ("rloo", "reinforce_pp")
        with_reference = bool(
            config.kl.coef or config.kl.budget or policy_loss.takes("reference_logprobs")
        )
        spec = ActorSpec(run, config, from_program, with_reference=with_reference)
        self._by_group = None  # REINFORCE++ has an advantage for each token, and no groups
        if self._kind != "reinforce_pp":
            self._by_group = GroupAdvantage(run, config, spec.columns or (), from_program)
        actor = spec.load(run.make_runtime(spec.models, spec.longest_row))
        kl_in_advantage = self._by_group and self._by_group.takes("kl_penalty")
        kl_in_loss = not (self._kl_in_reward or kl_in_advantage)
        self.learner = Learner(run, config, actor, policy_loss, kl_in_loss)
        self._may_skip = may_skip(actor, policy_loss)
        self._has_noted_summing = False
        self._dynamic_sampling = None
        if config.grpo.drop_flat_groups:
            self._dynamic_sampling = DynamicSampling(config, actor)
        super().__init__(actor, self.learner.state)

    @property
    def standardizes_rewards(self) -> bool:
        return self._kind in ("grpo", "reinforce_pp")

    def sample(self, rows: list[int], step: int, clock: Clock) -> Selection:
        first = super().sample(rows, step, clock)
        if self._dynamic_sampling is None:
            return first
        return self._dynamic_sampling.fill(first.rollout, first.scores, step, len(rows), clock)

    def train_on_rollout(
        self, rollout: Rollout, scores: SignalScores, step: int, clock: Clock
    ) -> TrainingResult:
        learner = self.learner
        minibatches = learner.minibatches(rollout, step)
        shaped = learner.shaped_scores(rollout, scores["reward"])
        metrics = shaped_reward_metric(shaped, rollout)
        if self._by_group and self.actor.config.samples > 1:
            groups = distinct_scores(rollout, sum_by_row(shaped, rollout.response_lengths).tolist())
            metrics["grpo/flat_groups"] = sum(len(x) == 1 for x in groups.values()) / len(groups)
        if self._by_group and not self._by_group.takes("token_rewards"):
            self._note_per_token_rewards(scores["reward"].by_token, rollout)
        advantages_with = partial(self._advantages, rollout, shaped, scores["reward"].terms)
        with clock("experience"):
            early = None
            if self._may_skip:  # there is no KL penalty, so the advantages need no pass
                early = advantages_with(torch.zeros_like(shaped))
                minibatches = minibatches.skipping(without_advantage(early[0], rollout.sequences))
                metrics["grpo/skipped"] = len(minibatches.skipped) / len(rollout.sequences)
            experience = learner.old_and_reference_logprobs(
                rollout, minibatches, whitens_kl=self._kind == "reinforce_pp"
            )
            advantages, logged = early or advantages_with(learner.kl_penalty(experience))
            experience = replace(experience, advantages=advantages)
        with clock("update"):
            result = learner.train(experience, minibatches, step, self._oversized_score(scores))
        return result.with_metrics(metrics | logged)

    def _note_per_token_rewards(self, rewards: Tensor, rollout: Rollout) -> None:
        if not self._has_noted_summing and _has_per_token_rewards(rewards, rollout):
            self._has_noted_summing = True
            log.warning(
                "With this advantage, a response's per-token rewards are summed. To credit single "
                "tokens, use grpo.advantage=reinforce_pp, PPO, or an advantage that takes "
                "token_rewards."
            )

    def _advantages(
        self, rollout: Rollout, shaped: Tensor, terms: Sequence[Terms], penalty: Tensor
    ) -> tuple[Tensor, dict[str, float]]:
        """Each token's advantage [N] from the shaped scores and the KL penalty [N], and metrics."""
        if self._by_group is None:
            rewards = rollout.on_each_branch(shaped) - penalty
            return whiten(rewards_to_go(rewards, rollout.sequences.response_lengths)), {}
        rewards = shaped - penalty if self._kl_in_reward else shaped
        return self._by_group(rollout, rewards, penalty, terms)


def _has_per_token_rewards(rewards: Tensor, rollout: Rollout) -> bool:
    """Whether `rewards` [N] has any before an episode's end, besides an environment's by turn."""
    for episode, tokens in zip(rollout, rollout.response_slices, strict=True):
        early, by_turn = rewards.numpy()[tokens][:-1], episode.turn_rewards
        if by_turn is not None:
            early = early[early != by_turn[:-1]]
        if early.any():
            return True
    return False
