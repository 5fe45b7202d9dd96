"""Direct preference optimization (Rafailov et al., 2023), and IPO (Azar et al., 2023).

The reference is the policy before its first step, so no second model is ever in memory.
"""

from dataclasses import replace

from torch import Tensor

from rlhf.batch import Pairs
from rlhf.checkpoint.store import Stateful
from rlhf.config.schema import DPOConfig
from rlhf.data.examples import Examples
from rlhf.engine.update import LossTerm
from rlhf.metrics import LossOutput, means, measure
from rlhf.models.policy import Policy
from rlhf.objectives.preferences import dpo_loss, ipo_loss
from rlhf.precision.dtypes import to_device
from rlhf.results import EvalResult, StepResult
from rlhf.run import Run
from rlhf.trainers.specs import policy_and_data
from rlhf.trainers.supervised.references import reference_logprobs, summed_logprobs


class DPO:
    def __init__(self, run: Run) -> None:
        assert isinstance(run.config, DPOConfig)
        spec, self.data = policy_and_data(run)
        self._settings = run.config.dpo
        self.runtime = run.make_runtime([spec], self.data.longest)
        self.policy = self.runtime.load_trained(spec)
        references = reference_logprobs(run, self.policy, self.data, self._logprobs)
        self._train_references, self._eval_references = references
        self.state: dict[str, Stateful] = {}

    def step(self, rows: list[int], step: int) -> StepResult:
        # A side's label is its log-prob under the reference model.
        batch = replace(self.data.train.pairs(rows), labels=self._train_references[rows].flatten())
        stats = self.runtime.updater.step(LossTerm(self.policy, batch, self._loss))
        return StepResult(sum(batch.sizes), stats.loss, metrics=stats.metrics())

    def evaluate(self, examples: Examples) -> EvalResult:
        batch = replace(
            examples.pairs(range(len(examples))), labels=self._eval_references.flatten()
        )
        stats = self.policy.evaluate(batch, self._loss)
        return EvalResult({"loss": stats.mean_loss} | means(stats.metrics))

    def _logprobs(self, examples: Examples, rows: list[int]) -> Tensor:
        """[B, 2] the log-prob of each pair's chosen and rejected response."""
        return self.policy.infer(
            examples.pairs(rows),
            lambda policy, pairs: summed_logprobs(policy, pairs.sequences).view(-1, 2),
            as_in_training=examples is self.data.train,
        )

    def _loss(self, policy: Policy, batch: Pairs) -> LossOutput:
        beta = self._settings.beta
        logprobs = summed_logprobs(policy, batch.sequences)
        log_ratios = logprobs - batch.labels
        loss_fn = dpo_loss
        if self._settings.loss == "ipo":
            lengths = to_device(batch.sequences.response_lengths, logprobs.device)
            log_ratios = log_ratios / lengths
            loss_fn = ipo_loss
        chosen, rejected = batch.sides(log_ratios)
        metrics = {
            "accuracy": measure(chosen > rejected),
            "margin": measure(beta * (chosen - rejected)),
            "dpo/chosen_reward": measure(beta * chosen),
            "dpo/rejected_reward": measure(beta * rejected),
            "dpo/chosen_logprob": measure(batch.sides(logprobs)[0]),
        }
        return LossOutput(loss_fn(chosen, rejected, beta), metrics)
