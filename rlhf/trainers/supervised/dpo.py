"""Direct preference optimization (Rafailov et al., 2023), and IPO (Azar et al., 2023).

The reference is the policy before its first step, so no second model is ever in memory.
"""

from dataclasses import replace

from torch import Tensor

from rlhf.batch import Pairs
from rlhf.config.schema import DPOConfig
from rlhf.data.examples import Examples
from rlhf.engine.engine import Loss
from rlhf.metrics import LossOutput, measure
from rlhf.models.policy import Policy
from rlhf.objectives.preferences import dpo_loss, ipo_loss
from rlhf.precision.dtypes import to_device
from rlhf.run import Run
from rlhf.trainers.supervised.references import reference_logprobs, summed_logprobs
from rlhf.trainers.supervised.sft import SFT


class DPO(SFT):
    def __init__(self, run: Run) -> None:
        assert isinstance(run.config, DPOConfig)
        super().__init__(run)
        self._settings = run.config.dpo
        references = reference_logprobs(run, self.policy, self.data, self._logprobs)
        self._train_references, self._eval_references = references

    def _batch_and_loss(self, examples: Examples, rows: list[int]) -> tuple[Pairs, Loss[Policy]]:
        """A side's label is its log-prob under the reference model."""
        table = self._train_references if examples is self.data.train else self._eval_references
        return replace(examples.pairs(rows), labels=table[rows].flatten()), self._loss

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
