"""The policy update that every RL method makes, once it has its advantages."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rlhf.batch import Sequences
from rlhf.checkpoint.store import Stateful
from rlhf.config.schema import RLConfig
from rlhf.engine.update import LossTerm, UpdateStats
from rlhf.episodes import Rollout
from rlhf.metrics import LossOutput, measure
from rlhf.models.policy import Policy
from rlhf.objectives.kl import KLController, kl_estimate
from rlhf.objectives.losses import episode_weights, importance_weights, kl_loss
from rlhf.objectives.scores import ScoreShaper
from rlhf.precision import masked_mean
from rlhf.precision.statistics import stats_of_mean
from rlhf.rewards.totals import BatchScores
from rlhf.run import Run
from rlhf.trainers.rl.actor import Actor
from rlhf.trainers.rl.critic import Critic
from rlhf.trainers.rl.experience import Experience, ExperienceRows, Minibatches, PaddedExperience
from rlhf.trainers.rl.old_logprobs import OldLogprobs, choose_old_logprobs
from rlhf.trainers.rl.policy_loss import PolicyLoss
from rlhf.trainers.rl.skipping import with_skipped
from rlhf.trainers.supervised import sft

# For a critic that is a value head on the policy: its loss, from the values [B, R] that the
# policy's forward pass gives.
ValueHeadLoss = Callable[[Tensor, PaddedExperience], LossOutput]


@dataclass(frozen=True)
class TrainingResult:
    """The result of all optimizer steps on one rollout. See `StepResult` for its fields."""

    loss: float
    kl: float | None
    metrics: dict[str, float]
    advantages: Tensor  # [N] what the policy was trained on

    def with_metrics(self, more: dict[str, float]) -> "TrainingResult":
        return replace(self, metrics=self.metrics | more)


class Learner:
    """Shapes the scores, computes the policy's loss, and takes the optimizer steps."""

    def __init__(
        self,
        run: Run,
        config: RLConfig,
        actor: Actor,
        policy_loss: PolicyLoss,
        kl_in_loss: bool = False,
    ) -> None:
        """With `kl_in_loss`, the loss has the KL penalty. Otherwise the rewards do."""
        self._config, self._actor, self._kl_in_loss = config, actor, kl_in_loss
        self._policy_loss = policy_loss
        self._kl = KLController(config.kl.coef, config.kl.target, config.kl.horizon)
        self._estimator = str(config.kl.estimator)
        if self._estimator == "auto":
            self._estimator = "k3" if kl_in_loss else "k1"
        reward = config.reward
        self._shaper = ScoreShaper(reward.clip, reward.scale, reward.unfinished_penalty)
        self.state: dict[str, Stateful] = {"kl": self._kl, "scores": self._shaper.moments}
        self._ptx_order = None
        if actor.ptx_data:
            minibatch = math.ceil(config.train.batch_size * config.samples / config.ppo.minibatches)
            self._ptx_order = run.order(actor.ptx_data, config.ptx.batch_size or minibatch)

    def minibatches(self, rollout: Rollout, step: int) -> Minibatches:
        ppo, seed = self._config.ppo, (self._config.seed, step)
        return Minibatches.shuffled(rollout.rows_by_episode(), ppo.epochs, ppo.minibatches, seed)

    def shaped_scores(self, rollout: Rollout, scored: BatchScores) -> Tensor:
        """[N] the scores, clipped, scaled, and penalized if the response was cut off."""
        return self._shaper(scored.by_token, rollout.response_lengths, rollout.finished)

    def old_and_reference_logprobs(
        self, rollout: Rollout, minibatches: Minibatches, whitens_kl: bool = False
    ) -> Experience:
        """Start the rollout's `Experience` with these log-probs. The trainer adds the advantages.

        For `whitens_kl`, see `choose_old_logprobs`.
        """
        actor, sequences = self._actor, rollout.sequences
        lags = actor.policy.version - rollout.versions
        source = choose_old_logprobs(
            is_on_policy=not lags.any(),
            is_exact=actor.runtime.numerics.is_exact,
            has_importance_cap=self._config.ppo.importance_cap is not None,
            optimizer_steps=len(minibatches),
            depends_on_timing=rollout.depends_on_timing or any(len(x.turns) > 1 for x in rollout),
            has_kl_in_reward=not self._kl_in_loss and self._kl.coef > 0,
            whitens_kl=whitens_kl,
        )
        # Rounding depends on a batch's shape, so these passes use the minibatches that training
        # will use first. With numerics.exact, the shape makes no difference.
        first_epoch = None if actor.runtime.numerics.is_exact else minibatches.first_epoch
        from_sampler = source is OldLogprobs.SAMPLER
        old = rollout.logprobs if from_sampler else None
        if source is OldLogprobs.EXTRA_PASS:
            old = actor.logprobs(sequences, first_epoch)
        reference = (
            actor.reference_logprobs(sequences, first_epoch) if actor.has_reference else None
        )
        return Experience(
            sequences,
            rollout.logprobs,
            lags,
            old,
            reference,
            old_from_sampler=from_sampler,
            episode_of_row=rollout.episode_of_row,
        )

    def kl_penalty(self, experience: Experience) -> Tensor:
        """[N] β·KL at every token, to be subtracted from the rewards (Ziegler et al., 2019).

        Where no pass has computed the old log-probs, the sampler's stand in for them.
        """
        old = experience.old_logprobs
        logprobs = experience.sampler_logprobs if old is None else old
        if experience.reference_logprobs is None:
            return torch.zeros_like(logprobs)
        kl = kl_estimate(logprobs, experience.reference_logprobs, estimator=self._estimator)
        return kl.mul_(self._kl.coef)

    def train(
        self,
        experience: Experience,
        minibatches: Minibatches,
        step: int,
        likely_cause: str | None,
        critics: Sequence[tuple[Critic, Experience]] = (),
    ) -> TrainingResult:
        """Take an optimizer step of the policy and the critics for each minibatch.

        Args:
            experience: The rollout, with the policy's advantages filled in.
            likely_cause: What to report if an optimizer step overflows.
            critics: Pairs of a critic and the experience that holds its values and returns. In
                PPO-Lagrangian these differ between the two critics.
        """
        config, updates = self._config, list[UpdateStats]()
        value_head_loss = next((critic.loss for critic, _ in critics if critic.is_value_head), None)
        for rows in minibatches:
            weights = self._weights(experience, rows)
            batch = ExperienceRows(experience, rows, weights, minibatches.skipped)
            terms = [LossTerm(self._actor.policy, batch, partial(self._loss, value_head_loss))]
            terms += self._ptx_terms(step, len(updates))
            terms += [
                LossTerm(
                    critic.engine,
                    replace(batch, experience=critic_experience),
                    critic.separate_critic_loss,
                )
                for critic, critic_experience in critics
                if critic.engine is not None
            ]
            update = self._actor.runtime.updater.step(*terms, likely_cause=likely_cause)
            updates.append(with_skipped(update, batch, config.ppo.loss))

        stats = UpdateStats.merge(updates)
        policy_stats = stats.terms[0]
        episodes, kl = experience.episode_of_row[-1] + 1, None
        if policy_stats.kl is not None:  # it is a mean over branches
            kl = policy_stats.kl.mean.item() * (len(experience.sequences) / episodes)
        metrics = stats.metrics() | {"kl_coef": self._kl.coef}
        if experience.lags.any() or config.rollout.may_lag:
            metrics["rollout/lag"] = experience.lags.double().mean().item()
        del metrics["precision/sampler_gap"]
        metrics |= _rounding_metrics(updates, experience)
        if kl is not None:
            self._kl.update(kl, episodes)
        assert experience.advantages is not None
        return TrainingResult(stats.loss, kl, metrics, experience.advantages)

    def _weights(self, experience: Experience, rows: list[int]) -> Tensor:
        """The weight of each row of a minibatch, which is its episode's."""
        episodes = torch.tensor([experience.episode_of_row[row] for row in rows])
        _, places = episodes.unique(return_inverse=True)
        lengths = places.bincount(experience.sequences.response_lengths[rows].double()).long()
        config = self._config
        return episode_weights(lengths, config.ppo.average, config.rollout.new_tokens)[places]

    def _loss(
        self, value_head_loss: ValueHeadLoss | None, policy: Policy, batch: PaddedExperience
    ) -> LossOutput:
        """The policy's loss on one micro-batch. Tensors are [B, R]."""
        ppo, mask, reference = self._config.ppo, batch.mask, batch.reference_logprobs
        trains_entropy = bool(ppo.entropy_coef) or self._policy_loss.takes("entropy")
        logprobs, entropy, values = policy.outputs(batch.sequences, trains_entropy)
        old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
        weights, metrics = batch.weights.expand_as(logprobs), {}
        if ppo.importance_cap is not None:
            correction, capped = importance_weights(
                old,
                batch.sampler_logprobs,
                mask,
                ppo.importance_cap,
                ppo.importance_level,
                ppo.importance_mode,
            )
            weights, metrics["ppo/capped_fraction"] = weights * correction, measure(capped, mask)

        offered = {
            "logprobs": logprobs,
            "old_logprobs": old,
            "advantages": batch.advantages,
            "sampler_logprobs": batch.sampler_logprobs,
            "reference_logprobs": reference,
            "entropy": entropy,
        }
        surrogate = self._policy_loss(offered, mask, weights, batch.count)
        loss = surrogate.loss - ppo.entropy_coef * masked_mean(entropy, mask)
        if self._kl_in_loss and reference is not None and self._kl.coef:
            penalty = kl_loss(logprobs, old, reference, weights, mask, self._estimator)
            loss = loss + self._kl.coef * penalty
        metrics |= {
            "entropy": measure(entropy, mask),
            "ppo/policy_loss": stats_of_mean(surrogate.loss, batch.count),
            **surrogate.metrics,
            "ppo/log_ratio": measure((logprobs - old).abs(), mask),
        }
        gap = batch.sampler_logprobs - (logprobs if batch.old_from_sampler else old)
        metrics["precision/sampler_gap"] = measure(gap.abs(), mask & (batch.lags == 0))
        if value_head_loss is not None:
            assert values is not None
            value_output = value_head_loss(values, batch)
            loss, metrics = loss + value_output.loss, metrics | value_output.metrics
        kl = None if reference is None else measure(kl_estimate(old, reference, mask).sum(1))
        return LossOutput(loss, metrics, kl=kl, errors=surrogate.errors)

    def _ptx_terms(self, step: int, minibatch: int) -> list[LossTerm]:
        """The language-model loss on `ptx.data`, if there is any (Ouyang et al., 2022)."""
        config, data = self._config, self._actor.ptx_data
        if data is None or self._ptx_order is None:
            return []

        def loss(policy: Policy, batch: Sequences) -> LossOutput:
            plain = sft.loss(policy, batch).loss
            metrics = {"ptx/loss": stats_of_mean(plain, batch.count)}
            return LossOutput(config.ptx.coef * plain, metrics)

        updates_so_far = (step - 1) * config.ppo.epochs * config.ppo.minibatches + minibatch
        batch = data.train.sequences(self._ptx_order.batch(updates_so_far + 1))
        return [LossTerm(self._actor.policy, batch, loss)]


def _rounding_metrics(updates: Sequence[UpdateStats], experience: Experience) -> dict[str, float]:
    """How far passes with the same weights differ, on the tokens that those weights sampled."""
    # If the old log-probs are the sampler's, the gap is measured on the training pass. Only the
    # first optimizer step still has the weights that sampled.
    before_training = updates[0] if experience.old_from_sampler else UpdateStats.merge(updates)
    gap, metrics = before_training.terms[0].metrics["precision/sampler_gap"], {}
    if gap.count:
        metrics["precision/sampler_gap"] = gap.mean.item()
        metrics["precision/sampler_gap_max"] = gap.max.item()
    if not experience.lags.any():
        metrics["precision/first_log_ratio"] = updates[0].metrics()["ppo/log_ratio"]
    return metrics
