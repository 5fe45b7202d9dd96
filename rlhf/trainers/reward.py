"""Reward modelling: score the chosen response above the rejected one."""

from functools import partial

from torch import Tensor

from rlhf.batch import Pairs
from rlhf.checkpoint.blueprint import note_if_not_stock
from rlhf.checkpoint.store import Stateful
from rlhf.data.examples import Examples
from rlhf.engine.update import Term
from rlhf.metrics import Metrics, means, measure, measure_mean, spread
from rlhf.models.scorer import Scorer
from rlhf.objectives.losses import pairwise_loss
from rlhf.run import Run
from rlhf.tracking.report import Report


class RewardModelling:
    def __init__(self, run: Run) -> None:
        source = run.find_model("model.path", run.config.model.path)
        source.require_causal()
        note_if_not_stock(source.config)
        self.data = run.load_data(source)
        self.state: dict[str, Stateful] = {}
        load = partial(Scorer.load, source, run.body_options(trained=True), seed=run.config.seed)
        self.scorer = run.runtime.trainable("reward", load, source.dtype, run.config.optimizer)
        self._update = run.runtime.update

    def step(self, rows: list[int], step: int) -> Report:
        batch = self.data.train.pairs(rows)
        metrics = self._update(Term(self.scorer, batch, loss))
        return Report(_summary(metrics) | {"tokens": sum(batch.sizes)})

    def evaluate(self, examples: Examples) -> Report:
        return Report(_summary(self.scorer.evaluate(examples.pairs(range(len(examples))), loss)))


def loss(scorer: Scorer, batch: Pairs) -> tuple[Tensor, Metrics]:
    scores = scorer.scores(batch.sequences)
    chosen, rejected = batch.sides(scores)
    value = pairwise_loss(chosen, rejected)
    return value, {
        "loss": measure_mean(value, batch.count),
        "accuracy": measure(chosen > rejected),
        "margin": measure(chosen - rejected),
        "score": measure(scores),
    }


def _summary(metrics: Metrics) -> dict[str, float]:
    scores = spread("score", metrics.pop("score"))
    return means(metrics) | scores
