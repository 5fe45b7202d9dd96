"""Supervised fine-tuning: the mean negative log-likelihood of the response tokens."""

from functools import partial

from torch import Tensor

from rlhf.batch import Sequences
from rlhf.checkpoint.store import Stateful
from rlhf.data.examples import Examples
from rlhf.engine.update import Term
from rlhf.metrics import Metrics, means, measure
from rlhf.models.policy import Policy, require_policy
from rlhf.precision import masked_mean
from rlhf.run import Run
from rlhf.tracking.report import Report


class SFT:
    def __init__(self, run: Run) -> None:
        source = run.find_model("model.path", run.config.model.path)
        require_policy(source)
        self.data = run.load_data(source)
        self.state: dict[str, Stateful] = {}
        load = partial(Policy.load, source, run.body_options(trained=True))
        self.policy = run.runtime.trainable("policy", load, source.dtype, run.config.optimizer)
        self._update = run.runtime.update

    def step(self, rows: list[int], step: int) -> Report:
        batch = self.data.train.sequences(rows)
        metrics = self._update(Term(self.policy, batch, loss))
        return Report(means(metrics) | {"tokens": sum(batch.sizes)})

    def evaluate(self, examples: Examples) -> Report:
        return Report(means(self.policy.evaluate(examples.sequences(range(len(examples))), loss)))


def loss(policy: Policy, batch: Sequences) -> tuple[Tensor, Metrics]:
    surprise = -policy.likelihoods(batch)
    return masked_mean(surprise, batch.mask), {"loss": measure(surprise, batch.mask)}
