"""What every RL method has: prompts, a policy and its reference, a sampler, and rewards."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.batch import Prompts, Rollout, Sequences
from rlhf.config.schema import RLConfig
from rlhf.data.examples import Examples
from rlhf.errors import RLHFError
from rlhf.inputs import load_ptx_data
from rlhf.metrics import measure, spread
from rlhf.models.policy import Policy, require_policy
from rlhf.models.score_head import NewHead
from rlhf.objectives.kl import kl_estimate
from rlhf.rewards.mixture import Mixture, Scored, logged_means
from rlhf.rewards.parts import find_parts, specs_of
from rlhf.rewards.scores import items_of
from rlhf.rollout.rollouts import Rollouts, make_rules
from rlhf.run import Run
from rlhf.tracking.report import Report, Sample

Scores = dict[str, Scored]  # by signal: "reward", and in safe RLHF "cost"

_TRAIN, _EVAL, _AGAIN = 1, 2, 3  # keep the kinds of random stream apart


class Actor:
    def __init__(self, run: Run, config: RLConfig, given: Mapping[str, Any]) -> None:
        """This finds what is wrong with the inputs. It leaves the weights to `load`.

        `given` holds what a program passed as "reward", "cost" or "metrics".
        """
        self._run, self._config = run, config
        self.source = run.find_model("model.path", config.model.path)
        require_policy(self.source)
        found = {
            name: find_parts(name, specs_of(signal), given.get(name), run.find_model)
            for name, signal in config.signals.items()
        }
        watched = find_parts("reward", config.reward.metrics, given.get("metrics"), run.find_model)
        self.data = data = run.load_data(self.source)
        if data.eval and not found["reward"]:
            raise RLHFError("Evaluation needs a reward. Give the trainer one, or no held-out rows.")
        load_ptx = partial(load_ptx_data, config, self.source, data.chat)
        self.ptx_data = run.read("ptx.data", load_ptx) if config.ptx.coef else None
        self._rules = make_rules(config.rollout, data.chat)
        mixture = partial(Mixture, columns=data.train.columns, chat=data.chat, runtime=run.runtime)
        self.signals = {name: mixture(parts) for name, parts in found.items()}
        self._metrics = mixture(watched)

    def load(self, with_reference: bool = True, with_value_head: bool = False) -> None:
        config, runtime = self._config, self._run.runtime
        frozen, trained = (self._run.body_options(trained) for trained in (False, True))
        for mixture in (*self.signals.values(), self._metrics):
            mixture.load(frozen)
        load = partial(Policy.load, self.source, temperature=config.rollout.temperature)
        self.has_reference, self._reference = with_reference, None
        if with_reference and not trained.tuning:  # or the policy's frozen part serves
            self._reference = runtime.frozen("reference", partial(load, frozen))
        head = NewHead(config.seed) if with_value_head else None
        load = partial(load, trained, is_own_reference=with_reference, value_head=head)
        self.policy = runtime.trainable("policy", load, self.source.dtype, config.optimizer)
        self._rollouts = Rollouts(self.policy, config.rollout, self._rules, self.data.chat)

    def rollout(self, prompts: Prompts, step: int, earlier: int = 0) -> Rollout:
        """`earlier` counts the rollouts that this step has had already."""
        key = (_AGAIN, step, earlier) if earlier else (_TRAIN, step)
        return self._rollouts(prompts.repeated(self._config.samples), (self._config.seed, *key))

    def score(self, rollout: Rollout) -> Scores:
        items = items_of(rollout)
        return {name: mixture(items) for name, mixture in self.signals.items()}

    def logprobs(self, sequences: Sequences) -> Tensor:
        return self.policy.infer(sequences, Policy.logprobs)

    def reference_logprobs(self, sequences: Sequences) -> Tensor:
        if self._reference is None:
            return self.policy.infer(sequences, Policy.reference_logprobs)
        return self._reference.infer(sequences, Policy.logprobs)

    def evaluate(self, examples: Examples) -> Report:
        """Every evaluation uses the same random numbers, so what differs is the policy."""
        rows, size = range(len(examples)), self._config.train.batch_size * self._config.samples
        columns, scores, metrics, samples = [], [], [], []
        for start in rows[::size]:
            prompts = examples.prompts(rows[start : start + size])
            rollout = self._rollouts(prompts, (self._config.seed, _EVAL, start))
            scores.append(self.score(rollout))
            metrics.append(self._metrics(items_of(rollout), required=False))
            columns.append({name: x.totals for name, x in scores[-1].items()} | _shape_of(rollout))
            if self.has_reference:
                sequences = rollout.sequences
                logprobs = self.logprobs(sequences), self.reference_logprobs(sequences)
                columns[-1]["kl"] = kl_estimate(*logprobs, sequences.mask).sum(1)
            samples += _samples(rollout, scores[-1])
        logged = {name: torch.cat([x[name] for x in columns]).mean().item() for name in columns[0]}
        return Report(logged | _parts(scores) | logged_means("metric", metrics), samples)


def describe(rollout: Rollout, scores: Scores) -> Report:
    metrics = {name: x.mean().item() for name, x in _shape_of(rollout).items()} | _parts([scores])
    for name, scored in scores.items():
        metrics |= spread(name, measure(scored.totals))
    return Report(metrics | {"tokens": sum(rollout.sequences.sizes)}, _samples(rollout, scores))


def _shape_of(rollout: Rollout) -> dict[str, Tensor]:
    lengths = rollout.sequences.response_lengths
    return {"response/length": lengths.float(), "response/finished": rollout.finished.float()}


def _parts(batches: Sequence[Scores]) -> dict[str, float]:
    each = (logged_means(name, [scores[name] for scores in batches]) for name in batches[0])
    return {name: mean for means in each for name, mean in means.items()}


def _samples(rollout: Rollout, scores: Scores) -> list[Sample]:
    rewards = scores["reward"].totals.tolist()
    return list(map(Sample, rollout.prompts.prompts, rollout.responses, rewards))
