"""What every RL method has: prompts, a policy and its reference, a sampler and rewards."""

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
from rlhf.rewards.mixture import Mixture, Scored, find_parts, logged_means, specs_of
from rlhf.rewards.scores import items_of
from rlhf.rollout.rollouts import Rollouts, make_rules
from rlhf.run import Run
from rlhf.tracking.report import Report, Sample

_TRAIN, _EVAL = 1, 2  # keep the two kinds of random stream apart


class Actor:
    def __init__(self, run: Run, config: PPOConfig, reward: Any, metrics: Any) -> None:
        """This finds what is wrong with the inputs. It leaves the weights to `load`."""
        self._run, self._config = run, config
        self.source = run.find_model("model.path", config.model.path)
        require_policy(self.source)
        rewards = find_parts(specs_of(config.reward), reward, run.find_model)
        watched = find_parts(config.reward.metrics, metrics, run.find_model)
        self.data = run.load_data(self.source)
        self._rules = make_rules(config.rollout, self.data.chat)
        self.rewards, self._metrics = (
            Mixture(parts, self.data.train.columns, self.data.chat, run.runtime)
            for parts in (rewards, watched)
        )

    def load(self) -> None:
        config, runtime = self._config, self._run.runtime
        frozen, trained = (self._run.body_options(trained) for trained in (False, True))
        self.rewards.load(frozen)
        self._metrics.load(frozen)
        load = partial(Policy.load, self.source, temperature=config.rollout.temperature)
        self.reference = runtime.frozen("reference", partial(load, frozen))
        stored = self.source.dtype
        self.policy = runtime.trainable("policy", partial(load, trained), stored, config.optimizer)
        self._rollouts = Rollouts(self.policy, config.rollout, self._rules, self.data.chat)

    def rollout(self, rows: list[int], step: int) -> Rollout:
        return self._rollouts(self.data.train.prompts(rows), (self._config.seed, _TRAIN, step))

    def score(self, rollout: Rollout) -> Scored:
        return self.rewards(items_of(rollout))

    def evaluate(self, examples: Examples) -> Report:
        """Every evaluation uses the same random numbers, so what differs is the policy."""
        rows, size = range(len(examples)), self._config.train.batch_size
        columns, rewards, metrics, samples = [], [], [], []
        for start in rows[::size]:
            prompts = examples.prompts(rows[start : start + size])
            rollout = self._rollouts(prompts, (self._config.seed, _EVAL, start))
            rewards.append(self.score(rollout))
            metrics.append(self._metrics(items_of(rollout), required=False))
            sequences, totals = rollout.sequences, rewards[-1].totals
            logprobs = self.policy.infer(sequences, Policy.logprobs)
            reference = self.reference.infer(sequences, Policy.logprobs)
            kl = kl_estimate(logprobs, reference, sequences.mask).sum(1)
            columns.append(torch.stack([totals, kl, sequences.response_lengths, rollout.finished]))
            samples += _samples(rollout, totals)
        names = ("reward", "kl", "response/length", "response/finished")
        logged = dict(zip(names, torch.cat(columns, 1).mean(1).tolist(), strict=True))
        logged |= logged_means("reward", rewards) | logged_means("metric", metrics)
        return Report(logged, samples)


def describe(rollout: Rollout, scored: Scored) -> Report:
    metrics = {
        **spread("reward", measure(scored.totals)),
        **logged_means("reward", [scored]),
        "response/length": rollout.sequences.response_lengths.float().mean().item(),
        "response/finished": rollout.finished.float().mean().item(),
        "tokens": sum(rollout.sequences.sizes),
    }
    return Report(metrics, _samples(rollout, scored.totals))


def _samples(rollout: Rollout, scores: Tensor) -> list[Sample]:
    return list(map(Sample, rollout.prompts.prompts, rollout.responses, scores.tolist()))
