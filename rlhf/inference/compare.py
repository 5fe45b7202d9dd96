"""Compare language models on the same prompts, with the same random numbers."""

import logging
from collections import defaultdict
from typing import Any

import numpy as np

from rlhf.config.schema import RLConfig
from rlhf.context import Context
from rlhf.errors import RLHFError
from rlhf.inference import statistics
from rlhf.inference.parts import Speaker, find_rewards, load_rewards
from rlhf.models.policy import Policy
from rlhf.models.source import Source
from rlhf.objectives.kl import kl_estimate
from rlhf.rewards.mixture import Mixture
from rlhf.rewards.parts import Part
from rlhf.rewards.scores import items_of

log = logging.getLogger(__name__)

Columns = dict[str, np.ndarray]  # a number for each prompt


def compare(
    context: Context, config: RLConfig, sources: list[Source], limit: int | None
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The findings, and each prompt with its responses.

    The first model is the baseline, for win rates and KL. It and one other are in memory.
    """
    parts = find_rewards(context, config)
    speakers = [Speaker(context, config, source) for source in sources]
    rows = _common_rows(speakers, limit)
    for summary in dict.fromkeys(speaker.summary for speaker in speakers):
        log.info("%s", summary)
    first, measured = speakers[0], []
    answered: list[dict[str, Any]] = [
        {"prompt": x, "responses": []} for x in first.examples.prompts(rows[0]).prompts
    ]
    for speaker, own in zip(speakers, rows, strict=True):
        judges = _judges(context, parts, speaker)
        speaker.load()
        columns, responses = _measure(speaker, own, judges, first)
        measured.append(columns)
        for row, response in enumerate(responses):
            scores = {name: columns[f"reward/{name}"][row] for name in judges}
            rewards = {name: None if np.isnan(x) else x for name, x in scores.items()}
            entry = {"model": speaker.source.path, "response": response, "rewards": rewards}
            answered[row]["responses"].append(entry)
        if speaker is not first:
            speaker.release()
    models = [
        {"model": speaker.source.path} | _summary(columns, measured[0], [x.name for x in parts])
        for speaker, columns in zip(speakers, measured, strict=True)
    ]
    sampling = {
        x: getattr(config.rollout, x) for x in ("max_new_tokens", "temperature", "top_k", "top_p")
    }
    sampling["seed"] = config.seed
    return {"prompts": len(rows[0]), "sampling": sampling, "models": models}, answered


def _common_rows(speakers: list[Speaker], limit: int | None) -> list[list[int]]:
    """A prompt that is too long for one model's tokenizer is left out for all."""
    places = [{origin: row for row, origin in enumerate(x.examples.origins)} for x in speakers]
    common = [origin for origin in places[0] if all(origin in others for others in places)]
    if not common:
        raise RLHFError("No prompt fits all the models.")
    if len(common) < max(map(len, places)):
        log.info("%d prompts fit all the models.", len(common))
    return [[rows[origin] for origin in common[:limit]] for rows in places]


def _judges(context: Context, parts: list[Part], speaker: Speaker) -> dict[str, Mixture]:
    return {
        x.name: load_rewards(context, [x], speaker.examples.columns, speaker.chat) for x in parts
    }


def _measure(
    speaker: Speaker, rows: list[int], judges: dict[str, Mixture], first: Speaker
) -> tuple[Columns, list[str]]:
    shares_tokens = speaker.chat.tokenizer.get_vocab() == first.chat.tokenizer.get_vocab()
    shares_tokens &= speaker.source.vocab_size == first.source.vocab_size
    columns: dict[str, list[float]] = defaultdict(list)
    responses = []
    for rollout in speaker.answer(rows):
        responses += rollout.responses
        items, sequences = items_of(rollout), rollout.sequences
        for name, judge in judges.items():
            scored = judge(items, required=False)
            totals = scored.totals
            totals[scored.unscored] = np.nan
            columns[f"reward/{name}"] += totals.tolist()
        if shares_tokens and speaker is not first:
            own, base = (x.engine.infer(sequences, Policy.logprobs) for x in (speaker, first))
            columns["kl"] += kl_estimate(own, base, sequences.mask).sum(1).tolist()
        columns["length"] += sequences.response_lengths.tolist()
        columns["repetition"] += [statistics.repetition(item.ids) for item in items]
        columns["finished"] += rollout.finished.tolist()
        columns["characters"] += map(len, rollout.responses)
    return {name: np.array(values, dtype=float) for name, values in columns.items()}, responses


def _summary(own: Columns, baseline: Columns, names: list[str]) -> dict[str, Any]:
    rewards: dict[str, dict[str, Any]] = {}
    for name in names:
        scores, theirs = own[f"reward/{name}"], baseline[f"reward/{name}"]
        both = ~np.isnan(scores - theirs)  # a reward may return None for some rows
        rewards[name] = {"mean": statistics.mean(scores[~np.isnan(scores)])}
        if own is not baseline:
            won = statistics.wins(scores[both], theirs[both])
            longer_by = (own["characters"] - baseline["characters"])[both]
            outcomes = {"wins": 1, "ties": 0.5, "losses": 0}
            rewards[name] |= {word: int((won == x).sum()) for word, x in outcomes.items()}
            rewards[name]["gain"] = statistics.mean((scores - theirs)[both])
            rewards[name]["win_rate"] = statistics.win_rate(won)
            rewards[name]["win_rate_at_equal_length"] = statistics.win_rate_at_equal_length(
                won, longer_by
            )
    plain = ("kl", "length", "repetition", "finished")
    return {"rewards": rewards} | {x: own[x].mean() if x in own else None for x in plain}
