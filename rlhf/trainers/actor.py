"""What every RL method has: prompts, a policy and its reference, a sampler and a reward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.batch import Rollout
from rlhf.config.schema import PPOConfig
from rlhf.data.examples import Examples
from rlhf.metrics import measure, spread
from rlhf.models.policy import Policy, require_policy
from rlhf.objectives.kl import kl_estimate
from rlhf.rewards.function import FunctionReward, find_function
from rlhf.rewards.model import Judge, ModelReward, source_of
from rlhf.rollout.rollouts import Rollouts, make_rules
from rlhf.run import Run
from rlhf.tracking.report import Report, Sample
from rlhf.trainers.critic import choose_critic

_TRAIN, _EVAL = 1, 2  # keep the two kinds of random stream apart


class Actor:
    def __init__(self, run: Run, config: PPOConfig, function: Callable[..., Any] | None) -> None:
        self._seed, runtime, rollout = config.seed, run.runtime, config.rollout
        # Everything that can be wrong is looked at before any weights are loaded.
        source = run.find_model("model.path", config.model.path)
        require_policy(source)
        judge = None
        if config.reward.model:
            judge = Judge(run.find_model("reward.model", config.reward.model), config.reward.label)
        elif config.reward.fn:
            function = find_function(config.reward.fn)
        self.data = run.load_data("prompts", source, reserved=rollout.max_new_tokens)
        rules = make_rules(rollout, self.data.chat)
        self.reward: Callable[[Rollout], Tensor]
        if function is not None:
            self.reward = FunctionReward(function, self.data.train.columns, run.ranks)
        reward_source = judge.source if judge else source_of(function)
        self.critic_source = choose_critic(run, config.critic, source, reward_source, self.data.chat)

        frozen, trained = run.body_options(trained=False), run.body_options(trained=True)
        if judge is not None:
            self.reward = ModelReward(judge, runtime.frozen("reward", partial(judge.load, frozen)))
        load = partial(Policy.load, source, temperature=rollout.temperature)
        self.reference = runtime.frozen("reference", partial(load, frozen))
        self.policy = runtime.trainable(
            "policy", partial(load, trained), source.dtype, config.optimizer
        )
        self._rollouts = Rollouts(self.policy, rollout, rules, self.data.chat)
        self._batch_size = config.train.batch_size

    def rollout(self, rows: list[int], step: int) -> Rollout:
        return self._rollouts(self.data.train.prompts(rows), (self._seed, _TRAIN, step))

    def evaluate(self, examples: Examples) -> Report:
        """Every evaluation uses the same random numbers, so what differs is the policy."""
        rows, parts, samples = range(len(examples)), [], []
        for start in rows[:: self._batch_size]:
            prompts = examples.prompts(rows[start : start + self._batch_size])
            rollout = self._rollouts(prompts, (self._seed, _EVAL, start))
            sequences, scores = rollout.sequences, self.reward(rollout)
            logprobs = self.policy.infer(sequences, Policy.logprobs)
            reference = self.reference.infer(sequences, Policy.logprobs)
            kl = kl_estimate(logprobs, reference, sequences.mask).sum(1)
            parts.append(torch.stack([scores, kl, sequences.response_lengths, rollout.finished]))
            samples += _samples(rollout, scores)
        names = ("reward", "kl", "response/length", "response/finished")
        return Report(dict(zip(names, torch.cat(parts, 1).mean(1).tolist(), strict=True)), samples)


def describe(rollout: Rollout, scores: Tensor) -> Report:
    metrics = spread("reward", measure(scores)) | {
        "response/length": rollout.sequences.response_lengths.float().mean().item(),
        "response/finished": rollout.finished.float().mean().item(),
        "tokens": sum(rollout.sequences.sizes),
    }
    return Report(metrics, _samples(rollout, scores))


def _samples(rollout: Rollout, scores: Tensor) -> list[Sample]:
    return list(map(Sample, rollout.prompts.prompts, rollout.responses, scores.tolist()))
