"""Proximal policy optimization (Schulman et al., 2017) for language models (Ziegler et al., 2019).

A step samples a response for each prompt, scores it, turns the scores into an advantage for each
token, and trains the policy and the critic on those. Per-token tensors are [B, R].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.batch import Experience, Rollout, Sequences, join_rows
from rlhf.checkpoint.store import Stateful
from rlhf.config.schema import PPOConfig
from rlhf.data.examples import Examples
from rlhf.engine.engine import Engine, M
from rlhf.engine.update import Term
from rlhf.metrics import Clock, Metrics, means, measure, measure_mean, merge, spread
from rlhf.models.policy import Policy
from rlhf.models.scorer import Scorer
from rlhf.objectives.advantages import explained_variance, gae, with_kl_penalty
from rlhf.objectives.kl import KLController, kl_estimate
from rlhf.objectives.losses import importance_weights, policy_loss
from rlhf.objectives.scores import ScoreShaper
from rlhf.precision import masked_mean, masked_whiten, value_loss
from rlhf.run import Run
from rlhf.tracking.report import Report
from rlhf.trainers.actor import Actor, describe
from rlhf.trainers.critic import choose_critic, load_critic
from rlhf.trainers.drift import DriftWatch


class PPO:
    def __init__(self, run: Run, reward: Any = None, metrics: Any = None) -> None:
        assert isinstance(run.config, PPOConfig)
        self.config = config = run.config
        self.actor = Actor(run, config, reward, metrics)
        critic = choose_critic(run, config.critic, self.actor)
        self.actor.load()
        self.data, self.policy = self.actor.data, self.actor.policy
        self.critic = load_critic(run, config.critic, critic)
        self.kl = KLController(config.kl.coef, config.kl.target, config.kl.horizon)
        scores = config.reward
        self.shape = ScoreShaper(scores.clip, scores.scale, scores.unfinished_penalty)
        self.state: dict[str, Stateful] = {"kl": self.kl, "scores": self.shape}
        self._update, self._drift = run.runtime.update, DriftWatch(config.ppo.clip)
        # With one update a rollout, the policy that is trained is the old policy.
        self._on_policy = config.ppo.epochs == config.ppo.minibatches == 1

    def step(self, rows: list[int], step: int) -> Report:
        clock = Clock()
        with clock("rollout"):
            rollout = self.actor.rollout(rows, step)
        with clock("reward"):
            scored = self.actor.score(rollout)
            scores = self.shape(scored.by_token, rollout.sequences.mask, rollout.finished)
        epochs = [self._minibatches(len(rows), step, e) for e in range(self.config.ppo.epochs)]
        with clock("experience"):
            experience = self._experience(rollout, scores, epochs[0])
        with clock("update"):
            updates = [self._train(experience[rows]) for epoch in epochs for rows in epoch]

        logged = self._summarize(experience, updates)
        logged["reward/shaped"] = scores.sum(1).mean().item()
        self._drift.check(logged)
        self.kl.update(logged["kl"], len(rows))
        return describe(rollout, scored) | Report(logged | clock.seconds)

    def evaluate(self, examples: Examples) -> Report:
        return self.actor.evaluate(examples)

    def _experience(
        self, rollout: Rollout, scores: Tensor, minibatches: list[list[int]]
    ) -> Experience:
        ppo, sequences, mask = self.config.ppo, rollout.sequences, rollout.sequences.mask

        def infer(engine: Engine[M], read: Callable[[M, Sequences], Tensor]) -> Tensor:
            # Rounding depends on a batch's shape. Using the first epoch's own minibatches makes
            # the first ratio exactly 1, and the first KL exactly 0, also in 16 bits.
            return join_rows((rows, engine.infer(sequences[rows], read)) for rows in minibatches)

        logprobs = rollout.logprobs if self._on_policy else infer(self.policy, Policy.logprobs)
        reference = infer(self.actor.reference, Policy.logprobs)
        values = infer(self.critic, Scorer.values)

        kl = kl_estimate(logprobs, reference, mask, self.config.kl.estimator)
        rewards = with_kl_penalty(scores, kl, mask, self.kl.coef)
        advantages, returns = gae(rewards, values, mask, ppo.gamma, ppo.lam)
        if ppo.whiten_advantages:
            advantages = masked_whiten(advantages, mask)  # every rank holds the whole rollout
        return Experience(
            sequences, mask, logprobs, rollout.logprobs, reference, values, advantages, returns
        )

    def _train(self, batch: Experience) -> Metrics:
        policy = Term(self.policy, batch, self._policy_loss)
        return self._update(policy, Term(self.critic, batch, self._critic_loss))

    def _policy_loss(self, policy: Policy, batch: Experience) -> tuple[Tensor, Metrics]:
        ppo, mask, advantages = self.config.ppo, batch.mask, batch.advantages
        logprobs, entropy = policy.logprobs_and_entropy(batch.sequences)
        old = logprobs.detach() if self._on_policy else batch.logprobs
        sampled = batch.sampler_logprobs
        if ppo.importance_cap is not None:
            advantages = advantages * importance_weights(old, sampled, mask, ppo.importance_cap)
        loss, clipped = policy_loss(logprobs, old, advantages, mask, ppo.clip)
        return loss - ppo.entropy_coef * masked_mean(entropy, mask), {
            "kl": measure(kl_estimate(old, batch.reference_logprobs, mask).sum(1)),
            "entropy": measure(entropy, mask),
            "ppo/policy_loss": measure_mean(loss, batch.count),
            "ppo/clip_fraction": measure(clipped, mask),
            "ppo/log_ratio": measure((logprobs - old).abs(), mask),
            "precision/sampler_gap": measure((sampled - old).abs(), mask),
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

    def _summarize(self, experience: Experience, updates: list[Metrics]) -> dict[str, float]:
        ppo, logged = self.config.ppo, means(merge(updates))
        values, returns, mask = experience.values, experience.returns, experience.mask
        critic, bonus = logged["critic/value_loss"], logged["entropy"]
        return logged | {
            "loss": logged["ppo/policy_loss"] + ppo.value_coef * critic - ppo.entropy_coef * bonus,
            "kl_coef": self.kl.coef,
            "precision/first_log_ratio": updates[0]["ppo/log_ratio"].mean.item(),
            "critic/explained_variance": explained_variance(values, returns, mask).item(),
            **spread("values", measure(values, mask)),
            **spread("returns", measure(returns, mask)),
        }

    def _minibatches(self, rows: int, step: int, epoch: int) -> list[list[int]]:
        order = np.random.default_rng([self.config.seed, step, epoch]).permutation(rows)
        count = min(self.config.ppo.minibatches, rows)  # an epoch's last batch may be small
        return [part.tolist() for part in np.array_split(order, count)]
