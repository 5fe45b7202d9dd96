"""PPO-Lagrangian (Dai et al., 2023): raise the reward while the mean cost stays under a threshold.

Reward and cost each have a critic. A multiplier, which grows while the cost is too high, weighs
their advantages against each other.
"""

from dataclasses import replace
from typing import Any

from rlhf.checkpoint.store import Stateful
from rlhf.config.schema import PPOLagConfig
from rlhf.episodes import Rollout
from rlhf.metrics import Clock
from rlhf.objectives.advantages import whiten
from rlhf.objectives.lagrange import Multiplier
from rlhf.objectives.scores import ScoreShaper
from rlhf.rewards.totals import SignalScores
from rlhf.run import Run
from rlhf.trainers.rl.actor import ActorSpec
from rlhf.trainers.rl.critic import CriticSpec
from rlhf.trainers.rl.learner import Learner, TrainingResult
from rlhf.trainers.rl.policy_loss import PolicyLoss
from rlhf.trainers.rl.trainer import RLTrainer, shaped_reward_metric


class PPOLag(RLTrainer):
    def __init__(self, run: Run, **from_program: Any) -> None:
        config = run.config
        assert isinstance(config, PPOLagConfig)
        policy_loss = PolicyLoss(run, config, from_program.get("policy_loss"))
        actor_spec = ActorSpec(run, config, from_program, with_value_head=config.critic.shared)
        critic_spec = CriticSpec(run, actor_spec, "reward", config.critic)
        cost_critic_spec = CriticSpec(run, actor_spec, "cost", config.cost_critic)
        models = actor_spec.models + critic_spec.models + cost_critic_spec.models
        actor = actor_spec.load(run.make_runtime(models, actor_spec.longest_row))
        self.critic = critic_spec.load(actor, config.ppo)
        self.cost_critic = cost_critic_spec.load(actor, config.ppo)
        self.learner, self._config = Learner(run, config, actor, policy_loss), config
        rule = config.lagrange
        self._multiplier = Multiplier(rule.init, rule.threshold, rule.lr, rule.max, rule.window)
        self._cost_shaper = ScoreShaper(config.cost.clip, config.cost.scale)
        state: dict[str, Stateful] = {
            **self.learner.state,
            "lagrange": self._multiplier,
            "costs": self._cost_shaper.moments,
        }
        super().__init__(actor, state)

    def train_on_rollout(
        self, rollout: Rollout, scores: SignalScores, step: int, clock: Clock
    ) -> TrainingResult:
        learner, multiplier = self.learner, self._multiplier
        multiplier.observe(scores["cost"].totals.tolist())
        if step > self._config.lagrange.delay:
            multiplier.update()

        minibatches = learner.minibatches(rollout, step)
        shaped = learner.shaped_scores(rollout, scores["reward"])
        costs = self._cost_shaper(
            scores["cost"].by_token, rollout.response_lengths, rollout.finished
        )
        with clock("experience"):
            experience = learner.old_and_reference_logprobs(rollout, minibatches)
            penalty = learner.kl_penalty(experience)
            values, reward_advantages, returns = self.critic.estimate(
                rollout, rollout.on_each_branch(shaped) - penalty, minibatches
            )
            cost_values, cost_advantages, cost_returns = self.cost_critic.estimate(
                rollout, rollout.on_each_branch(costs) + penalty, minibatches
            )
            advantages = multiplier.combine(reward_advantages, cost_advantages)
            if self._config.ppo.whiten_advantages:
                advantages = whiten(advantages)
            experience = replace(experience, advantages=advantages, values=values, returns=returns)
            cost_experience = replace(experience, values=cost_values, returns=cost_returns)
        with clock("update"):
            critics = [(self.critic, experience), (self.cost_critic, cost_experience)]
            cause = self._oversized_score(scores)
            result = learner.train(experience, minibatches, step, cause, critics)
        return result.with_metrics(
            shaped_reward_metric(shaped, rollout)
            | self.critic.metrics(values, returns)
            | self.cost_critic.metrics(cost_values, cost_returns)
            | {"lagrange/multiplier": multiplier.value, "lagrange/mean_cost": multiplier.mean_cost}
        )
