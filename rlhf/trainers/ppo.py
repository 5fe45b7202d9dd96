"""Proximal policy optimization (Schulman et al., 2017) for language models (Ziegler et al., 2019).

A step samples a response for each prompt, scores it, turns the scores into an advantage for each
token, and trains the policy and the critic on those. Per-token tensors are [B, R].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.batch import Experience, Rollout, join_rows
from rlhf.checkpoint.store import Stateful
from rlhf.config.schema import PPOConfig
from rlhf.data.examples import Examples
from rlhf.engine.update import Term
from rlhf.metrics import Clock, Metrics, means, measure, measure_mean, merge, spread
from rlhf.models.policy import Policy
from rlhf.models.scorer import Scorer
from rlhf.objectives.advantages import explained_variance, gae, token_rewards
from rlhf.objectives.kl import KLController, kl_estimate
from rlhf.objectives.losses import importance_weights, policy_loss
from rlhf.objectives.scores import ScoreShaper
from rlhf.precision import masked_mean, masked_whiten, value_loss
from rlhf.run import Run
from rlhf.tracking.report import Report
from rlhf.trainers.actor import Actor, describe
from rlhf.trainers.critic import load_critic
from rlhf.trainers.drift import DriftWatch


class PPO:
    def __init__(self, run: Run, reward: Callable[..., Any] | None = None) -> None:
        assert isinstance(run.config, PPOConfig)
        self.config = config = run.config
        self.actor = Actor(run, config, reward)
        self.data, self.policy = self.actor.data, self.actor.policy
        self.critic = load_critic(run, config.critic, self.actor.critic_source)
        self.kl = KLController(config.kl.coef, config.kl.target, config.kl.horizon)
        scores = config.reward
        self.shape = ScoreShaper(scores.clip, scores.scale, scores.unfinished_penalty)
        self.state: dict[str, Stateful] = {"kl": self.kl, "scores": self.shape}
        self._update, self._drift = run.runtime.update, DriftWatch(config.ppo.clip)

    def step(self, rows: list[int], step: int) -> Report:
        clock = Clock()
        with clock("rollout"):
            rollout = self.actor.rollout(rows, step)
        with clock("reward"):
            scores = self.actor.reward(rollout)
        epochs = [self._minibatches(len(rows), step, e) for e in range(self.config.ppo.epochs)]
        with clock("experience"):
            experience, measured = self._experience(rollout, scores, epochs[0])
        with clock("update"):
            updates = [self._train(experience[rows]) for epoch in epochs for rows in epoch]
        self.kl.update(measured["kl"], len(rows))

        drift = self._drift(updates[0]["ppo/log_ratio"], rollout.logprobs, experience)
        losses = means(merge(updates))
        losses["loss"] = self._total(losses)
        return describe(rollout, scores) | Report(measured | losses | drift | clock.seconds)

    def evaluate(self, examples: Examples) -> Report:
        return self.actor.evaluate(examples)

    def _experience(
        self, rollout: Rollout, scores: Tensor, minibatches: list[list[int]]
    ) -> tuple[Experience, dict[str, float]]:
        ppo, sequences, mask = self.config.ppo, rollout.sequences, rollout.sequences.mask
        # Rounding depends on a batch's shape. Scoring in the first epoch's own minibatches makes
        # the first ratio exactly 1, and the first KL exactly 0, also in 16 bits.
        logprobs, reference, values = (
            join_rows((rows, engine.infer(sequences[rows], read)) for rows in minibatches)
            for engine, read in (
                (self.policy, Policy.logprobs),
                (self.actor.reference, Policy.logprobs),
                (self.critic, Scorer.values),
            )
        )
        scores = self.shape(scores, rollout.finished)
        penalty = kl_estimate(logprobs, reference, mask, self.config.kl.estimator)
        rewards = token_rewards(scores, penalty, mask, self.kl.coef)
        advantages, returns = gae(rewards, values, mask, ppo.gamma, ppo.lam)
        if ppo.whiten_advantages:
            advantages = masked_whiten(advantages, mask)  # every rank holds the whole rollout
        if ppo.importance_cap is not None:
            advantages *= importance_weights(logprobs, rollout.logprobs, mask, ppo.importance_cap)

        return Experience(sequences, mask, logprobs, values, advantages, returns), {
            "kl": kl_estimate(logprobs, reference, mask).sum(1).mean().item(),
            "kl_coef": self.kl.coef,
            "reward/shaped": scores.mean().item(),
            "critic/explained_variance": explained_variance(values, returns, mask).item(),
            **spread("values", measure(values, mask)),
            **spread("returns", measure(returns, mask)),
        }

    def _train(self, batch: Experience) -> Metrics:
        policy = Term(self.policy, batch, self._policy_loss)
        return self._update(policy, Term(self.critic, batch, self._critic_loss))

    def _policy_loss(self, policy: Policy, batch: Experience) -> tuple[Tensor, Metrics]:
        ppo, mask = self.config.ppo, batch.mask
        logprobs, entropy = policy.logprobs_and_entropy(batch.sequences)
        loss, clipped = policy_loss(logprobs, batch.logprobs, batch.advantages, mask, ppo.clip)
        return loss - ppo.entropy_coef * masked_mean(entropy, mask), {
            "ppo/policy_loss": measure_mean(loss, batch.count),
            "ppo/clip_fraction": measure(clipped, mask),
            "ppo/log_ratio": measure((logprobs - batch.logprobs).abs(), mask),
            "entropy": measure(entropy, mask),
        }

    def _critic_loss(self, critic: Scorer, batch: Experience) -> tuple[Tensor, Metrics]:
        ppo, mask = self.config.ppo, batch.mask
        values = critic.values(batch.sequences)
        loss = value_loss(values, batch.values, batch.returns, mask, ppo.value_clip)
        clipped = (values - batch.values).abs() > (ppo.value_clip or torch.inf)
        return ppo.value_coef * loss, {
            "critic/value_loss": measure_mean(loss, batch.count),
            "critic/clip_fraction": measure(clipped, mask),
        }

    def _total(self, logged: dict[str, float]) -> float:
        value = self.config.ppo.value_coef * logged["critic/value_loss"]
        return logged["ppo/policy_loss"] + value - self.config.ppo.entropy_coef * logged["entropy"]

    def _minibatches(self, rows: int, step: int, epoch: int) -> list[list[int]]:
        order = np.random.default_rng([self.config.seed, step, epoch]).permutation(rows)
        count = min(self.config.ppo.minibatches, rows)  # an epoch's last batch may be small
        return [part.tolist() for part in np.array_split(order, count)]
