"""Proximal policy optimization (Schulman et al., 2017) for language models (Ziegler et al., 2019).

An episode's shaped score, less a KL penalty at each token, becomes an advantage for each token.
The policy is then trained on the clipped objective (`Learner`), and the critic on the clipped value
loss (`Critic`).
"""

from dataclasses import replace
from typing import Any

from rlhf.config.schema import PPOConfig
from rlhf.episodes import Rollout
from rlhf.metrics import Clock
from rlhf.objectives.advantages import whiten
from rlhf.rewards.totals import SignalScores
from rlhf.run import Run
from rlhf.trainers.rl.actor import ActorSpec
from rlhf.trainers.rl.critic import CriticSpec
from rlhf.trainers.rl.learner import Learner, TrainingResult
from rlhf.trainers.rl.policy_loss import PolicyLoss
from rlhf.trainers.rl.trainer import RLTrainer, shaped_reward_metric


class PPO(RLTrainer):
    """`from_program` has what a Python program passed to the trainer: see `ActorSpec`."""

    def __init__(self, run: Run, **from_program: Any) -> None:
        config = run.config
        assert isinstance(config, PPOConfig)
        policy_loss = PolicyLoss(run, config, from_program.get("policy_loss"))
        actor_spec = ActorSpec(run, config, from_program, with_value_head=config.critic.shared)
        critic_spec = CriticSpec(run, actor_spec, "reward", config.critic)
        runtime = run.make_runtime(actor_spec.models + critic_spec.models, actor_spec.longest_row)
        actor = actor_spec.load(runtime)
        self.critic = critic_spec.load(actor, config.ppo)
        self.learner, self._ppo = Learner(run, config, actor, policy_loss), config.ppo
        super().__init__(actor, self.learner.state)

    def train_on_rollout(
        self, rollout: Rollout, scores: SignalScores, step: int, clock: Clock
    ) -> TrainingResult:
        learner, critic = self.learner, self.critic
        minibatches = learner.minibatches(rollout, step)
        shaped = learner.shaped_scores(rollout, scores["reward"])
        metrics = shaped_reward_metric(shaped, rollout)
        with clock("experience"):
            experience = learner.old_and_reference_logprobs(rollout, minibatches)
            rewards = rollout.on_each_branch(shaped) - learner.kl_penalty(experience)
            values, advantages, returns = critic.estimate(rollout, rewards, minibatches)
            if self._ppo.whiten_advantages:
                advantages = whiten(advantages)
            experience = replace(experience, advantages=advantages, values=values, returns=returns)
        with clock("update"):
            cause = self._oversized_score(scores)
            result = learner.train(experience, minibatches, step, cause, [(critic, experience)])
        return result.with_metrics(metrics | critic.metrics(values, returns))
