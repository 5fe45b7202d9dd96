"""`rlhf eval` for reward models: how well they rank held-out pairs."""

import itertools
import logging
from typing import Any

import numpy as np

from rlhf.batch import Messages
from rlhf.config.data import ASSUMED_TOKENS
from rlhf.config.schema import RLConfig
from rlhf.data.layouts.columns import Kind
from rlhf.data.untokenized import UntokenizedRow, read_untokenized
from rlhf.errors import RLHFError
from rlhf.inference import statistics
from rlhf.job import Job
from rlhf.models.loading.source import Source
from rlhf.models.normalizer import is_cost_model
from rlhf.rewards.scores import Interaction, RewardInput, tokenize_response
from rlhf.rewards.spec import RewardModelSpec
from rlhf.tracking.terminal import progress

log = logging.getLogger(__name__)

_BATCH_SIZE = 256  # responses that are scored between two updates of the progress bar


def evaluate_reward_models(
    job: Job,
    config: RLConfig,
    sources: list[Source],
    label: str | None,
    pair: bool | None,
    limit: int | None,
) -> dict[str, Any]:
    """Measure accuracy, calibration and length bias on the pairs in `config.data`. Collective.

    `sources` are reward models or cost models. One is in memory at a time. The result is what
    `rlhf eval --json` prints.
    """
    if len(set(map(is_cost_model, sources))) > 1:
        raise RLHFError("Cost models and reward models rank by different labels. Name one kind.")
    # Calibration reads a margin as a logit, which it is only before the scores are normalized.
    specs = [RewardModelSpec(source, label, normalize=False, pair=pair) for source in sources]
    for spec in specs:
        spec.require_one_score()
    with job.ranks.together():
        kind = Kind.SAFETY if is_cost_model(sources[0]) else Kind.PAIRS
        responses = _read_pairs(config, kind, limit)
    scores = np.stack([_scores(job, spec, responses) for spec in specs])
    margins = scores[:, 0::2] - scores[:, 1::2]
    fits = ~np.isnan(margins).any(axis=0)
    if not fits.any():
        raise RLHFError("No pair of --data fits the context of every model.")
    if not fits.all():
        log.info("Left out %d pairs that are too long for a model.", (~fits).sum())
    lengths = np.array(list(map(_characters, responses)))
    longer_by = (lengths[0::2] - lengths[1::2])[fits]
    models = [
        {"model": spec.source.path} | _summary(own[fits], longer_by, spec.gives_logits)
        for spec, own in zip(specs, margins, strict=True)
    ]
    prefers_longer = statistics.share((longer_by > 0)[longer_by != 0])
    return {"pairs": len(longer_by), "labels_prefer_longer": prefers_longer, "models": models}


def _read_pairs(config: RLConfig, kind: Kind, limit: int | None) -> list[RewardInput]:
    """Two entries for each pair: the response that should score higher, then the other one."""
    responses, ties = [], 0
    for row in read_untokenized(config.data, kind, {}, "--data"):
        ranked = sorted(zip(row.scores, row.responses, strict=True), key=lambda x: -x[0])
        for (high, better), (low, worse) in itertools.combinations(ranked, 2):
            if high == low or better == worse:
                ties += 1
            else:
                responses += [_input(row, better), _input(row, worse)]
    if not responses:
        raise RLHFError("--data holds no pair with a winner.")
    if ties:
        log.info("Left out %d ties.", ties)
    return responses[: 2 * limit] if limit else responses


def _input(row: UntokenizedRow, turns: Messages) -> RewardInput:
    """A response of several turns is scored as an episode is."""
    text = turns[-1]["content"]
    ids = tokenize_response(text, None)
    interaction = Interaction(turns, ids, None, 0) if len(turns) > 1 else None
    return RewardInput(row.prompt, text, ids, {}, row.origin, interaction=interaction)


def _characters(item: RewardInput) -> int:
    earlier = (turn["content"] for turn in item.history if turn["role"] == "assistant")
    return len(item.response) + sum(map(len, earlier))


def _scores(job: Job, spec: RewardModelSpec, responses: list[RewardInput]) -> np.ndarray:
    runtime = job.make_runtime([spec.model], ASSUMED_TOKENS)
    engine = runtime.load_frozen(spec.model)
    scores = []
    starts = range(0, len(responses), _BATCH_SIZE)
    for start in progress(starts, spec.source.path, job.ranks.is_main):
        scores += [x.value for x in spec.score(engine, responses[start : start + _BATCH_SIZE])]
    del engine
    runtime.release(spec.model)
    return np.array(scores, dtype=float)  # None becomes NaN


def _summary(margins: np.ndarray, longer_by: np.ndarray, are_logits: bool) -> dict[str, Any]:
    correct = margins > 0
    return {
        "accuracy": statistics.share(correct),
        "calibration": statistics.calibration(margins) if are_logits else None,
        "prefers_longer": statistics.share((margins * longer_by > 0)[longer_by != 0]),
        "accuracy_when_longer_wins": statistics.share(correct[longer_by > 0]),
        "accuracy_when_shorter_wins": statistics.share(correct[longer_by < 0]),
    }
